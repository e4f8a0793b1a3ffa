"""`jaxlm export` and `jaxlm.export`. test_parity.py and test_peft.py load what they write with the stock libraries."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from sentencepiece import SentencePieceProcessor

import jaxlm
from jaxlm.cli import main
from jaxlm.data.new_tokens import with_tokens
from jaxlm.errors import InputError
from jaxlm.formats import export
from jaxlm.formats.config_json import family_for
from jaxlm.formats.saved_model import open_model
from tests.formats.gguf_tokenizers import CHATML, awkward_texts, our_sentencepiece
from tests.formats.support import refusal, write_model
from tests.formats.test_adapter_files import write_adapter
from tests.support import ROOT, snapshot


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model")
    return tmp_path / "model"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_the_function_writes_what_the_command_does_and_returns_the_folder(folder, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path / "adapter", tmp_path / "moved away")
    flags = f"--format {format} --dtype bfloat16 --base model --model.context_length 64"
    assert main(["export", "adapter", "by command", *flags.split()]) == 0

    options = {"format": format, "dtype": "bfloat16", "context_length": 64}
    assert jaxlm.export("adapter", "out", base="model", **options) == tmp_path / "out"
    assert contents(tmp_path / "out") == contents(tmp_path / "by command")
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["model_max_length"] == 64
    with pytest.raises(InputError, match="overwrite=True"):
        jaxlm.export(Path("adapter"), Path("out"), base=folder, **options)
    assert jaxlm.export(Path("adapter"), Path("out"), base=folder, overwrite=True, **options) == tmp_path / "out"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "onnx"}, "format must be hf, peft, gguf or gguf-lora, not 'onnx'"),
        ({"format": "gguf"}, "writes one file, whose name must end in .gguf"),
        ({"dtype": "q8_0"}, "q8_0 needs --format gguf"),
        ({"push": "no-owner"}, "--push takes OWNER/NAME"),
        ({"push": "a/b/c"}, "--push takes OWNER/NAME"),
        ({"push": True}, "--push takes OWNER/NAME"),
        ({"dtype": "float16"}, "dtype must be the string float32 or bfloat16, not 'float16'"),
        ({"dtype": np.dtype("float32")}, "dtype must be the string"),
        ({"overwrite": "no"}, "overwrite must be True or False, not 'no'"),
        ({"model": None}, "model must be a string or a path, not None"),
        ({"out": 3}, "out must be a string or a path, not 3"),
        ({"base": False}, "base must be a string or a path, not False"),
        ({"out": "gs://bucket/model"}, "give a local folder"),
        ({"base": "other"}, "is not a LoRA adapter"),
        ({"format": "peft"}, "has no LoRA adapter"),
        ({"contxt_length": 64}, "did you mean context_length?"),
        ({"context_length": "long"}, "model.context_length must be"),
        ({"layers": 3}, "model.layers cannot be 3"),
    ],
)
def test_the_function_refuses_a_bad_value_by_name_and_writes_nothing(folder, tmp_path, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        jaxlm.export(**{"model": folder, "out": tmp_path / "new/out"} | arguments)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_function_refuses_a_job_of_several_processes(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(InputError, match="from a job of 2 processes"):
        jaxlm.export(folder, tmp_path / "out")


def test_the_function_says_that_it_needs_the_cpu_backend(folder, tmp_path, monkeypatch):
    def without_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    with pytest.raises(InputError, match="add cpu to JAX_PLATFORMS"):
        jaxlm.export(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_function_works_under_the_callers_mesh(folder, tmp_path):
    adapter, mesh = write_adapter(tmp_path / "adapter", folder), jax.make_mesh((8,), ("rows",))
    with jax.set_mesh(mesh):
        jaxlm.export(adapter, tmp_path / "under")
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
    assert contents(tmp_path / "under") == contents(jaxlm.export(adapter, tmp_path / "plain"))


def test_the_function_leaves_the_process_as_it_found_it(tmp_path):
    code = """
import logging, os, sys, jax, jaxlm
def state():
    logger = logging.getLogger("jaxlm")
    return dict(jax.config.values), dict(os.environ), os.getcwd(), sys.path[:], logger.handlers[:], logger.level
jax.devices()
jax.config.update("jax_platforms", None)  # unset, now that only the CPU has started
before = state()
jaxlm.export(*sys.argv[1:])
assert state() == before
"""
    command = [sys.executable, "-c", code, ROOT / "tests/fixtures/format-1/run", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert (tmp_path / "out/model.safetensors").exists()


def test_escapes_in_an_exports_name_or_flags_are_shown_as_text(folder, tmp_path, capsys):
    assert main(["export", str(folder), f"{tmp_path}/a\x1b[2J"]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/a\\x1b[2J\n"
    with pytest.raises(SystemExit):
        main(["export", str(folder), "a", "b\x1b[2J"])
    assert "b\\x1b[2J" in capsys.readouterr().err


def test_an_export_works_out_its_family_once(folder, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(export, "family_for", lambda model: calls.append(model) or family_for(model))
    jaxlm.export(folder, tmp_path / "out")
    assert len(calls) == 1


def test_export_never_overwrites_unasked_or_leaves_half_a_folder(folder, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    assert main(["export", str(folder), str(out), "--dtype", "bfloat16", "--model.context-length", "1024"]) == 0
    assert safetensors.numpy.load_file(out / "model.safetensors")["lm_head.weight"].dtype.name == "bfloat16"
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 1024
    before = snapshot(tmp_path)
    assert "--overwrite" in refusal(capsys, "export", folder, out)
    assert "holds model, which is not part of an export" in refusal(capsys, "export", folder, tmp_path, "--overwrite")

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(export, "write_weights", full_disk)
        assert [main(["export", str(folder), str(to), "--overwrite"]) for to in (out, tmp_path / "new")] == [5, 5]
    assert snapshot(tmp_path) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
    assert main(["export", str(folder), str(out), "--overwrite"]) == 0
    assert open_model(str(out)).identity() == open_model(str(folder)).identity()
    (out / "README.md").write_text("A model card")
    assert "README.md" in refusal(capsys, "export", folder, out, "--overwrite")


@pytest.mark.parametrize("new_tokens", [(), CHATML])
def test_llama_cpp_s_converter_gets_the_sentencepiece_model_and_its_flags(tmp_path, new_tokens):
    """With new tokens, only a `tokenizer.json` is left to make it from."""
    ours = with_tokens(our_sentencepiece(), new_tokens)
    write_model(tmp_path / "model", ours, vocab_size=704)
    settings = json.loads((tmp_path / "model/tokenizer_config.json").read_text())
    assert (settings["add_bos_token"], settings["add_prefix_space"]) == (False, False)
    theirs, texts = SentencePieceProcessor(str(tmp_path / "model/tokenizer.model")), awkward_texts(200)
    assert theirs.encode(texts) == [ids.tolist() for ids in ours.encode(texts)]
    assert (theirs.vocab_size(), theirs.eos_id()) == (ours.vocab_size, ours.eos_id)


@pytest.mark.parametrize(
    ("out", "format", "commands"),
    [
        ("a b", "hf", ['from_pretrained("a b")', "vllm serve 'a b'"]),
        ("a", "peft", ['AutoPeftModelForCausalLM.from_pretrained("a")', "--lora-modules tuned=a"]),
        ("a.gguf", "gguf", ["llama-completion -m a.gguf", "'FROM ./a.gguf' > Modelfile"]),
        ("a.gguf", "gguf-lora", ["-m BASE.gguf --lora a.gguf", "'ADAPTER ./a.gguf' > Modelfile"]),
    ],
)
def test_an_export_says_how_to_load_it(folder, tmp_path, monkeypatch, capsys, out, format, commands):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(write_adapter(tmp_path / "adapter", folder)), out, "--format", format]) == 0
    last_lines = capsys.readouterr().err.splitlines()[-2:]
    assert all(command in line for command, line in zip(commands, last_lines, strict=True))
