"""The gradient noise scale: the batch, in tokens, at which a gradient's noise is as large as its signal.

Let a token's gradient have mean G and total variance S. A sum of such gradients with weights w has the expected
squared norm sum(w)² |G|² + sum(w²) S. The micro-batches give one such equation and the whole batch another.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.model.weights import Params
from jaxlm.monitor.records import Row
from jaxlm.training.on_demand import only_if

_SMOOTHED = ("grad_signal", "grad_variance")
_DECAY = 0.95  # for each estimate. Both averages start at 0, and that bias cancels in their ratio


def terms(diagnose: jax.Array, grads: Params, weights: jax.Array) -> jax.Array:
    """[3]: one micro-batch's squared gradient norm, or NaN unless `diagnose`; its sum(w)²; and its sum(w²)."""

    def squared_norm() -> jax.Array:
        return jnp.asarray(optax.tree.norm(optax.tree.cast(grads, jnp.float32), squared=True))

    square = only_if(diagnose, squared_norm, (), math.nan)
    return jnp.stack([square, weights.sum() ** 2, (weights**2).sum()])


def estimate(terms: np.ndarray, grad_norm: float) -> tuple[float, float] | None:
    """Unbiased estimates of |G|² and S from a step's [micro-batches, 3] terms, if it gives any."""
    squares, overlap, spread = terms.sum(0, dtype=np.float64).tolist()
    if not (math.isfinite(squares + grad_norm) and 0 < overlap < 0.999):  # at 1, one micro-batch has all the weight
        return None
    signal = (grad_norm**2 - squares) / (1 - overlap)
    return signal, (grad_norm**2 - signal) / spread


def columns(terms: np.ndarray, grad_norm: float, previous: Row) -> Row:
    """The two moving averages, which go on from the row before, and their ratio once it means something."""
    signal, variance = (previous.get(name) or 0.0 for name in _SMOOTHED)
    if new := estimate(terms, grad_norm):
        signal, variance = _DECAY * signal + (1 - _DECAY) * new[0], _DECAY * variance + (1 - _DECAY) * new[1]
    ratio = variance / signal if signal > 0 and variance >= 0 else None
    return {"noise_scale": ratio, **dict(zip(_SMOOTHED, (signal, variance), strict=True))}
