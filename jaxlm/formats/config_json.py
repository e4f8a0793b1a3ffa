"""Reading and writing the `config.json` of `transformers`, for any `Family`."""

import math
from collections.abc import Iterator
from typing import Any

from jaxlm.config.fields import Count, typed
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import READER_VERSION
from jaxlm.errors import InputError, refuse
from jaxlm.formats.bitsandbytes import is_4bit
from jaxlm.formats.conversions import number
from jaxlm.formats.families import FAMILIES
from jaxlm.formats.family import Family, Json
from jaxlm.model.rope import rope_gain

_SIZES = {  # integers that every file must have
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
}
_COMMON_KEYS = _SIZES | {"tie_embeddings": "tie_word_embeddings"}
_LAYER_TYPES = {"full_attention": "global", "sliding_attention": "local"}
_ORIGINAL, _LOCAL_THETA = "original_max_position_embeddings", "rope_local_base_freq"
_RAMP = {"factor": "rope_factor", _ORIGINAL: "rope_original_length"}
_ROPE_SCALINGS: dict[str, dict[str, str]] = {  # for each `rope_type`, its keys and their fields
    "default": {},
    "linear": {"factor": "rope_factor"},
    "llama3": _RAMP | {"low_freq_factor": "rope_slow_turns", "high_freq_factor": "rope_fast_turns"},
    "yarn": _RAMP | {"beta_slow": "rope_slow_turns", "beta_fast": "rope_fast_turns", "truncate": "rope_truncate"},
    "longrope": _RAMP | {"short_factor": "rope_short_factors", "long_factor": "rope_long_factors"},
}
_UNSUPPORTED = {
    "quantization_config": "use the model's unquantized weights, or those in bitsandbytes' 4-bit format",
    "auto_map": "jaxlm never runs a model's own code; remove auto_map if the architecture is a standard one",
    "rope_interleaved": "jaxlm has only the RoPE layout of `transformers`",
    "per_layer_config": "layers can differ only in their sliding window",
    "attention_dropout": "set it to 0 to train without dropout",
    "hidden_dropout": "set it to 0 to train without dropout",
}
_UNSUPPORTED_SINCE_VERSION_2 = {
    "attention_chunk_size": "jaxlm has sliding windows, but no chunked attention",
    "kv_sharing_modes": "layers cannot share keys and values",
    "num_kv_shared_layers": "layers cannot share keys and values",
    "is_encoder_decoder": "jaxlm has only decoder-only models",
    "pruned_heads": "every layer must have all its heads",
    "configuration_files": "remove it, and rename the config file that you want to config.json",
    "transformers_weights": "remove it, and rename the file that it names to model.safetensors",
}


def family_named(model_type: Any) -> Family:
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    supported = ", ".join(family.model_type for family in FAMILIES)
    raise InputError(f"model_type is {model_type}, which is not supported; jaxlm reads {supported}")


def family_for(model: ModelConfig) -> Family:
    """The first family whose `config.json` reads back as this resolved config."""
    wanted, lacks = _meaning(model), {}
    for family in FAMILIES:
        if family.is_multimodal or (family.heads_must_divide_width and model.width % model.heads):
            continue
        if ("experts" in family.keys) != bool(model.experts):
            continue
        try:
            read_back = _meaning(_translate(family, _completed(family, write_config(family, model))).resolved())
        except InputError:
            continue
        lacks[family.model_type] = [name for name, value in wanted.items() if not _is_same(read_back[name], value)]
        if not lacks[family.model_type]:
            return family
    nearest = min(lacks, key=lambda name: len(lacks[name]))
    raise InputError(
        "no model family in `transformers` has this combination of settings; "
        f"the nearest, {nearest}, lacks {', '.join(f'model.{name}={getattr(model, name)}' for name in lacks[nearest])}"
    )


def read_config(family: Family, file: Json, version: int = READER_VERSION) -> ModelConfig:
    """The resolved config that computes what `transformers` would. `version` is the run's `data.reader_version`."""
    file = _completed(family, file)
    refuse(_problems(family, file))
    if version > 1:
        refuse(_problems_since_version_2(family, file))
    model = _translate(family, file)
    refuse(model.problems())
    model = model.resolved()
    if not _is_same(gain := _rope_parameters(family, file).get("attention_factor", rope_gain(model)), rope_gain(model)):
        raise InputError(f"the RoPE setting attention_factor={gain} is not supported; only its default is")
    return model


def write_config(family: Family, model: ModelConfig) -> Json:
    """The family's closest `config.json` to a resolved config. Versions 4 and 5 of `transformers` both read it."""
    file: Json = {"architectures": [family.architecture], "model_type": family.model_type}
    file |= {key: getattr(model, field) for field, key in (_COMMON_KEYS | family.keys).items()}
    synonyms = [name for name, activation in family.activations.items() if activation == model.activation]
    file[family.activation_key] = (synonyms or list(family.activations))[0]
    if family.has_attention_bias:
        file["attention_bias"] = model.attention_bias == "all"
    if "pad_token_id" in family.defaults:  # which may be beyond this model's vocabulary
        file["pad_token_id"] = None
    file |= _write_rope(family, model) | _write_window(family, model)
    for conversion in family.conversions:
        file |= conversion.write(model)
    return file


def _completed(family: Family, file: Json) -> Json:
    """The text model's keys, with the defaults."""
    if family.is_multimodal:
        if not isinstance(text := file.get("text_config") or {}, dict):
            raise InputError(f"text_config must be a JSON object, not {text!r}")
        file = {key: file[key] for key in (*_UNSUPPORTED, "tie_word_embeddings") if key in file} | text
    unset = {key: value for key, value in family.required.items() if file.get(key) is None}
    return family.defaults | file | unset


def _translate(family: Family, file: Json) -> ModelConfig:
    """For a file that has no problems. None leaves a field at its default."""
    fields: Json = {field: file.get(key) for field, key in (_COMMON_KEYS | family.keys).items()}
    fields["activation"] = family.activations[file[family.activation_key]]
    fields["attention_bias"] = "all" if family.has_attention_bias and file.get("attention_bias") else "none"
    fields |= _read_window(family, file)
    fields |= _read_rope(family, file, has_window="window" in fields)
    for conversion in family.conversions:
        fields |= conversion.read(file)
    return typed(ModelConfig(**fields | family.fixed), "model.")


def _meaning(model: ModelConfig) -> Json:
    """The fields, with one value for all the ways to say the same, and None for those that have no effect."""
    fields = vars(model) | {"attention_scale": model.score_multiplier, "embedding_scale": model.embedding_multiplier}
    fields["init_scale"] = None  # it only says how training began
    if model.rope_scaling == "none" and model.rope_local_theta == model.rope_theta:
        fields["rope_local_theta"] = None
    if model.learned_positions or model.rope_scaling == "longrope":  # a file states only the limit of the context
        fields["context_length"] = None
    if model.experts and not model.dense_layers:
        fields["mlp_width"] = None
    if model.no_rope_interval > model.layers:
        fields["no_rope_interval"] = 0
    return fields


def _is_same(first: Any, second: Any) -> bool:
    """A number may have been through a reciprocal or a square root."""
    return math.isclose(first, second) if isinstance(first, float) and isinstance(second, float) else first == second


# --- RoPE ---


def _rope_parameters(family: Family, file: Json, layer_type: str = "full_attention") -> Json:
    """The `rope_parameters` of `transformers` 5, from a file of either version."""
    scaling, theta = file.get("rope_scaling"), file.get(family.rope_theta_key)
    parameters = file.get("rope_parameters") or family.defaults.get("rope_parameters")
    if _has_local_rope(family):
        if layer_type == "sliding_attention":
            scaling, theta = None, file[_LOCAL_THETA]
        if not _json_object(parameters).keys() <= _LAYER_TYPES.keys():
            raise InputError(f"rope_parameters must have an object for each of {', '.join(_LAYER_TYPES)}")
        scaling = _json_object(_json_object(parameters).get(layer_type)) | _json_object(scaling)
        parameters = None
    stated = _json_object(scaling or parameters)
    return {
        "rope_theta": theta,
        "partial_rotary_factor": file.get(family.rope_fraction_key or "partial_rotary_factor") or 1,
        "rope_type": stated.get("type", "default"),
        **{key: value for key, value in stated.items() if value is not None},
    }


def _json_object(value: Any) -> Json:
    if not isinstance(value or {}, dict):
        raise InputError(f"rope_scaling or rope_parameters must be a JSON object, not {value!r}")
    return value or {}


def _has_local_rope(family: Family) -> bool:
    return _LOCAL_THETA in family.defaults | family.required


def _read_rope(family: Family, file: Json, has_window: bool) -> Json:
    if not family.rope_types:
        return {}
    rope, longest = _rope_parameters(family, file), file["max_position_embeddings"]
    rope[_ORIGINAL] = file.get(_ORIGINAL) or rope.get(_ORIGINAL) or longest
    fields = {field: rope.get(key) for key, field in _ROPE_SCALINGS[rope["rope_type"]].items()}
    fields |= {"rope_theta": rope["rope_theta"], "rope_fraction": rope["partial_rotary_factor"]}
    fields["rope_scaling"] = rope["rope_type"].replace("default", "none")
    if rope["rope_type"] == "longrope":
        original = number(rope, _ORIGINAL, Count)
        fields |= {"rope_factor": rope.get("factor", longest / original), "context_length": min(longest, original)}
    if _has_local_rope(family) and has_window:
        fields["rope_local_theta"] = _rope_parameters(family, file, "sliding_attention")["rope_theta"]
    return fields


def _write_rope(family: Family, model: ModelConfig) -> Json:
    """Version 5 reads version 4's form of the RoPE settings, but not the reverse."""
    if not family.rope_types:
        return {}
    kind = model.rope_scaling if model.rope_scaling in family.rope_types else "default"
    scaling: Json = {"rope_type": kind} | {key: getattr(model, field) for key, field in _ROPE_SCALINGS[kind].items()}
    if model.rope_truncate:
        scaling.pop("truncate", None)
    is_stated = kind != "default" or "rope_parameters" in family.defaults
    file: Json = {"rope_scaling": scaling if is_stated else None, family.rope_theta_key: model.rope_theta}
    if family.rope_fraction_key:
        file[family.rope_fraction_key] = model.rope_fraction
    if kind == "longrope":  # Phi-3 takes the factor from the two lengths
        file |= {
            _ORIGINAL: scaling.pop(_ORIGINAL),
            "max_position_embeddings": round(model.rope_original_length * scaling.pop("factor")),
        }
        scaling["type"] = scaling.pop("rope_type")
    if _has_local_rope(family):
        local = {"rope_type": "default", "rope_theta": model.rope_local_theta or model.rope_theta}
        file["rope_parameters"] = {
            "full_attention": scaling | {"rope_theta": model.rope_theta},
            "sliding_attention": local,
        }
        if _LOCAL_THETA in family.defaults:
            file[_LOCAL_THETA] = local["rope_theta"]
    return file


def _rope_problems(family: Family, file: Json) -> Iterator[str]:
    local = [("sliding_attention", ("default",))] if _has_local_rope(family) else []
    for layer_type, kinds in [("full_attention", family.rope_types or ("default",)), *local]:
        rope = _rope_parameters(family, file, layer_type)
        if rope["partial_rotary_factor"] != 1 and not family.rope_fraction_key:
            yield f"partial_rotary_factor is not supported for {family.model_type}"
        if str(rope["rope_type"]) not in kinds:
            layers = f"{family.model_type}'s {layer_type}" if local else family.model_type
            yield f"the RoPE scaling type {rope['rope_type']} is not supported; {layers} takes {', '.join(kinds)}"
            continue
        known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", "attention_factor"}
        known |= {*_ROPE_SCALINGS[rope["rope_type"]], *family.ignored, *family.defaults.keys() & {_ORIGINAL}}
        for key, value in rope.items():
            if key not in known and (key, value) != ("truncate", True):
                yield f"the RoPE setting {key} is not supported"


# --- Sliding windows ---


def _read_window(family: Family, file: Json) -> Json:
    is_off = "use_sliding_window" in family.defaults and not file["use_sliding_window"]
    if not (family.window and file.get("sliding_window")) or is_off:
        return {}
    kinds, layers = [_LAYER_TYPES[kind] for kind in file.get("layer_types") or ()], range(file["num_hidden_layers"])
    if not kinds and _alternates(family):
        interval = number(file, "sliding_window_pattern", Count)
        kinds = ["local" if (layer + 1) % interval else "global" for layer in layers]
    elif not kinds:
        first_local = file["max_window_layers"] if family.window == "qwen" else 0
        if not isinstance(first_local, int | float):
            raise InputError(f"max_window_layers must be an integer, not {first_local!r}")
        kinds = ["global" if layer < first_local else "local" for layer in layers]
    return {"window": file["sliding_window"], "attention_pattern": kinds} if "local" in kinds else {}


def _write_window(family: Family, model: ModelConfig) -> Json:
    file: Json = {}
    if family.window:  # a family that alternates needs a window even if no layer has it
        file["sliding_window"] = model.window or (family.defaults["sliding_window"] if _alternates(family) else None)
    if family.window in ("layer_types", "qwen") and (model.attention_pattern or _alternates(family)):
        unit = ["sliding_attention" if window else "full_attention" for window in model.windows]
        file["layer_types"] = unit * (model.layers // len(unit))
    if "use_sliding_window" in family.defaults:
        file["use_sliding_window"] = bool(model.window)
    if family.window == "qwen":
        file["max_window_layers"] = 0
    return file


def _alternates(family: Family) -> bool:
    """Whether, without `layer_types`, every few layers have full attention."""
    return "sliding_window_pattern" in family.defaults | family.required


# --- What is refused ---


def _problems(family: Family, file: Json) -> Iterator[str]:
    """What jaxlm cannot compute as `transformers` would."""
    for key in (family.keys.get(field, key) for field, key in _SIZES.items()):
        if not isinstance(file.get(key), int) and (key, file.get(key)) != ("n_inner", None):
            yield f"{key} must be an integer, not {file[key]!r}" if key in file else f"{key} is missing"
    allowed = {*family.ignored}
    quantization = file.get("quantization_config")
    is_mxfp4 = family.reads_mxfp4 and isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    if is_mxfp4 or is_4bit(quantization):
        allowed.add("quantization_config")
    for key, fix in _UNSUPPORTED.items():
        if file.get(key) and key not in allowed:
            yield f"{key} is not supported: {fix}"
    for key, value in family.required.items():
        if file[key] != value:
            yield f"{key}={file[key]} is not supported; for {family.model_type}, jaxlm has only {value}"
    if file.get("is_causal") is False:
        yield "is_causal=false is not supported: attention is always causal"
    if str(file[key := family.activation_key]) not in family.activations:
        yield f"{key}={file[key]} is not supported; this family takes {', '.join(family.activations)}"

    if not isinstance(kinds := file.get("layer_types") or [], list):
        yield f"layer_types must be a list, not {kinds!r}"
    elif unknown := sorted(set(map(str, kinds)) - {*_LAYER_TYPES, *({"linear_attention"} & allowed)}):
        yield from (f"{kind} in layer_types is not supported for {family.model_type}" for kind in unknown)
    yield from _rope_problems(family, file)


def _problems_since_version_2(family: Family, file: Json) -> Iterator[str]:
    """A run with `data.reader_version` 1 may have started from a file that has these, and must still resume."""
    yield from (f"{key} is not supported: {fix}" for key, fix in _UNSUPPORTED_SINCE_VERSION_2.items() if file.get(key))
    layers, kinds = file[family.keys.get("layers", "num_hidden_layers")], file.get("layer_types")
    if kinds and len(kinds) != layers:
        yield f"layer_types has {len(kinds)} entries, but the model has {layers} layers"
    if family.rope_theta_key == "rope_theta" or not family.rope_fraction_key:  # the rest is for GPT-NeoX's own keys
        return
    rope = _rope_parameters(family, file)
    implied = {  # if a file gives these too, versions of `transformers` disagree on which value counts
        "rope_theta": rope["rope_theta"] or 10_000,
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "head_dim": file["hidden_size"] // (file["num_attention_heads"] or 1),
    }
    for key, value in implied.items():
        if file.get(key) not in (None, value):
            yield f"{key}={file[key]} contradicts the other settings, which make it {value}; remove it"
    if file[family.rope_fraction_key] == 0:
        yield f"{family.rope_fraction_key}=0 is not supported: attention always has rotary embeddings"
