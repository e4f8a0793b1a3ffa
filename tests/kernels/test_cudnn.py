"""cuDNN's attention on a CPU: a stand-in for cuDNN reads what JAX would hand it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn.fused_attention_stablehlo import MaskType, combine_bias_and_mask

from jaxlm.kernels.attention import AttentionSpec, reference
from jaxlm.kernels.attention_cudnn import cudnn_attention

pytestmark = pytest.mark.smoke


def stand_in(q, k, v, bias, mask, *lengths, scale, mask_type, sliding_window_length, return_residual):
    assert (mask_type, lengths, return_residual) == (MaskType.CAUSAL, (None, None), False)
    bias = combine_bias_and_mask(bias, mask, q.dtype)
    reach = sliding_window_length and (sliding_window_length - 1, 0)
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    out = jax.nn.dot_product_attention(*wide, bias, scale=scale, is_causal=True, local_window_size=reach)
    return out.astype(q.dtype)


@pytest.mark.parametrize(
    ("window", "scale", "dtype"), [(0, None, jnp.bfloat16), (7, None, jnp.float16), (0, 0.1, jnp.float16)]
)
def test_a_row_holds_any_number_of_documents(monkeypatch, window, scale, dtype):
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", stand_in)
    random, places = np.random.default_rng(0), np.arange(40)
    q, k, v, d_out = (random.standard_normal((4, 40, heads, 8)).astype(dtype) for heads in (4, 2, 2, 4))
    segments = np.array([np.ones(40), np.digitize(places, [1, 13, 39]) ^ 3, places // 2, places], np.int32)

    def results(kernel):
        out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, AttentionSpec(window, scale)), q, k, v)
        return [x.astype(jnp.float32) for x in (out, *backward(d_out))]

    for got, wanted in zip(*jax.jit(lambda: (results(cudnn_attention), results(reference)))(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.02, rtol=0.02)
