"""What one checkpoint holds, and reading it back.

N/<tree>/              an Orbax tree of arrays by dotted name, such as `params` and `optimizer`
N/about/manifest.json  the format version, the caller's facts, and a checksum of everything else
N/about/<file>         small files, such as the tokenizer's
"""

import hashlib
import json
from collections.abc import Awaitable, Mapping
from typing import Any

import jax
from etils import epath

from jaxlm.checkpoint.checksum import checksums
from jaxlm.errors import InputError, OutOfMemoryError, StorageError
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.parallel.processes import gathered
from jaxlm.storage import full_path, is_remote

FORMAT = 1
# A bucket cannot rename a folder, so Orbax writes a checkpoint in place there, and this file last.
COMMIT_FILE = "commit_success.txt"
_ABOUT = "about"
_MANIFEST = "manifest.json"


class DamagedCheckpoint(StorageError):
    def __init__(self, path: epath.PathLike, damage: str, state: str = "damaged", kind: str = "checkpoint") -> None:
        super().__init__(f"the {kind} {path} is {state}: {damage}")
        self.path = str(path)


class Checkpoint:
    """A finished checkpoint. Opening one reads only its manifest, and reading it changes no file."""

    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(full_path(path))
        if not is_checkpoint(self.path):
            raise InputError(f"{self.path} is not a jaxlm checkpoint")
        file = self.path / _ABOUT / _MANIFEST
        if not (manifest := file.exists() and unsealed(file.read_bytes())):
            raise DamagedCheckpoint(self.path, f"{_MANIFEST} does not match its checksum")
        if manifest["format"] > FORMAT:
            raise InputError(f"{self.path} has format {manifest['format']}, from a newer jaxlm; upgrade to open it")
        self.facts: dict[str, Any] = manifest["facts"]
        self._manifest = manifest

    def files(self) -> dict[str, bytes]:
        files = {}
        for name, digest in self._manifest["files"].items():
            path = self.path / _ABOUT / name
            files[name] = path.read_bytes() if path.exists() else b""
            if _digest(files[name]) != digest:
                raise DamagedCheckpoint(self.path, f"{name} does not match its checksum")
        return files

    def digest(self, tree: str) -> str:
        """Of one tree's arrays, from the checksums that loading verifies."""
        return _digest(_canonical(self._manifest["arrays"][tree]))

    def load(self, **abstract: Any) -> dict[str, Any]:
        """The named trees, verified, with the structures, dtypes and shardings of the given ones.

        If any process cannot read its shards, all raise.
        """
        from orbax.checkpoint import v1 as ocp

        records = self._manifest["arrays"]
        for tree, likes in abstract.items():
            for name, like in named(likes).items():
                if records[tree].get(name, {}).get("shape") != list(like.shape):
                    raise InputError(
                        f"{self.path} holds no {tree} {name} of shape {like.shape}, so it is of another optimizer, "
                        "precision or model; to keep only its weights, start a new run with --init_from"
                    )
        # Read as saved, since that is what the checksums describe.
        wanted = {
            tree: {name: like.update(dtype=records[tree][name]["dtype"]) for name, like in named(likes).items()}
            for tree, likes in abstract.items()
        }
        alone, problem = ocp.Context(), None  # in Orbax's own barrier, the rest would wait for one that failed
        alone.multiprocessing.active_processes = {jax.process_index()}
        alone.multiprocessing.primary_host = jax.process_index()
        alone.pytree.loading.partial_load = True  # a caller may take the arrays a few at a time
        try:
            with alone:
                loaded = ocp.load_checkpointables(self.path, wanted)
        except Exception as error:  # Orbax raises a bare Exception for a file that is cut short
            if is_out_of_memory(error):
                raise OutOfMemoryError(f"{self.path} does not fit in memory; load it on more devices") from None
            problem = " ".join(str(error).split())[:300] or type(error).__name__
        if problem := next(filter(None, gathered(problem)), None):
            raise DamagedCheckpoint(self.path, problem, "damaged or out of reach")
        for tree, sums in checksums(loaded).items():
            for name, checksum in sums.items():
                if checksum != records[tree][name]["checksum"]:
                    raise DamagedCheckpoint(self.path, f"{tree} {name} does not match its checksum")
        return {
            tree: jax.tree.map_with_path(
                lambda path, like, arrays=loaded[tree]: arrays.pop(array_name(path)).astype(like.dtype), likes
            )
            for tree, likes in abstract.items()
        }


def is_checkpoint(path: epath.Path) -> bool:
    return (path / COMMIT_FILE).exists() if is_remote(path) else (path / _ABOUT).is_dir()


def checkpointables(trees: Mapping[str, Any], facts: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """What Orbax must write for `Checkpoint` to read."""
    arrays = {tree: named(values) for tree, values in trees.items()}
    records = jax.tree.map(
        lambda x, checksum: {"dtype": x.dtype.name, "shape": x.shape, "checksum": checksum},
        arrays,
        checksums(arrays),
    )
    digests = {name: _digest(content) for name, content in files.items()}
    manifest = {"format": FORMAT, "facts": facts, "files": digests, "arrays": records}
    return {**arrays, _ABOUT: _Files({**files, _MANIFEST: sealed(manifest)})}


def sealed(manifest: Mapping[str, Any]) -> bytes:
    """As JSON, with a checksum of itself."""
    return json.dumps({**manifest, "sha256": _digest(_canonical(manifest))}, indent=1).encode()


def unsealed(content: bytes) -> dict[str, Any] | None:
    """What `sealed` was given, or None if any of it has changed."""
    try:
        manifest = json.loads(content)
        return manifest if manifest.pop("sha256") == _digest(_canonical(manifest)) else None
    except (ValueError, KeyError, AttributeError, TypeError):
        return None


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


def named(tree: Any) -> dict[str, Any]:
    return {array_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def array_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _canonical(manifest: Any) -> bytes:
    return json.dumps(manifest, sort_keys=True).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
