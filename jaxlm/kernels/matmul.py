"""A matrix product whose weight gradient is taken in the weight's own layout.

JAX's rule takes the transposed gradient and then transposes it. On a CPU, XLA answers with a slow transposed
copy of the activations, which costs a tenth of a small model's step.
"""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[batch, seq, inputs] times [inputs, outputs]."""
    if x.shape[1] == 1:
        # Decoding. A CPU streams a transposed kernel 1.7 times as fast from the left, so the order is pinned.
        return jax.lax.optimization_barrier(kernel.T @ jax.lax.optimization_barrier(x[:, 0].T)).T[:, None]
    return x @ kernel


def _backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return jnp.einsum("bso,io->bsi", d_out, kernel), jax.lax.dot_general(x, d_out, (((0, 1), (0, 1)), ((), ())))


matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
