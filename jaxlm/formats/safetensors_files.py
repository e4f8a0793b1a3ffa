"""Weights in the safetensors files of `transformers`: reading them, also from 4 bits, and writing them.

Both directions go one tensor at a time, and each host keeps only the shards of its own devices.
"""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxlm.config import ModelConfig
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError, StorageError
from jaxlm.formats.bitsandbytes import STATE, FourBitTensor
from jaxlm.formats.family import Family
from jaxlm.formats.tensor_groups import TensorGroup, tensor_groups
from jaxlm.model.quantization import NF4, Quantized
from jaxlm.model.weights import Params
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.parallel.rendezvous import name_processes
from jaxlm.storage import read_bytes

Arrays = dict[str, np.ndarray]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9

# Constants that old files kept.
_BUFFERS = (".inv_freq", ".attention.bias", ".attention.masked_bias", ".attn.bias", ".attn.masked_bias")
_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_MXFP4_BLOCK = 32  # values that share a scale
_FLOATS = ("F64", "F32", "F16", "BF16")
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file


class TensorFiles:
    """The tensors in some safetensors files, by the names in the family's rules. Opening reads only the headers."""

    def __init__(self, files: Sequence[Path], family: Family, prefix: str = "") -> None:
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        self._sources: dict[str, tuple[Path, str]] = {}
        self._four_bit: dict[str, FourBitTensor] = {}
        self._has_conv1d = family.has_conv1d  # whose kernels bitsandbytes transposes
        for path in files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    self.metadata |= file.metadata() or {}
                    for stored in file.keys():  # noqa: SIM118
                        name, header = stored.removeprefix(prefix), file.get_slice(stored)
                        for pattern, replacement in family.renames.items():
                            name = re.sub(pattern, replacement, name)
                        self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()
                        self._sources[name] = path, stored
            except FileNotFoundError:
                raise InputError(f"{path} is missing; download it again") from None
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is truncated or damaged; download it again ({error})") from None
        if family.reads_mxfp4:
            self._list_mxfp4_as_bfloat16()
        self._list_four_bit_as_float32()

    def read(self, name: str) -> np.ndarray:
        if name in self._four_bit:
            values = self._four_bit[name].dequantized()
            return values.T if self._has_conv1d else values
        if name not in self._sources:
            return _from_mxfp4(self.read(f"{name}_blocks"), self.read(f"{name}_scales"))
        return self._read_as_stored(name)

    def read_quantized(self, name: str, kind: type[Quantized], is_transposed: bool) -> Quantized:
        """A kernel as [..., inputs, outputs]. One that is stored in NF4 keeps its bytes, and is not rounded again."""
        if kind is NF4 and (stored := self._four_bit.get(name)) and (packed := stored.as_nf4()):
            return NF4.from_packed(packed, *stored.shape[::-1])
        return kind.of(self.read(name).swapaxes(-1, -2) if is_transposed else self.read(name))

    def _read_as_stored(self, name: str) -> np.ndarray:
        path, stored = self._sources[name]
        # Opened each time, since an open file keeps every page that was read in this process's memory.
        with safetensors.safe_open(path, "numpy") as file:
            return np.asarray(file.get_tensor(stored))

    def _list_mxfp4_as_bfloat16(self) -> None:
        for name in [name.removesuffix("_scales") for name in self.shapes if name.endswith("_scales")]:
            blocks, scales = f"{name}_blocks", f"{name}_scales"
            shape = self.shapes[scales]
            fits = len(shape) == 3 and self.shapes.get(blocks) == (*shape, _MXFP4_BLOCK // 2)
            if fits and self.dtypes[blocks] == self.dtypes[scales] == "U8":
                del self.shapes[blocks], self.shapes[scales], self.dtypes[blocks], self.dtypes[scales]
                self.shapes[name], self.dtypes[name] = (shape[0], shape[2] * _MXFP4_BLOCK, shape[1]), "BF16"

    def _list_four_bit_as_float32(self) -> None:
        for state in [name for name in self.shapes if (found := STATE.fullmatch(name)) and found[1] in self.shapes]:
            tensor = FourBitTensor(state, self._read_as_stored, self.shapes)
            for part in tensor.parts:
                del self.shapes[part], self.dtypes[part]
            self._four_bit[tensor.name], self.dtypes[tensor.name] = tensor, "F32"
            self.shapes[tensor.name] = tensor.shape[::-1] if self._has_conv1d else tensor.shape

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
    files = TensorFiles([folder.path / name for name in names], family)
    if problems := list(_mismatches(files, family, config)):
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the weights of {folder.name} do not match its config.json: {'; '.join(problems[:3])}{more}")
    return files


def read_weights(files: TensorFiles, family: Family, config: ModelConfig, abstract: Mapping[str, Any]) -> Params:
    """The weights in `abstract`, with its dtypes and shardings."""
    params: Params = {}
    # A group exists twice while it moves to the devices, so the largest go first, when the most memory is free.
    groups = (group for group in _stored_groups(files, family, config) if abstract.keys() & group.weights)
    for group in sorted(groups, key=lambda group: -len(group.tensors) * math.prod(group.shape)):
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


def write_tensors(path: Path, tensors: Arrays, metadata: Mapping[str, str] = {}) -> None:
    # safetensors silently writes the wrong values for a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt", **metadata})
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
    if batch:
        yield batch


def _from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """[experts, inputs, outputs] in bfloat16, which holds each value exactly.

    `blocks` is [experts, outputs, inputs / 32, 16], with two values in a byte, the low bits first.
    Each block is multiplied by 2 ** (scale - 127).
    """
    values = np.empty((*scales.shape[:2], scales.shape[2] * _MXFP4_BLOCK), jnp.bfloat16)
    pairs = np.stack([np.tile(_FP4_VALUES, 16), np.repeat(_FP4_VALUES, 16)], -1)  # of each byte
    for expert, (own_blocks, own_scales) in enumerate(zip(blocks, scales, strict=True)):
        exponents = own_scales.astype(np.int32)[..., None, None] - 127
        values[expert] = np.ldexp(pairs[own_blocks], exponents).reshape(values.shape[1:])
    return values.swapaxes(1, 2)


def _stored_groups(files: TensorFiles, family: Family, config: ModelConfig) -> Iterator[TensorGroup]:
    """A file has either a tensor for each expert, or one for all of a layer's experts."""
    if family.fused_experts and family.fused_experts[0].module.format(config.layers - 1) in files.shapes:
        family = dataclasses.replace(family, tensors=family.tensors + family.fused_experts)
    return tensor_groups(family, config)


def _mismatches(files: TensorFiles, family: Family, config: ModelConfig) -> Iterator[str]:
    expected: dict[str, tuple[int, ...]] = {}
    for group in _stored_groups(files, family, config):
        expected |= dict.fromkeys(group.tensors, group.shape)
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
        elif not (name.endswith(_BUFFERS) or name.startswith(family.unused_tensors)):
            yield f"{name} is unexpected"


def _read_group(files: TensorFiles, group: TensorGroup, abstract: Mapping[str, Any]) -> Params:
    """Gathers the shards of this host's devices in host memory, layer by layer, and then moves them to the devices."""
    wanted = [name for name in group.weights if name in abstract]
    shards, like = {name: HostShards(abstract[name]) for name in wanted}, abstract[wanted[0]]
    for place, tensor in zip(group.places, group.tensors, strict=True):
        if isinstance(like, Quantized):
            weights: list[Any] = group.split_quantized(
                files.read_quantized(tensor, type(like), group.layout == "transposed")
            )
        else:
            weights = group.split(files.read(tensor))
        for name, values in zip(group.weights, weights, strict=True):
            if name in wanted:
                shards[name].put(place, values)
    return {name: shards.pop(name).to_devices() for name in wanted}  # each is freed before the next is copied


class HostShards:
    """The shards of a weight that this host's devices hold, to be filled in a layer at a time."""

    def __init__(self, abstract: Any) -> None:
        self._likes, self._structure = jax.tree.flatten(abstract)  # a quantized weight has several arrays
        self._shards = [  # each with its index. The key is that index as text, so replicas share one entry
            {
                str(index): (index, np.empty(like.sharding.shard_shape(like.shape), like.dtype))
                for index in like.sharding.addressable_devices_indices_map(like.shape).values()
            }
            for like in self._likes
        ]

    def put(self, place: tuple[int, ...], weight: Any) -> None:
        for like, shards, values in zip(self._likes, self._shards, jax.tree.leaves(weight), strict=True):
            for index, shard in shards.values():
                # The experts may be sharded, so this place may be another device's.
                held = [range(size)[part] for size, part in zip(like.shape, index, strict=True)]
                if all(number in own for number, own in zip(place, held, strict=False)):
                    shard[tuple(map(range.index, held, place))] = values[index[len(place) :]]

    def to_devices(self) -> Any:
        def array(like: Any, shards: dict[str, Any]) -> jax.Array:
            return jax.make_array_from_callback(like.shape, like.sharding, lambda index: shards[str(index)][1])

        return jax.block_until_ready(jax.tree.unflatten(self._structure, map(array, self._likes, self._shards)))


def _pop_tensors(family: Family, config: ModelConfig, params: Params) -> Iterator[tuple[str, np.ndarray]]:
    for group in tensor_groups(family, config):
        weights = [np.asarray(params.pop(name)) for name in group.weights]
        for place, name in zip(group.places, group.tensors, strict=True):
            yield name, group.join([weight[place] for weight in weights])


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
