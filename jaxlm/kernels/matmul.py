"""The matmul of a projection, with its gradients written out.

JAX's own rule takes the transposed gradient of the kernel and then transposes it. This one takes it in the kernel's
layout and dtype, so a float32 kernel gets a float32 gradient from 16-bit activations.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.parallel.cpu import tracing_for_cpu


@jax.custom_vjp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[batch, seq, inputs] times [inputs, outputs], in the dtype of `x`."""
    kernel = kernel.astype(x.dtype)
    return _cpu_decode(x, kernel) if x.shape[1] == 1 and tracing_for_cpu() else x @ kernel


def _backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    d_x = jnp.einsum("bso,io->bsi", d_out, kernel.astype(x.dtype))
    if tracing_for_cpu():
        x, d_out = _cpu_tokens(x), _cpu_tokens(d_out)
    tokens = tuple(range(x.ndim - 1))
    return d_x, jax.lax.dot_general(x, d_out, ((tokens, tokens), ((), ())), preferred_element_type=kernel.dtype)


matmul.defvjp(lambda x, kernel: (x @ kernel.astype(x.dtype), (x, kernel)), _backward)


# CPU-only tuning. Accelerators never reach the code below.


def _cpu_decode(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """One token a row. A CPU streams a transposed kernel 1.7 times as fast from the left, so barriers fix the order."""
    return jax.lax.optimization_barrier(kernel.T @ jax.lax.optimization_barrier(x[:, 0].T)).T[:, None]


def _cpu_tokens(x: jax.Array) -> jax.Array:
    """[tokens, ...]. To sum over two axes, a CPU makes a transposed copy, which costs a tenth of a small step."""
    return jax.lax.collapse(x, 0, 2)
