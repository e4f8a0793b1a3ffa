"""Data sets from TFDS's own builder, with no TensorFlow."""

import shutil
import struct
import sys

import google_crc32c
import grain
import pytest

import jaxlm
from jaxlm.data.sources import find_source
from jaxlm.errors import InputError
from tests.data.support import batches, data_config, dataset_of, make_texts, write_jsonl

SPLITS = {"train": make_texts(), "validation": make_texts(9, seed=1)}


def with_checksum(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15) + (crc % 2**15 << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_tfrecords(path, examples):
    """In place of the one call for which TFDS needs TensorFlow."""
    records = [record for _, record in examples]
    path.write_bytes(b"".join(with_checksum(struct.pack("<Q", len(r))) + with_checksum(r) for r in records))
    assert list(grain.experimental.TFRecordIterDataset(str(path))) == records


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def prepared(request, tmp_path_factory):
    """The folder of the data set `notes`."""
    import tensorflow_datasets as tfds
    from etils import epath
    from tensorflow_datasets.core import file_adapters, registered
    from tensorflow_datasets.core.utils import gcs_utils

    with pytest.MonkeyPatch.context() as patch, registered.skip_registration():
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)  # or it looks for the data set in its public bucket
        patch.setattr(
            file_adapters.TfRecordFileAdapter,
            "write_examples",
            lambda path, rows: write_tfrecords(epath.Path(path), rows),
        )

        class Notes(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = tfds.features.FeaturesDict({"title": tfds.features.Text(), "text": tfds.features.Text()})
                return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

            def _split_generators(self, manager):
                return {name: self._generate_examples(texts) for name, texts in SPLITS.items()}

            def _generate_examples(self, texts):
                return ((number, {"title": "A", "text": text}) for number, text in enumerate(texts))

        builder = Notes(data_dir=tmp_path_factory.mktemp("tfds"), file_format=request.param)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3))
        yield builder.data_path


def test_a_folder_and_a_name_give_the_documents_of_a_split(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(prepared.parent.parent))
    expected = batches(dataset_of(write_jsonl(tmp_path / "a.jsonl", SPLITS["train"])))
    assert batches(dataset_of(prepared)) == batches(dataset_of("tfds:notes")) == expected
    assert list(find_source("tfds:notes:1.0.0#validation").documents()) == SPLITS["validation"]
    assert "tensorflow" not in sys.modules


def test_it_trains(prepared, tmp_path):
    changes = {"out_dir": str(tmp_path / "run"), "optim.lr": 1e-2}
    assert jaxlm.fit(data_config(prepared, valid=f"{prepared}#validation", changes=changes))["val_loss"] < 5


def test_what_is_missing_or_damaged_is_named(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    with pytest.raises(InputError, match=r"no TFDS dataset notes in .* `tfds build notes"):
        find_source("tfds:notes")
    with pytest.raises(InputError, match="no split 'test'; add one of #train, #validation"):
        find_source(f"{prepared}#test")
    copy = shutil.copytree(prepared, tmp_path / "copy")
    (file,) = copy.glob("*train*00001-of-00003")
    content = file.read_bytes()
    endless = with_checksum(struct.pack("<Q", 2**60)) + b"a record"
    for damaged in (content[:-10], content[: len(content) // 2], b"", endless):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=file.name):
            list(find_source(str(copy)).documents())
    file.unlink()
    with pytest.raises(InputError, match=f"is missing {file.name}"):
        find_source(str(copy))
