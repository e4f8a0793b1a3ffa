"""Packed documents on cuDNN, on a CPU: a stand-in for cuDNN reads the offsets that JAX would hand it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxlm.kernels import attention_cudnn
from jaxlm.kernels.attention import reference


def stand_in(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type, sliding_window_length):
    """Attention within each run of tokens that an offset and a length name. A token in no run gives NaN."""
    assert mask_type == cudnn.MaskType.PADDING_CAUSAL
    cudnn.check_layout(
        q, k, v, None, q_seqlen, kv_seqlen, q_offsets, kv_offsets, None, None, cudnn.AttentionLayout.BTNH
    )
    q_seqlen, kv_seqlen, q_offsets, kv_offsets = cudnn._fix_seqlen_offsets(
        q_seqlen, kv_seqlen, q_offsets, kv_offsets, q, k
    )

    def members(x, lengths, offsets):  # [tokens, runs]
        starts = offsets.ravel()[: lengths.size] // x[0, 0].size
        places = jnp.arange(x.shape[0] * x.shape[1])[:, None] - starts
        return (places >= 0) & (places < lengths.ravel())

    mask = (members(q, q_seqlen, q_offsets)[:, None] & members(k, kv_seqlen, kv_offsets)).any(-1)
    reach = sliding_window_length and (sliding_window_length - 1, 0)
    flat = (x.reshape(1, -1, *x.shape[2:]).astype(jnp.float32) for x in (q, k, v))
    out = jax.nn.dot_product_attention(*flat, mask=mask, scale=scale, is_causal=True, local_window_size=reach)
    return jnp.where(mask.any(1)[:, None, None], out, jnp.nan).reshape(q.shape).astype(q.dtype)


def test_offsets_serve_up_to_the_limit_and_the_dense_mask_beyond(monkeypatch):
    monkeypatch.setattr(cudnn, "dot_product_attention", stand_in)
    # Negated, to tell which of the two gave the result.
    monkeypatch.setattr(attention_cudnn, "cudnn_attention", lambda *arguments: -reference(*arguments))
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.standard_normal((3, 40, heads, 8)).astype(jnp.bfloat16) for heads in (4, 2, 2, 4))

    @jax.jit
    def both(segments):
        def results(kernel):
            out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, 7), q, k, v)
            return [x.astype(jnp.float32) for x in (out, *backward(d_out))]

        return results(attention_cudnn.ragged_attention), results(reference)

    for count, sign in [(attention_cudnn.MOST_DOCUMENTS, 1), (attention_cudnn.MOST_DOCUMENTS + 1, -1)]:
        places = np.arange(40)
        rows = [np.digitize(places, [1, 13, 39]) ^ 3, np.minimum(places // 2, count - 1), np.ones(40)]
        for got, wanted in zip(*both(np.array(rows, np.int32)), strict=True):
            np.testing.assert_allclose(got, sign * wanted, atol=0.02, rtol=0.02)
