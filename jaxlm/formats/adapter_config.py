"""What PEFT makes of an `adapter_config.json`: which modules it changes, at what rank and scale."""

import logging
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from jaxlm.config.fields import LARGEST_NUMBER
from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import refuse

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
# PEFT goes by modules, and `transformers` 5 calls GPT-NeoX's head `lm_head`, though its files do not.
HEAD, NEOX_HEAD = "lm_head", "embed_out"

_HONOURED: dict[str, Any] = {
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
_OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
# These matter only while PEFT starts or trains an adapter, or on kinds of layers that these models lack.
_NO_EFFECT = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("fan_in_fan_out", "megatron_config", "megatron_core"),
)
FIELDS = {*_HONOURED, *_OTHER_METHODS, *_NO_EFFECT}
_BASE_LEFT_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kind rewrite the base as they start
_DEFAULT_TARGETS = ["q_proj", "v_proj", "query_key_value"]
_NAME_ENDING = r"(.*\.)?({})"  # what a key of `rank_pattern` or `alpha_pattern` matches


def adapter_base(folder: ModelFolder) -> str | None:
    settings = folder.json(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        return None
    return f"{name}@{revision}" if revision and not os.path.isdir(name) else name


class AdapterConfig:
    """Refuses a file that cannot be honoured. A module is named in full, as in `model.layers.0.mlp.up_proj`."""

    def __init__(self, folder: ModelFolder) -> None:
        self._given = {name: value for name, value in folder.json(ADAPTER_CONFIG).items() if value is not None}
        refuse(f"{folder.name}/{ADAPTER_CONFIG}: {problem}" for problem in self._problems(folder.version))
        if unknown := [name for name, value in self._given.items() if value and name not in FIELDS]:
            log.warning(f"{folder.name}/{ADAPTER_CONFIG} has settings that jaxlm does not know: {', '.join(unknown)}")
        self.ties_weights: bool = self._given.get("ensure_weight_tying", False)

    def saves_whole(self, module: str) -> bool:
        names = self._given.get("modules_to_save", [])
        return any(f".{name}." in f".{spelling}." for name in names for spelling in _spellings(module))

    def adapts(self, module: str) -> bool:
        targets = self._given.get("target_modules", _DEFAULT_TARGETS)
        if _matches(self._given.get("exclude_modules", []), module):
            return False
        layer = re.search(r"\.layers\.(\d+)\.", module)
        is_target = bool(layer) if str(targets).lower() == "all-linear" else _matches(targets, module)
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
        return next((value for end, value in patterns if re.fullmatch(_NAME_ENDING.format(end), module)), default)

    def _problems(self, version: int) -> Iterator[str]:
        given = self._given
        if given.get("peft_type") != "LORA":
            yield f"peft_type is {given.get('peft_type')}; jaxlm reads LORA"
        if version > 1 and given.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            yield f"task_type is {given['task_type']}; jaxlm reads CAUSAL_LM"
        unsupported = [name for name in _OTHER_METHODS if given.get(name)]
        unsupported += ["bias"] * (given.get("bias", "none") != "none")
        unsupported += ["init_lora_weights"] * (given.get("init_lora_weights", True) not in _BASE_LEFT_ALONE)
        yield from (f"cannot honour {name}={given[name]}; merge the adapter with PEFT first" for name in unsupported)
        for name, value in given.items():
            if not _is_valid(name, value):
                yield f"{name} cannot be {value!r}"
            elif name in ("target_modules", "exclude_modules") and isinstance(value, str):
                yield from _pattern_problems(name, [value])
            elif name in ("rank_pattern", "alpha_pattern"):
                yield from _pattern_problems(name, list(value), _NAME_ENDING)


def _is_valid(name: str, value: Any) -> bool:
    if not isinstance(value, _HONOURED.get(name, object)):
        return False
    numbers = value.values() if name in ("rank_pattern", "alpha_pattern") else [value] * (name == "lora_alpha")
    return all(isinstance(x, int | float) and abs(x) <= LARGEST_NUMBER for x in numbers)


def _pattern_problems(name: str, patterns: list[str], used_as: str = "{}") -> Iterator[str]:
    for pattern in patterns:
        try:
            re.compile(used_as.format(pattern))
        except re.error as error:
            yield f"{pattern} in {name} is not a regular expression: {error}"


def _matches(names: str | list[str], module: str) -> bool:
    """A text is a regular expression for the whole name, and a list has the names' ends."""
    if isinstance(names, str):
        return any(re.fullmatch(names, spelling) for spelling in _spellings(module))
    return any(f".{spelling}".endswith(f".{name}") for name in names for spelling in _spellings(module))


def _spellings(module: str) -> tuple[str, ...]:
    return (HEAD, NEOX_HEAD) if module == HEAD else (module,)
