"""Snapshots that a dying run wrote out. Each process writes alone, so it needs none of the others to be alive.

STEP/COLUMN-PROCESS/arrays.bin     one device's shards, end to end
STEP/COLUMN-PROCESS/manifest.json  written last: the format, the metadata, and each shard's place and checksum
survivors/PROCESS                  empty: that process outlived the fault, and has shards to write
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxlm.checkpoint.format import DamagedCheckpoint, sealed, unsealed
from jaxlm.errors import InputError
from jaxlm.recovery.snapshot import Part, Shard, Snapshot
from jaxlm.storage import files_under, is_remote, names_in, read_bytes, remove, write_bytes, writing

FORMAT = 1
_ARRAYS, _MANIFEST = "arrays.bin", "manifest.json"


class SnapshotFolder:
    def __init__(self, folder: epath.Path) -> None:
        self.folder, self._survivors = folder, folder / "survivors"

    def steps(self) -> list[int]:
        """Oldest first, whether whole or not."""
        return _numbers_in(self.folder)

    def write(self, step: int, part: Part, columns: int, metadata: dict[str, Any]) -> None:
        place, arrays = f"{self.folder}/{step}/{part.column}-{jax.process_index()}", part.read()
        with writing(f"{place}/{_ARRAYS}") as file:
            for array in arrays.values():
                file.write(array.reshape(-1).view(np.uint8).data)
        shards = [
            {"name": name, "dtype": arrays[name].dtype.name, "box": shard.box, "checksum": shard.checksum}
            for name, shard in part.describe().items()
        ]
        manifest = {"format": FORMAT, "facts": metadata, "column": part.column, "columns": columns, "shards": shards}
        write_bytes(f"{place}/{_MANIFEST}", sealed(manifest))

    def open(self, step: int, damage: dict[str, str]) -> Snapshot | None:
        """The snapshot of `step`, if its parts cover the state. Adds to `damage` what it cannot read.

        It reads one manifest, and each other when it is needed: there is one for each device, and every host is here.
        """
        folder = self.folder / str(step)
        # A part without a manifest is one whose writer died first.
        names = [file.split("/")[-2] for file in files_under(str(folder)) if file.endswith(f"/{_MANIFEST}")]
        columns = {f"{folder}/{name}": int(found[1]) for name in names if (found := re.fullmatch(r"(\d+)-\d+", name))}
        manifest_at = functools.cache(functools.partial(_read_manifest, damage))
        first = next(filter(None, map(manifest_at, columns)), None)
        if first is None or len(set(columns.values())) < first["columns"]:
            return None
        parts = [_part(place, column, manifest_at) for place, column in columns.items()]
        return Snapshot(str(folder), first["facts"], parts, damage)

    def remove(self, step: int) -> None:
        remove(f"{self.folder}/{step}")

    def add_survivor(self, process: int) -> None:
        write_bytes(f"{self._survivors}/{process}", b"")

    def survivors(self) -> set[int]:
        return set(_numbers_in(self._survivors))

    def forget_survivors(self) -> None:
        remove(str(self._survivors))


def _numbers_in(folder: epath.Path) -> list[int]:
    return sorted(int(name) for name in names_in(str(folder)) if name.isdecimal())


def _read_manifest(damage: dict[str, str], place: str) -> dict[str, Any] | None:
    try:
        manifest = unsealed(read_bytes(f"{place}/{_MANIFEST}"))
    except FileNotFoundError:  # set aside since it was listed
        return None
    if manifest is None:
        damage[place] = str(_damaged_manifest(place))
    elif manifest["format"] > FORMAT:
        raise InputError(f"{place} has format {manifest['format']}, from a newer jaxlm; upgrade to open it")
    return manifest


def _damaged_manifest(place: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(place, f"{_MANIFEST} does not match its checksum", kind="snapshot")


def _part(place: str, column: int, manifest_at: Callable[[str], dict[str, Any] | None]) -> Part:
    def records() -> list[dict[str, Any]]:
        if not (manifest := manifest_at(place)):
            raise _damaged_manifest(place)
        return manifest["shards"]

    def describe() -> dict[str, Shard]:
        return {shard["name"]: Shard(shard["box"], shard["checksum"]) for shard in records()}

    def read() -> dict[str, np.ndarray]:
        shards = records()
        path, arrays, offset = f"{place}/{_ARRAYS}", {}, 0
        try:
            content: Any = read_bytes(path) if is_remote(path) else np.memmap(path, mode="r")
            for shard in shards:
                shape = [stop - start for start, stop in shard["box"]]
                array = np.frombuffer(content, jnp.dtype(shard["dtype"]), math.prod(shape), offset)
                arrays[shard["name"]], offset = array.reshape(shape), offset + array.nbytes
        except (FileNotFoundError, ValueError):
            raise DamagedCheckpoint(place, f"{_ARRAYS} is missing or cut short", kind="snapshot") from None
        return arrays

    return Part(place, column, functools.cache(describe), read)
