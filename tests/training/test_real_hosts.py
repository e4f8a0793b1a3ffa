"""Stand-ins for what a run meets on accelerator hosts: a lean image, libtpu's signal handler and a pod's numbering."""

import ctypes
import io
import signal
import sys

import jax
import pytest
from jax._src.distributed import global_state

import jaxlm
from jaxlm import LogConfig
from jaxlm.checkpoint.manager import Restored
from jaxlm.config.fields import override
from jaxlm.model.flops import FlopsPerToken
from jaxlm.monitor.logger import MetricsLogger, Throughput
from jaxlm.monitor.timers import Profiler, Timers
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.training import loop
from tests.support import config_file, run_jaxlm, small_program

# Our dependencies that only some runs use, and that an accelerator image may lack.
NOT_FOR_EVERY_RUN = (
    *("backports", "gcsfs", "google.auth", "google.cloud", "google_crc32c", "ijson", "importlib_resources"),
    *("mlflow", "plotly", "tensorboardX", "tensorflow_datasets", "wandb"),
)


@pytest.mark.slow
def test_a_run_trains_without_the_packages_that_it_does_not_need(config, tmp_path):
    path = config_file(override(config, {"train.steps": 1}), tmp_path / "config.py")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({NOT_FOR_EVERY_RUN})")
    result = run_jaxlm("train", "--config", path, PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "cannot log to tensorboard" in result.stderr
    assert (tmp_path / "run/checkpoints/1").is_dir()


def test_sigterm_is_heard_after_the_back_end_has_taken_it(config, monkeypatch):
    class Enough(Exception):
        pass

    def start_back_end(*_):
        # Like libtpu, behind Python's back. Its handler would end this process, where this one ignores the signal.
        if not started:
            started.append(ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_IGN))))
        return devices

    def be_preempted(*_, **__):
        jax.devices()
        Watchdog.current.has_stepped = True  # or it would end this process
        signal.raise_signal(signal.SIGTERM)
        raise Enough(Watchdog.current.is_told_to_stop)

    started, devices, before = [], jax.devices(), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(jax, "devices", start_back_end)
    monkeypatch.setattr(loop, "prepare_run", be_preempted)
    with pytest.raises(Enough, match="True"):
        jaxlm.fit(config)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.fixture(params=[0, 1])
def rank(request, monkeypatch):
    """Of a process whose index is the other of two, as a pod's wiring may have it."""
    jax.devices()  # started with the true rank
    monkeypatch.setattr(global_state, "process_id", request.param)
    monkeypatch.setattr(jax, "process_index", lambda: 1 - request.param)
    return request.param


def test_the_process_that_has_the_metrics_feeds_the_trackers(rank, tmp_path):
    saved, timers = [{"step": 1, "loss": 2.5}], Timers()
    program = small_program({"log.to": ("csv",), "out_dir": str(tmp_path)})
    logger = MetricsLogger(program.config, timers, Throughput(FlopsPerToken(1, 1), program.mesh, timers), 6, float)
    with logger, pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm.monitor.logger.all_gather_object", lambda _: [saved])
        logger.rewind(Restored("checkpoint", 0.0, step=1, metadata={"rows": saved}, is_own=True), validates=False)
    assert [file.read_text() for file in tmp_path.glob("*.csv")] == ([] if rank else ["step,loss\n1,2.5\n"])


def test_a_profile_is_named_by_rank(rank, tmp_path):
    with Profiler(LogConfig(profile=(1,)), str(tmp_path)) as profiler:
        profiler.before(1, None)
    assert [path.name.partition("-")[0] for path in tmp_path.rglob("*.xplane.pb")] == [f"rank{rank}"]


def test_the_debugger_opens_by_rank(rank, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("continue\n"))
    jaxlm.debug(rank=0)
    assert ("(Pdb)" in capsys.readouterr().out) == (rank == 0)
