"""The GPUs that a run can be planned for. Compiled only: nothing here runs."""

import re

import pytest

from jaxlm import cli
from jaxlm.parallel.devices import peak_flops
from jaxlm.plan.targets import named_target
from jaxlm.training.autofit import compile_step
from jaxlm.training.estimates import CHIPS, estimate_time
from tests.accelerators import candidate_of

GPUS = [family for family, chip in CHIPS.items() if chip.platform == "gpu"]


def test_every_chip_is_in_the_help_and_has_a_peak(capsys):
    with pytest.raises(SystemExit):
        cli.main(["plan", "--help"])
    assert set(CHIPS) <= set(re.findall(r"\w+", capsys.readouterr().out))
    assert all(map(peak_flops, CHIPS.values()))


def test_gathers_hide_behind_the_matmuls_with_nvlink_and_not_without():
    flags = "--train.micro_batch_size 1 --train.remat matmuls"
    with_nvlink, without = (
        estimate_time(candidate_of("llama_1b", target, flags)) for target in ("a100-8", "rtx4090-8")
    )
    assert with_nvlink.fsdp < with_nvlink.products
    assert without.fsdp > without.products


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("family", GPUS)
def test_xla_knows_the_gpu(family):
    chip, devices = CHIPS[family], named_target(f"{family}-16").devices()
    described = [(device.device_kind, device.compute_capability) for device in devices]
    assert described == [(chip.device_kind, chip.compute_capability)] * 16


@pytest.mark.gpu_compiler
@pytest.mark.full_size
@pytest.mark.parametrize("family", GPUS)
def test_a_step_compiles_for_the_gpu(family):
    candidate = candidate_of("tiny", f"{family}-2", "--model.layers 1 --data.documents isolated --optim.name adamw")
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in compile_step(candidate.on_devices()).as_text()
