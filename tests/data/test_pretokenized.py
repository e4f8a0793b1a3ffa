"""The token files of Megatron-LM, llm.c and nanoGPT: where their documents end, and what is refused."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest

from jaxlm.data import pretokenized, store
from jaxlm.data.sources import find_source
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.errors import DamageError, InputError
from tests.data.support import EOS, batches, byte_ids, data_config, dataset_of, make_texts, stored_ids, write_megatron

DOCUMENTS = byte_ids(make_texts())
STREAM = np.concatenate(DOCUMENTS)
PACKED = [[1, 2, EOS, 3, 4, EOS, 5, 6, EOS]]
NO_EOD = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
GPT2, LLAMA3 = (20240520, 1, "<u2"), (20240801, 7, "<u4")


def llmc(ids, magic=GPT2[0], version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def first_row(source, **data):
    """Its segments, positions and weights, as digits."""
    row = next(iter(dataset_of(source, seq_len=8, **data).train.values()))[0]
    return " ".join("".join(str(int(x)) for x in array) for array in (row.segments, row.positions, row.weights))


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)


@pytest.mark.parametrize(
    ("sequences", "mode", "expected"),
    [
        (PACKED, "isolated", "11122233 01201201 11011011"),
        (PACKED, "joined_no_eod_loss", "11111111 01234567 11011011"),
        (PACKED, "joined", "11111111 01234567 11111111"),
        ([[1, 2], [EOS, 3], [4, EOS, 5, 6], [7]], "isolated", "11122233 01201201 11011011"),
        (NO_EOD, "joined_no_eod_loss", "11111111 01234567 11111111"),
        (NO_EOD, "isolated", "11122233 01201201 11011011"),
    ],
)
def test_megatron_documents_end_at_the_eod_id(tmp_path, warnings, sequences, mode, expected):
    assert first_row(write_megatron(tmp_path / "a", sequences), documents=mode) == expected
    assert ("--append-eod" in warnings.text) == (sequences is NO_EOD)


def test_an_old_run_has_the_rows_and_the_fingerprint_that_the_release_gave(tmp_path):
    packed, no_eod = write_megatron(tmp_path / "a", PACKED), write_megatron(tmp_path / "b", NO_EOD)
    assert first_row(packed, reader_version=1) == "11111111 01234567 11111111"
    assert first_row(no_eod, reader_version=1, documents="joined_no_eod_loss") == "11111111 01234567 11011011"
    assert dataset_of(packed, reader_version=1).fingerprint == "b5add0b2a524a0f89b8bd5b3825c1643"


@pytest.mark.parametrize("name", ["train.bin", "tokens.bin"])
def test_nanogpt_files_give_the_batches_of_their_documents(tmp_path, cache, warnings, name):
    STREAM.astype("<u2").tofile(tmp_path / name)
    dataset, indexed = (
        dataset_of(tmp_path / name),
        dataset_of(write_megatron(tmp_path / "a", DOCUMENTS), reader_version=1),
    )
    assert (batches(dataset), dataset.fingerprint) == (batches(indexed), indexed.fingerprint)
    assert ("has no .idx and no header" in warnings.text) == (name == "tokens.bin")
    assert not cache.exists()


def test_a_file_with_no_eos_is_one_document_with_a_warning(tmp_path, warnings):
    np.arange(9, 60, dtype="<u2").tofile(tmp_path / "train.bin")
    assert stored_ids(dataset_of(tmp_path / "train.bin")) == [list(range(9, 60))]
    assert "it is one long document, or data.tokenizer is not the one" in warnings.text


@pytest.mark.parametrize("kind", [GPT2, LLAMA3])
def test_llmc_documents_start_at_the_delimiter_and_run_on_into_the_next_shard(tmp_path, kind):
    for number, ids in enumerate([[EOS, 1], [2, EOS, 3, 4], [EOS, 5, 6]]):
        (tmp_path / f"web_train_{number:06}.bin").write_bytes(llmc(ids, *kind))
    assert stored_ids(dataset := dataset_of(tmp_path / "*.bin")) == [[EOS, 1, 2], [EOS, 3, 4], [EOS, 5, 6]]
    assert [table.targets for table in dataset.train.values()] == [8]
    assert first_row(tmp_path / "*.bin") == "11122233 01201201 11111111"
    assert first_row(tmp_path / "*.bin", documents="joined_no_eod_loss") == "11111111 01234567 01101101"


def test_llmc_files_for_llama_3_are_divided_at_bos(tmp_path, monkeypatch):
    monkeypatch.setattr(ByteTokenizer, "encode", lambda self, texts: [np.array([128_000])])
    (tmp_path / "a.bin").write_bytes(llmc([128_000, 70_000, EOS, 128_000, 3], *LLAMA3))
    opened = find_source(str(tmp_path / "a.bin")).open(128_256, ByteTokenizer())
    assert [ids.tolist() for ids in opened.ids_by_document()] == [[128_000, 70_000, EOS], [128_000, 3]]


def test_documents_are_counted_in_full_or_from_a_sample(tmp_path, command, monkeypatch):
    config = data_config(write_megatron(tmp_path / "a", [[1, 2, 3, EOS] * 1024]))
    assert command("prepare", config)[1].splitlines()[1].split()[1:4] == ["1,024", "4,096", "3,072"]
    monkeypatch.setattr(store, "_COUNTED_TOKENS", 8)
    assert command("prepare", config)[1].splitlines()[1].split()[1:4] == ["~1,024", "4,096", "~3,071"]


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", b"weights")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "web_text_document.bin",
            STREAM.astype("<u2").tobytes(),
            "document.idx is missing.*has the name of a Megatron file",
        ),
        ("train.bin", STREAM.astype("<i4").tobytes(), "train.idx is missing.*more than 16 bits"),
        ("train.bin", (STREAM * 1000).astype("<i8").tobytes(), "more than 16 bits"),
        ("train.bin", STREAM.astype("<u2").tobytes()[:-1], "not a sequence of 16-bit ids"),
        ("train.bin", STREAM.astype("<u2").tobytes() + bytes(4096), "ends in zeros"),
        ("train.bin", b"", "its 0 bytes"),
        ("train.bin", "café and 日本語\n".encode() * 10_000, "it holds text"),
        ("train.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("train.bin", gzip.compress(b"a"), "gzip"),
        ("train.bin", np.linspace(-1, 1, 1000, dtype="<f4").tobytes(), "has the id"),
        ("pytorch_model.bin", zipped(), "PyTorch's weights"),
        ("gpt2_124M.bin", llmc([1, 2], 20240326), "an llm.c model"),
        ("hellaswag.bin", llmc([1, 2], 20240522), "multiple-choice"),
        ("a.bin", llmc([1, 2], version=2), "header of version 2"),
        ("a.bin", llmc([1, 2])[:-2], "shorter than its header says"),
        ("a.bin", llmc([1, 2])[:10], "shorter than its header says"),
        ("a.bin", llmc([1, 2]) * 2, "longer than its header says"),
        ("a.bin", llmc([]), "is empty"),
        ("a.bin", llmc([1, 2**32 - 1], *LLAMA3), "has the id -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bin_with_no_index_is_not_misread(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path / name)


def test_an_index_that_is_a_dangling_link_is_not_taken_for_no_index(tmp_path):
    STREAM.astype("<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "train.idx").symlink_to("gone")
    with pytest.raises(InputError, match=r"train\.idx is a link to .*gone, which does not exist"):
        dataset_of(tmp_path / "train.bin")


def test_the_files_of_a_source_and_its_tokenizer_must_agree(tmp_path, monkeypatch):
    (tmp_path / "a.bin").write_bytes(llmc(STREAM))
    write_megatron(tmp_path / "b", DOCUMENTS)
    with pytest.raises(InputError, match=r"a\.idx is missing"):
        dataset_of(tmp_path / "*.bin")
    (tmp_path / "b.idx").unlink()
    with pytest.raises(InputError, match="different formats"):
        dataset_of(tmp_path / "*.bin")
    monkeypatch.setattr(tokenizer := ByteTokenizer(), "vocab_size", 128_256)
    with pytest.raises(InputError, match="16-bit ids, but the tokenizer has 128,256"):
        find_source(str(tmp_path / "b.bin")).open(128_256, tokenizer)


@pytest.mark.parametrize(
    ("at", "content", "message"),
    [
        (9, b"\2", "not a Megatron index of version 1"),
        (17, b"\6", "floats, not token ids"),
        (17, b"\x09", "dtype code 9"),
        (18, b"\xff" * 8, "is truncated"),
        (34, struct.pack("<i", 2), "sequence 1 does not follow"),  # a gap
        (34, struct.pack("<i", -3), "sequence 0 does not follow"),
        (46, struct.pack("<2q", 6, 0), "sequence 0 does not follow"),  # another order
        (102, b"\0\1\0", "multimodal: sequence 1 has the mode 1"),
        (102, b"\0" * 5, "5 bytes after its end"),
    ],
)
def test_what_an_index_says_is_honoured_or_refused(tmp_path, at, content, message):
    write_megatron(tmp_path / "a", [[1, 2, EOS]] * 3)
    overwrite(tmp_path / "a.idx", at, content)
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path / "a")


def test_check_reads_the_whole_index(tmp_path, command, monkeypatch):
    monkeypatch.setattr(pretokenized, "_CHECKED_SEQUENCES", 2)
    config = data_config(write_megatron(tmp_path / "a", [[1, EOS]] * 9, modes=b"\0\0\0\0\1\0\0\0\0"))
    assert command("prepare", config)[0] == 0
    code, output, _ = command("prepare", config, "--check")
    assert (code, "sequence 4 has the mode 1" in output) == (2, True)


@pytest.mark.parametrize("first", [-5, 4, 2**62])
def test_a_document_index_out_of_order_is_refused_where_it_is_used(tmp_path, first):
    with pytest.raises(DamageError, match="documents are out of order"):
        dataset_of(write_megatron(tmp_path / "a", [[1, 2]] * 5, document_index=[0, first, 2, 5]))


def test_a_64_bit_id_does_not_wrap_into_the_vocabulary(tmp_path):
    with pytest.raises(InputError, match="has the id"):
        dataset_of(write_megatron(tmp_path / "a", [[1, 2**32 + 5, EOS]], "<i8"))
