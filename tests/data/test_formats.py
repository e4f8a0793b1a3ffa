"""Every format, as people save it, and what is said about a bad one."""

import bz2
import codecs
import functools
import gzip
import json
import lzma
import re
import subprocess
import sys

import pyarrow
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.data.record import RECORD_LIMIT
from jaxlm.data.sources import find_source
from jaxlm.errors import InputError
from tests.data.support import (
    batches,
    byte_ids,
    corpus_of,
    data_config,
    make_texts,
    stored_ids,
    write_csv,
    write_jsonl,
    write_megatron,
    write_parquet,
)
from tests.support import ROOT

TEXTS = make_texts()
ZSTD = functools.partial(pyarrow.compress, codec="zstd", asbytes=True)
COMPRESSORS = {".gz": gzip.compress, ".zst": ZSTD, ".bz2": bz2.compress, ".xz": lzma.compress}


def write_array(path, texts):
    path.write_text(json.dumps([{"text": text, "score": 0.5} for text in texts], indent=2) + "\n")
    return path


def write_folder(path, texts):
    path.mkdir()
    for number, text in enumerate(texts):
        (path / f"{number}.txt").write_text(text)
    return path


def write_mixed(path, texts):
    (path / "part 9").mkdir(parents=True)
    write_csv(path / "part 9/a.csv", texts[:10])
    write_parquet(path / "part 10.parquet", texts[10:45])
    write_jsonl(path / "part 100.jsonl", texts[45:])
    return path


def write_token_files(path, texts):
    path.mkdir()
    write_megatron(path / "2", byte_ids(texts[:25]))
    write_megatron(path / "10", byte_ids(texts[25:]), "<i4")
    return path


WRITERS = {
    "a.jsonl": write_jsonl,
    "content.ndjson": lambda path, texts: write_jsonl(path, texts, "content"),
    "lines.json": write_jsonl,
    "array.json": write_array,
    "a.csv": write_csv,
    "semicolons.csv": lambda path, texts: write_csv(path, texts, ";"),
    "a.tsv": lambda path, texts: write_csv(path, texts, "\t"),
    "a.parquet": write_parquet,
    "binary.parquet": lambda path, texts: write_parquet(path, [text.encode() for text in texts]),
    "texts": write_folder,
    "mixed": write_mixed,
    "megatron": lambda path, texts: write_megatron(path, byte_ids(texts)),
    "megatrons": write_token_files,
}


def written(folder, name, texts=TEXTS):
    stem, dot, extension = name.rpartition(".")
    if dot + extension not in COMPRESSORS:
        return WRITERS[name](folder / name, texts)
    (folder / name).write_bytes(COMPRESSORS[dot + extension](written(folder, stem, texts).read_bytes()))
    return folder / name


def documents(path, **options):
    return list(find_source(str(path), **options).documents())


@pytest.mark.parametrize("name", [*WRITERS, *(f"a.jsonl{c}" for c in COMPRESSORS), "array.json.zst", "a.csv.gz"])
def test_the_same_documents_give_the_same_batches_from_every_format(tmp_path, name, request):
    expected = corpus_of(write_jsonl(tmp_path / "reference.jsonl", TEXTS), holdout=0.1)
    request.getfixturevalue("small_parts")
    corpus = corpus_of(written(tmp_path, name), holdout=0.1)
    assert stored_ids(corpus) == byte_ids(TEXTS)
    assert batches(corpus) == batches(expected)
    assert corpus.fingerprint == expected.fingerprint


@pytest.mark.slow
def test_eval_and_prepare_take_a_run_and_any_format(tmp_path, capsys, command):
    run = str(tmp_path / "run")
    jaxlm.fit(data_config(written(tmp_path, "a.jsonl"), holdout=0.1, changes={"out_dir": run}))
    scores = set()
    for name in ("a.jsonl.zst", "mixed", "megatrons"):
        assert main(["eval", run, "--data", str(written(tmp_path, name)), "--json"]) == 0
        scores.add(capsys.readouterr().out)
    (score,) = scores
    assert json.loads(score)["tokens"] == len("".join(TEXTS).encode())
    # Token files need a tokenizer, which here can only come from the run.
    assert command("prepare", data_config(tmp_path / "megatrons", tokenizer=None, changes={"init_from": run}))[0] == 0


SAVED = {
    "byte-order mark": lambda content: codecs.BOM_UTF8 + content,
    "CRLF": lambda content: content.replace(b"\n", b"\r\n"),
    "blank lines": lambda content: b"\n \n" + content + b"\n\n \n",
    "no final newline": bytes.rstrip,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["a.jsonl", "lines.json", "array.json", "a.csv"])
def test_files_as_people_save_them(tmp_path, name, saved):
    path = tmp_path / f"Mes données [1] #2 {name.upper()}"
    path.write_bytes(SAVED[saved](written(tmp_path, name).read_bytes()))
    assert documents(path) == TEXTS


@pytest.mark.parametrize("saved", ["byte-order mark", "CRLF"])
@pytest.mark.parametrize("repeats", [1, 200_000])
def test_a_text_file_is_one_document_however_long(tmp_path, saved, repeats):
    text = "café\n\nthé\n" * repeats
    (tmp_path / "a.TXT.GZ").write_bytes(gzip.compress(SAVED[saved](text.encode())))
    assert documents(tmp_path / "a.TXT.GZ") == [text]


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**/*"])
def test_folders_and_globs_are_in_natural_order_without_strays(tmp_path, pattern, warnings):
    folder = write_folder(tmp_path / "données 1", TEXTS)
    for stray in (".DS_Store", "README", "ReadMe.md", "_SUCCESS", "._1.txt", ".cache/2.txt", "__MACOSX/3.txt"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_bytes(b"\xff stray")
    assert documents(f"{folder}{pattern}") == TEXTS
    assert not warnings.text


def test_files_of_no_known_format_are_reported_in_a_folder_and_read_by_a_glob(tmp_path, warnings):
    folder = write_folder(tmp_path / ".hidden", ["one"])
    (tmp_path / "elsewhere").write_text("two")
    (folder / "link.py").symlink_to(tmp_path / "elsewhere")
    assert documents(folder) == ["one"]
    assert "link.py" in warnings.text
    assert documents(folder / "*") == ["one", "two"]


def test_tab_separated_files_keep_commas_and_name_a_quote_that_never_closes(tmp_path):
    (tmp_path / "a.tsv").write_text("text\none, two\n")
    assert documents(tmp_path / "a.tsv") == ["one, two"]
    (tmp_path / "b.tsv").write_text('id\ttext\n1\t"Open quote\n2\tmiddle\n3\tlast\n')
    with pytest.raises(InputError, match=r"b\.tsv:2: .*quotation marks"):
        documents(tmp_path / "b.tsv")


def test_a_stray_quote_that_a_later_row_closes_does_not_merge_tab_separated_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Open quote\n2\tmiddle\n3\ta nail of 2"\n4\tlast\n')
    with pytest.raises(InputError, match=r"a\.tsv:2: a quotation mark joins the rows up to line 4"):
        documents(path)
    assert documents(path, skips_bad_rows=True) == ["last"]
    for texts in (["def f():\n\treturn 1"], ["two\nlines", "shows that this file quotes\n2\tso this is text"]):
        assert documents(write_csv(path, texts, "\t")) == texts


def test_the_text_field_can_be_named(tmp_path):
    assert documents(write_jsonl(tmp_path / "a.jsonl", TEXTS, "body"), text_field="body") == TEXTS
    assert documents(write_parquet(tmp_path / "a.parquet", ["other"], body=["this"]), text_field="body") == ["this"]
    (tmp_path / "a.csv").write_text("Id, Body\n1,this\n")
    assert documents(tmp_path / "a.csv", text_field="body") == ["this"]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("skips", [False, True])
def test_a_wrong_field_name_lists_those_found(tmp_path, name, skips):
    with pytest.raises(InputError, match=rf"{name}(:\d|, row 1): no field 'body'; found .*'text'.*data.text_field"):
        find_source(str(written(tmp_path, name)), "body", skips)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé".encode("latin-1"), "a.txt:2: the text is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "a.txt:1: the text is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt:1: the text is not UTF-8"),
        ("a.txt", b"a line\n" * 400_000 + b"\xff", "a.txt:400001: the text is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("latin-1"), "a.jsonl:2: the text is not UTF-8"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "a.jsonl:1: the text is not UTF-8"),
        ("a.json", '[{"text": "a"}, {"text": "é"}]'.encode("latin-1"), "a.json, row 2: the text is not UTF-8"),
        ("a.csv", "text\na\né".encode("latin-1"), "a.csv:3: the text is not UTF-8"),
        ("a.jsonl", b'\n{"text": "a"}\n{"text": "b', "a.jsonl:3: the line is not JSON"),
        ("a.jsonl", b'{"text": null}', "a.jsonl:1: the field 'text' holds null, not text"),
        ("a.jsonl", b"[1]", "a.jsonl:1: the row holds list, not text"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "a.json, row 3: the JSON is cut off"),
        ("a.csv", b'text\n"a\nb"\nc, d', "a.csv:4: 2 values for 1 columns"),
        ("a.csv", b'text\na\n"b\nc\n', "a.csv:3: the row is not CSV"),
        ("a.csv", b"text,text\na,b", "a.csv:1: two columns are called text"),
        ("a.jsonl", b'{"text": " "}\n\n', "a.jsonl is empty"),
        ("a.txt", b"", "a.txt is empty"),
        ("a.jsonl.gz", b'{"text": "a"}', "a.jsonl.gz: cannot read the file"),
        ("a.bin", b"ab", "a.idx is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        documents(tmp_path / name)


@pytest.mark.parametrize("name", [*(f"a.jsonl{c}" for c in COMPRESSORS), "array.json.gz", "a.parquet"])
def test_a_cut_off_archive_stops_even_where_bad_rows_are_skipped(tmp_path, name):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{name}: cannot read the file: it is cut off"):
        documents(path, skips_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "start", "end", "place"),
    [
        ("a.jsonl", b'{"text": "', b'"}\n{"text": "next"}', ":1"),
        ("a.json", b'[{"text": "', b'"}]', ", row 1"),
        ("a.csv", b"text\n", b"", ":2"),
    ],
)
def test_a_record_over_the_limit_is_refused(tmp_path, name, start, end, place):
    (tmp_path / name).write_bytes(start + b"a" * (RECORD_LIMIT + 1) + end)
    with pytest.raises(InputError, match=f"{name}{place}: the record is over the limit of 64 MiB"):
        find_source(str(tmp_path / name))
    if name == "a.jsonl":
        assert documents(tmp_path / name, skips_bad_rows=True) == ["next"]


def test_text_and_jsonl_need_none_of_the_other_formats_packages(tmp_path):
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys('pyarrow tensorflow_datasets gcsfs fsspec ijson backports'.split()))\n"
        "from jaxlm.cli import main\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    sources = [written(tmp_path, "a.jsonl.gz"), written(tmp_path, "texts")]

    def inspect(*sources):
        flags = ["inspect", "--config", "tiny", "--data.tokenizer", "bytes", "--data.train", *sources]
        return subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, capture_output=True, text=True)

    assert (result := inspect(*sources)).returncode == 0, result.stderr
    assert "needs a package that is missing: pyarrow" in inspect(written(tmp_path, "a.parquet")).stderr
