"""A run's numbered checkpoints: saving in the background, keeping the newest, and going back."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxlm.checkpoint import arrays
from jaxlm.checkpoint.format import COMMIT_FILE, Checkpoint, DamagedCheckpoint, checkpointables, is_checkpoint
from jaxlm.errors import InputError, StorageError
from jaxlm.parallel.distributed import barrier, is_leader
from jaxlm.storage import exists, files_under, full_path, in_parallel, is_remote, names_in, remote, remove, require_held

log = logging.getLogger(__name__)

_SET_ASIDE = "set-aside"
_DELETING = ".deleting"
_UNFINISHED = ".orbax-checkpoint-tmp"


class CheckpointSeries:
    def __init__(self, folder: str, keep: int = 0) -> None:
        self.folder, self._keep = full_path(folder), keep
        self._saving: Future[None] | None = None
        self._confirmed: set[int] = set()

    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first."""
        return sorted(int(name) for name in names_in(self.folder) if name.isdecimal() and _is_whole(self.path(name)))

    def path(self, step: int | str) -> str:
        return f"{self.folder}/{step}"

    def save(
        self,
        step: int,
        trees: Mapping[str, Any],
        metadata: Mapping[str, Any],
        files: Mapping[str, bytes],
        prunes_from: int = 0,
    ) -> None:
        """Returns once the arrays are copied off the devices. Writes, confirms and prunes in the background.

        Checkpoints before `prunes_from` stay, and do not count among those that are kept.
        """
        self.wait()
        require_held(self.folder)
        contents = checkpointables(trees, metadata, files)
        with self._reporting(step):
            wait_until_written = arrays.save(self.path(step), contents)

        def finish() -> None:
            with self._reporting(step):
                wait_until_written()
                if is_leader():
                    require_held(self.folder)
                    Checkpoint(self.path(step)).confirm()
                    self._confirmed.add(step)
            if is_leader() and self._keep:
                self._prune(prunes_from)

        worker = ThreadPoolExecutor(1)
        self._saving = worker.submit(finish)
        worker.shutdown(wait=False)

    def check(self) -> None:
        """Raises at once if the save in the background has failed, or the run's folder is known to be lost."""
        require_held(self.folder, rereads=False)
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def rewind(self, step: int) -> None:
        """Sets aside the checkpoints after `step`, and clears what an interrupted save left."""
        self.wait()
        self._confirmed.clear()
        barrier("checkpoints read")
        if is_leader():
            for later in self.steps():
                if later > step:
                    set_aside(self.path(later), self.folder)
            for name in names_in(self.folder):
                if name.endswith((_DELETING, _UNFINISHED)) or (name.isdecimal() and not _is_whole(self.path(name))):
                    remove(self.path(name))
        barrier("checkpoints rewound")

    def _prune(self, first: int) -> None:
        """Deletes those that are older than the newest `keep` that open."""
        if len(steps := [step for step in self.steps() if step >= first]) > self._keep:
            kept = list(itertools.islice(filter(self._opens, reversed(steps)), self._keep))
            for old in steps:
                if len(kept) == self._keep and old < kept[-1]:
                    _delete(self.path(old))

    def _opens(self, step: int) -> bool:
        if step not in self._confirmed:
            with contextlib.suppress(OSError, StorageError, InputError):
                Checkpoint(self.path(step)).confirm()
                self._confirmed.add(step)
        return step in self._confirmed

    @contextlib.contextmanager
    def _reporting(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them
            require_held(self.folder)
            with contextlib.suppress(OSError, StorageError):  # on a full disk, the snapshots may need its room
                remove(f"{self.path(step)}{_UNFINISHED}")
            cause = arrays.reason(error)
            raise StorageError(f"cannot save {self.path(step)}; earlier checkpoints are intact: {cause}") from None


def checkpoint_at(name: str) -> Checkpoint:
    """The checkpoint that a user means by a path: itself, or the newest that opens in a run or its `checkpoints/`."""
    path = full_path(name)
    if is_checkpoint(path):
        return Checkpoint(path)
    series, damage = CheckpointSeries(path if path.endswith("/checkpoints") else f"{path}/checkpoints"), None
    for step in reversed(series.steps()):
        try:
            (checkpoint := Checkpoint(series.path(step))).confirm()
            return checkpoint
        except DamagedCheckpoint as error:
            log.warning(f"{error}; it is passed over")
            damage = error
    raise damage or InputError(f"{path} is not a jaxlm checkpoint, nor a run that has one")


def set_aside(path: str, folder: str) -> None:
    """Moves a folder from within `folder` to `set-aside/`, where nothing reads it and nothing deletes it."""
    require_held(folder)
    first = f"{folder}/{_SET_ASIDE}/{path.removeprefix(f'{folder}/').replace('/', '-')}"
    places = (f"{first}-{copy}" if copy else first for copy in itertools.count())
    place = next(place for place in places if not exists(place))
    if is_remote(place):
        with remote(place) as filesystem:  # not its `copy`, which takes a pattern
            files = files_under(path)
            in_parallel(lambda file: filesystem.cp_file(file, f"{place}{file.removeprefix(path)}"), files)
        _delete(path)
    else:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.rename(path, place)


def _is_whole(path: str) -> bool:
    """On a disk, Orbax numbers a folder only once it is whole."""
    return not is_remote(path) or is_checkpoint(path)


def _delete(path: str) -> None:
    """Stops it being a checkpoint first, so that a kill cannot leave half of one."""
    if is_remote(path):
        remove(f"{path}/{COMMIT_FILE}")
        remove(path)
    else:
        require_held(path)
        os.rename(path, path + _DELETING)
        remove(path + _DELETING)
