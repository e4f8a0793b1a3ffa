"""jaxlm's own Pallas attention, for NVIDIA's Hopper GPUs. The kernels are in `hopper/`, and load on first use."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlm._compat import jax_is_at_least
from jaxlm.errors import InputError
from jaxlm.kernels.attention import RESULTS
from jaxlm.kernels.hopper.schedule import TILE, spans


def hopper_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    refuse_unsupported(q.shape[3], q.dtype)
    length = q.shape[1]

    def pad(x: jax.Array) -> jax.Array:  # the causal mask hides padding at the end from every real query
        return jnp.pad(x, [(0, 0), (0, -length % TILE)] + [(0, 0)] * (x.ndim - 2))

    return _tiled(*jax.tree.map(pad, (q, k, v, segments)), window)[:, :length]


def refuse_unsupported(head_dim: int, dtype: Any, device: Any = None) -> None:
    if device is not None and str(getattr(device, "compute_capability", "")) != "9.0":
        lack = f"a Hopper GPU, such as an H100 or H200, not {device.device_kind}"
    elif not jax_is_at_least(0, 11, 2):
        lack = f"jax 0.11.2 or newer, not {jax.__version__}"
    elif dtype != jnp.bfloat16:
        lack = f"a bf16 train.precision, not {jnp.dtype(dtype).name}"
    elif head_dim not in (64, 128):
        lack = f"a head size of 64 or 128, not {head_dim}"
    else:
        return
    raise InputError(f"on a GPU, train.attention=pallas needs {lack}; use train.attention=auto")


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _tiled(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    return _forward(q, k, v, segments, window)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> Any:
    from jaxlm.kernels.hopper.forward import forward

    of_queries, _ = spans(q.shape[:2], segments, window)
    out, lse = (checkpoint_name(x, RESULTS) for x in forward(q, k, v, of_queries))
    return out, (q, k, v, segments, out, lse)


def _backward(window: int, saved: Any, d_out: jax.Array) -> Any:
    from jaxlm.kernels.hopper.backward import key_gradients, query_gradient

    q, k, v, segments, out, lse = saved
    of_queries, of_keys = spans(q.shape[:2], segments, window)
    expected = (d_out.astype(jnp.float32) * out).sum(-1).swapaxes(1, 2)
    operands = (q, k, v, d_out, lse, expected)
    return query_gradient(*operands, of_queries), *key_gradients(*operands, of_keys), None


_tiled.defvjp(_forward, _backward)
