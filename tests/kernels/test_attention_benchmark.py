import importlib
import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.reference
@pytest.mark.exhaustive
def test_the_small_size_runs_on_a_cpu_and_agrees_with_pytorch():
    command = [sys.executable, ROOT / "benchmarks/attention.py", "--small", "--window", "200", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    lines = report["results"]
    assert [(line["case"]["packed"], line["kernel"]) for line in lines] == [
        (packed, kernel) for packed in (False, True) for kernel in ("sdpa", "xla")
    ]
    assert all(0 < line["error"] < 1e-5 for line in lines)


@pytest.fixture
def attention(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("attention")


def test_each_timing_is_reported_at_once_and_outlives_its_kernel(attention, monkeypatch):
    def run(python, kernel, job, limit):
        if kernel == "reference":
            yield {"device": "H100", "dtype": "bfloat16", "kernels": ["cudnn", "sdpa"]}
            return
        yield {"case": job["cases"][0], "forward_ms": 1, "backward_ms": 2, "error": 0}
        if kernel == "cudnn":
            raise attention.Failed("no answer")

    monkeypatch.setattr(attention, "run", run)
    seen = [(len(x["results"]), list(x["failures"])) for x in attention.reports([{"packed": False}], "python", 1)]
    assert seen == [(1, []), (1, ["cudnn"]), (2, ["cudnn"])]


def test_only_a_right_and_fastest_hopper_kernel_is_offered_to_auto(attention):
    def line(kernel, length, packed, time, right=True):
        case = {"rows": 1, "length": length, "heads": 8, "kv_heads": 2, "head_dim": 64, "window": 0, "packed": packed}
        return {"kernel": kernel, "case": case, "forward_ms": 1, "backward_ms": time - 1, "error": 0, "right": right}

    lines = [
        *(line("cudnn", 512, False, 6), line("pallas-hopper", 512, False, 4)),
        *(line("cudnn", 512, True, 2), line("pallas-hopper", 512, True, 3)),
        *(line("cudnn", 1024, False, 6), line("pallas-hopper", 1024, False, 2, right=False)),
        line("pallas-hopper", 2048, False, 2),
    ]
    report = attention.summarise({"device": "H100", "dtype": "bfloat16", "kernels": ["cudnn"]}, lines)
    assert report["hopper_is_fastest"] == [("H100", 512, 4, 64, 0, False)]
    assert [line["speed"] for line in report["results"]] == [1, 1.5, 3, 2, 1, 3, None]
    assert attention.table(report | {"failures": {}}).count("WRONG") == 1
