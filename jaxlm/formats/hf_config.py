"""The parts of a Hugging Face `config.json`, each translated to `ModelConfig` fields and back.

A `Family` lists the parts that its files have. Versions 4 and 5 of `transformers` both read what is written here.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxlm.config import ModelConfig
from jaxlm.errors import InputError

Json = dict[str, Any]

_LAYER_TYPES = {"full_attention": "global", "sliding_attention": "local"}
_RAMP = {"factor": "rope_factor", "original_max_position_embeddings": "rope_original_length"}
_ROPE_SCALINGS: dict[str, dict[str, str]] = {  # for each `rope_type`, its keys and their fields
    "default": {},
    "linear": {"factor": "rope_factor"},
    "llama3": _RAMP | {"low_freq_factor": "rope_slow_turns", "high_freq_factor": "rope_fast_turns"},
    "yarn": _RAMP | {"beta_slow": "rope_slow_turns", "beta_fast": "rope_fast_turns"},
}
_UNSUPPORTED = {
    "quantization_config": "use the model's unquantized weights",
    "auto_map": "jaxlm never runs a model's own code; remove auto_map if the architecture is a standard one",
    "rope_interleaved": "jaxlm has only the RoPE layout of `transformers`",
    "per_layer_config": "layers can differ only in their sliding window",
    "attention_dropout": "set it to 0 to train without dropout",
    "hidden_dropout": "set it to 0 to train without dropout",
}
# A run with `data.reader_version` 1 may have started from a file that sets these, and must still resume.
_UNSUPPORTED_SINCE_VERSION_2 = {
    "attention_chunk_size": "jaxlm has sliding windows, but no chunked attention",
    "kv_sharing_modes": "layers cannot share keys and values",
    "num_kv_shared_layers": "layers cannot share keys and values",
    "is_encoder_decoder": "jaxlm has only decoder-only models",
    "pruned_heads": "every layer must have all its heads",
    "configuration_files": "remove it, and rename the config file that you want to config.json",
    "transformers_weights": "remove it, and rename the file that it names to model.safetensors",
}


class ConfigPart(ABC):
    """Some keys of `config.json`, and the `ModelConfig` fields that they stand for."""

    def problems(self, file: Json, version: int) -> Iterator[str]:
        """What jaxlm cannot compute as `transformers` would. `version` is the run's `data.reader_version`."""
        return iter(())

    @abstractmethod
    def read(self, file: Json) -> Json:
        """The fields, from a file that has no problems. None leaves a field at its default."""

    @abstractmethod
    def write(self, model: ModelConfig) -> Json:
        """The keys that come closest to `model`. `Family.lacks` finds what they lose, by reading them back."""


class Keys(ConfigPart):
    """Values that are copied as they are. `Keys(norm_eps="rms_norm_eps")` pairs a field with its key."""

    def __init__(self, **keys: str) -> None:
        self.keys = keys

    def read(self, file: Json) -> Json:
        return {field: file.get(key) for field, key in self.keys.items()}

    def write(self, model: ModelConfig) -> Json:
        return {key: getattr(model, field) for field, key in self.keys.items()}


class Sizes(Keys):
    """Integers that every file must have."""

    def problems(self, file: Json, version: int) -> Iterator[str]:
        for key in self.keys.values():
            if key not in file:
                yield f"{key} is missing"
            elif not isinstance(file[key], int):
                yield f"{key} must be an integer, not {file[key]!r}"


class AttentionBias(ConfigPart):
    """One boolean for the biases of all four attention projections."""

    def read(self, file: Json) -> Json:
        return {"attention_bias": "all" if file.get("attention_bias") else "none"}

    def write(self, model: ModelConfig) -> Json:
        return {"attention_bias": model.attention_bias == "all"}


class Activation(ConfigPart):
    """Each `hidden_act` that a family takes, with its `model.activation`. Of several synonyms, the first is written."""

    def __init__(self, **activations: str) -> None:
        self.activations = activations

    def problems(self, file: Json, version: int) -> Iterator[str]:
        if str(file["hidden_act"]) not in self.activations:
            yield f"hidden_act={file['hidden_act']} is not supported; this family takes {', '.join(self.activations)}"

    def read(self, file: Json) -> Json:
        return {"activation": self.activations[file["hidden_act"]]}

    def write(self, model: ModelConfig) -> Json:
        names = [name for name, activation in self.activations.items() if activation == model.activation]
        return {"hidden_act": (names or list(self.activations))[0]}


class Rope(ConfigPart):
    """Rotary embeddings over the whole head, with any scaling."""

    theta_key, fraction_key = "rope_theta", "partial_rotary_factor"
    can_be_partial = False

    def problems(self, file: Json, version: int) -> Iterator[str]:
        rope = self._parameters(file)
        if rope["partial_rotary_factor"] != 1 and not self.can_be_partial:
            yield f"partial_rotary_factor is not supported for {file['model_type']}"
        if str(rope["rope_type"]) not in _ROPE_SCALINGS:
            yield f"the RoPE scaling type {rope['rope_type']} is not supported; jaxlm has {', '.join(_ROPE_SCALINGS)}"
            return
        scaling_keys = _ROPE_SCALINGS[rope["rope_type"]]
        known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", *scaling_keys}
        for key, value in rope.items():
            if key not in known and (key, value) != ("truncate", True):
                yield f"the RoPE setting {key} is not supported"

    def read(self, file: Json) -> Json:
        rope, original = self._parameters(file), "original_max_position_embeddings"
        rope[original] = file.get(original) or rope.get(original) or file["max_position_embeddings"]
        return {
            "rope_theta": rope["rope_theta"],
            "rope_fraction": rope["partial_rotary_factor"],
            "rope_scaling": rope["rope_type"].replace("default", "none"),
            **{field: rope.get(key) for key, field in _ROPE_SCALINGS[rope["rope_type"]].items()},
        }

    def write(self, model: ModelConfig) -> Json:
        """In the form of `transformers` 4, which version 5 reads too."""
        scaling = {key: getattr(model, field) for key, field in _ROPE_SCALINGS.get(model.rope_scaling, {}).items()}
        return {
            self.theta_key: model.rope_theta,
            **({self.fraction_key: model.rope_fraction} if self.can_be_partial else {}),
            "rope_scaling": {"rope_type": model.rope_scaling, **scaling} if scaling else None,
        }

    def _parameters(self, file: Json) -> Json:
        """The `rope_parameters` of `transformers` 5, from a file of either version."""
        stated = file.get("rope_scaling") or file.get("rope_parameters") or {}
        if not isinstance(stated, dict):
            raise InputError(f"rope_scaling or rope_parameters must be a JSON object, not {stated!r}")
        return {
            "rope_theta": file.get(self.theta_key),
            "partial_rotary_factor": file.get(self.fraction_key) or 1,
            "rope_type": stated.get("type", "default"),
            **{key: value for key, value in stated.items() if value is not None},
        }


class NeoxRope(Rope):
    """GPT-NeoX rotates a fraction of each head, and has its own names for two keys."""

    theta_key, fraction_key = "rotary_emb_base", "rotary_pct"
    can_be_partial = True

    def problems(self, file: Json, version: int) -> Iterator[str]:
        yield from super().problems(file, version)
        if version == 1:
            return
        rope = self._parameters(file)
        implied = {  # if a file gives these too, versions of `transformers` disagree on which value counts
            "rope_theta": rope["rope_theta"] or 10_000,
            "partial_rotary_factor": rope["partial_rotary_factor"],
            "head_dim": file["hidden_size"] // (file["num_attention_heads"] or 1),
        }
        for key, value in implied.items():
            if file.get(key) not in (None, value):
                yield f"{key}={file[key]} contradicts the other settings, which make it {value}; remove it"
        if file["rotary_pct"] == 0:
            yield "rotary_pct=0 is not supported: attention always has rotary embeddings"


@dataclass(frozen=True)
class SlidingWindow(ConfigPart):
    """A window on every layer, or on those that `layer_types` names."""

    writes_layer_types: bool = True

    def read(self, file: Json) -> Json:
        return self._read_from_layer(file, 0)

    def write(self, model: ModelConfig) -> Json:
        file: Json = {"sliding_window": model.window or None}
        if model.attention_pattern and self.writes_layer_types:
            unit = ["sliding_attention" if window else "full_attention" for window in model.windows]
            file["layer_types"] = unit * (model.layers // len(unit))
        return file

    def _read_from_layer(self, file: Json, first_local: int) -> Json:
        """Without `layer_types`, the layers from `first_local` on have the window."""
        if not file.get("sliding_window"):
            return {}
        kinds = [_LAYER_TYPES[kind] for kind in file.get("layer_types") or ()]
        kinds = kinds or ["global" if layer < first_local else "local" for layer in range(file["num_hidden_layers"])]
        return {"window": file["sliding_window"], "attention_pattern": kinds} if "local" in kinds else {}


class QwenSlidingWindow(SlidingWindow):
    """Qwen's window is off unless `use_sliding_window` is set, and starts at the layer `max_window_layers`."""

    def problems(self, file: Json, version: int) -> Iterator[str]:
        is_needed = file.get("use_sliding_window") and file.get("sliding_window") and not file.get("layer_types")
        if is_needed and not isinstance(file["max_window_layers"], int | float):
            yield f"max_window_layers must be an integer, not {file['max_window_layers']!r}"

    def read(self, file: Json) -> Json:
        return self._read_from_layer(file, file["max_window_layers"]) if file.get("use_sliding_window") else {}

    def write(self, model: ModelConfig) -> Json:
        return super().write(model) | {"use_sliding_window": bool(model.window), "max_window_layers": 0}


def common_problems(file: Json, layers: int, version: int) -> Iterator[str]:
    """Settings that are refused in any family."""
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_SINCE_VERSION_2 if version > 1 else {})
    yield from (f"{key} is not supported: {fix}" for key, fix in unsupported.items() if file.get(key))
    if file.get("is_causal") is False:
        yield "is_causal=false is not supported: attention is always causal"
    kinds = file.get("layer_types") or []
    if not isinstance(kinds, list):
        yield f"layer_types must be a list, not {kinds!r}"
        return
    for kind in map(str, kinds):
        if kind not in _LAYER_TYPES:
            yield f"{kind} in layer_types is not supported; jaxlm has {', '.join(_LAYER_TYPES)}"
    if version > 1 and kinds and len(kinds) != layers:
        yield f"layer_types has {len(kinds)} entries, but the model has {layers} layers"


def write_json(path: Path, content: Any) -> None:
    """Writes readable UTF-8. Text that has no UTF-8 form, such as an odd file name, gets JSON's escapes."""
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", "utf-8", "backslashreplace")
