"""A JAX profiler trace of the steps in `log.profile`."""

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Any, Self

import jax
from etils import epath

from jaxlm.config import LogConfig
from jaxlm.errors import StorageError
from jaxlm.parallel.distributed import own_rank
from jaxlm.storage import FolderLost, write_bytes

log = logging.getLogger(__name__)


class Profiler:
    """Each process traces each step of the range once. A trace holds steps in a row, so a rollback ends one."""

    def __init__(self, config: LogConfig, folder: epath.Path) -> None:
        self._wanted = range(config.profile[0], config.profile[-1] + 1) if config.profile else range(0)
        self._folder = folder / "tensorboard" / "plugins" / "profile"
        self._traced: list[int] = []  # the steps of the open trace
        self._step_mark = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._traced:
            self._save()

    def before(self, step: int, state: Any) -> None:
        """Call before `step` is dispatched. It waits for `state` only where a trace starts or ends."""
        if self._traced and not (step in self._wanted and step == self._traced[-1] + 1):
            jax.block_until_ready(state)
            self._save()
        if step not in self._wanted:
            return
        if not self._traced:
            jax.block_until_ready(state)
            self._scratch = tempfile.TemporaryDirectory()
            try:
                jax.profiler.start_trace(self._scratch.name)
            except RuntimeError as error:  # such as a trace that the user's own code has open
                log.warning(f"cannot profile: {error}")
                self._scratch.cleanup()
                self._wanted = range(0)
                return
        self._traced.append(step)
        self._wanted = range(step + 1, self._wanted.stop)
        self._step_mark.close()
        self._step_mark.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=step))

    def _save(self) -> None:
        target, self._traced = self._folder / f"steps_{self._traced[0]}-{self._traced[-1]}", []
        self._step_mark.close()
        try:
            with self._scratch as scratch:
                jax.profiler.stop_trace()
                # JAX names a file after its host alone, and a host may run several processes.
                for file in Path(scratch).glob("plugins/profile/*/*"):
                    write_bytes(str(target / f"rank{own_rank()}-{file.name}"), file.read_bytes())
        except (OSError, RuntimeError, StorageError, FolderLost) as error:
            log.warning(f"cannot save the profile: {error}")
        else:
            log.info(f"The profile is in {target}")
