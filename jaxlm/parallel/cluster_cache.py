"""A compile cache in which either every process finds a program or none does. It stands on private JAX APIs.

A program that one process loads while another compiles it deadlocks: on a CPU the two copies enter their collectives in
different orders, and on a GPU the one that compiles waits for the other's share of the autotuning. JAX's own cache
invites this, since hosts have their own disks and, on a CPU, each process has its own keys. Here the processes settle
on one set of programs as they start, and hand each other those that they lack.
"""

import contextlib
import hashlib

import fsspec
import jax
import numpy as np
from jax._src import cache_key, compilation_cache, distributed

from jaxlm.errors import StorageError
from jaxlm.parallel.processes import all_gather_object, barrier
from jaxlm.storage import DRAFT, accessing, full_path, read_bytes, write_bytes

_MOST_BYTES = 256 * 2**20  # of the newest programs, which stay in memory
_DIGEST_BYTES = 32
_TIMEOUT_MILLISECONDS = 600_000


class _ClusterCache:
    """What JAX asks of a cache. A new program goes only to disk: a slower process must not find it there."""

    def __init__(self, folder: str) -> None:
        self._path = folder
        self.programs: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self.programs.get(key)

    def put(self, key: str, program: bytes) -> None:
        with contextlib.suppress(OSError, StorageError):  # a full disk costs only the next start's time
            write_bytes(f"{self._path}/{key}", hashlib.sha256(program).digest() + program)

    def read_newest(self) -> None:
        """Leaves out damaged files, which would make this process alone compile."""
        with contextlib.suppress(OSError, StorageError), accessing(self._path) as bucket:
            files = (bucket or fsspec.filesystem("file")).ls(self._path, detail=True)
            room = _MOST_BYTES
            for file in sorted(files, key=lambda file: file["mtime"], reverse=True):
                key = file["name"].rpartition("/")[2]
                if key.endswith(DRAFT) or file["size"] > room:
                    continue
                content = read_bytes(f"{self._path}/{key}")
                if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
                    self.programs[key] = content[_DIGEST_BYTES:]
                    room -= file["size"]

    def share(self) -> None:
        """The first process that holds a program sends it to those that do not."""
        client, rank = distributed.global_state.client, distributed.global_state.process_id
        assert client
        held = [set(keys) for keys in all_gather_object(list(self.programs))]
        sent = []
        for key in sorted(set.union(*held) - set.intersection(*held)):
            name = f"jaxlm/compiled/programs/{key}"
            if rank == next(holder for holder, keys in enumerate(held) if key in keys):
                client.key_value_set_bytes(name, self.programs[key])
                sent.append(name)
            elif key not in self.programs:
                self.programs[key] = client.blocking_key_value_get_bytes(name, _TIMEOUT_MILLISECONDS)
                self.put(key, self.programs[key])
        barrier("compiled programs shared")
        for name in sent:
            client.key_value_delete(name)


def use_cluster_cache(root: str) -> None:
    """Takes the place of JAX's cache, in a folder under `root` for clusters of this hardware."""
    if isinstance(compilation_cache._cache, _ClusterCache):
        return
    # Each process describes the hardware in its own way, so the descriptions name the folder and not the keys.
    hardware = hashlib.sha256()
    cache_key._hash_accelerator_config(hardware, np.array(jax.devices()))
    cluster = hashlib.sha256("".join(all_gather_object(hardware.hexdigest())).encode())
    cache = _ClusterCache(f"{full_path(root)}/cluster-{cluster.hexdigest()[:16]}")
    cache.read_newest()
    cache.share()
    cache_key._hash_accelerator_config = cache_key._hash_devices  # type: ignore[assignment]
    compilation_cache._cache, compilation_cache._cache_initialized = cache, True  # type: ignore[assignment]
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # these too would differ between hosts
