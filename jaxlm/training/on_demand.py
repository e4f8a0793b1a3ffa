"""Work that a compiled step does only when it is asked to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def only_if(wanted: jax.Array, measure: Callable[[], jax.Array], shape: tuple[int, ...], otherwise: float) -> jax.Array:
    """A float32 array of `shape`: what `measure` gives, or else one filled with `otherwise`."""
    # Without the barrier, the GPU compiler judges sums cheap, and takes them at every step to spare the branch.
    return jax.lax.cond(
        wanted, lambda: jax.lax.optimization_barrier(measure()), lambda: jnp.full(shape, otherwise, jnp.float32)
    )
