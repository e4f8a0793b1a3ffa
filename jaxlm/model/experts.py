"""The mixture-of-experts (MoE) layer: a router sends each token to its top-k experts, and drops none."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import ModelConfig
from jaxlm.model.layers import ACTIVATIONS, MLP, Aux, input_std, output_std
from jaxlm.model.weights import Axis, weight


class Experts(nnx.Module):
    """Takes the place of a block's MLP."""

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

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Aux]:
        logits = self.router(x)
        probs, choices = jax.lax.top_k(jax.nn.softmax(logits), self.top_k)
        if self.normalize_top_k:
            probs /= probs.sum(-1, keepdims=True)
        hidden = [project(x[:, :, None]) for project in (self.gate, self.up) if project]
        outputs = jnp.take_along_axis(self.down(self.activation(*hidden)), choices[..., None], axis=2)
        y = (outputs * probs[..., None]).sum(2).astype(x.dtype)
        if self.shared:
            y += self.shared(x) * (jax.nn.sigmoid(self.shared_gate(x)).astype(x.dtype) if self.shared_gate else 1)
        return y, {}


class Router(nnx.Module):
    """A projection to `size` logits, in float32 whatever the precision."""

    def __init__(self, config: ModelConfig, size: int, bias: bool) -> None:
        self.kernel = weight(("width", config.width), (None, size), role="router", std=input_std(config))
        self.bias = weight((None, size), role="bias", dtype=jnp.float32) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = jnp.matmul(x.astype(jnp.float32), self.kernel[...], precision="highest")
        return logits if self.bias is None else logits + self.bias[...]


class ExpertLinear(nnx.Module):
    """One projection of every expert: a kernel [experts, inputs, outputs], and perhaps a bias [experts, outputs]."""

    def __init__(self, config: ModelConfig, inputs: Axis, outputs: Axis, std: float) -> None:
        experts, share = ("experts", config.experts), config.experts_per_token / config.experts
        self.kernel = weight(experts, inputs, outputs, role="expert", std=std, share=share)
        self.bias = weight(experts, outputs, role="bias") if config.mlp_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = (x[..., None, :] @ self.kernel[...].astype(x.dtype))[..., 0, :]
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)
