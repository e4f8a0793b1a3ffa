"""Saving, finding and restoring a run's state, in checkpoints and snapshots: the newest first, and past any damage."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax

from jaxlm.checkpoint.format import (
    BEST_FILE,
    Checkpoint,
    CheckpointSeries,
    DamagedCheckpoint,
    checkpoint_at,
    is_checkpoint,
    set_aside,
)
from jaxlm.checkpoint.retention import Retention
from jaxlm.checkpoint.snapshot import Snapshot, SnapshotBuffer, SnapshotFolder
from jaxlm.config.changes import differences
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import RESUME_MODES, Config
from jaxlm.errors import DamageError, InputError, Interrupted, StorageError
from jaxlm.parallel.distributed import all_gather_object, barrier, is_leader
from jaxlm.storage import FolderLost, accessing, exists, full_path, write_bytes

log = logging.getLogger(__name__)

Saved = Checkpoint | Snapshot
SavedT = TypeVar("SavedT", bound=Saved | None)

_SNAPSHOTS_KEPT = 3  # on disk: as many as a dying process writes


class Restored(NamedTuple):
    """Where a state came from, and what was saved beside its arrays."""

    source: str  # checkpoint, snapshot or start
    began_at: float  # the time at which loading began
    path: str = ""
    step: int = 0
    tokens: int = 0
    metadata: Mapping[str, Any] = {}
    is_own: bool = False  # whether it is from this run's folder


def step_of(saved: Saved) -> int:
    return int(saved.metadata["position"]["step"])


class CheckpointManager:
    """Every process makes the same calls. Creating one, and `restore`, change nothing in the folder."""

    snapshots: SnapshotBuffer  # set once the mesh and the size of the state are known
    retention: Retention  # set once the budget is known

    def __init__(self, config: Config) -> None:
        self._folder, self._config = full_path(config.out_dir), config.checkpoint
        self._series = CheckpointSeries(f"{self._folder}/checkpoints", config.checkpoint.keep)
        self._snapshot_folder = SnapshotFolder(f"{self._folder}/snapshots")
        self._damage: dict[str, str] = {}  # causes by path; an exception would keep the loaded arrays alive
        self._saved_step = 0  # of the newest checkpoint

        own = None if config.resume == "start_over" else next(self._own(), None)
        self.own_metadata, self.has_own = own.metadata if own else None, bool(own or self._damage)
        named = None if config.resume in RESUME_MODES else full_path(config.resume)
        must_resume = config.resume == "must" or named in (self._folder, self._series.folder)
        self._named = None if must_resume else named
        # A job that is requeued has gone back to the named checkpoint already, and must not do so again.
        self._goes_back = bool(self._named) and not (own and _is_same_command(own.metadata, config))
        self.newest = self._agreed(checkpoint_at(config.resume) if self._goes_back else own)
        if not self.newest:
            self._refuse_to_start_over()
        if must_resume and not self.newest:
            raise InputError(f"resume is `{config.resume}`, but {self._folder} holds no checkpoint")
        # Unlike a snapshot, a checkpoint has the tokenizer.
        checkpoints = (saved for saved in self._to_resume() if isinstance(saved, Checkpoint))
        self.newest_checkpoint = self._agreed(next(checkpoints, None))

    def __enter__(self) -> Self:
        self._saved_at = time.monotonic()  # preparing the data and compiling do not count towards `every_seconds`
        return self

    def __exit__(self, *exception: Any) -> None:
        if jax.process_count() == 1:  # in a cluster, a save would wait for a process that may be gone
            self._series.wait()

    @property
    def is_overdue(self) -> bool:
        """By this process's clock."""
        seconds = self._config.every_seconds
        return seconds is not None and time.monotonic() - self._saved_at > seconds

    def is_due(self, step: int, is_wanted: bool) -> bool:
        saved, every = self._saved_step, self._config.every
        is_periodic = every > 0 and step // every > saved // every
        return step > saved and (is_wanted or is_periodic or self.retention.is_kept(step))

    def save(
        self, trees: Mapping[str, Any], metadata: Mapping[str, Any], files: Mapping[str, bytes], in_doubt_from: int
    ) -> None:
        """Writes in the background. If the steps from `in_doubt_from` on are in doubt, all before those is kept."""
        step = metadata["position"]["step"]
        self.finish_saving(keeps_snapshots=bool(in_doubt_from))
        self._series.save(step, trees, metadata, files, in_doubt_from, self.retention.is_kept)
        self._saved_step, self._saved_at = step, time.monotonic()

    def note_validation(self, row: Mapping[str, Any], in_doubt_from: int) -> None:
        """If the step is among the best, its checkpoint becomes due, or else it takes the place of another."""
        self.retention.observe(row)
        if row["step"] in self.retention.best():
            self._write_best()
            if row["step"] == self._saved_step:
                self._series.wait()
                self._series.prune(in_doubt_from, self.retention.is_kept)

    def restore_retention(self, restored: Restored, last_row: Mapping[str, Any]) -> None:
        """Call it after `rewind`. A snapshot's step can still get its checkpoint."""
        steps = all_gather_object(self._series.steps() if is_leader() else [])[0]
        steps += [restored.step] * (restored.source == "snapshot")
        self.retention.restore(restored.metadata, last_row, steps)
        if self.retention.best() or self._goes_back:  # otherwise it stays until a new ranking has a leader
            self._write_best()

    def _write_best(self) -> None:
        """With one more, since the best one's checkpoint may never be written."""
        retention, path = self.retention, f"{self._folder}/{BEST_FILE}"
        best = [{"step": step, retention.metric: retention.score(step)} for step in retention.best(extra=1)]
        try:
            if is_leader() and (retention.best() or exists(path)):
                write_bytes(path, json.dumps(best).encode())
        except (OSError, StorageError) as error:
            log.warning(f"cannot write {path} (training goes on): {error}")

    def raise_if_failed(self) -> None:
        self._series.check()

    def finish_saving(self, keeps_snapshots: bool = False) -> None:
        """Waits for the checkpoint that is being written, and removes the snapshots that it outdates."""
        self._series.wait()
        if is_leader() and not keeps_snapshots:
            with accessing(self._folder):
                for step in self._snapshot_folder.steps():
                    if step <= max(self._series.steps(), default=0):
                        self._snapshot_folder.remove(step)

    def write_snapshots(self, patience: float | None = None) -> bool:
        """When the run is dying. See `SnapshotBuffer.write`."""
        with contextlib.suppress(FolderLost):  # and then there is nowhere to write
            return self.snapshots.write(self._snapshot_folder, patience)
        return True

    def restore(self, abstract: Mapping[str, Any], before: int | None = None) -> tuple[dict[str, Any], Restored]:
        """Loads the newest intact state, or the newest `before` a step. If there is none, the trees are empty."""
        began_at, candidates = time.time(), self._to_resume() if before is None else self._to_roll_back(before)
        while saved := self._agreed(next(candidates, None)):
            is_snapshot = isinstance(saved, Snapshot)
            is_own = is_snapshot or os.path.dirname(saved.path) == self._series.folder
            try:
                trees = saved.load(**abstract)
            except DamagedCheckpoint as error:
                if not is_snapshot and (not is_own or (self._goes_back and saved is self.newest)):
                    raise  # the user named it, so no other will do
                self._damage[error.path] = str(error)
                continue
            source, tokens = "snapshot" if is_snapshot else "checkpoint", saved.metadata["position"]["tokens"]
            return trees, Restored(source, began_at, saved.path, step_of(saved), tokens, saved.metadata, is_own)
        self._refuse_to_start_over()
        return {}, Restored("start", began_at)

    def rewind(self, restored: Restored) -> dict[str, str]:
        """Clears away all that comes after a state, and sets aside what is damaged. Returns that, with its cause."""
        damaged = {path: cause for found in all_gather_object(self._damage) for path, cause in found.items()}
        self._damage.clear()
        with accessing(self._folder):
            if is_leader():
                for folder in (self._series.folder, self._snapshot_folder.folder):
                    for path in sorted(damaged, reverse=True):  # a snapshot's parts before the whole
                        if path.startswith(f"{folder}/") and exists(path):
                            set_aside(path, folder)
                written = self._snapshot_folder.steps()
                kept = [step for step in written if step <= restored.step][-_SNAPSHOTS_KEPT:]
                for step in set(written) - set(kept):
                    self._snapshot_folder.remove(step)
                self._snapshot_folder.forget_survivors()
            self._series.rewind(restored.step)
        self.snapshots.rewind(restored.step)
        self._saved_step = restored.step
        if restored.source == "snapshot":  # the leader's listing, or the processes might save at different steps
            self._saved_step = all_gather_object(max(self._series.steps(), default=0))[0]
        return damaged

    def discard_after(self, step: int) -> None:
        """For a run that gives up: sets the later checkpoints aside, and writes out the earlier snapshots."""
        self._series.rewind(step)
        self.snapshots.rewind(step)
        self.write_snapshots()

    def _agreed(self, saved: SavedT) -> SavedT:
        """Raises unless every process has found the same state. A network file system may list from a stale cache."""
        position = None if saved is None else saved.metadata["position"]
        if len(set(all_gather_object(f"{type(saved).__name__} {position}"))) > 1:
            raise Interrupted(f"the hosts do not yet see the same files in {self._folder}")
        return saved

    def _to_resume(self) -> Iterator[Saved]:
        if self.newest:
            yield self.newest
        if self.newest and not self._goes_back:
            yield from (saved for saved in self._own(step_of(self.newest)) if saved.path != self.newest.path)
            if self._named and is_checkpoint(self._named):
                yield Checkpoint(self._named)

    def _to_roll_back(self, step: int) -> Iterator[Saved]:
        """The states before `step`, and then what else would spare the run from starting over."""
        self._series.wait()
        barrier("saves finished")
        yield from (snapshot for at, snapshot in sorted(self.snapshots.held.items(), reverse=True) if at < step)
        yield from self._own(step - 1)
        yield from (saved for saved in self._own(step) if step_of(saved) == step and isinstance(saved, Checkpoint))
        if self.newest_checkpoint and is_checkpoint(self.newest_checkpoint.path):
            yield self.newest_checkpoint

    def _own(self, at_most: float = math.inf) -> Iterator[Saved]:
        """Those in this run's folder that open, newest first. At one step, the checkpoint comes first."""
        found = [(step, True) for step in self._series.steps()]
        found += [(step, False) for step in self._snapshot_folder.steps()]
        for step, is_a_checkpoint in sorted(found, reverse=True):
            if step <= at_most:
                saved = self._open(step) if is_a_checkpoint else self._snapshot_folder.open(step, self._damage)
                if saved:
                    yield saved

    def _open(self, step: int) -> Checkpoint | None:
        path = self._series.path(step)
        try:
            if not is_checkpoint(path):
                raise DamagedCheckpoint(path, "its manifest is missing")
            checkpoint = Checkpoint(path)
            checkpoint.files()
        except DamagedCheckpoint as error:
            self._damage[error.path] = str(error)
            return None
        return checkpoint

    def _refuse_to_start_over(self) -> None:
        """When every checkpoint is damaged. None is set aside, so that a second try does not start over either."""
        causes = [cause for path, cause in self._damage.items() if path.startswith(f"{self._series.folder}/")]
        if causes:
            raise DamageError(f"{'; '.join(sorted(causes))}. No intact checkpoint is left, so nothing was changed")


def _is_same_command(metadata: Mapping[str, Any], config: Config) -> bool:
    """Whether a checkpoint was saved by a start with this very config, `resume` included."""
    earlier, not_yet_resolved = config_from_json(metadata["config"]), ("model.", "lora.", "train.precision")
    is_alike = all(name.startswith(not_yet_resolved) for name in differences(earlier, config))
    return is_alike and earlier.resume == config.resume
