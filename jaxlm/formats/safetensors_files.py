"""Weights in the safetensors files of `transformers`: which tensor holds which weight, reading them, and writing them.

Both directions go one tensor at a time, and each host keeps only the shards of its own devices.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxlm.config import ModelConfig
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError, StorageError
from jaxlm.formats.families import Family
from jaxlm.model.transformer import Transformer, block_groups
from jaxlm.model.weights import Params, Role, declared, is_stacked
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.parallel.rendezvous import name_processes
from jaxlm.storage import read_bytes

Arrays = dict[str, np.ndarray]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9

_BUFFERS = (".inv_freq", ".attention.bias", ".attention.masked_bias")  # constants that old files kept
_FLOATS = ("F64", "F32", "F16", "BF16")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file


class TensorGroup(NamedTuple):
    """One tensor of every layer, or one tensor outside the layers, and the jaxlm weights that it holds."""

    tensors: list[str]
    shape: tuple[int, ...]  # of each tensor
    weights: list[str]  # several, if the family fuses them
    rows: list[int]  # how much of the tensor's first axis each weight takes
    pieces: int  # fused weights are cut into this many pieces, which alternate
    role: Role
    is_stacked: bool

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        """One layer of each weight, from that layer's tensor."""
        parts = [tensor]
        if len(self.weights) > 1:
            rest, starts = tensor.shape[1:], np.cumsum(self.rows[:-1]) // self.pieces
            parts = [part.reshape(-1, *rest) for part in np.split(tensor.reshape(self.pieces, -1, *rest), starts, 1)]
        return [self._transposed(part) for part in parts]

    def join(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`. The result is contiguous."""
        parts = [self._transposed(weight) for weight in weights]
        if len(parts) > 1:
            rest = parts[0].shape[1:]
            parts = [np.concatenate([part.reshape(self.pieces, -1, *rest) for part in parts], 1).reshape(-1, *rest)]
        return np.ascontiguousarray(parts[0])

    def _transposed(self, array: np.ndarray) -> np.ndarray:
        return array.T if self.role == "matrix" else array  # PyTorch's kernels are [outputs, inputs]


def tensor_groups(family: Family, config: ModelConfig) -> Iterator[TensorGroup]:
    """Applies the family's tensor rules to every weight that the model declares."""
    params = declared(Transformer(config))
    layers = {group: numbers for group, (_, numbers) in block_groups(config).items()}
    # Keep this order. It decides which file each tensor is exported to, and so the fingerprint of the export.
    for name in sorted(params, key=lambda name: (".q." not in name, name)):
        param, module = params[name], name.rpartition(".")[0] or name
        rule = family.rule_for(module)
        if module != rule.holds[0]:
            continue  # it is fused into the group of that first module
        weights = [held + name.removeprefix(module) for held in rule.holds]
        shapes = [params[weight].shape[1:] if is_stacked(param) else params[weight].shape for weight in weights]
        shapes = [shape[::-1] if param.role == "matrix" else shape for shape in shapes]
        rows = [shape[0] for shape in shapes]
        tensor = f"{rule.module}.{'bias' if name.endswith('.bias') else 'weight'}"
        yield TensorGroup(
            tensors=[tensor.format(layer) for layer in layers[name.split(".")[0]]] if is_stacked(param) else [tensor],
            shape=(sum(rows), *shapes[0][1:]),
            weights=weights,
            rows=rows,
            pieces=getattr(config, rule.interleaved_by) if rule.interleaved_by else 1,
            role=param.role,
            is_stacked=is_stacked(param),
        )


class TensorFiles:
    """The tensors in some safetensors files. Opening them reads only their headers."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._file_of: dict[str, Path] = {}
        for path in files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        header = file.get_slice(name)
                        self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()
                        self._file_of[name] = path
            except FileNotFoundError:
                raise InputError(f"{path} is missing; download it again") from None
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is truncated or damaged; download it again ({error})") from None

    def read(self, name: str) -> np.ndarray:
        # Opened each time, since an open file keeps every page that was read in this process's memory.
        with safetensors.safe_open(self._file_of[name], "numpy") as file:
            return np.asarray(file.get_tensor(name))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of every byte. This is a collective: each process hashes only some of the files.

        Each host may have its own copy of the files, so the processes also compare samples of every file.
        """
        samples = all_gather_object(_sampled_digest(self.files))
        if differing := [rank for rank, sample in enumerate(samples) if sample != samples[0]]:
            raise InputError(
                f"the weights in {self.files[0].parent} differ between process 0 and {name_processes(differing)}; "
                "give every host the same files"
            )
        mine = range(jax.process_index(), len(self.files), jax.process_count())
        shares = all_gather_object([(number, _file_digest(self.files[number])) for number in mine])
        in_order = sorted(pair for share in shares for pair in share)
        return hashlib.sha256(b"".join(bytes.fromhex(digest) for _, digest in in_order)).hexdigest()


def open_weights(folder: ModelFolder, family: Family, config: ModelConfig) -> TensorFiles:
    """Downloads the weights if necessary, and checks their names, shapes and dtypes against `config`."""
    index = {} if (folder.path / SINGLE_FILE).exists() else folder.json(INDEX_FILE).get("weight_map", {})
    if not (isinstance(index, dict) and all(isinstance(name, str) for name in index.values())):
        raise InputError(f"{folder.name}/{INDEX_FILE}: weight_map must map each tensor to the name of its file")
    names = sorted(set(index.values())) or [SINGLE_FILE]
    folder.fetch(names)
    if not index and not (folder.path / SINGLE_FILE).exists():
        raise InputError(
            f"{folder.name} has no {SINGLE_FILE} or {INDEX_FILE}. jaxlm never opens pickled weights (.bin, .pt); "
            "convert them to safetensors with `save_pretrained` in `transformers`"
        )
    files = TensorFiles([folder.path / name for name in names])
    if problems := list(_mismatches(files, family, config)):
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the weights of {folder.name} do not match its config.json: {'; '.join(problems[:3])}{more}")
    return files


def read_weights(files: TensorFiles, family: Family, config: ModelConfig, abstract: Mapping[str, Any]) -> Params:
    """All the weights, with the dtypes and shardings of `abstract`."""
    params: Params = {}
    # A group exists twice while it moves to the devices, so the largest go first, when the most memory is free.
    for group in sorted(tensor_groups(family, config), key=lambda group: -len(group.tensors) * math.prod(group.shape)):
        params |= _read_group(files, group, abstract)
    return params


def write_weights(
    folder: Path, family: Family, config: ModelConfig, params: Params, shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes one file, or several with an index. Empties `params` as it goes, so the model is never in memory twice."""
    contents: list[list[str]] = []
    total_bytes = 0
    for shard in in_batches(_pop_tensors(family, config, params), lambda tensor: tensor.nbytes, shard_bytes):
        write_tensors(folder / str(len(contents)), shard)  # its final name depends on the number of files
        contents.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(contents):05}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def write_tensors(path: Path, tensors: Arrays) -> None:
    # safetensors silently writes the wrong values for a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise StorageError(f"cannot write the weights: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and servers run as other users


def write_json(path: Path, content: Any) -> None:
    """Writes readable UTF-8. Text that has no UTF-8 form, such as an odd file name, gets JSON's escapes."""
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", "utf-8", "backslashreplace")


def in_batches(arrays: Iterable[tuple[str, Any]], size: Callable[[Any], int], limit: int) -> Iterator[dict[str, Any]]:
    """Groups named arrays, in order. A batch's size exceeds `limit` only if it holds a single array."""
    batch: dict[str, Any] = {}
    for name, array in arrays:
        if batch and size(array) + sum(map(size, batch.values())) > limit:
            yield batch
            batch = {}
        batch[name] = array
    yield batch


def _mismatches(files: TensorFiles, family: Family, config: ModelConfig) -> Iterator[str]:
    expected = {tensor: group.shape for group in tensor_groups(family, config) for tensor in group.tensors}
    for name, shape in expected.items():
        if name not in files.shapes:
            yield f"{name} is missing"
        elif files.shapes[name] != shape:
            yield f"{name} has shape {files.shapes[name]}, not {shape}"
        elif files.dtypes[name] not in _FLOATS:
            yield f"{name} is quantized ({files.dtypes[name]})"
    embedding, head = (f"{family.rule_for(name).module}.weight" for name in ("embedding", "head"))
    for name in sorted(files.shapes.keys() - expected.keys()):
        if name == head and embedding in files.shapes:
            if not np.array_equal(files.read(head), files.read(embedding)):
                yield f"tie_word_embeddings is true, but {head} differs from {embedding}"
        elif not name.endswith(_BUFFERS):
            yield f"{name} is unexpected"


def _read_group(files: TensorFiles, group: TensorGroup, abstract: Mapping[str, Any]) -> Params:
    """Gathers the shards of this host's devices in host memory, layer by layer, and then moves them to the devices."""
    shards = {name: _empty_shards(abstract[name]) for name in group.weights}
    for layer, tensor in enumerate(group.tensors):
        for name, values in zip(group.weights, group.split(files.read(tensor)), strict=True):
            for index, shard in shards[name].values():
                shard[layer if group.is_stacked else ...] = values[index[-values.ndim :]]

    def to_devices(name: str) -> jax.Array:
        like = abstract[name]
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: shards[name][str(index)][1])

    return jax.block_until_ready({name: to_devices(name) for name in group.weights})


def _empty_shards(like: Any) -> dict[str, tuple[Any, np.ndarray]]:
    """Each local shard, with its index. The key is that index as text, so replicas share one entry."""
    indices, shape = like.sharding.addressable_devices_indices_map(like.shape), like.sharding.shard_shape(like.shape)
    return {str(index): (index, np.empty(shape, like.dtype)) for index in indices.values()}


def _pop_tensors(family: Family, config: ModelConfig, params: Params) -> Iterator[tuple[str, np.ndarray]]:
    for group in tensor_groups(family, config):
        weights = [np.asarray(params.pop(name)) for name in group.weights]
        for layer, name in enumerate(group.tensors):
            yield name, group.join([weight[layer] if group.is_stacked else weight for weight in weights])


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
