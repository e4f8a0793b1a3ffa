"""cuDNN's fused attention, for NVIDIA GPUs."""

from typing import Any

import jax

from jaxlm.kernels.attention import dense_mask


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    # JAX's public call takes documents only as a dense mask.
    mask = None if segments is None else dense_mask(q.shape[1], segments, window)
    reach = (window - 1, 0) if window and mask is None else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=reach, implementation="cudnn"
    )


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy. JAX gives cuDNN's log-sum-exp no `checkpoint_name`, so this goes by its private primitive."""
    return primitive.name == "dot_product_attention_fwd_wrapper"
