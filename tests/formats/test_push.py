"""`jaxlm export --push`: the Hub's own client against a stand-in on loopback, and the model card."""

import base64
import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import urlparse

import huggingface_hub
import pytest
from huggingface_hub import ModelCard

import jaxlm
from jaxlm.checkpoint.format import Checkpoint
from jaxlm.cli import main
from jaxlm.formats import export
from jaxlm.formats.model_card import model_card
from jaxlm.formats.saved_model import open_model
from tests.data.servers import _HubHandler, _serving
from tests.formats.support import refusal, write_model
from tests.formats.test_adapter_files import write_adapter
from tests.support import ROOT

RUN = ROOT / "tests/fixtures/format-1/run"


@dataclass
class Hub:
    """The tokens `write` and `read` belong to the user `me`."""

    repositories: dict = field(default_factory=dict)  # the files of each
    private: list = field(default_factory=list)
    blobs: dict = field(default_factory=dict)
    refuses_commits: bool = False


class Handler(_HubHandler):
    def __init__(self, hub, *arguments):
        self.hub = hub
        super().__init__("", None, *arguments)

    def do_GET(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        role = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.answer(path, body, role) if role in ("write", "read") or "/blobs/" in path else (401, {})
        self._send(status, json.dumps(answer).encode(), {"X-Error-Code": "RepoNotFound"} if status == 404 else {})

    do_POST = do_PUT = do_GET

    def answer(self, path, body, role):
        hub, host = self.hub, f"http://{self.headers['Host']}"
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            given = json.loads(body)
            if given["organization"] != "me":
                return 403, {}
            hub.repositories[name := f"me/{given['name']}"] = {".gitattributes": b""}
            hub.private += [name] if given.get("private") or given.get("visibility") == "private" else []
            return 200, {"url": f"{host}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{host}/blobs/"}}}
            return 200, {"objects": [each | upload for each in json.loads(body)["objects"]]}
        if path == "/blobs/":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/?(\w*)", path).groups()
        if (files := hub.repositories.get(name)) is None:
            return 404, {}
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": 0, "oid": "0"} for file in files]
        if action == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {file: "lfs" if file.endswith((".gguf", ".safetensors")) else "regular" for file in names}
            return 200, {"files": [{"path": x, "uploadMode": mode, "shouldIgnore": False} for x, mode in modes.items()]}
        if action == "commit":
            return (400, {}) if hub.refuses_commits else self.commit(files, body, f"{host}/{name}")
        return 200, {"id": name}

    def commit(self, files, body, url):
        for kind, file in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind != "header":
                is_large = kind == "lfsFile"
                files[file["path"]] = self.hub.blobs[file["oid"]] if is_large else base64.b64decode(file["content"])
        return 200, {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with _serving(functools.partial(Handler, hub := Hub())) as address:
        settings = {"ENDPOINT": f"http://{address}", "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "write")
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model")
    return tmp_path / "model"


def test_a_run_is_uploaded_to_a_private_repository_with_its_record(hub, tmp_path):
    out = jaxlm.export(RUN, tmp_path / "out", push="me/tiny")
    files = hub.repositories["me/tiny"]
    card = ModelCard(files.pop("README.md").decode())
    assert files == {".gitattributes": b""} | {file.name: file.read_bytes() for file in out.iterdir()}
    assert hub.private == ["me/tiny"]
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    for fact in ('from_pretrained("me/tiny")', "| `tokens` | `512` |", "| `optim.lr` | `0.05` |", "notes.jsonl"):
        assert fact in card.text


def test_only_overwrite_replaces_files_there_and_it_leaves_no_stale_shard(hub, folder, tmp_path, capsys):
    earlier = {"README.md": b"Mine", "model-00001-of-00002.safetensors": b"", "a.gguf": b"", "notes.txt": b"Notes"}
    earlier["chat_template.jinja"] = b"An older template"
    files = hub.repositories["me/model"] = dict(earlier)
    push = ["--push", "me/model"]
    assert "already holds model-00001" in refusal(capsys, "export", folder, tmp_path / "out", *push)
    assert "already holds a.gguf" in refusal(capsys, "export", folder, tmp_path / "a.gguf", "--format", "gguf", *push)
    assert main(["export", str(folder), str(tmp_path / "b.gguf"), "--format", "gguf", *push]) == 0
    assert files == earlier | {"b.gguf": (tmp_path / "b.gguf").read_bytes()}
    assert main(["export", str(folder), str(tmp_path / "out"), *push, "--overwrite"]) == 0
    assert earlier.keys() - files.keys() == {"model-00001-of-00002.safetensors", "chat_template.jinja"}
    assert b"exported by jaxlm" in files["README.md"]


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "me/model", "not logged in"),
        ("expired", "me/model", "does not accept your token"),
        ("read", "me/model", "can only read"),
        ("write", "others/model", "may not write there"),
    ],
)
def test_credentials_are_checked_before_any_weight_is_read(hub, folder, monkeypatch, capsys, token, name, message):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.delattr(export, "load_on_host")
    assert message in refusal(capsys, "export", folder, folder.parent / "out", "--push", name)
    assert (hub.repositories, list(folder.parent.iterdir())) == ({}, [folder])


def test_an_export_that_is_refused_creates_no_repository(hub, folder, tmp_path, capsys):
    adapter, push = write_adapter(tmp_path / "adapter", folder), ["--push", "me/model"]
    assert "--base OWNER/NAME" in refusal(capsys, "export", adapter, tmp_path / "out", "--format", "peft", *push)
    flags = ["--format", "gguf", "--model.window", "8"]
    assert "has no model.window" in refusal(capsys, "export", folder, tmp_path / "a.gguf", *flags, *push)
    assert not hub.repositories


def test_a_failed_upload_keeps_the_export(hub, folder, tmp_path, capsys):
    hub.refuses_commits = True
    assert main(["export", str(folder), str(tmp_path / "out"), "--push", "me/model"]) == 5
    assert f"hf upload me/model {tmp_path}/out" in capsys.readouterr().err
    assert open_model(str(tmp_path / "out")).identity() == open_model(str(folder)).identity()


def test_a_card_has_the_history_but_no_path_host_or_markup(monkeypatch):
    record = Checkpoint(f"{RUN}/checkpoints/4").metadata
    record["config"]["init_from"] = "secret/base/best"  # a folder, in the form of a Hub id
    record["config"]["data"]["train"] = ["gs://secret/secret/web.jsonl", "gs://secret", "hf://datasets/open/set/*.json"]
    record["rows"] = [{"step": 2, "loss": 3.0, "val_loss": 2.5}, {"step": 4, "loss": 2.0, "val_loss": None}]
    changes = {"data.valid": ["/home/secret/a.txt", ["https://secret/b.txt?key=secret"]], "optim.lr": [0.1, 0.05]}
    changes["optim.args"] = [{}, {"path": "/home/secret/c"}]
    record["history"] = [
        {"event": "branched", "step": 2, "parent": "/home/secret/first", "changes": changes},
        {"event": "changed", "step": 3, "changes": {"eval.prompt": [None, "`<b>|\n# [x](y)"]}},
    ]
    monkeypatch.setattr("jaxlm.formats.model_card.Checkpoint", lambda path: SimpleNamespace(metadata=record))
    card = model_card(open_model(str(RUN)), "gguf", "q8_0", "me/tiny", "tiny.gguf")
    assert "secret" not in card
    assert str(ROOT) not in card
    assert "It comes from `base`" in card
    for line in [
        '| `data.train` | `["web.jsonl", "...", "hf://datasets/open/set"]` |',
        "| `loss` | 2.0000 | 4 |",
        "| `val_loss` | 2.5000 | 2 |",
        "| 2 | branched | `first` |  |",
        "| 2 | `optim.lr` | `0.1` | `0.05` |",
        "| 3 | `eval.prompt` | `null` | `` `<b>\\|\\n# [x](y) `` |",
    ]:
        assert line in card.splitlines()


@pytest.mark.exhaustive
def test_a_card_has_the_score_that_its_checkpoint_got_after_it_was_saved(config, use_devices):
    use_devices(1)
    last = jaxlm.fit(config)
    card = model_card(open_model(config.out_dir), "hf", "float32", "me/tiny", "")
    assert f"| `val_loss` | {last['val_loss']:.4f} | 6 |" in card.splitlines()
