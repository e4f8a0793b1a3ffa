"""The digest of a base model's weights, when several processes work it out together."""

import hashlib
import shutil

import pytest

from jaxlm.errors import InputError
from jaxlm.formats import safetensors_files
from jaxlm.formats.saved_model import open_model
from tests.formats.support import write_model
from tests.threaded_cluster import on_each_process


@pytest.fixture
def base(tmp_path):
    write_model(tmp_path / "base", shard_bytes=30_000)
    return tmp_path / "base"


@pytest.mark.parametrize("processes", [1, 2, 9])
def test_each_file_is_hashed_once_to_the_digest_that_checkpoints_hold(base, monkeypatch, processes):
    files, hashed, file_digest = sorted(base.glob("*.safetensors")), [], safetensors_files._file_digest
    assert 2 < len(files) < 9
    expected = hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()
    monkeypatch.setattr(safetensors_files, "_file_digest", lambda path: hashed.append(path) or file_digest(path))
    found = on_each_process(monkeypatch, processes, lambda _: open_model(str(base)).identity(), [safetensors_files])
    assert found == [expected] * processes
    assert sorted(hashed) == files


def test_a_host_with_other_weights_is_named_even_in_a_file_that_it_does_not_hash(base, tmp_path, monkeypatch):
    folders = [base, base, shutil.copytree(base, tmp_path / "other")]
    first = min(folders[2].glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="differ between process 0 and process 2"):
        on_each_process(
            monkeypatch, 3, lambda process: open_model(str(folders[process])).identity(), [safetensors_files]
        )
