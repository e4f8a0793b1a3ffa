"""Norms, SwiGLU and the matmul of a projection, with hand-written gradients that read and keep as little as they can.

Automatic differentiation would keep several float32 intermediates of a norm or of SwiGLU, which compute in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.parallel.cpu import tracing_for_cpu
from jaxlm.parallel.sharding import parts


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalize(x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, eps: float) -> jax.Array:
    """RMSNorm over the last axis or, with a `bias`, LayerNorm."""
    return _normalize_forward(x, scale, bias, eps)[0]


def _normalize_forward(x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, eps: float) -> Any:
    y = x.astype(jnp.float32)
    if bias is not None:
        y = y - y.mean(-1, keepdims=True)
    inverse_rms = jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps)
    y = y * inverse_rms
    unit = y.astype(x.dtype)
    if scale is None:  # the barrier stops XLA from keeping the input instead, so a matmul can add to that in place
        out = unit = jax.lax.optimization_barrier(unit)
    else:
        out = (y * scale if bias is None else y * scale + bias).astype(x.dtype)
    return out, (unit, inverse_rms, scale, bias)


def _normalize_backward(eps: float, saved: Any, d_out: jax.Array) -> Any:
    unit, inverse_rms, scale, bias = saved
    d_y, tokens = d_out.astype(jnp.float32), tuple(range(unit.ndim - 1))
    d_scale = None if scale is None else (d_y * unit).sum(tokens).astype(scale.dtype)
    d_bias = None if bias is None else d_y.sum(tokens).astype(bias.dtype)
    if scale is not None:
        d_y = d_y * scale
    d_x = d_y - unit * (d_y * unit).mean(-1, keepdims=True)
    if bias is not None:
        d_x = d_x - d_y.mean(-1, keepdims=True)
    return (d_x * inverse_rms).astype(d_out.dtype), d_scale, d_bias


normalize.defvjp(_normalize_forward, _normalize_backward)


@jax.custom_vjp
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


def _swiglu_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate, up = (x.astype(jnp.float32) for x in saved)
    sigmoid = jax.nn.sigmoid(gate)
    d_gate, d_up = d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), d_out * gate * sigmoid
    return d_gate.astype(d_out.dtype), d_up.astype(d_out.dtype)


swiglu.defvjp(lambda gate, up: (swiglu(gate, up), (gate, up)), _swiglu_backward)


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    """Squeezes `x` smoothly to within the `cap`, if there is one."""
    return cap * jnp.tanh(x / cap) if cap else x


@jax.custom_vjp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[batch, seq, inputs] times [inputs, outputs], in the dtype of `x`."""
    kernel = kernel.astype(x.dtype)
    return _cpu_decode(x, kernel) if x.shape[1] == 1 and tracing_for_cpu() else x @ kernel


def _matmul_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In the kernel's layout and dtype: nothing is transposed, and 16-bit activations can give a float32 gradient."""
    x, kernel = saved
    d_x = jnp.einsum("bso,io->bsi", d_out, kernel.astype(x.dtype))
    if tracing_for_cpu() and parts("seq") == 1:
        x, d_out = _cpu_tokens(x), _cpu_tokens(d_out)
    tokens = tuple(range(x.ndim - 1))
    return d_x, jax.lax.dot_general(x, d_out, ((tokens, tokens), ((), ())), preferred_element_type=kernel.dtype)


matmul.defvjp(lambda x, kernel: (x @ kernel.astype(x.dtype), (x, kernel)), _matmul_backward)


# CPU-only tuning. Accelerators never reach the code below.


def _cpu_decode(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """One token a row. A CPU streams a transposed kernel 1.7 times as fast from the left, so barriers fix the order."""
    return jax.lax.optimization_barrier(kernel.T @ jax.lax.optimization_barrier(x[:, 0].T)).T[:, None]


def _cpu_tokens(x: jax.Array) -> jax.Array:
    """[tokens, ...]. To sum over two axes, a CPU makes a transposed copy, which costs a tenth of a small step."""
    return jax.lax.collapse(x, 0, 2)
