"""The states that a run can go to, in checkpoints and snapshots: the newest first, and past any that is damaged."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from jaxlm.checkpoint.format import Checkpoint, DamagedCheckpoint, is_checkpoint
from jaxlm.checkpoint.series import CheckpointSeries, checkpoint_at, set_aside
from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.errors import DamageError, InputError, Interrupted
from jaxlm.parallel.distributed import all_gather_object, barrier, is_leader
from jaxlm.recovery.snapshot import Snapshot
from jaxlm.recovery.snapshot_folder import SnapshotFolder
from jaxlm.storage import accessing, exists, full_path
from jaxlm.training.identity import differences

Saved = Checkpoint | Snapshot

_MODES = ("auto", "never", "must")
_SNAPSHOTS_KEPT = 3  # as many as one rescue writes


def step_of(saved: Saved) -> int:
    return int(saved.metadata["position"]["step"])


class SavedStates:
    """Every process makes the same calls. Only `save` and `rewind` change the folder."""

    def __init__(self, folder: epath.Path, config: Config) -> None:
        self.checkpoints = CheckpointSeries(folder / "checkpoints", config.checkpoint.keep)
        self.snapshots = SnapshotFolder(folder / "snapshots")
        self._folder = folder
        self._damage: dict[str, str] = {}  # causes by path; an exception would keep the loaded arrays alive

        own = next(self._own(), None)
        self.own_facts = own.metadata if own else None
        self.has_own = bool(own or self._damage)
        resume = config.resume
        if resume not in _MODES and epath.Path(full_path(resume)) in (folder, self.checkpoints.folder):
            resume = "must"
        self._named = None if resume in _MODES else full_path(resume)
        self._goes_back = bool(self._named) and not (own and _same_command(own, config))
        self.newest = checkpoint_at(resume) if self._goes_back else own
        if not self.newest:
            self.refuse_to_start_over()
        if resume == "must" and not self.newest:
            raise InputError(f"resume is `{config.resume}`, but {folder} holds no checkpoint")
        # Unlike a snapshot, a checkpoint has the tokenizer.
        self.checkpoint = next((saved for saved in self.newest_first() if isinstance(saved, Checkpoint)), None)
        if len(set(all_gather_object(self.newest and step_of(self.newest)))) > 1:
            raise Interrupted(f"the hosts do not yet see the same files in {folder}")

    def newest_first(self) -> Iterator[Saved]:
        if self.newest:
            yield self.newest
        if self.newest and not self._goes_back:
            yield from (saved for saved in self._own(step_of(self.newest)) if str(saved.path) != str(self.newest.path))
            yield from [Checkpoint(self._named)] if self._named and is_checkpoint(epath.Path(self._named)) else []

    def before(self, step: int, in_memory: Iterable[Snapshot]) -> Iterator[Saved]:
        """For a rollback: the states before `step`, and then what else would spare it from starting over."""
        self.checkpoints.wait()
        barrier("saves finished")
        yield from sorted((saved for saved in in_memory if step_of(saved) < step), key=step_of, reverse=True)
        yield from self._own(step - 1)
        yield from (saved for saved in self._own(step) if step_of(saved) == step and isinstance(saved, Checkpoint))
        yield from [self.checkpoint] if self.checkpoint and is_checkpoint(self.checkpoint.path) else []

    def owns(self, saved: Saved) -> bool:
        return isinstance(saved, Snapshot) or epath.Path(saved.path).parent == self.checkpoints.folder

    def newest_checkpoint_step(self) -> int:
        return max(self.checkpoints.steps(), default=0)

    def pass_over(self, saved: Saved, error: DamagedCheckpoint) -> None:
        """Notes that a state did not load. One that the user named has no stand-in."""
        if isinstance(saved, Checkpoint) and (not self.owns(saved) or (self._goes_back and saved is self.newest)):
            raise error
        self._damage[error.path] = str(error)

    def refuse_to_start_over(self) -> None:
        """When no state is sound. Nothing is set aside, so that a second try does not start over either."""
        causes = [cause for path, cause in self._damage.items() if path.startswith(f"{self.checkpoints.folder}/")]
        if causes:
            raise DamageError(f"{'; '.join(sorted(causes))}. No sound checkpoint is left, so nothing was changed")

    def save(
        self,
        step: int,
        trees: Mapping[str, Any],
        metadata: Mapping[str, Any],
        files: Mapping[str, bytes],
        doubt_from: int,
    ) -> None:
        """In the background. If the steps from `doubt_from` on are in doubt, it pushes out no state before those."""
        if not doubt_from:
            self.finish_saving()
        self.checkpoints.save(step, trees, metadata, files, prunes_from=doubt_from)

    def finish_saving(self, is_suspect: bool = False) -> None:
        """Waits for the checkpoint that is being written, and removes the snapshots that it outdates."""
        self.checkpoints.wait()
        if is_leader() and not is_suspect:
            with accessing(self._folder):
                for step in self.snapshots.steps():
                    if step <= self.newest_checkpoint_step():
                        self.snapshots.remove(step)

    def rewind(self, step: int) -> dict[str, str]:
        """Clears away all that comes after `step`, and sets aside what is damaged. Returns that, with its cause."""
        damaged = {path: cause for found in all_gather_object(self._damage) for path, cause in found.items()}
        self._damage.clear()
        with accessing(self._folder):
            if is_leader():
                for folder in (self.checkpoints.folder, self.snapshots.folder):
                    for path in sorted(damaged, reverse=True):  # a snapshot's parts before the whole
                        if path.startswith(f"{folder}/") and exists(path):
                            set_aside(epath.Path(path), folder)
                kept = [old for old in self.snapshots.steps() if old <= step][-_SNAPSHOTS_KEPT:]
                for old in set(self.snapshots.steps()) - set(kept):
                    self.snapshots.remove(old)
                self.snapshots.forget_survivors()
            self.checkpoints.rewind(step)
        return damaged

    def _own(self, at_most: float = math.inf) -> Iterator[Saved]:
        found = [(step, True) for step in self.checkpoints.steps()] + [(step, False) for step in self.snapshots.steps()]
        for step, is_a_checkpoint in sorted(found, reverse=True):
            if step <= at_most:
                saved = self._open_checkpoint(step) if is_a_checkpoint else self.snapshots.open(step, self._damage)
                yield from [saved] if saved else []

    def _open_checkpoint(self, step: int) -> Checkpoint | None:
        path = self.checkpoints.path(step)
        try:
            if not is_checkpoint(path):
                raise DamagedCheckpoint(path, "its manifest is missing")
            checkpoint = Checkpoint(path)
            checkpoint.files()
        except DamagedCheckpoint as error:
            self._damage[error.path] = str(error)
            return None
        return checkpoint


def _same_command(saved: Saved, config: Config) -> bool:
    """Whether `config` wrote it, having gone back already. A job that is requeued must not go back again."""
    earlier = config_from_json(saved.metadata["config"])
    not_yet_resolved = ("model.", "lora.", "train.precision")
    return earlier.resume == config.resume and all(
        name.startswith(not_yet_resolved) for name in differences(earlier, config)
    )
