"""A checkpoint's `model.block` is never exported, and is imported only if the user names it again."""

import shutil
import sys

import pytest

import jaxlm
from jaxlm import ModelConfig
from jaxlm.checkpoint.format import sealed, unsealed
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import BASE_FINGERPRINT, open_model
from tests.formats.support import refusal
from tests.formats.test_adapter_files import write_adapter
from tests.support import ROOT

BLOCK = "stored_block.Block"


@pytest.fixture(autouse=True)
def never_imported(tmp_path, monkeypatch):
    (tmp_path / "stored_block.py").write_text("from jaxlm.model.transformer import Block\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert sys.modules.pop("stored_block", None) is None


def run_with(folder, block, base=None):
    """A run whose checkpoint names `block`. With a `base`, it claims to be a LoRA run."""
    path = shutil.copytree(ROOT / "tests/fixtures/format-1/run", folder) / "checkpoints/4/about/manifest.json"
    manifest = unsealed(path.read_bytes())
    metadata = manifest["facts"]
    metadata["config"]["model"]["block"] = block
    if base:
        metadata["base"], metadata["config"]["lora"]["rank"], metadata["data"][BASE_FINGERPRINT] = str(base), 2, ""
    path.write_bytes(sealed(manifest))
    return folder


@pytest.fixture(params=["run", "LoRA run", "PEFT folder"])
def model(request, tmp_path):
    run = run_with(tmp_path / "run", BLOCK)
    if request.param == "LoRA run":
        return run_with(tmp_path / "lora", BLOCK, run)
    return run if request.param == "run" else write_adapter(tmp_path / "adapter", run)


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_export_refuses_it_whether_or_not_the_user_names_it(model, tmp_path, capsys, format):
    for flags in ([], ["--model.block", BLOCK]):
        said = refusal(capsys, "export", model, tmp_path / "out", "--format", format, *flags)
        assert f"as {format}: it uses a custom block (model.block={BLOCK})" in said
    assert not (tmp_path / "out").exists()


def test_opening_needs_the_user_to_name_it(model):
    for attempt in (lambda: open_model(str(model)), lambda: jaxlm.load(model, context_length=8)):
        with pytest.raises(InputError, match=f"--model.block {BLOCK}"):
            attempt()
    assert open_model(str(model), ModelConfig(block=BLOCK)).config.block == BLOCK


@pytest.mark.parametrize("named", [None, "other_block.Block"])
def test_a_base_cannot_bring_in_a_block_that_the_user_did_not_name(tmp_path, named):
    base = run_with(tmp_path / "base", BLOCK, run_with(tmp_path / "root", BLOCK))
    with pytest.raises(InputError, match=f"has model.block={BLOCK}, which .* was not trained with"):
        jaxlm.load(run_with(tmp_path / "lora", named, base), block=named)


def test_a_peft_adapter_cannot_sit_on_it(tmp_path):
    adapter = write_adapter(tmp_path / "adapter", run_with(tmp_path / "run", BLOCK))
    with pytest.raises(InputError, match=f"cannot be the base of the PEFT adapter .* lacks model.block={BLOCK}"):
        _ = open_model(str(adapter), ModelConfig(block=BLOCK)).adapter
