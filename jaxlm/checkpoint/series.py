"""A run's numbered checkpoints: saving in the background, keeping the newest, and going back."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from jaxlm.checkpoint.format import COMMIT_FILE, checkpointables, is_checkpoint
from jaxlm.errors import StorageError
from jaxlm.parallel.processes import barrier, is_leader
from jaxlm.storage import full_path, is_remote, remote

_SET_ASIDE = "set-aside"
_DOOMED = ".deleting"
_UNFINISHED = ".orbax-checkpoint-tmp"


class CheckpointSeries:
    def __init__(self, folder: epath.Path, keep: int = 0) -> None:
        self.folder, self._keep = epath.Path(full_path(folder)), keep
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first."""
        return sorted(int(path.name) for path in self._entries() if path.name.isdecimal() and _is_whole(path))

    def path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def save(
        self,
        step: int,
        trees: Mapping[str, Any],
        facts: Mapping[str, Any],
        files: Mapping[str, bytes],
        prunes: bool = True,
    ) -> None:
        """Returns once the arrays are copied off the devices, and writes them in the background."""
        from orbax.checkpoint import v1 as ocp

        self.wait()
        contents = checkpointables(trees, facts, files)
        with self._reporting(step):
            writing = ocp.save_checkpointables_async(self.path(step), contents)

        def finish() -> None:
            with self._reporting(step):
                writing.result()
                if is_leader() and self._keep and prunes:
                    for old in self.steps()[: -self._keep]:
                        _delete(self.path(old))

        worker = ThreadPoolExecutor(1)
        self._saving = worker.submit(finish)
        worker.shutdown(wait=False)

    def check(self) -> None:
        """Raises at once if the save in the background has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def rewind(self, step: int) -> None:
        """Sets aside the checkpoints after `step`, and clears what an interrupted save left."""
        self.wait()
        barrier("checkpoints read")
        if is_leader():
            for later in self.steps():
                if later > step:
                    set_aside(self.path(later), self.folder)
            for path in self._entries():
                if path.name.endswith((_DOOMED, _UNFINISHED)) or (path.name.isdecimal() and not _is_whole(path)):
                    path.rmtree()
        barrier("checkpoints rewound")

    def _entries(self) -> list[epath.Path]:
        # Not `is_dir`, which in a bucket takes an outage for an answer.
        return list(self.folder.iterdir()) if self.folder.exists() else []

    @contextlib.contextmanager
    def _reporting(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them
            cause = " ".join(str(error).split())[:300]
            raise StorageError(f"cannot save {self.path(step)}; earlier checkpoints are intact: {cause}") from None


def set_aside(path: epath.Path, folder: epath.Path) -> None:
    """Moves a folder from within `folder` to its shelf, where nothing reads it and nothing deletes it."""
    shelf, name = folder / _SET_ASIDE, "-".join(path.parts[len(folder.parts) :])
    places = (shelf / (f"{name}-{copy}" if copy else name) for copy in itertools.count())
    place = next(place for place in places if not place.exists())
    if is_remote(place):
        with remote(str(place)) as filesystem:
            filesystem.copy(f"{path}/", f"{place}/", recursive=True)
        _delete(path)
    else:
        shelf.mkdir(exist_ok=True)
        path.rename(place)


def _is_whole(path: epath.Path) -> bool:
    """On a disk, Orbax numbers a folder only once it is whole."""
    return not is_remote(path) or is_checkpoint(path)


def _delete(path: epath.Path) -> None:
    """Stops it being a checkpoint first, so that a kill cannot leave half of one."""
    if is_remote(path):
        (path / COMMIT_FILE).unlink(missing_ok=True)
        path.rmtree()
    else:
        path.rename(path.with_suffix(_DOOMED)).rmtree()
