"""Every test runs on eight CPU devices, with its caches in a temporary folder and no cloud look-ups."""

import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest

_CACHE = tempfile.mkdtemp(prefix="jaxlm-tests-")
# Compiled programs alone are shared: pytest's workers inherit this variable, and CI sets it for all its stages.
_COMPILED = Path(os.environ.setdefault("JAXLM_TESTS_COMPILED", f"{_CACHE}/compiled"))
_COMPILED.mkdir(exist_ok=True)
Path(_CACHE, "jaxlm").mkdir()
Path(_CACHE, "jaxlm/compiled").symlink_to(_COMPILED)
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # models stay downloaded
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "XDG_CACHE_HOME": _CACHE,
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
}
# Tests that share a shape then compile it once.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# These models take far longer to compile than to run. test_optimized.py and CI's later stages undo this.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# A job in the background ignores Ctrl-C, and one under nohup SIGHUP. The commands that tests stop would inherit that.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """JSONL with 300 short documents of unequal length."""
    from tests.support import write_documents

    return write_documents(tmp_path_factory.mktemp("data") / "documents.jsonl")


@pytest.fixture
def config(tmp_path, text_file):
    """`small_config` on `text_file`, with a run folder that does not exist yet."""
    from tests.support import small_config

    return small_config({"out_dir": str(tmp_path / "run"), "data.train": str(text_file)})


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """gs://bucket on loopback. TensorStore reads its address once, so checkpoints need a process of their own."""
    import fsspec

    from tests.data.servers import serving_bucket

    with serving_bucket(tmp_path) as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        client = {"token": "anon", "endpoint_url": bucket.environment["STORAGE_EMULATOR_HOST"]}
        monkeypatch.setitem(fsspec.config.conf, "gcs", client)
        yield bucket


@pytest.fixture
def use_devices(monkeypatch):
    """Call it to make the rest of a test see only the first few devices."""
    import jax

    devices = jax.devices()
    return lambda count: monkeypatch.setattr(jax, "devices", lambda *backend: devices[:count])


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """jaxlm keeps a config's folder for later imports. One test's modules must not hide the next one's."""
    from jaxlm.config.user_code import user_folders

    monkeypatch.setattr(sys, "path", list(sys.path))
    before = list(user_folders)
    yield
    user_folders[:] = before


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(request):
    """Tests that call no `fit` share compiled programs too. Those for absent accelerators could not be loaded."""
    markers = {marker.name for test in request.session.items for marker in test.iter_markers()}
    if "jax" in sys.modules and not markers & {"gpu_compiler", "tpu_compiler"}:
        sys.modules["jax"].config.update("jax_compilation_cache_dir", str(_COMPILED))
