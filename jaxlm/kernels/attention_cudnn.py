"""cuDNN's fused attention, for NVIDIA GPUs.

Packed documents go to it as a dense mask, so one kernel serves any number of them. cuDNN also takes offsets, but XLA
then sizes its workspace as if each document that a row may hold filled the row, which takes far more than the mask.
"""

import jax


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    # cuDNN skips the blocks that the diagonal and the window rule out, and none for a mask.
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    reach = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
