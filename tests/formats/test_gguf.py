"""What a GGUF export refuses, warns of and stores. test_llama_cpp.py runs the files."""

import re

import gguf
import numpy as np
import pytest

import jaxlm
from jaxlm import ModelConfig
from jaxlm.cli import main
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.data.tokenizer_files import bos_post_processor
from jaxlm.errors import InputError
from jaxlm.formats import saved_model
from jaxlm.formats.gguf_architectures import architecture_for
from jaxlm.formats.gguf_tokenizer import SPLITTERS, tokenizer_settings
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.saved_model import open_model
from tests.formats import gguf_tokenizers as made
from tests.formats.support import amend, refusal, write_model
from tests.support import ROOT, snapshot

RUN = ROOT / "tests/fixtures/format-1/run"
QWEN2 = next(splitter.patterns[0] for splitter in SPLITTERS if splitter.name == "qwen2")


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "mistral-7b-v0.1"}, "llama has no model.window; export with --model.context_length 4096"),
        ({"preset": "gpt-oss-20b"}, "--model.rope_truncate true"),
        ({"no_rope_interval": 2}, "smollm3 has only model.no_rope_interval=4, not 2"),
        ({"qk_norm": True, "attention_bias": "all"}, "qwen3 has only model.attention_bias=none, not all"),
        ({"qk_norm": True, "experts": 4, "dense_layers": 1}, "has only model.dense_layers=0"),
        ({"preset": "gemma3-27b", "layers": 6}, "has only model.attention_scale=0.08839 at this size"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        architecture_for(ModelConfig(vocab_size=264, context_length=8192, **settings).resolved())


def flagged(flag):
    return made.changed(ByteTokenizer(), added_tokens=lambda added: [token | {flag: True} for token in added])


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (lambda: made.byte_level(r"\w+|\W"), r"no pre-tokenizer with the pattern \w+|\W"),
        (lambda: made.byte_level(), "no pre-tokenizer with the pattern none"),
        (lambda: made.byte_level(QWEN2, ignore_merges=True, word="Hello"), "lacks ignore_merges=true"),
        (lambda: made.changed(ByteTokenizer(), normalizer={"type": "Lowercase"}), "normalizes text (Lowercase)"),
        (lambda: made.changed(ByteTokenizer(), pre_tokenizer=lambda x: x | {"add_prefix_space": True}), "ByteLevel"),
        (lambda: flagged("lstrip"), "<|endoftext|> the flag lstrip"),
        (lambda: flagged("rstrip"), "<|endoftext|> the flag rstrip"),
        (lambda: made.other_sentencepiece(model_type="unigram"), "not SentencePiece's usual BPE"),
        (lambda: made.other_sentencepiece(byte_fallback=False), "not SentencePiece's usual BPE"),
        (lambda: made.other_sentencepiece(remove_extra_whitespaces=True), "removes extra spaces"),
        (lambda: made.other_sentencepiece(remove_extra_whitespaces=True).as_json, "normalizes text (Replace"),
        (lambda: made.other_sentencepiece(user_defined_symbols=["Case"]), "user-defined symbol Case"),
        (lambda: made.metaspace("always"), "legacy=true"),
        (lambda: made.changed(made.our_sentencepiece(), model=lambda x: x | {"merges": x["merges"][1:]}), "no merge"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tokenizer, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tokenizer_settings(tokenizer(), 1000)


@pytest.mark.parametrize(
    ("tokenizer", "warning"),
    [
        (lambda: for_chat(made.our_sentencepiece(), "plain"), None),
        (lambda: made.byte_level(QWEN2, ignore_merges=True), None),
        (lambda: ByteTokenizer().as_json.with_generation_defaults({"eos_token_id": [1, 2, 65]}), "stop at ['A']"),
        (lambda: ByteTokenizer().as_json.with_generation_defaults({"stop_strings": "END"}), "stop at ['END']"),
    ],
)
def test_what_no_file_can_tell_llama_cpp_gets_a_warning(tokenizer, warning, caplog):
    tokenizer_settings(tokenizer(), 1000)
    assert warning in caplog.text if warning else not caplog.text


def test_a_tokenizer_that_differs_on_some_texts_needs_the_flag(tmp_path, caplog):
    tokenizer = made.changed(made.byte_level(QWEN2), normalizer={"type": "NFC"})
    write_model(tmp_path / "model", tokenizer, layers=1, vocab_size=tokenizer.vocab_size)
    with pytest.raises(InputError, match=r"give it text in NFC.*--inexact_tokenizer"):
        jaxlm.export(tmp_path / "model", tmp_path / "a.gguf", format="gguf")
    assert jaxlm.export(tmp_path / "model", tmp_path / "a.gguf", format="gguf", inexact_tokenizer=True).is_file()
    assert "give it text in NFC" in caplog.text


def test_a_bos_that_the_template_lacks_is_inexact(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}")
    tokenizer = made.changed(made.our_sentencepiece(), post_processor=bos_post_processor("<s>", 1))
    with pytest.raises(InputError, match="starts a chat with <s>"):
        tokenizer_settings(for_chat(tokenizer, str(template)), 700)


@pytest.mark.parametrize(
    ("dtype", "types", "tolerance"),
    [
        ("float32", "F32 F32 F32", 0),
        ("bfloat16", "BF16 BF16 BF16", 0.005),
        ("q8_0", "Q8_0 Q8_0 F16", 0.01),
        ("q4_0", "Q8_0 Q4_0 F16", 0.2),
    ],
)
def test_each_dtype_stores_matrices_in_it_and_norms_exactly(tmp_path, caplog, dtype, types, tolerance):
    weights = write_model(tmp_path / "model")
    file = jaxlm.export(tmp_path / "model", tmp_path / "a.gguf", format="gguf", dtype=dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    expected = {
        "output.weight": weights["head"],
        "blk.1.ffn_up.weight": weights["blocks.mlp.up.kernel"][1].T,
        "blk.1.ffn_down.weight": weights["blocks.mlp.down.kernel"][1].T,  # its rows have 48 values
    }
    assert [tensors[name].tensor_type.name for name in expected] == types.split()
    assert ("ffn_down.weight are float16" in caplog.text) == dtype.startswith("q")
    for name, values in expected.items():
        np.testing.assert_allclose(gguf.dequantize(tensors[name].data, tensors[name].tensor_type), values, 0, tolerance)
    np.testing.assert_array_equal(tensors["output_norm.weight"].data, weights["norm.scale"])


def test_weights_are_read_one_at_a_time_even_from_a_fused_tensor(tmp_path, monkeypatch):
    write_model(tmp_path / "model", window=512)
    write_model(fused := tmp_path / "fused", window=512, rope_fraction=0.5)  # a Phi-3, which is then a Mistral
    amend(fused / "config.json", partial_rotary_factor=1.0)
    read, counts = saved_model.read_weights, []
    monkeypatch.setattr(saved_model, "read_weights", lambda *given: counts.append(len(found := read(*given))) or found)
    files = [jaxlm.export(model, f"{model}.gguf", format="gguf") for model in (tmp_path / "model", fused)]
    assert set(counts) == {1}
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_file_is_never_replaced_unasked_or_left_half_written(folder, tmp_path, monkeypatch, capsys):
    out, notes, flags = tmp_path / "a.gguf", tmp_path / "notes.gguf", ["--format", "gguf", "--overwrite"]
    notes.write_text("My notes")
    jaxlm.export(folder, out, format="gguf")
    before = snapshot(tmp_path)
    assert "--overwrite" in refusal(capsys, "export", folder, out, *flags[:2])
    assert "is not a GGUF file" in refusal(capsys, "export", folder, notes, *flags)
    assert "--dtype q8_0" in refusal(capsys, "export", folder, out, *flags, "--quantize", "int8")
    assert "has no LoRA adapter" in refusal(capsys, "export", folder, out, "--format", "gguf-lora")

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_tensor_data", full_disk)
        assert main(["export", str(folder), str(out), *flags]) == 5
    assert snapshot(tmp_path) == before
    assert main(["export", str(folder), str(out), *flags, "--dtype", "bfloat16"]) == 0
    assert out.stat().st_size < len(before[out][0])


def adapter_with(tokenizer, base, folder, **tables):
    saved = open_model(str(base))
    shapes = {"blocks.mlp.up.lora_a": (2, 32, 4), "blocks.mlp.up.lora_b": (2, 4, 48), **tables}
    folder.mkdir()
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    write_adapter(folder, saved.family, saved.config, weights, 1.0, 0.0, saved.location)
    for name, content in tokenizer.files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_an_adapter_is_merged_one_weight_at_a_time(folder, tmp_path, monkeypatch, capsys, quantize):
    adapter = adapter_with(ByteTokenizer(), folder, tmp_path / "adapter")
    merged = jaxlm.export(adapter, tmp_path / "merged", quantize=quantize)
    whole = jaxlm.export(merged, tmp_path / "whole.gguf", format="gguf")
    read, counts = saved_model.read_weights, []
    monkeypatch.setattr(saved_model, "read_weights", lambda *given: counts.append(len(found := read(*given))) or found)
    write, read_before = gguf.GGUFWriter.write_tensor_data, []
    monkeypatch.setattr(
        gguf.GGUFWriter, "write_tensor_data", lambda *given: read_before.append(len(counts)) or write(*given)
    )
    capsys.readouterr()
    assert main(["export", str(adapter), str(tmp_path / "a.gguf"), "--format", "gguf", "--quantize", quantize]) == 0
    assert set(counts) == {1}
    assert set(read_before) == set(range(1, len(counts) + 1))
    assert capsys.readouterr().err.count("Merging the LoRA adapter") == 1
    ours, theirs = (gguf.GGUFReader(file).tensors for file in (tmp_path / "a.gguf", whole))
    assert [x.data.tobytes() for x in ours] == [x.data.tobytes() for x in theirs]


def test_an_adapter_is_merged_into_a_quantized_checkpoint(tmp_path):
    folder = jaxlm.export(RUN, tmp_path / "base")
    layers, width, mlp_width = (
        getattr(open_model(str(folder)).config, size) for size in ("layers", "width", "mlp_width")
    )
    shapes = {"blocks.mlp.up.lora_a": (layers, width, 4), "blocks.mlp.up.lora_b": (layers, 4, mlp_width)}
    adapter = adapter_with(ByteTokenizer(), folder, tmp_path / "adapter", **shapes)
    files = [
        jaxlm.export(adapter, tmp_path / f"{number}.gguf", format="gguf", base=base, quantize="int8")
        for number, base in enumerate([RUN, folder])
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_an_adapter_with_new_tokens_is_only_exported_merged(tmp_path, capsys):
    write_model(tmp_path / "base", vocab_size=257)
    tables, out = dict.fromkeys(("embedding", "head"), (259, 32)), tmp_path / "a.gguf"
    adapter = adapter_with(with_tokens(ByteTokenizer(), made.CHATML), tmp_path / "base", tmp_path / "adapter", **tables)
    message = refusal(capsys, "export", adapter, out, "--format", "gguf-lora")
    assert re.search("trained embedding, head in full.* use --format gguf,", message)
    tokens = gguf.GGUFReader(jaxlm.export(adapter, out, format="gguf")).fields["tokenizer.ggml.tokens"]
    assert tuple(tokens.contents()[-2:]) == made.CHATML
    assert main(["export", str(adapter), str(tmp_path / "peft"), "--format", "peft"]) == 0
    assert "peft MERGED && vllm serve MERGED" in capsys.readouterr().err


def test_a_separate_adapter_cannot_change_the_template_or_the_config(folder, tmp_path, capsys):
    adapter = adapter_with(for_chat(ByteTokenizer(), "plain"), folder, tmp_path / "adapter")
    command = ["export", str(adapter), str(tmp_path / "a.gguf"), "--format", "gguf-lora"]
    assert "a GGUF adapter cannot change it" in refusal(capsys, *command, "--model.rope_theta", "5")
    assert main(command) == 0
    assert "takes the chat template and the stop tokens from the base" in capsys.readouterr().err
