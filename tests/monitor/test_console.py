import io
import json
import sys

from etils import epath

from jaxlm.monitor.console import Progress
from jaxlm.monitor.records import Records


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_with_loss_speed_mfu_and_time_left(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Progress(0, 100, 1000, shown=True) as progress:
        progress.show({"step": 10, "loss": 2.5, "tokens_per_s": 1500.0, "mfu": 0.423})
    assert "step 10/100  loss 2.5000  1,500 tokens/s  MFU 42.3%  0:01:00 left" in terminal.getvalue()
    assert "━" in terminal.getvalue()


def test_metrics_are_strict_json(tmp_path):
    Records(epath.Path(tmp_path)).add_metrics({"step": 1, "loss": float("nan"), "grad_norm": float("inf")})
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "loss": None, "grad_norm": None}
