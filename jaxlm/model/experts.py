"""The mixture-of-experts (MoE) layer: a router sends each token to its top-k experts, and drops none.

Each device sorts its tokens by expert, so that each projection of all the experts is one grouped matmul.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm.config import ModelConfig
from jaxlm.kernels.grouped_matmul import BACKENDS, Workload, grouped_matmul
from jaxlm.model.layers import ACTIVATIONS, MLP, Aux, activate, input_std, output_std
from jaxlm.model.quantization import Quantized
from jaxlm.model.remat import MATMULS, ROUTING
from jaxlm.model.weights import Axis, ModuleT, as_stored, weight
from jaxlm.parallel.sharding import constrain, mesh_axes, parts, spec, token_axes

_INWARD, _OUTWARD = ("experts", "width", "mlp"), ("experts", "mlp", "width")  # the axes of the kernels


class Experts(nnx.Module):
    """Takes the place of a block's MLP. It also returns its routing, for `training/balancing.py`."""

    def __init__(self, config: ModelConfig) -> None:
        width, hidden = ("width", config.width), ("mlp", config.expert_width)
        self.router = Router(config, config.experts, config.mlp_bias)
        self.gate = ExpertLinear(config, width, hidden, input_std(config)) if config.has_gated_mlp else None
        self.up = ExpertLinear(config, width, hidden, input_std(config))
        self.down = ExpertLinear(config, hidden, width, output_std(config))
        shared_width = config.shared_expert_width
        self.shared = MLP(dataclasses.replace(config, mlp_width=shared_width)) if shared_width else None
        self.shared_gate = Router(config, 1, bias=False) if config.shared_expert_gate else None
        self.activation = ACTIVATIONS[config.activation]
        self.top_k, self.normalize_top_k = config.experts_per_token, config.normalize_top_k
        self.backend = "tiles"  # which runs anywhere: see `with_backend`

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Aux]:
        logits = self.router(x)
        choices = checkpoint_name(_top_k(logits, self.top_k), ROUTING)  # [batch, seq, k]
        is_chosen = choices[..., None] == jnp.arange(logits.shape[-1])
        probs = (jax.nn.softmax(logits)[:, :, None] * is_chosen).sum(-1)
        if self.normalize_top_k:
            probs /= probs.sum(-1, keepdims=True)

        inward = [each for each in (self.gate, self.up) if each]
        kernels = [as_stored(each.kernel) for each in inward]
        biases = [None if each.bias is None else each.bias[...] for each in inward]
        tokens = spec(*token_axes(x))
        routed = _per_device(
            self._on_each_device,
            in_specs=(tokens, tokens, tokens, spec(*_INWARD), spec("experts", "mlp"), spec(*_OUTWARD)),
            out_specs=spec("mlp", *token_axes(x)),  # a partial sum for each part of the hidden features
        )
        if isinstance(down := as_stored(self.down.kernel), Quantized):
            routed = _dequantizing(routed)
        y = constrain(routed(x, choices, probs, kernels, biases, down).sum(0), "batch", "seq", None)

        if self.down.bias is not None:
            y += (probs[..., None] * is_chosen).sum(2).astype(x.dtype) @ self.down.bias[...].astype(x.dtype)
        if self.shared:
            y += self.shared(x) * (jax.nn.sigmoid(self.shared_gate(x)).astype(x.dtype) if self.shared_gate else 1)
        return y, {"router_logits": logits, "router_choices": choices}

    def _on_each_device(
        self, x: jax.Array, choices: jax.Array, probs: jax.Array, kernels: Any, biases: Any, down: jax.Array
    ) -> jax.Array:
        """Along `mesh.expert`, each device takes all the tokens through its own experts, and the results are summed."""
        peers, count = mesh_axes("experts"), len(down)
        if peers:
            x, choices, probs = jax.lax.all_gather((x, choices, probs), peers, tiled=True)
            choices = (choices - count * jax.lax.axis_index(peers)) % (count * parts("experts"))  # others' sort last

        # A row is one token for one of its experts.
        experts, order = jax.lax.sort_key_val(choices.ravel(), jnp.arange(choices.size))
        places = jnp.argsort(order)
        is_for = experts[:, None] == jnp.arange(count)
        sizes = is_for.sum(0, dtype=jnp.int32)

        @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=2)  # saves the shard, and gathers it again
        def project(rows: jax.Array, shard: jax.Array, axes: tuple[str, ...]) -> jax.Array:
            if parts("width") > parts("experts"):
                holders = tuple(name for name in mesh_axes("width") if name not in peers)
                shard = jax.lax.all_gather(shard, holders, axis=axes.index("width"), tiled=True)
            return grouped_matmul(rows, shard, sizes, BACKENDS[self.backend])

        rows = _dispatch(x.reshape(-1, x.shape[-1]), order, places, self.top_k)
        hidden = [checkpoint_name(project(rows, kernel, _INWARD), MATMULS) for kernel in kernels]
        if biases[0] is not None:
            hidden = [y + is_for.astype(x.dtype) @ bias.astype(x.dtype) for y, bias in zip(hidden, biases, strict=True)]
        # Weighted before the last projection, whose output the backward pass then does not need.
        weighted = activate(self.activation, hidden) * _dispatch(probs.reshape(-1, 1), order, places, 1)
        y = _combine(project(weighted.astype(x.dtype), down, _OUTWARD), order, places, self.top_k).reshape(x.shape)
        return (jax.lax.psum_scatter(y, peers, tiled=True) if peers else y)[None]


class Router(nnx.Module):
    """A projection to `size` logits, in float32 whatever the precision."""

    def __init__(self, config: ModelConfig, size: int, bias: bool) -> None:
        self.kernel = weight(("width", config.width), (None, size), role="router", std=input_std(config))
        self.bias = weight((None, size), role="bias", dtype=jnp.float32) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = jnp.matmul(x.astype(jnp.float32), self.kernel[...], precision="highest")
        return constrain(logits if self.bias is None else logits + self.bias[...], "batch", "seq", None)


class ExpertLinear(nnx.Module):
    """One projection of every expert: a kernel [experts, inputs, outputs], and perhaps a bias [experts, outputs]."""

    def __init__(self, config: ModelConfig, inputs: Axis, outputs: Axis, std: float) -> None:
        experts, share = ("experts", config.experts), config.experts_per_token / config.experts
        self.kernel = weight(experts, inputs, outputs, role="expert", std=std, share=share)
        self.bias = weight(experts, outputs, role="bias") if config.mlp_bias else None


def expert_workload(config: ModelConfig, mesh: Any, dtype: Any) -> Workload:
    return Workload(config.width, config.expert_width // parts("mlp", mesh), dtype)


def with_backend(model: ModuleT, name: str | None) -> ModuleT:
    """Makes the experts of `model`, if it has any, use one of the grouped matmul's `BACKENDS`."""
    for _, module in nnx.iter_modules(model):
        if name and isinstance(module, Experts):
            module.backend = name
    return model


def _per_device(function: Callable[..., jax.Array], **specs: Any) -> Callable[..., jax.Array]:
    """`shard_map`, except on one device, where a CPU would copy every gradient to all-reduce it."""
    is_alone = jax.sharding.get_abstract_mesh().size == 1
    return function if is_alone else jax.shard_map(function, check_vma=False, **specs)


def _dequantizing(routed: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For quantized kernels. The backward pass saves the grouped matmuls' outputs, and dequantizes them again."""

    def run(x: jax.Array, choices: jax.Array, probs: jax.Array, kernels: Any, biases: Any, down: Any) -> jax.Array:
        choices, kernels, down = jax.lax.optimization_barrier((choices, kernels, down))  # not ahead of time
        return routed(x, choices, probs, [each.astype(x.dtype) for each in kernels], biases, down.astype(x.dtype))

    return jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names(MATMULS))


def _top_k(logits: jax.Array, k: int) -> jax.Array:
    """On each device's own tokens. Left to partition it, a compiler may gather them all."""
    tokens = spec(*token_axes(logits))
    choose = _per_device(lambda own: jax.lax.top_k(own, k)[1], in_specs=tokens, out_specs=tokens)
    return choose(jax.lax.stop_gradient(logits))


# Each of these two is the other's transpose. Automatic differentiation would use scatter-adds, which are slow, and on
# a GPU not deterministic. `order` sorts the rows, and `places` is its inverse.


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _dispatch(tokens: jax.Array, order: jax.Array, places: jax.Array, k: int) -> jax.Array:
    """[tokens x k, features]: `k` copies of each token, sorted by expert."""
    return tokens.at[order // k].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _combine(rows: jax.Array, order: jax.Array, places: jax.Array, k: int) -> jax.Array:
    """[tokens, features]: the sum of each token's `k` rows."""
    own = (rows.at[each].get(mode="promise_in_bounds", wrap_negative_indices=False) for each in places.reshape(-1, k).T)
    return functools.reduce(jnp.add, (each.astype(jnp.float32) for each in own)).astype(rows.dtype)


_dispatch.defvjp(
    lambda tokens, order, places, k: (_dispatch(tokens, order, places, k), (order, places)),
    lambda k, saved, d_rows: (_combine(d_rows, *saved, k), None, None),
)
_combine.defvjp(
    lambda rows, order, places, k: (_combine(rows, order, places, k), (order, places)),
    lambda k, saved, d_tokens: (_dispatch(d_tokens, *saved, k), None, None),
)
