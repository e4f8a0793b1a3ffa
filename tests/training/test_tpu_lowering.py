"""The shipped step, lowered for TPUs with its Pallas kernels. That needs no libtpu. Nothing here is compiled or run."""

import dataclasses
import functools
import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxlm.training.step import lower_step
from tests.accelerators import candidate_of


def lowered_for_tpus(candidate, monkeypatch):
    """Pallas reads the generation from the abstract device, and JAX would lower for the devices at hand."""
    device = AbstractDevice(device_kind=candidate.device.device_kind, num_cores=1, platform="tpu")
    sizes, names = candidate.mesh.axis_sizes, candidate.mesh.axis_names
    mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names), abstract_device=device)
    lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    return lower_step(dataclasses.replace(candidate, mesh=mesh)).as_text()


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        pytest.param("llama_1b", "v5e-1", "", id="one v5e"),
        pytest.param(
            "llama_1b",
            "v5p-16",
            "--data.documents isolated --model.window 512 --mesh.data 2 --mesh.tensor 2",
            id="packed and windowed on every axis",
        ),
        pytest.param(
            "llama_1b",
            "v5p-8",
            "--model.block tests.model.test_attention_options.CappedWithSinks --mesh.tensor 2",
            id="a soft cap and sinks",
        ),
        pytest.param(
            "llama_1b",
            "v5e-8",
            "--data.documents isolated --mesh.context 4 --train.quantize int8 --train.offload activations optimizer",
            id="context, int8 and offload",
        ),
        pytest.param("llama_8b", "v6e-256", "", id="a v6e pod", marks=pytest.mark.smoke),
    ],
)
def test_the_step_holds_the_splash_kernels_forward_and_backward(name, target, flags, monkeypatch):
    candidate = candidate_of(name, target, f"--model.layers 2 {flags}")
    text = lowered_for_tpus(candidate, monkeypatch)
    assert f"mhlo.num_partitions = {candidate.target.count} " in text
    kernels = re.findall(r'@tpu_custom_call.*kernel_name = "splash_mha_(fwd|dkv|dq)_(segmented)?', text)
    assert set(kernels) == {
        (phase, "segmented" if candidate.execution.packed else "") for phase in ("fwd", "dkv", "dq")
    }


@pytest.mark.parametrize("flags", ["--mesh.expert 4 --mesh.tensor 2", pytest.param("", marks=pytest.mark.full_size)])
def test_a_step_with_experts_holds_the_megablox_kernels(flags, monkeypatch):
    text = lowered_for_tpus(candidate_of("qwen3_30b_a3b", "v5p-128", flags), monkeypatch)
    assert set(re.findall(r"call @(t?gmm)", text)) == {"gmm", "tgmm"}
    assert "ragged_dot" not in text
