"""The shipped configs' real steps through the real compilers. Compiled only: nothing here runs."""

import pytest

from jaxlm.training.memory import peak_bytes
from tests.accelerators import H100_BYTES, V5E_BYTES, compile_step, h100s, v5e_8

PACKED = "--model.layers 2 --data.documents isolated --model.window 512 --mesh.data 2 --mesh.tensor 2"
VARIANTS = ["--model.layers 2", PACKED, pytest.param("", marks=pytest.mark.full_size, id="as shipped")]


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("flags", VARIANTS)
def test_v5e_8_with_splash_attention(flags):
    step = compile_step("llama_1b", flags, v5e_8())
    kernels = [line for line in step.as_text().splitlines() if "tpu_custom_call" in line]
    for phase in ("fwd", "dq", "dkv"):
        assert any(f"splash_mha_{phase}" in line for line in kernels), phase
    print(f"peak: {peak_bytes(step) / 2**30:.1f} GiB")
    assert peak_bytes(step) < V5E_BYTES


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("flags", "count"),
    [("--model.layers 2", 1), (PACKED, 8), *(pytest.param("", n, marks=pytest.mark.full_size) for n in (1, 8))],
)
def test_h100_with_cudnn_attention(flags, count):
    step = compile_step("llama_1b", flags, h100s(count))
    kernels = [line for line in step.as_text().splitlines() if "__cudnn$fmha" in line]
    assert {"Backward" in line for line in kernels} == {False, True}
    print(f"peak: {peak_bytes(step) / 2**30:.1f} GiB")
    assert peak_bytes(step) < 0.75 * H100_BYTES  # the share that JAX takes by default


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("flags", ["--model.layers 2", pytest.param("", marks=pytest.mark.full_size, id="as shipped")])
def test_mistral_7b_lora_fits_one_h100(flags):
    step = compile_step("mistral_7b_lora", flags, h100s(1), preset="mistral-7b-v0.3")
    assert "__cudnn$fmha" in step.as_text()
    print(f"peak: {peak_bytes(step) / 2**30:.1f} GiB")
    assert peak_bytes(step) < 0.75 * H100_BYTES
