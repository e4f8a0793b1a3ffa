import logging

import pytest

from jaxlm.cli import main
from jaxlm.data import cache as token_cache
from jaxlm.data import encoding
from tests.support import config_file


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of the test's own, empty cache."""
    monkeypatch.setattr("jaxlm.data.cache.default_cache_dir", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def one_device(use_devices):
    use_devices(1)


@pytest.fixture
def small_parts(monkeypatch):
    """Kilobytes of text are then divided as terabytes are."""
    monkeypatch.setattr(token_cache, "PART_SIZE", 1500)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 200)


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "jaxlm")
    return caplog


@pytest.fixture
def command(tmp_path, capsys):
    """Runs `jaxlm NAME` on a config in this process, for its exit code, output and messages."""

    def run(name, config, *flags):
        code = main([name, "--config", str(config_file(config, tmp_path / "config.py")), *map(str, flags)])
        return code, *capsys.readouterr()

    return run
