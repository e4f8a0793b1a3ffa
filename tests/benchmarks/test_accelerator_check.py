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

from jaxlm.config.loading import load_config
from jaxlm.model.flops import FlopsPerToken
from jaxlm.training.identity import differences
from tests.support import ROOT

pytestmark = pytest.mark.reference


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_every_part_passes(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/accelerator_check.py", "--small", "--limit", "3000"]
    # Inductor would spend a minute on its C++.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    parts = json.loads((tmp_path / "accelerator_check.json").read_text())["parts"]
    assert done.returncode == 0, parts

    resume, parity, attention, training = (part["result"] for part in parts.values())
    assert resume["resumed"] == resume["unbroken"]
    assert resume["resumed"]["step"] == 4
    assert [check["kernel"] for check in parity["checks"]] == ["xla", "cross-entropy"]
    assert {line["kernel"] for line in attention["results"]} == {"xla", "sdpa"}
    assert (training["jaxlm"]["side"], training["peer"]["side"]) == ("jaxlm", "PyTorch")
    assert len(training["ratios"]) == 3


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
        check.Part(name, 4 if name == "hangs" else 100, lambda _, code=code: ["-c", code])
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


def test_the_sweep_changes_speed_and_not_the_run(script):
    config = load_config("llama_1b")
    swept = [load_config("llama_1b", setting.split()) for setting in script("contenders").sweep(config, "gpu")]
    assert len({other.train for other in [config, *swept]}) == len(swept) + 1 > 5
    assert not any(differences(config, other) for other in swept)
