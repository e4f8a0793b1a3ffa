"""A run's numbered checkpoints: saving in the background, keeping the newest, and going back."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from jaxlm.checkpoint.format import checkpointables
from jaxlm.errors import StorageError
from jaxlm.parallel.processes import barrier, is_leader

_SET_ASIDE = "set-aside"
_DOOMED = ".deleting"
_UNFINISHED = ".orbax-checkpoint-tmp"


class CheckpointSeries:
    def __init__(self, folder: epath.Path, keep: int = 0) -> None:
        self.folder, self._keep = folder, keep
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps of the finished checkpoints, oldest first. Orbax numbers a folder only once it is whole."""
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def save(self, step: int, trees: Mapping[str, Any], facts: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Returns once the arrays are copied off the devices, and writes them in the background."""
        from orbax.checkpoint import v1 as ocp

        self.wait()
        contents = checkpointables(trees, facts, files)
        with self._reporting(step):
            writing = ocp.save_checkpointables_async(self.path(step).resolve(), contents)

        def finish() -> None:
            with self._reporting(step):
                writing.result()
                if is_leader() and self._keep:
                    for old in self.steps()[: -self._keep]:
                        # Renamed first, so that a kill cannot leave half a checkpoint under a number.
                        self.path(old).rename(self.folder / f"{old}{_DOOMED}").rmtree()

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
        if is_leader() and self.folder.is_dir():
            for later in self.steps():
                if later > step:
                    self._set_aside(later)
            for path in list(self.folder.iterdir()):
                if path.name.endswith((_DOOMED, _UNFINISHED)):
                    path.rmtree()
        barrier("checkpoints rewound")

    def _set_aside(self, step: int) -> None:
        shelf = self.folder / _SET_ASIDE
        shelf.mkdir(exist_ok=True)
        places = (shelf / (f"{step}-{copy}" if copy else str(step)) for copy in itertools.count())
        self.path(step).rename(next(place for place in places if not place.exists()))

    @contextlib.contextmanager
    def _reporting(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them
            cause = " ".join(str(error).split())[:300]
            raise StorageError(f"cannot save {self.path(step)}; earlier checkpoints are intact: {cause}") from None
