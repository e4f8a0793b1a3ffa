"""Token files against plain arrays, on seeded random documents."""

import itertools
import struct
import tracemalloc

import numpy as np
import pytest

import jaxlm
from jaxlm.data import store as token_store
from jaxlm.data.sources import find_source
from jaxlm.data.store import TokenFile, TokenSpan, TokenStore, combine_hashes, write_token_file
from jaxlm.errors import InputError, StorageError
from tests.data.support import EOS, byte_ids, data_config, dataset_of, make_texts, stored_ids, write_megatron

DOCUMENTS = byte_ids(make_texts())


def random_documents(random, vocab_size):
    """Lengths are very unequal, and half of the time sorted, which is the worst case for interpolation."""
    lengths = 1 + (random.pareto(0.8, random.integers(1, 300)) * 3).clip(max=3000).astype(int)
    lengths = np.sort(lengths) if random.random() < 0.5 else lengths
    return [random.integers(0, vocab_size, length, np.int32) for length in lengths]


def flattened(documents):
    return TokenSpan(np.concatenate(documents), np.concatenate([np.arange(len(d)) == len(d) - 1 for d in documents]))


def in_random_pieces(random, whole, count):
    cuts = np.unique([0, *random.integers(0, len(whole.ids), count), len(whole.ids)])
    return list(itertools.starmap(whole.slice, itertools.pairwise(cuts)))


def write_store(folder, random, whole, vocab_size, as_blocks=False):
    """In files and batches that end anywhere, also inside documents. Returns the store and its hash."""
    files, hashes = [], []
    for number, part in enumerate(in_random_pieces(random, whole, 3)):
        at = str(folder / str(number))
        layout, digest = write_token_file(at, in_random_pieces(random, part, 4), vocab_size, as_blocks)
        tokens, sums = (f"{at}.blocks", None) if as_blocks else (f"{at}.bin", f"{at}.sum")
        files.append(TokenFile(tokens, f"{at}.idx", layout, sums))
        hashes.append((layout.tokens, digest))
    return TokenStore(files, vocab_size), combine_hashes(hashes)


def assert_holds(store, documents, random):
    whole = flattened(documents)
    assert (len(store), store.documents) == (len(whole.ids), len(documents))
    assert [ids.tolist() for ids in store.ids_by_document()] == [ids.tolist() for ids in documents]
    for start in random.integers(0, len(store), 30).tolist():
        stop = min(start + int(random.integers(1, 700)), len(store))
        np.testing.assert_equal(tuple(store.read(start, stop)), tuple(whole.slice(start, stop)))
        assert store.documents_ended(start) == whole.is_end[:start].sum()


@pytest.mark.parametrize("seed", range(20))
def test_any_range_reads_back_as_written(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(token_store, "_WINDOW", 8)
    random, vocab_size = np.random.default_rng(seed), (257, 65_536, 65_537, 128_256)[seed % 4]
    documents = [*random_documents(random, vocab_size), np.array([vocab_size - 1], np.int32)]
    store, digest = write_store(tmp_path, random, flattened(documents), vocab_size, as_blocks=seed % 3 == 0)
    assert_holds(store, documents, random)
    assert (
        digest == store.sampled_hash() == write_store(tmp_path / "again", random, flattened(documents), vocab_size)[1]
    )


@pytest.mark.parametrize("seed", range(10))
def test_megatron_files_with_documents_of_several_sentences(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(token_store, "_WINDOW", 8)
    random, dtype = np.random.default_rng(seed), ("u1", "<i2", "<i4", "<i8", "<u2")[seed % 5]
    sentences = random_documents(random, 256)
    firsts = np.unique([0, *random.integers(0, len(sentences), 50), len(sentences)])
    write_megatron(tmp_path / "a", sentences, dtype, firsts, modes=bytes(len(sentences)))
    documents = [np.concatenate(sentences[first:last]) for first, last in itertools.pairwise(firsts)]
    assert_holds(find_source(str(tmp_path / "a")).open(256), documents, random)


def test_the_cache_writes_what_megatron_would(tmp_path):
    write_token_file(str(tmp_path / "ours"), [flattened([np.array(ids, np.int32) for ids in DOCUMENTS])], 257)
    write_megatron(tmp_path / "theirs", DOCUMENTS)
    for extension in ("bin", "idx"):
        assert (tmp_path / f"ours.{extension}").read_bytes() == (tmp_path / f"theirs.{extension}").read_bytes()


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx", "*.bin", ""])
@pytest.mark.parametrize("stale_index", [[0], [0, 1, 2]])
def test_a_pair_is_found_by_any_of_its_names_and_read_in_place(tmp_path, name, stale_index, cache):
    write_megatron(tmp_path / "a", DOCUMENTS, document_index=stale_index)
    assert stored_ids(dataset_of(tmp_path / name)) == DOCUMENTS
    assert not cache.exists()


def test_a_pair_trains(tmp_path):
    changes = {"out_dir": str(tmp_path / "run"), "optim.lr": 1e-2}
    assert (
        jaxlm.fit(data_config(write_megatron(tmp_path / "a", DOCUMENTS), holdout=0.1, changes=changes))["val_loss"] < 5
    )


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("a.bin", lambda content: content[:-2], "a.bin is shorter than its index"),
        ("a.bin", lambda content: content * 2, "a.bin is longer than its index"),
        ("a.bin", lambda content: b"\x01\x01" + content[2:], "a.bin has the id 257, but the tokenizer has only 257"),
        ("a.idx", lambda content: content[:-9], "a.idx is truncated"),
        ("a.idx", lambda content: b"TNTIDX" + content[6:], "a.idx is not a Megatron index"),
        ("a.idx", lambda content: b"", "a.idx is not a Megatron index"),
    ],
)
def test_a_bad_pair_is_refused(tmp_path, file, change, message):
    write_megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path / "a")


def test_a_pair_needs_the_tokenizer_that_wrote_it(tmp_path, warnings):
    write_megatron(tmp_path / "a", [[5, 6, 2]])
    with pytest.raises(InputError, match=r"already tokenized; set data\.tokenizer"):
        dataset_of(tmp_path / "a", tokenizer=None)
    dataset_of(tmp_path / "a")
    assert f"a.bin has no document separator (id {EOS})" in warnings.text


@pytest.mark.parametrize("extension", ["bin", "idx", "sum"])
def test_a_flipped_bit_in_the_cache_is_noticed(tmp_path, extension):
    at = str(tmp_path / "a")
    layout, _ = write_token_file(at, [flattened([np.array(ids, np.int32) for ids in DOCUMENTS])], 257)
    content = bytearray((tmp_path / f"a.{extension}").read_bytes())
    content[34 + 4 * len(DOCUMENTS) + 8 * 5 if extension == "idx" else 10] ^= 4  # in the sixth offset
    (tmp_path / f"a.{extension}").write_bytes(content)
    with pytest.raises(StorageError, match=r"a\.(bin|idx) is damaged"):
        TokenFile(f"{at}.bin", f"{at}.idx", layout, f"{at}.sum").read(0, 1000)


SIZE = 2 * 512 + 64 + 8  # of a block of 16-bit ids


@pytest.mark.parametrize(
    "change",
    [
        *(lambda ours, _, at=at: ours[:at] + bytes([ours[at] ^ 4]) + ours[at + 1 :] for at in (10, 1030, SIZE - 1)),
        lambda ours, _: bytes(SIZE) + ours[SIZE:],
        lambda ours, _: ours[SIZE:],
        lambda ours, _: ours[:SIZE],
        lambda _, other: other,
    ],
    ids=["id", "end", "sum", "zeros", "shifted", "cut off", "another part"],
)
def test_damage_to_blocks_is_noticed(tmp_path, change):
    whole = flattened([np.array(ids, np.int32) for ids in DOCUMENTS])
    layout, _ = write_token_file(str(tmp_path / "a"), [whole], 257, as_blocks=True)
    write_token_file(str(tmp_path / "b"), [whole.slice(1)], 257, as_blocks=True)
    (tmp_path / "a.blocks").write_bytes(change(*((tmp_path / f"{name}.blocks").read_bytes() for name in "ab")))
    with pytest.raises(StorageError, match=r"a\.blocks (is damaged|is truncated)"):
        TokenFile(f"{tmp_path}/a.blocks", f"{tmp_path}/a.idx", layout).read(0, 1000)


def test_nothing_wraps_and_nothing_is_loaded_in_a_store_of_four_billion_rows(tmp_path):
    """A sparse file of 2**34 tokens, three of them written, in rows of two."""
    sizes = np.array([2**31 - 1] * 8 + [8], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * 4
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 9, 10)
    (tmp_path / "a.idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + np.arange(10).tobytes())
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(4 * 2**34)
        file.seek(4 * 2 * (2**32 + 5))
        file.write(np.array([11, 12, 13], "<i4").tobytes())
    dataset = dataset_of(tmp_path / "a", seq_len=2, reader_version=1)
    (table,) = dataset.train.values()

    tracemalloc.start()
    row, far = table[2**32 + 5], dataset.batch(10**12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (row.tokens.tolist(), row.targets.tolist()) == ([11, 12], [12, 13])
    assert (dataset.tokens, table.targets, far.weights.sum()) == (2**34, 2**34 - 9, 16)
    assert table[2**30 - 1].weights.tolist() == [0, 1]  # the first document's last token is 2**31 - 2
    assert peak < 100_000
