"""Models from a stand-in for the Hub that is busy, or drops connections."""

import functools
import types

import huggingface_hub
import pytest

from jaxlm.data import model_folder
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import StorageError
from jaxlm.formats.saved_model import open_model
from tests.data.servers import _ModelHandler, serving_hub
from tests.formats.support import write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves some/model. `faults` are the next answers to the look-ups of each kind; `waits` are the pauses taken."""
    hub = types.SimpleNamespace(faults={"repo": [], "tree": []}, waits=[])

    class Handler(_ModelHandler):
        def do_GET(self):
            faults = hub.faults["tree" if "/tree/" in self.path else "repo"]
            if not faults:
                return super().do_GET()
            if (fault := faults.pop(0)) != "drop":
                self._send(fault, b"slow down", {"Retry-After": "7"} if fault == 429 else {})

    write_model(tmp_path / "model")
    (tmp_path / "model/added_tokens.json").write_text('{"<turn>": 257}')
    with serving_hub("some/model", tmp_path / "model", tmp_path / "home", Handler) as environment:
        where = {"endpoint": environment["HF_ENDPOINT"], "cache_dir": tmp_path / "home", "token": False}
        download = functools.partial(huggingface_hub.snapshot_download, **where)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(model_folder, "time", types.SimpleNamespace(sleep=hub.waits.append))
        yield hub


@pytest.mark.parametrize(("faults", "waits"), [({"repo": [429, 503]}, [7, 2]), ({"repo": ["drop"]}, [])])
def test_a_passing_fault_is_retried(hub, faults, waits):
    hub.faults |= faults
    assert open_tokenizer("some/model").vocab_size == 258
    assert hub.waits == waits


def test_a_lasting_fault_names_what_the_user_gave(hub):
    hub.faults["repo"] = [503] * 99
    with pytest.raises(StorageError, match="cannot download some/model@v2: the Hub keeps answering 503"):
        open_model("some/model@v2")


def test_what_is_cached_needs_no_hub(hub):
    first = open_model("some/model")
    expected = first.identity(), first.tokenizer.fingerprint
    hub.faults = {"repo": [429] * 99, "tree": [429] * 99}
    again = open_model("some/model")
    assert (again.identity(), again.tokenizer.fingerprint) == expected
    assert not hub.waits
