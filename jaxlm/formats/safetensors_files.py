"""Safetensors files to sharded arrays, a tensor at a time. A host keeps only its own devices' shards."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxlm.config import ModelConfig
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError
from jaxlm.formats.tensors import Group, groups, module_names
from jaxlm.model.weights import Params
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.parallel.rendezvous import name_processes
from jaxlm.storage import read_bytes

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_NOT_WEIGHTS = (".inv_freq", ".attention.bias", ".attention.masked_bias")  # constants that old files kept
_FLOATS = ("F64", "F32", "F16", "BF16")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file


class Tensors:
    """What some safetensors files hold. Opening them reads only their headers."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._places: dict[str, Path] = {}
        for path in files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        header = file.get_slice(name)
                        self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()
                        self._places[name] = path
            except FileNotFoundError:
                raise InputError(f"{path} is missing; download it again") from None
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is cut short or damaged; download it again ({error})") from None

    def read(self, name: str) -> np.ndarray:
        # Opened each time, since an open file keeps every page that was read in this process's memory.
        with safetensors.safe_open(self._places[name], "numpy") as file:
            return np.asarray(file.get_tensor(name))

    @functools.cached_property
    def digest(self) -> str:
        """Of every byte. All processes must ask at the same point, since each hashes only some of the files.

        A host may have its own copy of them, so they also compare samples of every file.
        """
        samples = all_gather_object(_sampled_digest(self.files))
        if odd := [rank for rank, sample in enumerate(samples) if sample != samples[0]]:
            raise InputError(
                f"the weights in {self.files[0].parent} differ between process 0 and {name_processes(odd)}; "
                "give every host the same files"
            )
        mine = range(jax.process_index(), len(self.files), jax.process_count())
        shares = all_gather_object([(number, _file_digest(self.files[number])) for number in mine])
        in_order = sorted(pair for share in shares for pair in share)
        return hashlib.sha256(b"".join(bytes.fromhex(digest) for _, digest in in_order)).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled_digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(f"{size} ".encode())
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(read_bytes(str(path), start, start + _SAMPLE_BYTES))
    return digest.hexdigest()


def open_weights(folder: ModelFolder, config: ModelConfig) -> Tensors:
    """Downloads the weights if need be, and checks that they are those which `config` describes."""
    index = {} if (folder.path / SINGLE_FILE).exists() else folder.json(INDEX_FILE).get("weight_map", {})
    if not (isinstance(index, dict) and all(isinstance(name, str) for name in index.values())):
        raise InputError(f"{folder.name}/{INDEX_FILE}: weight_map must give each tensor the name of its file")
    names = sorted(set(index.values())) or [SINGLE_FILE]
    folder.fetch(names)
    if not index and not (folder.path / SINGLE_FILE).exists():
        raise InputError(
            f"{folder.name} has no {SINGLE_FILE} or {INDEX_FILE}. jaxlm never opens pickled weights (.bin, .pt); "
            "save them again with `save_pretrained` in `transformers`"
        )
    tensors = Tensors([folder.path / name for name in names])
    if problems := list(_mismatches(tensors, config)):
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the weights of {folder.name} do not match its config.json: {'; '.join(problems[:3])}{more}")
    return tensors


def read_weights(tensors: Tensors, config: ModelConfig, abstract: Mapping[str, Any]) -> Params:
    """Arrays with the dtypes and shardings of `abstract`."""
    params: Params = {}
    # A group exists twice while it moves to the devices, so the largest go first, when there is most room.
    for group in sorted(groups(config), key=lambda group: -len(group.tensors) * math.prod(group.shape)):
        params |= _read_group(tensors, group, abstract)
    return params


def _read_group(tensors: Tensors, group: Group, abstract: Mapping[str, Any]) -> Params:
    like = abstract[group.weights[0]]
    indices = {str(index): index for index in like.sharding.addressable_devices_indices_map(like.shape).values()}
    shape = like.sharding.shard_shape(like.shape)
    shards = {name: {key: np.empty(shape, abstract[name].dtype) for key in indices} for name in group.weights}
    for layer, tensor in enumerate(group.tensors):
        for name, values in zip(group.weights, group.split(tensors.read(tensor)), strict=True):
            for key, index in indices.items():
                shards[name][key][layer if group.is_stacked else ...] = values[index[-values.ndim :]]

    def place(mine: dict[str, np.ndarray]) -> jax.Array:
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: mine[str(index)])

    return jax.block_until_ready({name: place(mine) for name, mine in shards.items()})


def _mismatches(tensors: Tensors, config: ModelConfig) -> Iterator[str]:
    expected = {tensor: group.shape for group in groups(config) for tensor in group.tensors}
    for name, shape in expected.items():
        if name not in tensors.shapes:
            yield f"{name} is missing"
        elif tensors.shapes[name] != shape:
            yield f"{name} has shape {tensors.shapes[name]}, not {shape}"
        elif tensors.dtypes[name] not in _FLOATS:
            yield f"{name} is quantized ({tensors.dtypes[name]})"
    embedding, head = (f"{module_names(config)[name]}.weight" for name in ("embedding", "head"))
    for name in sorted(tensors.shapes.keys() - expected.keys()):
        if name == head and embedding in tensors.shapes:
            if not np.array_equal(tensors.read(head), tensors.read(embedding)):
                yield f"tie_word_embeddings is true, but {head} differs from {embedding}"
        elif not name.endswith(_NOT_WEIGHTS):
            yield f"{name} has no place in the model"
