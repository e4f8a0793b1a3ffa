"""Writing a model, or its LoRA adapter alone, as a GGUF file for llama.cpp, one tensor at a time."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Stored
from gguf import GGUFValueType, LlamaFileType

from jaxlm.config import ModelConfig
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.formats.gguf_architectures import Architecture, architecture_for, hyperparameters
from jaxlm.formats.gguf_tokenizer import tokenizer_settings
from jaxlm.formats.peft import fused_lora_matrices
from jaxlm.formats.safetensors_files import Arrays
from jaxlm.formats.tensor_groups import TensorGroup, tensor_groups
from jaxlm.model.lora import A, B, adapted_kernels
from jaxlm.model.rope import rope_frequencies

log = logging.getLogger(__name__)

ReadWeights = Callable[[list[dict[str, Any]]], Iterator[Arrays]]
"""Takes batches of weights' names, each with the dtype to read it in, and yields the weights of each batch in turn."""


class _Precision(NamedTuple):
    file_type: LlamaFileType
    matrices: Stored
    tables: Stored  # the embedding and the head, which 4 bits would hurt the most


_PRECISIONS = {
    "float32": _Precision(LlamaFileType.ALL_F32, Stored.F32, Stored.F32),
    "bfloat16": _Precision(LlamaFileType.MOSTLY_BF16, Stored.BF16, Stored.BF16),
    "q8_0": _Precision(LlamaFileType.MOSTLY_Q8_0, Stored.Q8_0, Stored.Q8_0),
    "q4_0": _Precision(LlamaFileType.MOSTLY_Q4_0, Stored.Q4_0, Stored.Q8_0),
}
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
_Listing = dict[str, tuple[tuple[int, ...], Stored]]  # the shape and the type of each tensor, in the file's order


def model_writer(
    config: ModelConfig, tokenizer: Tokenizer, dtype: str, read: ReadWeights, inexact_tokenizer: bool
) -> Callable[[Path], None]:
    """Refuses what llama.cpp cannot run, and returns the function that reads the weights and writes the file."""
    architecture, precision, rope = architecture_for(config), _PRECISIONS[dtype], _rope_tensors(config)
    settings = {f"{architecture.name}.{key}": value for key, value in hyperparameters(architecture, config).items()}
    settings |= tokenizer_settings(tokenizer, config.vocab_size, inexact_tokenizer) | {
        "general.type": "model",
        "general.file_type": int(precision.file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    groups = [(group, _stored_type(group, precision)) for group in _groups(architecture, config)]
    if odd := [group.tensors[0] for group, stored in groups if stored == Stored.F16]:
        log.warning(f"{dtype} needs rows of a multiple of 32 values, so tensors like {', '.join(odd[:3])} are float16")
    listing: _Listing = {name: (values.shape, Stored.F32) for name, values in rope.items()}
    listing |= {name: (group.shape, stored) for group, stored in groups for name in group.tensors}

    def tensors() -> Iterator[np.ndarray]:
        yield from rope.values()
        batches = [dict.fromkeys(g.weights, jnp.bfloat16 if kind == Stored.BF16 else jnp.float32) for g, kind in groups]
        for (group, _), weights in zip(groups, read(batches), strict=True):
            for place in group.places:
                yield group.join(
                    [_converted(architecture, config, name, weights[name][place]) for name in group.weights]
                )
            weights.clear()  # before the next are read

    return lambda path: _write(path, architecture, settings, listing, tensors())


def adapter_writer(config: ModelConfig, adapter: Arrays, scale: float, dtype: str) -> Callable[[Path], None]:
    """Likewise for LoRA matrices. Each follows the order of its kernel's inputs or outputs."""
    architecture = architecture_for(config)
    ordered: Arrays = {}
    for kernel, a, b in adapted_kernels(adapter):
        module = kernel.removesuffix("kernel")
        ordered[module + A] = a[:, _input_order(config, kernel)]
        ordered[module + B] = b[..., _output_order(architecture, config, kernel)]
    # llama.cpp scales by alpha / rank, with one alpha for the file, and a fused kernel's rank is the sum of its parts'.
    lowest = min(a.shape[-1] for _, a, _ in adapted_kernels(adapter))
    tensors: Arrays = {}
    for group in _groups(architecture, config):
        if group.role == "matrix" and any(kernel.removesuffix("kernel") + A in ordered for kernel in group.weights):
            for layer, name in enumerate(group.tensors):
                a, b = fused_lora_matrices(group, ordered, layer)
                tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b * (len(a) / lowest)}
    settings = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(scale * lowest)}
    listing = {name: (values.shape, _PRECISIONS[dtype].matrices) for name, values in tensors.items()}
    return lambda path: _write(path, architecture, settings, listing, tensors.values())


def _write(
    path: Path,
    architecture: Architecture,
    settings: Mapping[str, Any],
    listing: _Listing,
    tensors: Iterable[np.ndarray],
) -> None:
    with contextlib.closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        for key, value in settings.items():
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
        for name, (shape, stored) in listing.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, stored))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (_, stored), values in zip(listing.values(), tensors, strict=True):
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(values, np.float32), stored))


def _groups(architecture: Architecture, config: ModelConfig) -> Iterator[TensorGroup]:
    for group in tensor_groups(architecture.naming(config), config):
        if group.weights == ["embedding"] and config.tie_embeddings and architecture.needs_head:
            group = group._replace(tensors=[*group.tensors, "output.weight"], places=group.places * 2)
        yield group


def _stored_type(group: TensorGroup, precision: _Precision) -> Stored:
    """llama.cpp needs vectors, routers, filters and position embeddings in float32."""
    if group.weights[0] in ("embedding", "head"):
        stored = precision.tables
    else:
        stored = precision.matrices if group.role in ("matrix", "expert") else Stored.F32
    block, _ = gguf.GGML_QUANT_SIZES[stored]
    return Stored.F16 if group.shape[-1] % block else stored


def _rope_tensors(config: ModelConfig) -> Arrays:
    """What each frequency is divided by."""
    if config.rope_scaling == "llama3":
        plain = rope_frequencies(dataclasses.replace(config, rope_scaling="none"))
        return {"rope_freqs.weight": plain / rope_frequencies(config)}
    if config.rope_scaling == "longrope":
        factors = {"short": config.rope_short_factors, "long": config.rope_long_factors}
        return {f"rope_factors_{name}.weight": np.array(values) for name, values in factors.items()}
    return {}


# --- Where llama.cpp's weights differ from ours ---

_DELTA = "delta_blocks.attention."
_PER_VALUE = tuple(_DELTA + name for name in ("v.kernel", "z.kernel", "v_conv"))
_PER_VALUE_HEAD = tuple(_DELTA + name for name in ("a.kernel", "b.kernel", "a_log", "dt_bias"))
_Order = np.ndarray | slice


def _converted(architecture: Architecture, config: ModelConfig, name: str, values: np.ndarray) -> np.ndarray:
    """One layer's weight, still in jaxlm's layout."""
    values = values[_input_order(config, name)][..., _output_order(architecture, config, name)]
    if name.endswith("norm.scale") and config.norm == "zero_centered_rms":
        return values + 1
    return -np.exp(values) if name == f"{_DELTA}a_log" else values


def _input_order(config: ModelConfig, name: str) -> _Order:
    return _value_heads_tiled(config, config.delta_value_dim) if name == f"{_DELTA}o.kernel" else slice(None)


def _output_order(architecture: Architecture, config: ModelConfig, name: str) -> _Order:
    if architecture.rotates_neighbours and name.startswith(("blocks.attention.q.", "blocks.attention.k.")):
        heads = config.heads if ".q." in name else config.kv_heads
        return np.arange(heads * config.head_dim).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
    if name in _PER_VALUE + _PER_VALUE_HEAD:
        return _value_heads_tiled(config, config.delta_value_dim if name in _PER_VALUE else 1)
    return slice(None)


def _value_heads_tiled(config: ModelConfig, size: int) -> np.ndarray:
    """In jaxlm, the value heads of a key head are neighbours. In llama.cpp, they are `delta_key_heads` apart."""
    return np.arange(config.delta_value_heads * size).reshape(config.delta_key_heads, -1, size).swapaxes(0, 1).ravel()
