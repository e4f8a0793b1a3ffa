"""LoRA adapters in the folder format of PEFT, in and out.

Here an adapter is what LoRA trains, by jaxlm's names: the `lora_a` and `lora_b` matrices, and any whole weights.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError, refuse
from jaxlm.formats.adapter_config import ADAPTER_CONFIG, HEAD, NEOX_HEAD, AdapterConfig
from jaxlm.formats.safetensors_files import Tensors
from jaxlm.formats.tensors import Group, groups, module_names
from jaxlm.formats.writing import write_json, write_tensors
from jaxlm.model.lora import A, B

ADAPTER_WEIGHTS = "adapter_model.safetensors"
Arrays = dict[str, np.ndarray]

_PREFIX = "base_model.model."


def write_adapter(folder: Path, config: ModelConfig, adapter: Arrays, scale: float, dropout: float, base: str) -> None:
    tensors: Arrays = {}
    ranks: dict[str, int] = {}
    whole: list[str] = []
    for group in _groups(config):
        module = group.tensors[0].split(".")[-2]
        if group.weights[0] in adapter:
            whole.append(module)
            for layer, name in enumerate(group.tensors):
                tensors[name] = adapter[group.weights[0]][layer if group.is_stacked else ...]
        elif any(_beside(kernel, A) in adapter for kernel in group.weights):
            for layer, name in enumerate(group.tensors):
                a, b = _fused(group, adapter, layer)
                tensors |= dict(zip(_pair(name), (a, b), strict=True))
                ranks[module] = len(a)
    if config.tie_embeddings and "embedding" in adapter:  # PEFT gives each of the two its own copy
        whole.append(HEAD)
        tensors[f"{HEAD}.weight"] = adapter["embedding"]

    def alpha(rank: int) -> float:
        return int(rank * scale) if (rank * scale).is_integer() else rank * scale

    rank = min(ranks.values())
    wider = {module: own for module, own in ranks.items() if own != rank}
    repository, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True, "bias": "none"}
    settings |= {"base_model_name_or_path": repository, "revision": revision or None}
    settings |= {"r": rank, "lora_alpha": alpha(rank), "lora_dropout": dropout, "target_modules": sorted(ranks)}
    settings |= {"rank_pattern": wider, "alpha_pattern": {module: alpha(own) for module, own in wider.items()}}
    write_json(folder / ADAPTER_CONFIG, settings | {"modules_to_save": sorted(set(whole)) or None})
    write_tensors(folder / ADAPTER_WEIGHTS, {_PREFIX + name: tensor for name, tensor in tensors.items()})


def _fused(group: Group, adapter: Arrays, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A [rank, inputs] and B [outputs, rank]. Adapters on GPT-NeoX's q, k and v become one wider one."""
    adapted = [kernel for kernel in group.weights if _beside(kernel, A) in adapter]
    a = np.concatenate([adapter[_beside(kernel, A)][layer].T for kernel in adapted])
    bs = {kernel: adapter[_beside(kernel, B)][layer] for kernel in adapted}
    blocks = [
        np.concatenate([b if owner == kernel else np.zeros_like(b) for owner, b in bs.items()])
        for kernel in group.weights
    ]
    return a, group._replace(shape=(group.shape[0], len(a))).join(blocks)


def read_adapter(folder: ModelFolder, config: ModelConfig) -> Arrays:
    """In float32, with each module's scale multiplied into its `lora_b`."""
    settings = AdapterConfig(folder)
    folder.fetch([ADAPTER_WEIGHTS])
    if not (folder.path / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder.name} has no {ADAPTER_WEIGHTS}, and jaxlm never opens pickled weights")
    file = Tensors([folder.path / ADAPTER_WEIGHTS])
    unread = {
        name.removeprefix(_PREFIX).replace(NEOX_HEAD, HEAD): file.read(name).astype(np.float32) for name in file.shapes
    }
    if config.tie_embeddings and settings.ties_weights:  # either copy stands for both
        pair = f"{module_names(config)['embedding']}.weight", f"{HEAD}.weight"
        unread |= {name: unread[other] for name, other in (pair, pair[::-1]) if other in unread and name not in unread}
    if folder.version > 1:
        refuse(f"{folder.name}: {problem}" for problem in _mismatches(settings, config, unread))

    adapter: Arrays = {}
    for group in _groups(config):
        if all(name in unread and unread[name].shape == group.shape for name in group.tensors):
            layers = zip(*(group.split(unread.pop(name)) for name in group.tensors), strict=True)
            adapter |= {
                name: np.stack(x) if group.is_stacked else x[0] for name, x in zip(group.weights, layers, strict=True)
            }
        elif group.weights[0].endswith(".kernel"):
            adapter |= _read_matrices(group, unread, settings)
    if config.tie_embeddings and not np.array_equal(unread.pop(f"{HEAD}.weight", []), adapter.get("embedding", [])):
        raise InputError(f"{folder.name} trained its base's tied embedding and head apart; merge it with PEFT first")
    if unread or not adapter:
        stray = ", ".join(f"{name} {tensor.shape}" for name, tensor in list(unread.items())[:2])
        raise InputError(f"the adapter {folder.name} does not fit its base model, which has no place for {stray}")
    return adapter


def _mismatches(settings: AdapterConfig, config: ModelConfig, tensors: Arrays) -> Iterator[str]:
    """PEFT would leave a missing tensor as it starts, and pass over a spare one, with no more than a warning."""
    missing, spare, misshapen = [], [], []
    weights = {name: group.weights[0] for group in _groups(config) for name in group.tensors}
    for name, weight in (weights | {f"{HEAD}.weight": "head"}).items():
        module = name.rpartition(".")[0]
        if settings.saves_whole(module):
            missing += [name] * (name not in tensors)
        elif weight in ("embedding", "head") and settings.adapts(module):
            yield f"cannot honour {module} in target_modules; merge the adapter with PEFT first"
        elif weight.endswith(".kernel") and settings.adapts(module):
            a, rank = _pair(name)[0], settings.rank(module)
            missing += [matrix for matrix in _pair(name) if matrix not in tensors]
            if a in tensors and tensors[a].shape[:1] != (rank,):
                misshapen.append(f"{a} (shape {tensors[a].shape}, rank {rank})")
        elif weight.endswith(".kernel"):
            spare += [matrix for matrix in _pair(name) if matrix in tensors]
    for fault, names in {"it lacks": missing, "no target covers": spare, "r does not fit": misshapen}.items():
        if names:
            more = f", and {len(names) - 4} more" if len(names) > 4 else ""
            yield f"{ADAPTER_WEIGHTS} does not match {ADAPTER_CONFIG}: {fault} {', '.join(sorted(names)[:4])}{more}"


def _read_matrices(group: Group, unread: Arrays, settings: AdapterConfig) -> Arrays:
    """Takes a group's matrices out of `unread`. Layers with a lower rank, or no adapter, are padded with zeros."""
    outputs, inputs = group.shape
    found = {}
    for layer, name in enumerate(group.tensors):
        a, b = (unread.get(tensor) for tensor in _pair(name))
        if a is not None and b is not None and (a.shape[1:], b.shape) == ((inputs,), (outputs, len(a))):
            for tensor in _pair(name):
                del unread[tensor]
            found[layer] = a, b * settings.scale(name.removesuffix(".weight"), len(a))
    if not found:
        return {}
    rank, layers = max(len(a) for a, _ in found.values()), len(group.tensors)
    every_a, every_b = np.zeros((layers, inputs, rank), np.float32), np.zeros((layers, outputs, rank), np.float32)
    for layer, (a, b) in found.items():
        every_a[layer, :, : len(a)], every_b[layer, :, : len(a)] = a.T, b
    parts = zip(*map(group._replace(shape=(outputs, rank)).split, every_b), strict=True)
    matrices: Arrays = {}
    for kernel, part in zip(group.weights, parts, strict=True):
        matrices |= {_beside(kernel, A): every_a, _beside(kernel, B): np.stack(part)}
    return matrices


def _groups(config: ModelConfig) -> Iterator[Group]:
    for group in groups(config):
        yield group._replace(tensors=[name.replace(NEOX_HEAD, HEAD) for name in group.tensors])


def _beside(kernel: str, matrix: str) -> str:
    """The name of one of a kernel's adapter matrices. No adapter has the name that a bias gives."""
    return kernel.removesuffix("kernel") + matrix


def _pair(tensor: str) -> tuple[str, str]:
    module = tensor.removesuffix("weight")
    return f"{module}lora_A.weight", f"{module}lora_B.weight"
