"""Every format, as people save it, and what is said about a bad one."""

import bz2
import codecs
import csv
import functools
import gzip
import io
import json
import lzma
import os
import re
import subprocess
import sys
import tarfile
import zipfile

import pyarrow
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.data.files import file_at
from jaxlm.data.readers import read_records
from jaxlm.data.records import RECORD_LIMIT, blocks_of
from jaxlm.data.sources import find_source
from jaxlm.errors import InputError
from tests.data.support import (
    batches,
    byte_ids,
    data_config,
    dataset_of,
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


def write_arrow(path, texts, open_writer=pyarrow.ipc.new_stream):
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    with open_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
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
    "a.arrow": write_arrow,
    "indexed.arrow": lambda path, texts: write_arrow(path, texts, pyarrow.ipc.new_file),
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
    expected = dataset_of(write_jsonl(tmp_path / "reference.jsonl", TEXTS), holdout=0.1)
    request.getfixturevalue("small_parts")
    dataset = dataset_of(written(tmp_path, name), holdout=0.1)
    assert stored_ids(dataset) == byte_ids(TEXTS)
    assert batches(dataset) == batches(expected)
    assert dataset.fingerprint == expected.fingerprint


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
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "a.json, row 3: the JSON is truncated"),
        ("a.csv", b'text\n"a\nb"\nc, d', "a.csv:4: 2 values for 1 columns"),
        ("a.csv", b'text\na\n"b\nc\n', "a.csv:3: the row is not CSV"),
        ("a.csv", b"text,text\na,b", "a.csv:1: two columns are named text"),
        ("a.jsonl", b'{"text": " "}\n\n', "a.jsonl is empty"),
        ("a.csv", b"id,text\n1,\n2,\n", "a.csv is empty: the text is blank in all 2 of its rows"),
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
    with pytest.raises(InputError, match=f"{name}: cannot read the file: it is truncated"):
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


JSONL = b'{"text": "one"}\n{"text": "two"}\n'
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def file_of(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def rows(path, fields=(), **options):
    return [record.row for record in read_records(file_at(str(path)), fields, **options)]


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "one")
    return buffer.getvalue()


def tarred(format):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["a.jl", "a.jsonl.00", "a.jsonl.01.gz", "a.jsonl.gz.2", "a.jsonl-00001-of-00002.gz"])
def test_other_names_of_json_lines(tmp_path, name):
    file_of(tmp_path, name, gzip.compress(JSONL) if "gz" in name else JSONL)
    assert documents(tmp_path / name) == documents(tmp_path) == ["one", "two"]


@pytest.mark.parametrize("name", ["a.dat", "wiki_00", "a.jsonl.bak", "a.txt"])
def test_a_name_that_says_no_format_is_not_taken_for_prose_unless_the_user_says_so(tmp_path, name):
    path = file_of(tmp_path, name, JSONL)
    with pytest.raises(InputError, match=rf"{name}.* set data\.format"):
        documents(path, skips_bad_rows=True)
    assert documents(path, format="jsonl") == documents(tmp_path, format="jsonl") == ["one", "two"]
    assert documents(path, format="text") == [JSONL.decode()]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_named_txt_is_not_taken_for_prose(tmp_path, indent):
    path = file_of(tmp_path, "a.txt", json.dumps([{"text": "one"}, {"text": "two"}], indent=indent))
    with pytest.raises(InputError, match=r"looks like JSON; set data\.format .* to json,"):
        documents(path)
    assert documents(path, format="json") == ["one", "two"]


@pytest.mark.parametrize("text", ["%PDF-1.7 is how such a file starts.\n", '{"Hello," she said}\n', "[1] A note.\n"])
def test_prose_may_start_like_another_format(tmp_path, text):
    assert documents(file_of(tmp_path, "a.txt", text)) == [text]


def test_julia_is_not_blamed_for_being_bad_json(tmp_path):
    path = file_of(tmp_path, "a.jl", "using Plots\n")
    with pytest.raises(InputError, match=r"if it is Julia, set data\.format .* to text"):
        documents(path)
    assert documents(path, format="text") == ["using Plots\n"]


def test_the_format_leaves_alone_the_files_whose_names_say_theirs(tmp_path):
    assert documents(file_of(tmp_path, "a.jsonl", JSONL), format="text") == ["one", "two"]
    assert documents(file_of(tmp_path, "b.py", "pass"), format="jsonl") == documents(tmp_path / "b.py") == ["pass"]
    assert documents(tmp_path, format="jsonl") == ["one", "two"]
    assert documents(tmp_path, format="text") == ["one", "two", "pass"]


@pytest.mark.parametrize("format", ["auto", "text"])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *((name, LFS_POINTER, "a Git LFS pointer") for name in ("a.txt", "a.csv", "a.jsonl.zst", "a.parquet", "a")),
        ("a.txt", b"/annex/objects/SHA256E-s12--ab.txt\n", "a git-annex pointer"),
        ("corpus.tar.gz", gzip.compress(tarred(tarfile.GNU_FORMAT)), "a tar archive; unpack it"),
        ("corpus.tgz", gzip.compress(tarred(tarfile.PAX_FORMAT)), "a tar archive"),
        ("corpus.txt", tarred(tarfile.USTAR_FORMAT), "a tar archive"),
        ("a.zip", zipped("a.jsonl"), "a zip archive; unpack it"),
        ("a.xlsx", zipped("[Content_Types].xml", "xl/workbook.xml"), "a spreadsheet; save it as CSV"),
        ("a.csv", zipped("[Content_Types].xml", "xl/workbook.xml"), "a spreadsheet"),
        ("a.docx", zipped("[Content_Types].xml", "word/document.xml"), "an office document"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an office document"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n", "a PDF; extract its text"),
        ("a.jsonl", gzip.compress(JSONL), "compressed with gzip; rename it to end in .gz"),
        ("a.jsonl.gz", ZSTD(JSONL), "compressed with Zstandard; rename it to end in .zst"),
        ("a.parquet.gzip", b"PAR1\x15\x04", "Parquet; rename it to end in .parquet"),
        ("a.jsonl.gz", b"<!DOCTYPE html>\n<html>", "a web page"),
        ("a.csv", b"```csv\ntext\none\n```\n", "in a Markdown code fence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else_is_named_for_what_it_is(tmp_path, name, content, cause, format):
    with pytest.raises(InputError, match=re.escape(f"{name} is {cause}")):
        documents(file_of(tmp_path, name, content), skips_bad_rows=True, format=format)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sep=,\nid,text\n1,one\n2,two\n"),
        ("a.csv", "\ufeffsep=|\r\nid|text\r\n1|one\r\n2|two\r\n"),
        ("a.csv", "Reviews\nid;Text\n1;one\n2;two\n"),
        ("a.csv", "Our reviews,\n,\nid,text\n1,one\n2,two\n"),
        ("a.csv", "Reviews, first quarter\nid,text\n1,one\n2,two\n"),
        ("a.csv", "# Exported: today, at noon\n# Rows,2\nid,text\n1,one\n2,two\n"),
        ("a.csv", "Our reviews\ntext\none\ntwo\n"),
        ("a.csv", "Training\nid,text\n1,one\n2,two\n"),
        ("a.csv", "Content,\nid,text\n1,one\n2,two\n"),
        ("a.tsv", "Our reviews\n\nid\ttext\n1\tone\n2\ttwo\n"),
        ("a.csv", 'id, text\n1, one\n2, "two"\n'),
        ("a.csv", "id,text\n1,one\nid,text\n2,two\n"),
        ("a.csv", '\ufeff"id","text"\n1,one\n\ufeff"id","text"\n2,two\n'),
        ("a.csv", "id,text\n1,one\nText,ID\ntwo,2\n"),
        ("a.csv", "text\none\ntext\ntwo\n"),
        ("a.csv", "type,text\ntext,one\ntext,two\n"),
        ("a.tsv", "id,text\n1,one\n2,two\n"),
        ("a.tsv", "size, in words, or lines\ttext\n1\tone\n2\ttwo\n"),
        ("a.tsv", '"id"\t"text"\n1\t"one"\n2\t"two"\n'),
        ("a.json", '[{"text": "one", "score": NaN}, {"text": "two", "score": -Infinity, "id": 1' + "0" * 30 + "}]"),
        ("a.json", '{\n  "text": "one"\n}\n{\n  "text": "two"\n}\n'),
        ("a.jsonl", '[\n  {"text": "one"},\n  {"text": "two"}\n]\n'),
    ],
)
def test_what_surrounds_the_rows_is_not_read_as_one(tmp_path, name, content):
    assert documents(file_of(tmp_path, name, content)) == ["one", "two"]
    assert [row["text"] for row in rows(tmp_path / name)] == ["one", "two"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said.', "next"],
        ['"Hello."', 'She said "hello".'],
        ['"Hello"', "plain", '"Yes, please"'],
        ['"Hello', "mid", 'bye"', '"Yes," he said.'],
        ["plain " * 20] * 10_000 + ['"Hello," she said.'],
    ],
    ids=range(5),
)
@pytest.mark.parametrize("heading", ["id\ttext", "text"])
def test_tab_separated_files_without_quoting_keep_their_quotation_marks(tmp_path, heading, texts):
    lines = texts if heading == "text" else [f"{number}\t{text}" for number, text in enumerate(texts)]
    assert documents(file_of(tmp_path, "a.tsv", "\n".join([heading, *lines]))) == texts


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (['"a, b"', "c"], ["a, b", "c"]),  # as Excel quotes
        (['"a"', '"b ""c"""'], ["a", 'b "c"']),
        (['"a"', '"b\nc"'], ["a", "b\nc"]),
        (['"a"', '"b\tc"'], ["a", "b\tc"]),
    ],
)
def test_a_value_that_needs_its_quotation_marks_shows_that_a_tsv_file_quotes(tmp_path, values, texts):
    assert documents(file_of(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{value}\n" for value in values))) == texts


def test_one_column_keeps_commas_that_its_writer_did_not_quote(tmp_path):
    texts = ["Hello, world", 'a "quoted"; value', "1,5"]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:  # as spreadsheets that use semicolons save it
        csv.writer(file, delimiter=";").writerows([text] for text in ["text", *texts])
    assert documents(path) == texts


def nested(levels):
    return '{"text": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hello\n\n2\tmid\n3\tbye"\n', "a.tsv:2: a quotation mark joins the rows up to line 5"),
        ("a.csv", "id,text\n1,one more\ntext,label\ntwo,good\n", "a.csv:3: the row looks like the header of another"),
        ("a.csv", "Our reviews\n\nid,text\n1,one\n2,a,b\n", "a.csv:5: 3 values for 2 columns"),
        ("a.csv", "Our reviews\ntype,body\ntext,one\n", "a.csv:3: no field 'text' or 'content'; found 'type', 'body'"),
        ("a.csv", 'id,body\n1,"a\nb,text,c\nd"\n', "a.csv:2: no field 'text' or 'content'; found 'id', 'body'"),
        ("a.json", '{"data": [{"text": "a"}]}', "If the rows are the list in 'data'"),
        ("a.json", json.dumps({"n": 1, "data": [{"text": "a"}]}, indent=2), "If the rows are the list in 'data'"),
        ("a.json", '{"data": [\n{"text": "a"}\n]}', "If the rows are the list in 'data'"),
        ("a.json", '{"a": {"text": "a"}, "b": {"text": "b"}}', "If each of these is a row"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "holds dict, not text; if it holds all the rows"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "a.json:2: there is more data after the JSON array"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},\n]', "a.json, row 3: the JSON is truncated or invalid on line 3"),
        ("a.json", '[{"text": "a", "id": ' + "1" * 5000 + "}]", "a.json, row 1: the JSON is truncated or invalid"),
        *(("a.json", f"[{nested(n)}]", "row 1: the JSON is nested more than 100 levels") for n in (101, 100_000)),
        *(("a.jsonl", nested(n), "a.jsonl:1: the JSON is nested more than 100 levels") for n in (101, 100_000)),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_read_as_meant_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        documents(file_of(tmp_path, name, content))


def test_json_may_be_nested_up_to_the_limit(tmp_path):
    assert documents(file_of(tmp_path, "a.json", f"[{nested(100)}]")) == ["a"]
    assert documents(file_of(tmp_path, "a.jsonl", nested(100))) == ["a"]


@pytest.mark.parametrize("block", [1, 7, 50])
def test_an_array_is_parsed_alike_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    values = [{"text": text} for text in TEXTS] + [-1.5e-10, 10**40, float("-inf"), None, [], "🙂" * 20]
    monkeypatch.setattr("jaxlm.data.text_readers.BLOCK", block)
    assert rows(file_of(tmp_path, "a.json", json.dumps(values, indent=1))) == values


@pytest.mark.parametrize("change", ["truncated", "replaced"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_a_file_that_changes_while_it_is_read_stops(tmp_path, name, change):
    line = {"a.txt": "one\n", "a.jsonl": '{"text": "one"}\n', "a.csv": "one\n"}[name].replace("one", "one " * 1000)
    path = file_of(tmp_path, name, ("text\n" if name == "a.csv" else "") + line * 1000)
    source = find_source(str(path), skips_bad_rows=True)

    def on_read(size):
        if change == "truncated":
            os.truncate(path, len(line) * 500)
        else:
            os.utime(file_of(tmp_path, "new", path.read_text().replace("one", "two")), (0, 0))
            os.replace(tmp_path / "new", path)

    with pytest.raises(InputError, match=f"{name} changed while it was read"):
        [list(blocks_of(row)) for row in source.rows(source.files, on_read)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_lines_are_fetched_in_large_blocks(tmp_path, name):
    path, sizes = written(tmp_path, name, ["word " * 200] * 2000), []
    assert len(rows(path, on_read=sizes.append)) == 2000
    assert sum(sizes) == path.stat().st_size
    assert len(sizes) < 12  # of 2 MB; in a bucket, each is a request


def test_no_fields_means_every_column(tmp_path):
    tables = [written(tmp_path, name, ["a"]) for name in ("a.csv", "a.tsv", "a.arrow")]
    for path in [*tables, write_parquet(tmp_path / "a.parquet", ["a"], id=[0])]:
        assert [set(row) for row in rows(path)] == [{"id", "text"}]


def test_a_column_in_another_case_is_not_dropped(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["a"], Input=["b"], other=["c"])
    assert rows(path, ["text", "input"]) == [{"text": "a", "Input": "b"}]


def test_an_arrow_stream_that_is_cut_off_between_batches_or_gives_a_false_size_stops(tmp_path):
    path = written(tmp_path, "a.arrow", ["a" * 1000])
    content = path.read_bytes()
    _, batch = pyarrow.ipc.MessageReader.open_stream(content)
    for damaged in (
        content[:-8],
        content.replace(batch.body.size.to_bytes(8, "little"), (2**60).to_bytes(8, "little")),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.arrow: cannot read the file: it is truncated"):
            documents(path)


@pytest.mark.reference
def test_files_that_datasets_saved(tmp_path):
    import datasets

    call = {"name": "f", "arguments": {"a": None}}
    messages = [{"role": "user", "content": [{"text": "q"}]}, {"role": "assistant", "content": "a", "calls": [call]}]
    given = [{"text": text, "messages": messages, "tags": {"kinds": [text, 1]}} for text in TEXTS]
    features = {"text": datasets.Value("string"), "messages": datasets.List(datasets.Json())}
    features = datasets.Features(features | {"tags": {"kinds": datasets.Json()}})
    dataset = datasets.Dataset.from_list(given, features)
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    dataset.to_parquet(tmp_path / "a.parquet")
    assert [row for path in sorted(tmp_path.glob("saved/*.arrow")) for row in rows(path)] == given
    assert rows(tmp_path / "a.parquet") == given


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.jl", JSONL, [JSONL.decode()]),
        ("a.jsonl.00", JSONL, [JSONL.decode()]),
        ("a.txt", LFS_POINTER, [LFS_POINTER.decode()]),
        ("a.csv", "id, text\n1, one\nid,text\n2,two\n", [" one", "text", "two"]),
        ("a.tsv", 'id\ttext\n1\t"Hello\n\n2\tmid\n3\tbye"\n', ["Hello\n\n2\tmid\n3\tbye"]),
        ("a.tsv", 'text\n"Hello."\nShe said "hello".\n', ["Hello.", 'She said "hello".']),
        ("a.json", r'[{"text": "cut \ud83d off"}]', ["cut ? off"]),
        ("a.json", '\ufeff[\r\n{"text": "one"},\r\n{"text": "two"}]', ["one", "two"]),
        ("a.jsonl", nested(200), ["a"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_version_1_gives_the_documents_that_its_runs_were_started_on(tmp_path, name, content, texts):
    assert documents(file_of(tmp_path, name, content), version=1) == texts


def test_version_1_names_the_row_where_a_json_array_is_cut_off(tmp_path):
    with pytest.raises(InputError, match=r"a\.json, row 2: the JSON is truncated or invalid"):
        documents(file_of(tmp_path, "a.json", '[{"text": "one"}, {"text": "tw'), version=1)


def test_version_1_stops_reading_a_json_array_at_a_row_over_the_limit(tmp_path):
    path = file_of(tmp_path, "a.json", '[{"text": "one"}, {"text": "' + "a" * (RECORD_LIMIT + 2**22))
    with pytest.raises(InputError, match=r"a\.json, row 2: the record is over the limit of 64 MiB"):
        documents(path, version=1)


def test_version_1_names_the_row_of_a_json_array_that_is_not_utf8(tmp_path):
    (path := tmp_path / "a.json").write_bytes(b'[{"text": "one"}, {"text": "caf\xe9 au lait"}]')
    with pytest.raises(InputError, match=r"a\.json, row 2: the text is not UTF-8"):
        documents(path, version=1)
