"""A run chooses its micro-batch size and remat policy, says which, and keeps them."""

import json
import types
from pathlib import Path

import pytest

from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json
from jaxlm.errors import OutOfMemoryError
from jaxlm.plan.targets import named_target
from jaxlm.training import autofit as autofit_module
from jaxlm.training import setup
from jaxlm.training.autofit import autofit, context_sizes, memory_savings, peak_bytes
from jaxlm.training.estimates import Candidate, estimate_memory
from jaxlm.training.state import Program
from tests.accelerators import candidate_of
from tests.support import small_program
from tests.training.runs import assert_same_run, fit

GIB = 2**30


@pytest.fixture
def on_an_h100(monkeypatch):
    """Fits `llama_1b` with a stand-in compiler, which needs `excess` times what arithmetic expects."""
    target = named_target("h100-1")
    monkeypatch.setattr(autofit_module, "local_target", lambda: target)
    monkeypatch.setattr(Program, "device", target.chip)

    def choose(gibibytes, changes=None, saved=None, excess=1.0):
        def compile_step(program):
            choose.compiled.append(program.config.train)
            return types.SimpleNamespace(peak=int(excess * estimate_memory(Candidate.of(program, target)).peak))

        monkeypatch.setattr(autofit_module, "compile_step", compile_step)
        monkeypatch.setattr(autofit_module, "peak_bytes", lambda step: step.peak)
        shipped, choose.compiled = candidate_of("llama_1b", "h100-1"), []
        config = override(shipped.config, {"train.micro_batch_size": None, "train.remat": "auto"})
        config = override(config, {"train.scan_layers": None})
        metadata = saved and {"config": config_to_json(override(config, saved.pop("config"))), **saved}
        program, step = autofit(Program(override(config, changes or {}), shipped.mesh), gibibytes * GIB, metadata or {})
        assert step.peak <= gibibytes * GIB
        return program.config.train.micro_batch_size, program.config.train.remat, program.config.train.scan_layers

    return choose


def test_less_memory_gets_smaller_settings_and_each_takes_one_compile(on_an_h100):
    assert on_an_h100(59) == (8, "none", False)
    assert on_an_h100(32) == (2, "none", False)
    assert len(on_an_h100.compiled) == 1
    assert on_an_h100(22)[:2] == (1, "full")


def test_the_compiler_has_the_last_word(on_an_h100):
    assert on_an_h100(59, excess=1.7)[0] < 8
    assert len(on_an_h100.compiled) == 2
    assert on_an_h100(59, excess=1.48)[0] < 8  # it would fit, with 2% to spare


def test_explicit_values_are_honoured_or_refused(on_an_h100):
    assert on_an_h100(59, {"train.remat": "full", "train.scan_layers": True})[1:] == ("full", True)
    rows, remat, _ = on_an_h100(59, {"train.micro_batch_size": 32})
    assert (rows, remat) == (32, "qkv")
    with pytest.raises(OutOfMemoryError, match=r"It would fit, .* with: --train\.micro_batch_size 8$"):
        on_an_h100(59, {"train.micro_batch_size": 32, "train.remat": "none"})


@pytest.mark.parametrize(
    ("gibibytes", "changes", "advice"),
    [
        (15, {}, "--train.offload optimizer"),
        (9, {}, "--train.offload activations optimizer --train.precision bf16-true"),
        (2, {"lora.rank": 8}, "--train.offload activations optimizer --lora.quantize nf4"),
    ],
)
def test_offload_and_quantization_are_suggested_and_never_switched_on(on_an_h100, gibibytes, changes, advice):
    with pytest.raises(OutOfMemoryError, match=rf"It would fit, .* with: {advice}$"):
        on_an_h100(gibibytes, changes)


def test_long_rows_get_context_parallelism_before_anything_that_costs_more():
    flags = "--model.context_length 131072 --data.seq_len 131072 --train.batch_size 8"
    (changes, smaller), *_, (last, _) = memory_savings(candidate_of("llama_8b", "h100-8", flags))
    assert changes == {"mesh.data": 1, "mesh.fsdp": 1, "mesh.context": 8}
    assert (smaller.tokens_at_once, last["train.batch_size"]) == (16_384, 1)
    assert context_sizes(override(smaller.config, {"data.seq_len": 50_000}), 8) == [1, 2, 4]  # 8 gives odd chunks
    short = memory_savings(candidate_of("llama_8b", "h100-2", "--data.seq_len 2048 --train.batch_size 2"))
    assert next(short)[0] == {"train.offload": ("optimizer",)}  # splitting rows would add gradient accumulation


def test_earlier_settings_are_kept_while_they_fit_on_the_same_devices(on_an_h100):
    released = {"train.micro_batch_size": 4, "train.remat": "matmuls"}  # which recorded no devices, and scanned
    assert on_an_h100(59, saved={"config": released}) == (4, "matmuls", True)
    assert on_an_h100(59, {"train.remat": "none"}, saved={"config": released}) == (4, "none", True)
    assert on_an_h100(59, saved={"config": released, "devices": "1 x NVIDIA L4"}) == (8, "none", False)
    assert on_an_h100(25, saved={"config": released})[0] < 4


@pytest.mark.parametrize("saved", [None, {"train.micro_batch_size": 1, "train.remat": "full"}])
def test_when_nothing_fits_no_settings_are_compiled_twice(on_an_h100, saved):
    with pytest.raises(OutOfMemoryError, match="it still needs"):
        on_an_h100(22, saved=saved and {"config": saved}, excess=10)
    assert len(on_an_h100.compiled) == len(set(on_an_h100.compiled)) > 2


def test_processes_choose_for_the_one_with_least_and_share_a_hosts_cpus(monkeypatch):
    monkeypatch.setattr(autofit_module, "all_gather_object", lambda own: [["a", 90], ["a", 100], ["b", 60]])
    assert autofit_module._common_limit(small_program(), 90) == 45
    assert autofit_module._common_limit(candidate_of("llama_1b", "h100-1"), 90) == 60


def test_the_noise_scale_gets_two_micro_batches(config):
    assert setup.prepare_run(override(config, {"log.noise_scale": True})).program.micro_batches >= 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_that_was_short_of_memory_resumes_exactly_with_plenty(config, tmp_path, monkeypatch, capsys):
    roomy = setup.prepare_run(config)
    assert (roomy.program.micro_batch_size, roomy.program.config.train.remat) == (8, "none")
    with monkeypatch.context() as short:
        short.setattr(setup, "memory_limit", lambda devices: peak_bytes(roomy.train_step) * 2 // 3)
        fit(config, {"out_dir": str(tmp_path / "unbroken")})
        fit(config, {"train.stop_at": 3})
    chosen = json.loads(Path(config.out_dir, "config.json").read_text())["train"]
    flags = "--train.micro_batch_size {micro_batch_size} --train.remat {remat}".format(**chosen)
    assert chosen["micro_batch_size"] < 8
    assert f"Using {flags}: estimated to be the fastest that fit" in "".join(capsys.readouterr())
    fit(config)
    assert f"Using {flags}: as before" in "".join(capsys.readouterr())
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


def test_a_float32_run_on_a_t4_stays_float32(config, monkeypatch):
    fit(config, {"train.stop_at": 1})
    monkeypatch.setattr("jaxlm.training.state.default_precision", lambda device: "fp16-mixed")
    assert setup.prepare_run(config).program.precision == "float32"
    assert setup.precision_on(config, None) == "fp16-mixed"
