"""Files in each format, written without jaxlm, and shortcuts to a dataset."""

import csv
import json
import random
import struct

import numpy as np

from jaxlm.config.sections import checked
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from tests.support import small_config

EOS = 256


def make_texts(count=60, seed=0):
    words = [
        "the",
        "cat,",
        '"dog"',
        "sat;",
        "café",
        "日本語",
        "🙂",
        "a\nb",
        "\ttab",
        "back\\slash",
        "1234567",
        "\u2028",
    ]
    chance = random.Random(seed)
    return [f"{number} " + " ".join(chance.choices(words, k=chance.randint(1, 30))) for number in range(count)]


def byte_ids(texts):
    return [[*text.encode(), EOS] for text in texts]


def write_jsonl(path, texts, field="text"):
    rows = (json.dumps({"id": number, field: text}, ensure_ascii=False) for number, text in enumerate(texts))
    path.write_text("".join(row + "\n" for row in rows))
    return path


def write_csv(path, texts, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    return path


def write_parquet(path, texts, **other_columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": texts, **other_columns}), path, row_group_size=7)
    return path


def write_megatron(prefix, sequences, dtype="<u2", document_index=None, modes=b""):
    code = {"u1": 1, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    sizes = np.array([len(ids) for ids in sequences], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    documents = np.array(range(len(sizes) + 1) if document_index is None else document_index, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(documents))
    prefix.with_suffix(".idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + documents.tobytes() + modes)
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def data_config(*train, changes=None, **data):
    """`small_config` on these sources, with nothing held out. Keywords are fields of `data`."""
    fields = {"train": tuple(map(str, train)), "holdout": 0} | data
    return checked(small_config({f"data.{name}": value for name, value in fields.items()} | (changes or {})))


def dataset_of(*train, **options):
    config = data_config(*train, **options)
    return open_dataset(config, find_sources(config))


def stored_ids(dataset):
    """Of each document of the first source."""
    return [ids.tolist() for ids in next(iter(dataset.tokenized.values())).store.ids_by_document()]


def batches(dataset, steps=(1, 2, 3, 1000)):
    return [{name: array.tolist() for name, array in dataset.batch(step)._asdict().items()} for step in steps]
