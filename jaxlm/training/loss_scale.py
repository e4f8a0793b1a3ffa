"""The dynamic loss scale of `fp16-mixed`: as high as it can be, so that small gradients do not round to 0."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

_LOWEST, _FIRST, _HIGHEST = 1.0, 2.0**16, 2.0**32  # powers of two, which round nothing
_STEPS_TO_DOUBLE = 1000


def initial() -> dict[str, jax.Array]:
    """Its part of `State.counters`."""
    return {"loss_scale": jnp.asarray(_FIRST, jnp.float32), "steps_at_scale": jnp.zeros((), jnp.int32)}


def adjusted(
    counters: Mapping[str, jax.Array], loss: jax.Array, finite: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Its counters after a step whose gradient was `finite` or not; and whether an overflow lowered the scale."""
    scale, steps = counters["loss_scale"], counters["steps_at_scale"] + finite
    overflowed = ~finite & jnp.isfinite(loss) & (scale > _LOWEST)  # no scale would mend the forward pass
    doubles = steps >= _STEPS_TO_DOUBLE
    scale = jnp.minimum(scale * jnp.where(overflowed, 0.5, jnp.where(doubles, 2.0, 1.0)), _HIGHEST)
    return {"loss_scale": scale, "steps_at_scale": jnp.where(overflowed | doubles, 0, steps)}, overflowed
