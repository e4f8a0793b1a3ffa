"""The benchmarks that need an accelerator, at a small size. No test here judges a speed."""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys

import psutil
import pytest

from jaxlm.config.changes import differences
from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.model.flops import FlopsPerToken
from tests.support import ROOT

pytestmark = pytest.mark.reference


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.exhaustive
def test_every_part_passes(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/accelerator_check.py", "--small", "--limit", "3000"]
    # Inductor would spend a minute on its C++.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    parts = json.loads((tmp_path / "accelerator_check.json").read_text())["parts"]
    assert done.returncode == 0, parts

    training, fp8, parity, resume, offload, experts, attention = (part["result"] for part in parts.values())
    assert resume["resumed"] == resume["unbroken"] == pytest.approx(offload["resumed"])
    assert resume["resumed"]["step"] == 4
    assert [check["kernel"] for check in parity["checks"]] == ["cross-entropy", "xla", "xla"]
    assert [check["kernel"] for check in experts["checks"]] == ["tile-loop", "tiles"]
    assert {line["kernel"] for line in attention["results"]} == {"xla", "sdpa"}
    assert (training["jaxlm"]["side"], training["peer"]["side"]) == ("jaxlm", "PyTorch")
    assert (fp8["quantize"], fp8["peer"]["setting"]) == ("fp8", "--train.quantize none")
    assert len(training["ratios"]) == len(fp8["ratios"]) == 3


def test_a_part_that_hangs_or_fails_costs_only_itself(script, tmp_path):
    check, out, pid = script("accelerator_check"), tmp_path / "results.json", tmp_path / "pid"
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    programs = {
        "hangs": f"from subprocess import *; p = Popen({sleep}); open({str(pid)!r}, 'w').write(str(p.pid)); p.wait()",
        "crashes": "raise MemoryError('no room')",
        "disagrees": "print('{\"error\": 3}'); raise SystemExit(1)",
        "works": f"import json; print('a banner'); print(json.dumps(json.load(open({str(out)!r}))['parts']))",
    }
    parts = [
        check.Part(name, 4 if name == "hangs" else 100, lambda *_, code=code: ["-c", code])
        for name, code in programs.items()
    ]
    assert not check.check(parts, 304, out)

    outcomes = json.loads(out.read_text())["parts"]
    assert [outcome["passed"] for outcome in outcomes.values()] == [False, False, False, True]
    assert "no answer" in outcomes["hangs"]["failure"]
    assert "MemoryError: no room" in outcomes["crashes"]["failure"]
    assert outcomes["disagrees"]["result"] == {"error": 3}
    assert list(outcomes["works"]["result"]) == ["hangs", "crashes", "disagrees"]  # saved as it went
    child = int(pid.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_result_is_saved_while_its_part_runs_and_kept_when_it_overruns(script, tmp_path):
    check, out = script("accelerator_check"), tmp_path / "results.json"
    code = f"""
import json, os, time
print(json.dumps({{"first": 1}}), flush=True)
while not os.path.exists({str(out)!r}):
    time.sleep(0.01)
print(json.dumps({{"saved": json.load(open({str(out)!r}))["parts"]["slow"]}}), flush=True)
time.sleep(600)
"""
    assert not check.check([check.Part("slow", 1, lambda *_: ["-c", code])], 5, out)
    outcome = json.loads(out.read_text())["parts"]["slow"]
    assert "no answer" in outcome["failure"]
    saved = outcome["result"]["saved"]
    assert (saved["passed"], saved["failure"], saved["result"]) == (False, "not finished", {"first": 1})


def test_a_part_may_overrun_its_share_but_not_the_whole(script, tmp_path):
    check, given = script("accelerator_check"), []
    part = check.Part("a", 1, lambda *seconds: given.append(seconds) or ["-c", "print({})"], overrun=1.5)
    assert check.check([part, part._replace(name="b")], 10_000, tmp_path / "results.json")
    assert given == [pytest.approx(seconds, rel=0.01) for seconds in [(5000, 7500), (10_000, 10_000)]]


def test_only_a_side_with_no_time_yet_goes_past_the_sweeps_limit(script):
    mfu, contender = script("mfu"), script("contenders").Contender
    works = [sys.executable, "-c", """while input(): print('{"seconds": 1, "peak_bytes": 1}', flush=True)"""]
    sides = [
        ("jaxlm", works),
        ("PyTorch", ["no-such-python"]),
        ("PyTorch", works),
        ("PyTorch", works),
        ("jaxlm", works),
    ]
    options = argparse.Namespace(pairs=1, steps=1, warmup=1, patience=600)
    so_far = list(mfu.races([[contender(side, "", command)] for side, command in sides], options, math.inf, 0))
    assert list(map(len, so_far)) == [1, 2, 3, 4, 5]
    assert [result["seconds"] for result in so_far[-1]] == [[1], [], [1], [], []]
    assert so_far[-1][-1]["failure"] == "no time was left"


@pytest.mark.parametrize(
    ("module", "needless"),
    [
        ("accelerator_check, attention", {"jax", "jaxlm", "numpy", "torch"}),
        ("accelerator_parts", {"flax", "grain", "optax", "orbax", "torch"}),
        ("mfu", {"grain", "orbax", "tokenizers", "torch", "transformers"}),
    ],
)
def test_a_script_imports_nothing_that_it_does_not_need(module, needless):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    assert not needless & set(subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True).split())


def test_the_ratio_is_of_the_fastest_settings_that_finish(script):
    mfu, contender = script("mfu"), script("contenders").Contender

    def answering(*seconds):  # the first is the warm-up
        code = f"import json\nfor s in {seconds}: input(); print(json.dumps(dict(seconds=s, peak_bytes=1)), flush=True)"
        return [sys.executable, "-c", f"{code}\nraise MemoryError"]

    group = [
        contender("jaxlm", "slow", answering(1, 4, 4, 4)),
        contender("jaxlm", "fast", answering(90, 2, 1, 2)),
        contender("PyTorch", "out of memory", answering(1, 1)),
        contender("PyTorch", "missing", ["no-such-python"]),
        contender("PyTorch", "fits", answering(90, 3, 3, 2)),
    ]
    options = argparse.Namespace(pairs=3, steps=1, warmup=1, patience=600)
    machine = {"devices": 1, "device": "cpu", "precision": "float32", "ceiling_flops": 5000, "peak_flops": 10_000}
    report = mfu.summarise(mfu.race(group, options, math.inf), machine, 1000, FlopsPerToken(masked=8, palm=10))
    assert (report["jaxlm"]["setting"], report["peer"]["setting"]) == ("fast", "fits")
    assert (report["ratios"], report["ratio"]) == ([1.5, 3, 1], 1.5)
    assert [report["jaxlm"][name] for name in ("tokens_per_s", "mfu", "mfu_palm")] == [500, 0.4, 0.5]
    assert "failed: MemoryError" in mfu.table(report)
    assert "failed: cannot start no-such-python" in mfu.table(report)
    assert mfu.race(group[:1], options, deadline=0)[0]["failure"] == "no time was left"


def test_the_sweep_changes_speed_and_not_the_run(script, monkeypatch):
    contenders, config = script("contenders"), load_config("llama_1b")
    settings = contenders.sweep(config, "gpu")
    swept = [load_config("llama_1b", setting.split()) for setting in settings if setting.startswith("--train.")]
    assert len({other.train for other in [config, *swept]}) == len(swept) + 1 > 5
    assert not any(differences(config, other) for other in swept)

    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=mine")
    commands = [each.command for each in contenders.ours([], settings, "runs") if "triton" in each.setting]
    assert [command[:2] for command in commands] == [
        ["env", "XLA_FLAGS=--xla_dump_to=mine --xla_gpu_enable_triton_gemm=true"]
    ]
    assert not any("triton" in setting for setting in contenders.sweep(config, "tpu"))


@pytest.mark.parametrize(
    ("platform", "flags", "sizes"),
    [
        ("gpu", "--train.micro_batch_size none", [8, 16, 4]),
        ("gpu", "--train.micro_batch_size none --data.seq_len 32768", [1, 2]),
        ("gpu", "--train.micro_batch_size 4", [8, 4, 16, 2]),
        ("cpu", "--train.micro_batch_size none --data.seq_len 256", [64, 32]),
    ],
)
def test_the_peer_tries_the_likeliest_micro_batch_first(script, platform, flags, sizes):
    config = load_config("llama_1b", ["--train.batch_size", "64", *flags.split()])
    peers = script("contenders").pytorch("python", override(config, {"model": config.model.resolved()}), platform)
    assert [json.loads(peer.command[-1])["micro_batch_size"] for peer in peers] == sizes
