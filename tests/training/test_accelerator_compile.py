"""The shipped configs' real steps through the real compilers. Compiled only: nothing here runs."""

import json

import pytest

from jaxlm.training.memory import compile_step, peak_bytes
from jaxlm.training.planner.footprint import footprint
from jaxlm.training.planner.targets import named_target
from tests.accelerators import faults, shipped_settings, sketch_of
from tests.support import run_jaxlm

PACKED = "--model.layers 2 --data.documents isolated --model.window 512 --mesh.data 2 --mesh.tensor 2"
ARITHMETIC_ERROR = 0.25


def case(name, target, flags, *marks):
    compiler = pytest.mark.gpu_compiler if target.startswith("h100") else pytest.mark.tpu_compiler
    return pytest.param(name, target, flags, marks=[compiler, *marks], id=f"{name} on {target}")


def assert_fits(sketch, step):
    peak, expected = peak_bytes(step), footprint(sketch).peak
    print(f"peak: {peak / 2**30:.1f} GiB, and {expected / 2**30:.1f} by arithmetic")
    assert peak < sketch.target.limit
    assert expected == pytest.approx(peak, rel=ARITHMETIC_ERROR)


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        case("llama_1b", "v5e-8", PACKED),
        case("llama_1b", "h100-8", PACKED),
        *(case(*shipped, pytest.mark.full_size) for shipped in shipped_settings()),
    ],
)
def test_a_step_fits_and_holds_nothing_whole(name, target, flags):
    sketch = sketch_of(name, target, flags)
    step = compile_step(sketch.on_devices())
    text = step.as_text()
    assert_fits(sketch, step)
    assert list(faults(sketch, text, step.memory_analysis().argument_size_in_bytes)) == []
    if target.startswith("h100"):
        assert {"Backward" in line for line in text.splitlines() if "__cudnn$fmha" in line} == {False, True}
    else:
        kernels = [line for line in text.splitlines() if "tpu_custom_call" in line]
        assert all(any(f"splash_mha_{phase}" in line for line in kernels) for phase in ("fwd", "dkv"))


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("flags", ["--model.layers 2", pytest.param("", marks=pytest.mark.full_size, id="as shipped")])
def test_mistral_7b_lora_fits_one_h100(flags):
    sketch = sketch_of("mistral_7b_lora", "h100-1", flags, preset="mistral-7b-v0.3")
    step = compile_step(sketch.on_devices())
    assert "__cudnn$fmha" in step.as_text()
    assert_fits(sketch, step)


@pytest.mark.gpu_compiler
def test_the_command_searches_with_the_compiler():
    result = run_jaxlm("plan", "--config", "tiny", "--target", "h100-2", "--search", "--json", "--train.deterministic")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert (plan["fits"], plan["compiled"]) == (True, True)
    assert plan["collectives"]
    assert "train.deterministic needs cuBLAS" in result.stderr


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("name", "chips"), [("v5e-1", 1), ("v5e-256", 256), ("v6e-4", 4), ("v6e-128", 128), ("v5p-8", 4), ("v5p-1024", 512)]
)
def test_libtpu_knows_the_targets(name, chips):
    target = named_target(name)
    assert [device.device_kind for device in target.devices()] == [target.chip.device_kind] * chips
    assert target.count == chips
