import contextlib
import errno
import io
import json
import logging
import os
import subprocess
import sys
from unittest.mock import Mock

from jaxlm.errors import InputError, StorageError
from jaxlm.monitor.console import Progress, duration, messages_shown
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


def test_a_terminal_that_hangs_up_does_not_end_the_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with messages_shown(), Progress(0, 100, 1000, shown=True) as progress:
        terminal.write = terminal.flush = Mock(side_effect=OSError(errno.EIO, "Input/output error"))
        progress.show({"step": 10, "val_loss": 2.5, "val_perplexity": 12.2})
    assert terminal.write.called


def test_a_closed_console_does_not_change_the_exit_code():
    code = "from jaxlm.monitor.console import say; print('buffered'); say('one'); say('two'); raise SystemExit(75)"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        environment = os.environ | {"PYTHONUNBUFFERED": ""}
        assert subprocess.call([sys.executable, "-c", code], stdout=closed, stderr=closed, env=environment) == 75


def test_escapes_in_messages_and_errors_are_spelled_out(capsys):
    name, shown = (
        "\x1b]0;a\x07\x1b[2J\x9b1m\r\u202e\udce9 é\t字\n",
        "\\x1b]0;a\\x07\\x1b[2J\\x9b1m\\r\\u202e\\udce9 é\t字\n",
    )
    with messages_shown():
        logging.getLogger("jaxlm.data").warning(name)
    assert capsys.readouterr().err == f"warning: {shown}\n"
    assert all(shown in str(error) for error in (InputError(name), InputError("a", name), StorageError(name)))


def test_logging_is_left_as_it_was_found(monkeypatch, caplog):
    def settings():
        return [(list(each.handlers), each.level, each.propagate) for each in (logger, logging.root)]

    logger = logging.getLogger("jaxlm")
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])
    caplog.set_level(logging.ERROR, "jaxlm")
    before = settings()
    with contextlib.suppress(KeyError), messages_shown(), messages_shown(False):
        logging.getLogger("jaxlm.data").info("hidden")
        raise KeyError
    assert settings() == before
    assert not logging.getLogger("jaxlm.data").isEnabledFor(logging.INFO)


def test_metrics_are_strict_json(tmp_path):
    Records(str(tmp_path)).add_metrics({"step": 1, "loss": float("nan"), "grad_norm": float("inf")})
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "loss": None, "grad_norm": None}


def test_a_budget_that_stands_for_no_end_has_a_time_left():
    assert duration(1e20) == "999999999 days, 0:00:00"
