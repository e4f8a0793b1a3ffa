"""What an adapter's folder says is honoured or refused, and what it stops at survives every export."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy

from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.data.tokenizer_files import added_token
from jaxlm.errors import InputError
from jaxlm.formats.peft import KNOWN_FIELDS
from jaxlm.formats.saved_model import open_model
from jaxlm.training.starting_point import starting_point
from tests.data.test_tokenizer import trained, write
from tests.formats.support import amend, write_model
from tests.support import config_file, lora_config

TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
Q_PROJ = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"


def add_tokens(folder, *texts):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    amend(
        folder / "tokenizer.json",
        added_tokens=added + [added_token(x, 256 + n) for n, x in enumerate(texts, len(added))],
    )


def write_adapter(folder, base):
    """As PEFT saves one: on q_proj, with no tokenizer."""
    folder.mkdir()
    tensors = {
        Q_PROJ.format(n, m): np.ones(shape, "f") for n in (0, 1) for m, shape in [("A", (2, 32)), ("B", (32, 2))]
    }
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "target_modules": ["q_proj"]}
    write(folder, adapter_config=settings)
    return folder


@pytest.fixture
def base(tmp_path):
    write_model(tmp_path / "base")
    add_tokens(tmp_path / "base", "<end>", "<tool>")
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path, base):
    return write_adapter(tmp_path / "adapter", base)


def export(model, out, *flags):
    assert main(["export", str(model), str(out), *map(str, flags)]) == 0
    return out


def test_stop_tokens_of_the_adapter_and_of_its_base_survive_every_export(base, adapter, tmp_path):
    amend(base / "generation_config.json", eos_token_id=[256, 258], stop_strings="STOP")
    shutil.copy(base / "tokenizer.json", adapter)
    write(adapter, generation_config={"eos_token_id": 257})
    again = export(adapter, tmp_path / "again", "--format", "peft")
    amend(base / "generation_config.json", eos_token_id=256, stop_strings=None)
    for folder in (again, export(again, tmp_path / "merged")):
        tokenizer = open_model(str(folder)).tokenizer
        assert (tokenizer.stop_ids, tokenizer.stop_texts) == ((256, 257, 258), ("STOP",))
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [256, 257, 258]


def test_an_adapter_with_only_a_template_stops_at_the_end_of_its_turn(adapter):
    assert open_model(str(adapter)).tokenizer.stop_ids == (256,)
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    write(adapter, added_tokens={"<new>": 259})
    tokenizer = open_model(str(adapter)).tokenizer
    assert (tokenizer.chat_template, tokenizer.stop_ids) == (TEMPLATE, (256, 257))
    assert tokenizer.encode(["<new>"])[0].tolist() == [259]


def test_an_adapters_own_sentencepiece_model_is_used_even_if_the_base_has_no_tokenizer(tmp_path):
    write_model(tmp_path / "base", vocab_size=600)
    (tmp_path / "base/tokenizer.json").unlink()
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "base")
    (adapter / "tokenizer.model").write_bytes(trained("llama"))
    assert open_model(str(adapter)).tokenizer.stop_ids == (2, 256)


def test_an_unused_token_beyond_the_table_is_plain_text_and_a_used_one_is_refused(base):
    add_tokens(base, *(f"<pad{n}>" for n in range(259, 265)))
    tokenizer = open_model(str(base)).tokenizer
    assert tokenizer.encode(["<pad263><pad264>"])[0].tolist() == [263, *b"<pad264>"]
    amend(base / "tokenizer_config.json", chat_template="<pad264>")
    with pytest.raises(InputError, match="265 tokens, more than the 264 rows"):
        _ = open_model(str(base)).tokenizer


@pytest.mark.parametrize("gone", [[(1, "A"), (1, "B")], [(0, "B")]])
def test_missing_tensors_are_named(adapter, gone):
    tensors = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    names = [Q_PROJ.format(*place) for place in gone]
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if k not in names}, adapter / "adapter_model.safetensors"
    )
    with pytest.raises(InputError, match="missing: " + ", ".join(x.removeprefix("base_model.model.") for x in names)):
        open_model(str(adapter)).check_weights()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": None}, "missing: model.layers.0.self_attn.v_proj.lora_A"),
        ({"target_modules": "all-linear"}, "and 20 more"),
        ({"target_modules": r".*\.0\..*q_proj"}, "not in target_modules: model.layers.1."),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head in target_modules is not supported"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"exclude_modules": ["0.self_attn.q_proj"]}, "not in target_modules: model.layers.0."),
        ({"layers_to_transform": 0}, "not in target_modules: model.layers.1."),
        ({"modules_to_save": ["norm"]}, "missing: model.norm.weight"),
        ({"r": 4}, "wrong rank: model.layers.0."),
        ({"rank_pattern": {"1.self_attn.q_proj": 4}}, "wrong rank: model.layers.1."),
        ({"alpha_pattern": {"q_proj": "8"}}, "alpha_pattern cannot be"),
        ({"lora_alpha": float("nan")}, "lora_alpha cannot be nan"),
        ({"rank_pattern": {"(?i)Q_PROJ": 4}}, "not a regular expression"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"monteclora_config": {"num_samples": 8}}, "monteclora_config={'num_samples': 8} is not supported"),
    ],
)
def test_an_adapter_config_is_held_against_the_tensors(adapter, changes, message):
    amend(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=re.escape(message)):
        open_model(str(adapter)).check_weights()


@pytest.mark.reference
def test_every_field_of_peft_is_known():
    import peft

    assert peft.LoraConfig().to_dict().keys() <= KNOWN_FIELDS


def test_an_unknown_field_is_named(adapter, tmp_path, capsys):
    amend(adapter / "adapter_config.json", use_newlora=True, revision="main")
    export(adapter, tmp_path / "merged")
    assert "does not know: use_newlora" in capsys.readouterr().err


def test_the_fix_for_a_base_that_cannot_be_opened_works_for_each_command(
    base, tmp_path, text_file, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    amend(shutil.copytree(base, tmp_path / "gptq") / "config.json", quantization_config={"quant_method": "gptq"})
    adapter = write_adapter(tmp_path / "my adapter", tmp_path / "gptq")
    assert main(["export", str(adapter), "out"]) == 2
    assert "Name the base with --base" in capsys.readouterr().err

    inspect = ["inspect", "--config", str(config_file(lora_config(tmp_path, text_file), tmp_path / "c.py"))]
    assert main([*inspect, "--init_from", str(adapter)]) == 2
    command = re.search("`jaxlm (.*?)`", capsys.readouterr().err)[1]
    assert main(shlex.split(command.replace("MODEL", "base"))) == 0
    assert main([*inspect, "--init_from", "merged"]) == 0


def test_adapters_that_are_each_others_base_are_refused(tmp_path):
    write_adapter(tmp_path / "a", write_adapter(tmp_path / "b", tmp_path / "a"))
    with pytest.raises(InputError, match="is its own base"):
        open_model(str(tmp_path / "a"))


def test_a_run_of_version_1_keeps_the_tokenizer_and_the_adapter_that_it_started_on(adapter, tmp_path, text_file):
    write(adapter, added_tokens={"<new>": 259})
    amend(adapter / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    config = lora_config(tmp_path, text_file, {"init_from": str(adapter)})
    assert starting_point(config).tokenizer.vocab_size == 260
    old = starting_point(override(config, {"data.reader_version": 1}))
    old.base.check_weights()
    assert old.tokenizer.vocab_size == 259


@pytest.mark.parametrize(
    "name", ["proj [old]", "a*b?c#d", "{x}@v1,%20.json", "é" * 127, os.fsdecode(b"caf\xe9")], ids=range(5)
)
def test_paths_are_never_patterns(base, adapter, tmp_path, name):
    (adapter / "additional_chat_templates").mkdir()
    (adapter / "additional_chat_templates/tool_use.jinja").write_text("tools")
    odd = tmp_path / name
    odd_base, odd_adapter = export(base, odd / name), shutil.copytree(adapter, odd / "in" / name)
    again = export(odd_adapter, odd / "out" / name, "--format", "peft", "--base", odd_base)
    shutil.rmtree(base)
    merged = export(again, odd / "merged" / name)
    assert open_model(str(again)).base.location == str(odd_base)
    assert open_tokenizer(str(merged)).chat_templates == {"tool_use": "tools"}


def test_an_export_to_a_bucket_is_not_taken_for_a_local_folder(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(base), "gs://bucket/model"]) == 2
    assert "give a local folder" in capsys.readouterr().err
