"""Checkpoints in storage: reading one with every checksum verified, and saving and pruning a run's numbered series.

N/<tree>/              an Orbax tree of arrays by dotted name, such as `params` and `optimizer`
N/about/manifest.json  the format version, the caller's metadata, and a checksum of everything else
N/about/<file>         small files, such as the tokenizer's
"""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm import storage
from jaxlm.checkpoint import arrays
from jaxlm.errors import DamageError, InputError, OutOfMemoryError, StorageError
from jaxlm.parallel.compiling import with_compile_cache
from jaxlm.parallel.devices import is_offloaded, is_out_of_memory
from jaxlm.parallel.distributed import all_gather_object, barrier, is_leader
from jaxlm.storage import exists, full_path, is_remote, names_in, read_bytes, remove, require_held

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
BEST_FILE = "best.json"  # in a run folder: the steps and scores of its best checkpoints, best first
# A bucket cannot rename a folder, so there Orbax writes a checkpoint in place, and writes this file last.
_COMMIT_FILE = "commit_success.txt"
_ABOUT = "about"
_MANIFEST = "manifest.json"
_SET_ASIDE = "set-aside"
_DELETING = ".deleting"
_UNFINISHED = ".orbax-checkpoint-tmp"


class DamagedCheckpoint(DamageError):
    kind = "checkpoint"

    def __init__(self, path: str, damage: str) -> None:
        super().__init__(f"the {self.kind} {path} is damaged: {damage}")
        self.path = path


class Checkpoint:
    """A finished checkpoint. Opening one reads only its manifest, and reading it changes no file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = full_path(path)
        if not is_checkpoint(self.path):
            raise InputError(f"{self.path} is not a jaxlm checkpoint")
        if not (manifest := unsealed(self._read(f"{_ABOUT}/{_MANIFEST}"))):
            raise DamagedCheckpoint(self.path, f"{_MANIFEST} does not match its checksum")
        if manifest["format"] > FORMAT:
            raise InputError(f"{self.path} has format {manifest['format']}, from a newer jaxlm; upgrade to open it")
        self.metadata: dict[str, Any] = manifest["facts"]
        self._manifest = manifest

    def files(self) -> dict[str, bytes]:
        """The small files, such as the tokenizer's, by name."""
        files = {}
        for name, digest in self._manifest["files"].items():
            files[name] = self._read(f"{_ABOUT}/{name}")
            if _digest(files[name]) != digest:
                raise DamagedCheckpoint(self.path, f"{name} does not match its checksum")
        return files

    def confirm(self) -> None:
        """Raises unless it opens and no file is missing or truncated. It is not a collective, and reads no array."""
        self.files()
        self._retrying(lambda: arrays.confirm(self.path, self._manifest["arrays"]), lambda failure: [failure])

    def digest(self, tree: str) -> str:
        """A hash of one tree's arrays, from the checksums that loading verifies."""
        return _digest(_canonical(self._manifest["arrays"][tree]))

    def load(self, **abstract: Any) -> dict[str, Any]:
        """The named trees, verified, with the structures, dtypes and shardings of the given ones.

        It is a collective: if any process cannot read its shards, all raise.
        """
        records = self._manifest["arrays"]
        for tree, likes in abstract.items():
            for name, like in named(likes).items():
                if records[tree].get(name, {}).get("shape") != list(like.shape):
                    raise InputError(
                        f"{self.path} holds no {tree} {name} of shape {like.shape}, so it was saved with another "
                        "optimizer, precision or model; to keep only its weights, start a new run with --init_from"
                    )
                saved = jnp.dtype(records[tree][name]["dtype"])
                if saved != like.dtype and any(jnp.issubdtype(each, jnp.integer) for each in (saved, like.dtype)):
                    raise InputError(
                        f"{self.path} holds {tree} {name} as {saved}, which cannot be cast to {like.dtype}"
                    )
        # Read in the saved dtypes, since the checksums are of those bits.
        wanted = {
            tree: {name: like.update(dtype=records[tree][name]["dtype"]) for name, like in named(likes).items()}
            for tree, likes in abstract.items()
        }
        loaded = self._retrying(lambda: arrays.load(self.path, wanted), all_gather_object)
        for tree, sums in checksums(loaded).items():
            for name, checksum in sums.items():
                if checksum != records[tree][name]["checksum"]:
                    raise DamagedCheckpoint(self.path, f"{tree} {name} does not match its checksum")
        return {
            tree: jax.tree.map_with_path(
                lambda path, like, found=loaded[tree]: _cast(found.pop(array_name(path)), like.dtype), likes
            )
            for tree, likes in abstract.items()
        }

    def _retrying(self, read: Callable[[], T], gather: Callable[[Any], list[Any]]) -> T:
        """Retries failed reads. Reports damage only if two tries in a row blame the content while the storage works."""
        pauses, suspected = list(storage.RETRY_PAUSES), None
        while True:
            results, failure = [], None
            try:
                results.append(read())
            except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them
                if is_out_of_memory(error):
                    raise OutOfMemoryError(f"{self.path} does not fit in memory; load it on more devices") from None
                failure = [arrays.blames_content(error) and self._is_reachable(), arrays.reason(error)]
            if not (failures := list(filter(None, gather(failure)))):
                return results[0]
            is_content, cause = min(failures)
            if is_content and suspected:
                raise DamagedCheckpoint(self.path, cause)
            if not (suspected := is_content):
                require_held(self.path)
                if not pauses:
                    raise StorageError(f"cannot read {self.path}, which is left as it is: {cause}")
                log.warning(f"cannot read {self.path}: {cause}; trying again")
                time.sleep(pauses.pop(0))

    def _is_reachable(self) -> bool:
        """A disk that is no longer mounted makes every file look missing."""
        with contextlib.suppress(OSError, StorageError):
            return exists(f"{self.path}/{_ABOUT}/{_MANIFEST}")
        return False

    def _read(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return read_bytes(f"{self.path}/{name}")
        return b""


def _cast(x: jax.Array, dtype: Any) -> jax.Array:
    return _copy_on_host(x, dtype) if is_offloaded(x) and x.dtype != dtype else x.astype(dtype)


def _copy_on_host(x: jax.Array, dtype: Any) -> jax.Array:
    """Of an offloaded array, through NumPy, since JAX neither copies nor computes within host memory."""
    shards = {str(shard.index): shard.data for shard in x.addressable_shards}
    return jax.make_array_from_callback(x.shape, x.sharding, lambda index: np.array(shards[str(index)], dtype))


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    return exists(f"{path}/{_COMMIT_FILE}" if is_remote(path) else f"{path}/{_ABOUT}/")


def checkpoint_at(name: str) -> Checkpoint:
    """The checkpoint that a user means by a path: itself, or the newest that opens in a run or its `checkpoints/`."""
    path = full_path(name)
    if is_checkpoint(path):
        return Checkpoint(path)
    series = CheckpointSeries(path if path.endswith("/checkpoints") else f"{path}/checkpoints")
    found = best_checkpoint(path) or _first_that_opens(series, reversed(series.steps()))
    if not found:
        raise InputError(f"{path} is not a jaxlm checkpoint, nor a run that has one")
    return found


def best_checkpoint(path: str) -> Checkpoint | None:
    """The checkpoint that `RUN/best` stands for. None for any other path, or if a folder has that name."""
    run, _, name = path.rpartition("/")
    series = CheckpointSeries(f"{run}/checkpoints")
    if name != "best" or storage.is_folder(path) or not (steps := series.steps()):
        return None
    try:
        ranked = [entry["step"] for entry in json.loads(read_bytes(f"{run}/{BEST_FILE}"))]
    except FileNotFoundError:
        ranked = []
    except (ValueError, RecursionError, LookupError, TypeError):
        raise InputError(f"{run}/{BEST_FILE} is damaged; run the training command again, which rewrites it") from None
    if not (found := _first_that_opens(series, (step for step in ranked if step in steps))):
        fix = f"train with --checkpoint.keep_best 1, or name a checkpoint, such as {series.path(steps[-1])}"
        raise InputError(f"{run} has kept no best checkpoint; {fix}")
    log.info(f"The best checkpoint is {found.path}")
    return found


def previous_folders(run: str) -> Iterator[str]:
    """Where starting over puts the earlier runs of a folder, in the order in which it fills them."""
    return (f"{run}/previous/{number}" for number in itertools.count(1))


def where_moved(path: str) -> str:
    """A line for an error about a checkpoint, if starting its run over has moved it."""
    if (run := storage.run_of(path)) == path:
        return ""
    places = (folder + path.removeprefix(run) for folder in itertools.takewhile(storage.exists, previous_folders(run)))
    found = " or ".join(filter(is_checkpoint, places))
    return f"\n{run} has started over, which moved that checkpoint to {found}" if found else ""


def _first_that_opens(series: "CheckpointSeries", steps: Iterable[int]) -> Checkpoint | None:
    damage = None
    for step in steps:
        try:
            (checkpoint := Checkpoint(series.path(step))).confirm()
            return checkpoint
        except DamagedCheckpoint as error:
            log.warning(f"{error}; skipping it")
            damage = error
    if damage:
        raise damage
    return None


# --- Saving ---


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
        is_kept: Callable[[int], bool] = lambda step: False,
    ) -> None:
        """Returns once the arrays are copied off the devices. Writes, confirms and prunes in the background."""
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
            self.prune(prunes_from, is_kept)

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

    def prune(self, first: int, is_kept: Callable[[int], bool]) -> None:
        """Deletes those that are older than the newest `keep` that open. Those before `first` do not count."""
        if is_leader() and 0 < self._keep < len(steps := [step for step in self.steps() if step >= first]):
            kept = list(itertools.islice(filter(self._opens, reversed(steps)), self._keep))
            for old in steps:
                if len(kept) == self._keep and old < kept[-1] and not is_kept(old):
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


def set_aside(path: str, folder: str) -> None:
    """Moves a folder from within `folder` to `set-aside/`, where nothing reads it and nothing deletes it."""
    require_held(folder)
    first = f"{folder}/{_SET_ASIDE}/{path.removeprefix(f'{folder}/').replace('/', '-')}"
    places = (f"{first}-{copy}" if copy else first for copy in itertools.count())
    move(path, next(place for place in places if not exists(place)))


def move(path: str, place: str) -> None:
    """Moves a file or a folder. In a bucket that copies it, and then deletes it."""
    if is_remote(place):
        with storage.remote(place) as filesystem:  # not its `copy`, which takes a pattern
            files = storage.files_under(path)
            storage.in_parallel(lambda file: filesystem.cp_file(file, f"{place}{file.removeprefix(path)}"), files)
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
        remove(f"{path}/{_COMMIT_FILE}")
        remove(path)
    else:
        require_held(path)
        os.rename(path, path + _DELETING)
        remove(path + _DELETING)


def checkpointables(
    trees: Mapping[str, Any], metadata: Mapping[str, Any], files: Mapping[str, bytes]
) -> dict[str, Any]:
    """What Orbax must write for `Checkpoint` to read."""
    by_name = {tree: named(values) for tree, values in trees.items()}
    records = jax.tree.map(
        lambda x, checksum: {"dtype": x.dtype.name, "shape": x.shape, "checksum": checksum},
        by_name,
        checksums(by_name),
    )
    digests = {name: _digest(content) for name, content in files.items()}
    manifest = {"format": FORMAT, "facts": metadata, "files": digests, "arrays": records}
    # Orbax would write an offloaded array from its own buffer, which the next step then could not take over.
    by_name = jax.tree.map(lambda x: _copy_on_host(x, x.dtype) if is_offloaded(x) else x, by_name)
    return {**by_name, _ABOUT: _Files({**files, _MANIFEST: sealed(manifest)})}


class _Files:
    """Has Orbax write plain files inside its atomic save (its `StatefulCheckpointable` protocol)."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    async def save(self, directory: Any) -> Awaitable[None]:
        async def write() -> None:
            folder = await directory.await_creation()
            if jax.process_index() == 0:
                for name, content in self._files.items():
                    (folder / name).write_bytes(content)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise NotImplementedError("Checkpoint.files reads these without Orbax")


# --- Manifests ---


def sealed(manifest: Mapping[str, Any]) -> bytes:
    """The manifest as JSON, with a checksum of itself."""
    return json.dumps({**manifest, "sha256": _digest(_canonical(manifest))}, indent=1).encode()


def unsealed(content: bytes) -> dict[str, Any] | None:
    """What `sealed` was given, or None if any of it has changed."""
    try:
        manifest = json.loads(content)
        return manifest if manifest.pop("sha256") == _digest(_canonical(manifest)) else None
    except (ValueError, KeyError, AttributeError, TypeError):
        return None


def named(tree: Any) -> dict[str, Any]:
    """The leaves of a tree, by dotted name."""
    return {array_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def array_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _canonical(manifest: Any) -> bytes:
    return json.dumps(manifest, sort_keys=True).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


# --- Checksums of arrays: computed on the devices, and the same for any sharding ---


def checksums(tree: Any) -> Any:
    """The tree with each array replaced by its checksum, an int. Any change to a single element changes that."""
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, checksum_vector(arrays).tolist())


def checksum_vector(arrays: list[jax.Array]) -> jax.Array:
    """A collective if the arrays span processes."""
    shardings = [x.sharding for x in arrays if getattr(x, "committed", False)]
    if not shardings:
        return _checksum_vector(arrays)
    mesh = getattr(shardings[0], "mesh", None) or Mesh(list(shardings[0].device_set), "device")
    return _checksum_program(mesh, _checksums_in_turns if any(map(is_offloaded, arrays)) else _checksum_vector)(arrays)


@functools.cache
def _checksum_program(mesh: Mesh, jitted: Any) -> Callable[[list[jax.Array]], jax.Array]:
    """Each device has a program of its own for its shards, which a restart should not compile again."""
    return with_compile_cache(jitted, mesh)


# The disabled pass makes float sums more accurate. On a CPU it would copy each array, and take ten times as long.
@functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": "tree_reduction_rewriter"})
def _checksum_vector(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([_checksum(x) for x in arrays], jnp.uint32)


@jax.jit
def _checksums_in_turns(arrays: list[jax.Array]) -> jax.Array:
    """Fetches each offloaded array only when the one before is done. A shard's type does not tell which those are."""
    found = [jnp.uint32(0)]
    for x in arrays:
        x, _ = jax.lax.optimization_barrier((x, found[-1]))
        found.append(_checksum(jax.device_put(x, jax.memory.Space.Device)))
    return jnp.array(found[1:], jnp.uint32)


def _checksum(x: jax.Array) -> jax.Array:
    """The wrapping sum of a hash of each element's bits and global index: an integer sum is the same in any order."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")).astype(jnp.uint32)
    return hash_with_index(bits).sum(dtype=jnp.uint32)


def hash_with_index(bits: jax.Array) -> jax.Array:
    """A hash of each uint32 and its global index, which is the same on any mesh."""
    index = jnp.zeros(bits.shape, jnp.uint32)
    for axis, size in enumerate(bits.shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
    return _mix(bits + (index + 1) * jnp.uint32(0x9E3779B9))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, which is one to one."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
