"""LoRA adapters in the folder format of Hugging Face's PEFT library: reading them and writing them.

In jaxlm an adapter is a dict of all that LoRA trains, by weight name: the `lora_a` and `lora_b` matrices, and any
weights that train in full.
"""

import collections
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.config.fields import LARGEST_NUMBER
from jaxlm.config.sections import Quantize
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError, refuse
from jaxlm.formats.family import Family
from jaxlm.formats.safetensors_files import Arrays, TensorFiles, write_json, write_tensors
from jaxlm.formats.tensor_groups import TensorGroup, tensor_groups
from jaxlm.model.lora import A, B
from jaxlm.model.quantization import FORMATS

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
# PEFT uses the names of modules. `transformers` 5 calls every head this, even where the family's files do not.
_HEAD = "lm_head"
_HEAD_WEIGHT = f"{_HEAD}.weight"
_QUANTIZE = "jaxlm.lora.quantize"  # in the weights' metadata, since PEFT warns of other keys in its config
_MERGE_FIRST = "merge the adapter into its base with PEFT's `merge_and_unload` first"

_SUPPORTED: dict[str, Any] = {  # with their types
    **dict.fromkeys(("peft_type", "task_type", "bias", "base_model_name_or_path", "revision"), str),
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), str | list),
    **dict.fromkeys(("use_rslora", "ensure_weight_tying"), bool),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), dict),
    "r": int,
    "lora_alpha": int | float,
    "init_lora_weights": bool | str,
    "layers_to_transform": int | list,
    "modules_to_save": list,
}
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
# These matter only while PEFT initialises or trains an adapter, or on kinds of layers that these models lack.
_NO_EFFECT = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("fan_in_fan_out", "megatron_config", "megatron_core"),
)
KNOWN_FIELDS = {*_SUPPORTED, *_UNSUPPORTED, *_NO_EFFECT}
# The others, such as PiSSA, change the base's weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_PATTERN_KEY = r"(.*\.)?({})"  # a key of `rank_pattern` or `alpha_pattern` matches the end of a module's name


def adapter_base(folder: ModelFolder) -> str | None:
    """The base model that a PEFT folder names, with any revision."""
    settings = folder.json(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        return None
    return f"{name}@{revision}" if revision and not os.path.isdir(name) else name


def adapter_quantize(folder: ModelFolder, family: Family) -> Any:
    """The `lora.quantize` of an adapter that jaxlm exported from a QLoRA run, or else None."""
    quantize = _open_tensors(folder, family).metadata.get(_QUANTIZE)
    if quantize not in (None, *FORMATS):
        raise InputError(f"{folder.name} was trained on a base in {quantize!r:.40}, from a newer jaxlm; upgrade")
    return quantize


def adapter_vocab_size(folder: ModelFolder, family: Family, config: ModelConfig) -> int:
    """The rows of the adapter's own embedding table and head, or 0 if it leaves either to its base."""
    shapes = {_peft_name(family, name): shape for name, shape in _open_tensors(folder, family).shapes.items()}
    rows = [(shapes.get(name) or (0,))[0] for name in (f"{family.rule_for('embedding').module}.weight", _HEAD_WEIGHT)]
    return max(rows) if config.tie_embeddings else min(rows)


def read_adapter(folder: ModelFolder, family: Family, config: ModelConfig) -> Arrays:
    """The adapter in float32, with each module's scale multiplied into its `lora_b`."""
    settings, groups = _AdapterConfig(folder, family), _peft_groups(family, config)
    file = _open_tensors(folder, family)
    unread = {_peft_name(family, name): file.read(name).astype(np.float32) for name in file.shapes}
    if config.tie_embeddings and settings.ties_weights:  # either copy stands for both
        tied = f"{family.rule_for('embedding').module}.weight", _HEAD_WEIGHT
        unread |= {name: unread[other] for name, other in (tied, tied[::-1]) if other in unread and name not in unread}
    if folder.version > 1:
        refuse(f"{folder.name}: {problem}" for problem in _mismatches(settings, groups, unread))

    adapter: Arrays = {}
    for group in groups:
        if all(name in unread and unread[name].shape == group.shape for name in group.tensors):
            layers = [group.split(unread.pop(name)) for name in group.tensors]
            for weight, values in zip(group.weights, zip(*layers, strict=True), strict=True):
                adapter[weight] = np.stack(values) if group.places[0] else values[0]
        elif group.role == "matrix":
            adapter |= _pop_lora_matrices(group, unread, settings)
    if config.tie_embeddings and not np.array_equal(unread.pop(_HEAD_WEIGHT, []), adapter.get("embedding", [])):
        raise InputError(f"{folder.name} trained the base's tied embedding and head separately; {_MERGE_FIRST}")
    if unread or not adapter:
        examples = ", ".join(f"{name} {tensor.shape}" for name, tensor in list(unread.items())[:2])
        cause = f"no weight matches {examples}" if unread else f"{ADAPTER_WEIGHTS} has no tensors"
        raise InputError(f"the adapter {folder.name} does not fit its base model: {cause}")
    return adapter


def write_adapter(
    folder: Path,
    family: Family,
    config: ModelConfig,
    adapter: Arrays,
    scale: float,
    dropout: float,
    base: str,
    quantize: Quantize = "none",
) -> None:
    """Writes the two files that `peft` loads. `base` is an absolute path, or a Hub id with any @revision."""
    tensors: Arrays = {}
    ranks: dict[str, int] = {}
    modules_to_save: set[str] = set()
    names = _short_names(family, config)
    for group in _peft_groups(family, config):
        module = names[group.weights[0]]
        if group.weights[0] in adapter:
            modules_to_save.add(module)
            for place, name in zip(group.places, group.tensors, strict=True):
                tensors[name] = adapter[group.weights[0]][place]
        elif group.role == "matrix" and any(_lora_weight(kernel, A) in adapter for kernel in group.weights):
            for layer, name in enumerate(group.tensors):
                a, b = fused_lora_matrices(group, adapter, layer)
                tensors |= dict(zip(_lora_tensors(name), (a, b), strict=True))
                ranks[module] = len(a)
    if config.tie_embeddings and "embedding" in adapter:  # PEFT gives the embedding and the head a copy each
        modules_to_save.add(_HEAD)
        tensors[_HEAD_WEIGHT] = adapter["embedding"]

    def alpha(rank: int) -> float:
        return int(rank * scale) if (rank * scale).is_integer() else rank * scale

    lowest = min(ranks.values())
    rank_pattern = {module: rank for module, rank in ranks.items() if rank != lowest}
    repository, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "bias": "none",
        "base_model_name_or_path": repository,
        "revision": revision or None,
        "r": lowest,
        "lora_alpha": alpha(lowest),
        "lora_dropout": dropout,
        "target_modules": sorted(ranks),
        "rank_pattern": rank_pattern,
        "alpha_pattern": {module: alpha(rank) for module, rank in rank_pattern.items()},
        "modules_to_save": sorted(modules_to_save) or None,
    }
    if family.is_multimodal:  # the image encoder's projections have the same names
        settings["exclude_modules"] = ".*vision_tower.*"
    if family.has_conv1d:
        settings["fan_in_fan_out"] = True
    write_json(folder / ADAPTER_CONFIG, settings)
    metadata = {} if quantize == "none" else {_QUANTIZE: quantize}
    write_tensors(folder / ADAPTER_WEIGHTS, {_PREFIX + name: tensor for name, tensor in tensors.items()}, metadata)


class _AdapterConfig:
    """What PEFT makes of an `adapter_config.json`. A module is named in full, as in `model.layers.0.mlp.up_proj`."""

    def __init__(self, folder: ModelFolder, family: Family) -> None:
        self._given = {name: value for name, value in folder.json(ADAPTER_CONFIG).items() if value is not None}
        self._family = family
        refuse(f"{folder.name}/{ADAPTER_CONFIG}: {problem}" for problem in self._problems(folder.version))
        if unknown := [name for name, value in self._given.items() if value and name not in KNOWN_FIELDS]:
            log.warning(f"{folder.name}/{ADAPTER_CONFIG} has settings that jaxlm does not know: {', '.join(unknown)}")
        self.ties_weights: bool = self._given.get("ensure_weight_tying", False)

    def trains_in_full(self, module: str) -> bool:
        names = self._given.get("modules_to_save", [])
        return any(f".{name}." in f".{alias}." for name in names for alias in self._aliases(module))

    def adapts(self, module: str) -> bool:
        if self._matches(self._given.get("exclude_modules", []), module):
            return False
        targets = self._given.get("target_modules", list(self._family.peft_targets))
        layer = re.search(r"\.(\d+)\.", module)
        is_target = bool(layer) if str(targets).lower() == "all-linear" else self._matches(targets, module)
        chosen = self._given.get("layers_to_transform", [])
        if chosen == [] or isinstance(targets, str) or module in targets:
            return is_target
        return is_target and layer is not None and int(layer[1]) in (chosen if isinstance(chosen, list) else [chosen])

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self._given.get("r", 8)))

    def scale(self, module: str, rank: int) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self._given.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self._given.get("use_rslora") else rank))

    def _by_pattern(self, name: str, module: str, default: float) -> float:
        patterns = self._given.get(name, {}).items()
        return next((value for key, value in patterns if re.fullmatch(_PATTERN_KEY.format(key), module)), default)

    def _matches(self, names: str | list[str], module: str) -> bool:
        """A string is a regular expression for the whole name. A list holds the ends of names."""
        if isinstance(names, str):
            return any(re.fullmatch(names, alias) for alias in self._aliases(module))
        return any(f".{alias}".endswith(f".{name}") for name in names for alias in self._aliases(module))

    def _aliases(self, module: str) -> set[str]:
        return {_HEAD, self._family.rule_for("head").module} if module == _HEAD else {module}

    def _problems(self, version: int) -> Iterator[str]:
        given = self._given
        if given.get("peft_type") != "LORA":
            yield f"peft_type is {given.get('peft_type')}, but jaxlm reads only LORA"
        if version > 1 and given.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            yield f"task_type is {given['task_type']}, but jaxlm reads only CAUSAL_LM"
        unsupported = [name for name in _UNSUPPORTED if given.get(name)]
        if given.get("bias", "none") != "none":
            unsupported.append("bias")
        if given.get("init_lora_weights", True) not in _SUPPORTED_INITS:
            unsupported.append("init_lora_weights")
        yield from (f"{name}={given[name]} is not supported; {_MERGE_FIRST}" for name in unsupported)
        for name, value in given.items():
            if not _is_valid(name, value):
                yield f"{name} cannot be {value!r}"
            elif name in ("target_modules", "exclude_modules") and isinstance(value, str):
                yield from _regex_problems(name, [value])
            elif name in ("rank_pattern", "alpha_pattern"):
                yield from _regex_problems(name, list(value), _PATTERN_KEY)


def _is_valid(name: str, value: Any) -> bool:
    if not isinstance(value, _SUPPORTED.get(name, object)):
        return False
    if name not in ("lora_alpha", "rank_pattern", "alpha_pattern"):
        return True
    numbers = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(number, int | float) and abs(number) <= LARGEST_NUMBER for number in numbers)


def _regex_problems(name: str, patterns: list[str], used_as: str = "{}") -> Iterator[str]:
    for pattern in patterns:
        try:
            re.compile(used_as.format(pattern))
        except re.error as error:
            yield f"{pattern} in {name} is not a regular expression: {error}"


def _open_tensors(folder: ModelFolder, family: Family) -> TensorFiles:
    folder.fetch([ADAPTER_WEIGHTS])
    if not (folder.path / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder.name} has no {ADAPTER_WEIGHTS}, and jaxlm never opens pickled weights")
    return TensorFiles([folder.path / ADAPTER_WEIGHTS], family, _PREFIX)


def _mismatches(settings: _AdapterConfig, groups: list[TensorGroup], tensors: Arrays) -> Iterator[str]:
    """PEFT itself only warns about these: it leaves a missing tensor as initialised, and skips an unexpected one."""
    missing, unexpected, misshapen = [], [], []
    roles = {name: group.role for group in groups for name in group.tensors} | {_HEAD_WEIGHT: "embedding"}
    for name, role in roles.items():
        module, (a, b) = name.rpartition(".")[0], _lora_tensors(name)
        if settings.trains_in_full(module):
            if name not in tensors:
                missing.append(name)
        elif role == "embedding" and settings.adapts(module):
            yield f"{module} in target_modules is not supported; {_MERGE_FIRST}"
        elif role == "matrix" and settings.adapts(module):
            missing += [matrix for matrix in (a, b) if matrix not in tensors]
            if a in tensors and tensors[a].shape[:1] != (settings.rank(module),):
                misshapen.append(f"{a} (shape {tensors[a].shape}, rank {settings.rank(module)})")
        elif role == "matrix":
            unexpected += [matrix for matrix in (a, b) if matrix in tensors]
    for fault, names in {"missing": missing, "not in target_modules": unexpected, "wrong rank": misshapen}.items():
        if names:
            more = f", and {len(names) - 4} more" if len(names) > 4 else ""
            yield f"{ADAPTER_WEIGHTS} does not match {ADAPTER_CONFIG}; {fault}: {', '.join(sorted(names)[:4])}{more}"


def _pop_lora_matrices(group: TensorGroup, unread: Arrays, settings: _AdapterConfig) -> Arrays:
    """Takes a group's matrices out of `unread`. Layers with a lower rank, or no adapter, are padded with zeros."""
    group = group._replace(layout="transposed")  # PEFT's matrices are, even where the kernel is not
    outputs, inputs = group.shape
    found = {}
    for layer, name in enumerate(group.tensors):
        a_name, b_name = _lora_tensors(name)
        a, b = unread.get(a_name), unread.get(b_name)
        if a is not None and b is not None and a.shape[1:] == (inputs,) and b.shape == (outputs, len(a)):
            del unread[a_name], unread[b_name]
            found[layer] = a, b * settings.scale(name.removesuffix(".weight"), len(a))
    if not found:
        return {}
    rank, layers = max(len(a) for a, _ in found.values()), len(group.tensors)
    stacked_a, stacked_b = np.zeros((layers, inputs, rank), np.float32), np.zeros((layers, outputs, rank), np.float32)
    for layer, (a, b) in found.items():
        stacked_a[layer, :, : len(a)], stacked_b[layer, :, : len(a)] = a.T, b
    matrices: Arrays = {}
    for kernel, own_b in zip(group.weights, zip(*map(group.split, stacked_b), strict=True), strict=True):
        matrices |= {_lora_weight(kernel, A): stacked_a, _lora_weight(kernel, B): np.stack(own_b)}
    return matrices


def fused_lora_matrices(group: TensorGroup, adapter: Arrays, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A [rank, inputs] and B [outputs, rank]. Adapters on fused kernels become one, whose rank is their sum."""
    adapted = [kernel for kernel in group.weights if _lora_weight(kernel, A) in adapter]
    a = np.concatenate([adapter[_lora_weight(kernel, A)][layer].T for kernel in adapted])
    bs = {kernel: np.zeros((len(a), rows), a.dtype) for kernel, rows in zip(group.weights, group.outputs, strict=True)}
    start = 0
    for kernel in adapted:  # B is block diagonal: each kernel reads only its own rows of A
        b = adapter[_lora_weight(kernel, B)][layer]
        bs[kernel][start : start + len(b)] = b
        start += len(b)
    return a, group._replace(layout="transposed").join(list(bs.values()))


def _peft_groups(family: Family, config: ModelConfig) -> list[TensorGroup]:
    groups = (group for group in tensor_groups(family, config) if group.role != "expert")
    return [group._replace(tensors=[_peft_name(family, name) for name in group.tensors]) for group in groups]


def _short_names(family: Family, config: ModelConfig) -> dict[str, str]:
    """By each group's first weight, what `adapter_config.json` calls its module.

    That is the end of the module's name. Its parent's name is added where other modules end alike, as GPT-2's two
    `c_proj` do, or a shared expert's projections and those of the routed experts.
    """
    paths = {}
    for group in tensor_groups(family, config):
        paths[group.weights[0]] = tuple(_peft_name(family, group.tensors[0]).split(".")[:-1][-2:])
    parents = collections.defaultdict(set)
    for path in paths.values():
        parents[path[-1]].add(tuple(part for part in path[:-1] if not part.isdigit()))
    return {
        weight: ".".join(part for part in path if not part.isdigit())
        if family.is_multimodal or len(parents[path[-1]]) > 1
        else path[-1]
        for weight, path in paths.items()
    }


def _peft_name(family: Family, tensor: str) -> str:
    return tensor.replace(family.rule_for("head").module, _HEAD)


def _lora_weight(kernel: str, matrix: str) -> str:
    """jaxlm's name for one of a kernel's two LoRA matrices."""
    return kernel.removesuffix("kernel") + matrix


def _lora_tensors(tensor: str) -> tuple[str, str]:
    """PEFT's names for a tensor's two LoRA matrices."""
    module = tensor.removesuffix("weight")
    return f"{module}lora_A.weight", f"{module}lora_B.weight"
