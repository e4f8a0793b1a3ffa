"""However a document is cut, its ids are those that the tokenizer's own library gives it whole."""

import argparse
import inspect
import io
import json
import random

import pytest
import sentencepiece
import tokenizers

from jaxlm.data import encoding
from jaxlm.data.records import LongText
from jaxlm.data.tokenizer import ByteTokenizer, open_tokenizer
from jaxlm.data.tokenizer_files import bos_post_processor, byte_spec
from jaxlm.errors import InputError
from tests.data.support import data_config, dataset_of, stored_ids, write_csv, write_jsonl

CODE = inspect.getsource(argparse)[:40_000]
AWKWARD = [
    "<|endoftext|>",
    "it's",
    "1234567",
    " ",
    " " * 300,
    "\n",
    "\n\n",
    "日本語。",
    "e\u0301",
    "=" * 99,
    "the",
    "a",
]
TEXTS = [CODE, "short", "".join(random.Random(0).choices(AWKWARD, k=1500)), "no_end_of_word" * 100]


def sentencepiece_model(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.splitlines()), model_writer=model, vocab_size=500, minloglevel=2, **settings
    )
    (folder / "a.model").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return folder / "a.model", lambda text: processor.encode(text, add_eos=True)


def byte_level_with_bos(folder):
    """GPT-2's kind, with merges inside words, inside runs of spaces, and of the ending of `it's`."""
    spec = byte_spec()
    merges = [("t", "h"), ("th", "e"), ("Ġ", "Ġ"), ("ĠĠ", "ĠĠ"), ("Ġ", "the"), ("'", "s"), ("Ċ", "Ċ"), ("=", "=")]
    spec["model"]["merges"] = merges
    spec["model"]["vocab"] |= {left + right: 257 + rank for rank, (left, right) in enumerate(merges)}
    spec["pre_tokenizer"] = spec["pre_tokenizer"] | {"use_regex": True, "add_prefix_space": True}
    spec["post_processor"] = bos_post_processor("<|endoftext|>", 256)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    assert library.encode("a").ids[0] == 256
    return folder / "tokenizer.json", lambda text: [*library.encode(text).ids, 256]


TOKENIZERS = {
    "SentencePiece BPE": lambda folder: sentencepiece_model(folder, model_type="bpe"),
    "merges across words": lambda folder: sentencepiece_model(
        folder,
        model_type="bpe",
        byte_fallback=True,
        remove_extra_whitespaces=False,
        split_by_whitespace=False,
        split_by_unicode_script=False,
    ),
    "tokenizer.json": byte_level_with_bos,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_ids_equal_the_library_s_with_bos_and_eos_once(tmp_path, kind, small_parts, monkeypatch):
    monkeypatch.setattr("jaxlm.data.text_readers.BLOCK", 1000)
    monkeypatch.setattr("jaxlm.data.cache.PART_SIZE", 20_000)
    path, reference = TOKENIZERS[kind](tmp_path)
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.txt").write_text(text)
    for source in (tmp_path / "*.txt", write_jsonl(tmp_path / "a.jsonl", TEXTS), write_csv(tmp_path / "a.csv", TEXTS)):
        dataset = dataset_of(source, tokenizer=str(path))
        assert stored_ids(dataset) == list(map(reference, TEXTS))
        assert dataset.tokenized[str(source)].stats.characters == sum(map(len, TEXTS))
    assert len(list(encoding.split_document(CODE, open_tokenizer(str(path))))) > 100


def test_a_document_streams(small_parts):
    blocks = iter(["some words " * 100] * 1000)
    assert len(next(encoding.split_document(LongText("a.txt", blocks), ByteTokenizer())).text) < 400
    assert len(list(blocks)) == 999


def test_text_that_cannot_be_cut_is_refused_before_it_fills_the_memory(small_parts, monkeypatch):
    monkeypatch.setattr(encoding, "RECORD_LIMIT", 5000)
    with pytest.raises(InputError, match="has no word boundary"):
        list(encoding.split_document(LongText("a.txt", iter(lambda: "ACGT" * 100, None)), ByteTokenizer()))


@pytest.mark.parametrize("flags", [(), ("--check",)])
def test_text_that_cannot_be_cut_is_named_by_its_file(tmp_path, command, monkeypatch, flags):
    monkeypatch.setattr(encoding, "RECORD_LIMIT", 2**20)
    (tmp_path / "genome.txt").write_text("ACGT" * 2**19)
    (tmp_path / "prose.txt").write_text("Some words.")
    code, output, messages = command("prepare", data_config(tmp_path / "*.txt"), *flags)
    assert code == 2
    assert "genome.txt: over 1 MiB of text has no word boundary" in output + messages


@pytest.mark.parametrize("kind", ["bytes", "merges across words", "tokenizer.json"])
@pytest.mark.parametrize("seq_len", [1, 7])
def test_the_rows_bytes_add_up_to_the_text_s_wherever_they_are_cut(tmp_path, kind, seq_len):
    texts = ["the café is 日本語 🙂🙂 it's", "a", "é the   argument parser"]
    name = kind if kind == "bytes" else str(TOKENIZERS[kind](tmp_path)[0])
    dataset = dataset_of(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=name, seq_len=seq_len)
    (table,) = dataset.train.values()
    added_spaces = len(texts) if kind == "tokenizer.json" else 0  # this one decodes the space that it puts first
    size = sum(table.text_bytes(row, dataset.tokenizer) for row in range(len(table)))
    assert size == len("".join(texts).encode()) + added_spaces
