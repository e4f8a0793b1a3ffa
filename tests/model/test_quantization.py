"""Quantized kernels, by hand. tests/formats/test_bitsandbytes.py compares their bytes with that library's."""

import jax
import numpy as np
import pytest

from jaxlm.errors import InputError
from jaxlm.model.quantization import NF4, NF4_LEVELS, SCALE_LEVELS, Int8, pack_nf4
from jaxlm.model.weights import abstract_params
from jaxlm.training.estimates import shard_bytes
from jaxlm.training.state import abstract_frozen
from tests.accelerators import candidate_of
from tests.support import small_program


def dequantized(kernel):
    return jax.jit(lambda kernel: kernel.astype(np.float32))(kernel)


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 300), (688, 50), (6, 7), (20_000, 3)])
def test_nf4_s_columns_give_what_its_flat_blocks_do(inputs, outputs):
    random = np.random.default_rng(0)
    kernel = np.float32(random.standard_normal((2, inputs, outputs)) * random.uniform(0.5, 2, outputs))
    stored, place = pack_nf4(kernel[1].T), np.arange(inputs * outputs)
    codes = np.where(place % 2, stored.packed[place // 2] % 16, stored.packed[place // 2] // 16)
    scales = SCALE_LEVELS[stored.absmax[place // 64]] * stored.nested_absmax[place // 64 // 256] + stored.offset
    actual = dequantized(NF4.of(kernel))
    np.testing.assert_allclose(actual[1], (NF4_LEVELS[codes] * scales).reshape(outputs, inputs).T, rtol=1e-6)
    assert 0.07 < np.linalg.norm(actual - kernel) / np.linalg.norm(kernel) < 0.1


def test_int8_has_a_scale_for_each_output():
    quantized = Int8.of(np.float32([[1.27, 0, -254], [0.5, 0, 3.2]]))
    assert quantized.values.tolist() == [[127, 0, -127], [50, 0, 2]]
    np.testing.assert_allclose(dequantized(quantized), [[1.27, 0, -254], [0.5, 0, 4]], rtol=1e-6)


@pytest.mark.parametrize("kind", [NF4, Int8])
def test_a_kernel_of_zeros_stays_zero(kind):
    assert not np.any(dequantized(kind.of(np.zeros((64, 2), np.float32))))


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4.15), ("int8", 8.01)])
def test_llama_3_8b_s_projections_take_their_bits_and_are_sharded(kind, bits):
    candidate = candidate_of("llama_8b_qlora", "h100-8", f"--lora.quantize {kind} --mesh.tensor 2", "llama3-8b")
    kernels = [like for name, like in abstract_frozen(candidate).items() if name.endswith("kernel")]
    size = 8 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kernels))
    assert size / (32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)) == pytest.approx(bits, abs=0.005)
    assert 8 * shard_bytes(kernels) == pytest.approx(size / 8, rel=0.03)


def test_nf4_refuses_an_odd_size():
    program = small_program({"model.mlp_width": 47})
    with pytest.raises(InputError, match="this model has 47; use int8"):
        abstract_params(program.model, program.mesh, np.float32, "nf4")
