"""Snapshots that a dying run wrote out. Each process writes alone, so it needs none of the others to be alive.

STEP/COLUMN-PROCESS/arrays.bin     one device's shards, end to end
STEP/COLUMN-PROCESS/manifest.json  written last: the format, the facts, and each shard's place and checksum
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxlm.checkpoint.format import DamagedCheckpoint, sealed, unsealed
from jaxlm.errors import InputError
from jaxlm.recovery.snapshot import Part, Snapshot
from jaxlm.storage import is_remote, read_bytes, write_bytes, writing

FORMAT = 1
_ARRAYS, _MANIFEST = "arrays.bin", "manifest.json"


class SnapshotFolder:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """Oldest first, whether whole or not."""
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(int(path.name) for path in entries if path.name.isdecimal())

    def write(self, step: int, part: Part, columns: int, facts: dict[str, Any]) -> None:
        place, arrays = f"{self.folder}/{step}/{part.column}-{jax.process_index()}", part.read()
        with writing(f"{place}/{_ARRAYS}") as file:
            for array in arrays.values():
                file.write(array.reshape(-1).view(np.uint8).data)
        shards = [
            {"name": name, "dtype": array.dtype.name, "box": part.boxes[name], "checksum": checksum}
            for (name, array), checksum in zip(arrays.items(), part.checksums, strict=True)
        ]
        manifest = {"format": FORMAT, "facts": facts, "column": part.column, "columns": columns, "shards": shards}
        write_bytes(f"{place}/{_MANIFEST}", sealed(manifest))

    def open(self, step: int, damage: dict[str, str]) -> Snapshot | None:
        """The snapshot of `step`, if its parts cover the state. Adds to `damage` what it cannot read."""
        folder = self.folder / str(step)
        with ThreadPoolExecutor(16) as pool:  # in a bucket, each is a request
            places = sorted(map(str, folder.iterdir()))
            found = dict(zip(places, pool.map(functools.partial(_read_manifest, damage), places), strict=True))
        manifests = {place: manifest for place, manifest in found.items() if manifest}
        parts = [_part(place, manifest) for place, manifest in manifests.items()]
        first = next(iter(manifests.values()), None)
        if first is None or len({part.column for part in parts}) < first["columns"]:
            return None
        return Snapshot(str(folder), first["facts"], parts, damage)

    def remove(self, step: int) -> None:
        (self.folder / str(step)).rmtree(missing_ok=True)


def _read_manifest(damage: dict[str, str], place: str) -> dict[str, Any] | None:
    try:
        manifest = unsealed(read_bytes(f"{place}/{_MANIFEST}"))
    except (FileNotFoundError, NotADirectoryError):  # its writer died first
        return None
    if manifest is None:
        damage[place] = str(DamagedCheckpoint(place, f"{_MANIFEST} does not match its checksum", kind="snapshot"))
    elif manifest["format"] > FORMAT:
        raise InputError(f"{place} has format {manifest['format']}, from a newer jaxlm; upgrade to open it")
    return manifest


def _part(place: str, manifest: dict[str, Any]) -> Part:
    shards = manifest["shards"]

    def read() -> dict[str, np.ndarray]:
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

    boxes = {shard["name"]: shard["box"] for shard in shards}
    return Part(place, manifest["column"], boxes, [shard["checksum"] for shard in shards], read)
