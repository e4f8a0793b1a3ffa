"""`config.json` to a `ModelConfig`, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm.config import ModelConfig
from jaxlm.config.fields import typed
from jaxlm.config.sections import READER_VERSION
from jaxlm.errors import InputError, refuse

Json = dict[str, Any]

# Each `model_type`, with its class and what `transformers` assumes where the file is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}
_FAMILIES: dict[str, tuple[str, Json]] = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", _MISTRAL),
    "ministral": ("MinistralForCausalLM", _MISTRAL),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "gpt_neox": ("GPTNeoXForCausalLM", {"hidden_act": "gelu", "attention_bias": True, "rotary_pct": 0.25}),
}
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
_GELUS = {"gelu": "gelu"} | dict.fromkeys(("gelu_fast", "gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")
_LAYER_TYPES = {"full_attention": "global", "sliding_attention": "local"}
_RAMP = {"factor": "rope_factor", "original_max_position_embeddings": "rope_original_length"}
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "rope_factor"},
    "llama3": _RAMP | {"low_freq_factor": "rope_slow_turns", "high_freq_factor": "rope_fast_turns"},
    "yarn": _RAMP | {"beta_slow": "rope_slow_turns", "beta_fast": "rope_fast_turns"},
}
_MUST_BE_OFF = {
    "quantization_config": "use the weights from before they were quantized",
    "auto_map": "jaxlm never runs a model's own code; remove it if the model is a stock one",
    "rope_interleaved": "jaxlm has only the rotary layout of `transformers`",
    "per_layer_config": "layers can differ only in their window",
    "attention_dropout": "set it to 0 to go without dropout",
    "hidden_dropout": "set it to 0 to go without dropout",
}
_REFUSED_FROM_VERSION_2 = {
    "attention_chunk_size": "jaxlm has sliding windows, but no chunked attention",
    "kv_sharing_modes": "each layer has its own keys and values",
    "num_kv_shared_layers": "each layer has its own keys and values",
    "is_encoder_decoder": "jaxlm has only decoders",
    "pruned_heads": "every layer has all its heads",
    "configuration_files": "remove it, and rename the file that you mean to config.json",
    "transformers_weights": "remove it, and rename the file that it names to model.safetensors",
}


def read_config(file: Mapping[str, Any], version: int = READER_VERSION) -> ModelConfig:
    """A resolved config that computes what `transformers` would. Raises whatever stands in the way, by name."""
    family = file.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise InputError(f"model_type is {family}; jaxlm reads {', '.join(_FAMILIES)}")
    given: Json = {"hidden_act": "silu", "max_position_embeddings": 2048} | _FAMILIES[family][1] | dict(file)
    refuse(_problems(given))
    if version > 1:
        refuse(_problems_from_version_2(given))

    values = {ours: given[theirs] for ours, theirs in _SIZES.items()} | _rope_values(given) | _window_values(given)
    values["context_length"] = given["max_position_embeddings"]
    values["tie_embeddings"] = given.get("tie_word_embeddings")
    has_bias = given.get("attention_bias") and family in ("llama", "qwen3", "gpt_neox")
    values["attention_bias"] = "qkv" if family == "qwen2" else "all" if has_bias else "none"
    if family == "gpt_neox":
        values |= {"norm": "layer", "norm_eps": given.get("layer_norm_eps", 1e-5), "mlp_bias": True}
        values |= {"activation": _GELUS[given["hidden_act"]]}
        values |= {"parallel_residual": given.get("use_parallel_residual", True)}
    else:
        values |= {"kv_heads": given.get("num_key_value_heads"), "head_dim": given.get("head_dim")}
        values |= {"norm_eps": given.get("rms_norm_eps", 1e-6), "qk_norm": family == "qwen3"}
        values |= {"mlp_bias": family == "llama" and given.get("mlp_bias")}
    model = typed(ModelConfig(**values), "model.")
    refuse(model.problems())
    return model.resolved()


def write_config(model: ModelConfig) -> Json:
    """The file of the first family that reads back as `model`. Versions 4 and 5 of `transformers` both take it."""
    lost: dict[str, list[str]] = {}
    for family in _FAMILIES:
        if family in ("llama", "gpt_neox") and model.width % model.heads:
            continue  # `transformers` refuses these, whatever the head size
        file = _as_family(model, family)
        read_back = vars(read_config(file))
        lost[family] = [f"model.{name}={value}" for name, value in vars(model).items() if read_back[name] != value]
        if not lost[family]:
            return file
    nearest = min(lost, key=lambda family: len(lost[family]))
    raise InputError(
        f"no family in `transformers` has this mix of options; the nearest, {nearest}, lacks {', '.join(lost[nearest])}"
    )


def _problems(given: Json) -> Iterator[str]:
    for name in (*_SIZES.values(), "max_position_embeddings"):
        if not isinstance(given.get(name), int):
            yield f"{name} must be a whole number, not {given[name]!r}" if name in given else f"{name} is missing"
    yield from (f"cannot honour {name}: {fix}" for name, fix in _MUST_BE_OFF.items() if given.get(name))
    is_neox, rope = given["model_type"] == "gpt_neox", _rope(given)
    activations = tuple(_GELUS) if is_neox else ("silu", "swish")
    if given["hidden_act"] not in activations:
        yield f"cannot honour hidden_act={given['hidden_act']}; this family takes {', '.join(activations)}"
    if given.get("is_causal") is False:
        yield "cannot honour is_causal=false: attention is always causal"
    kinds = given.get("layer_types") or []
    for kind in map(str, kinds if isinstance(kinds, list) else [kinds]):
        if kind not in _LAYER_TYPES:
            yield f"cannot honour {kind} in layer_types; jaxlm has {', '.join(_LAYER_TYPES)}"
    if rope["partial_rotary_factor"] != 1 and not is_neox:
        yield "cannot honour partial_rotary_factor outside gpt_neox"
    if str(rope["rope_type"]) not in _SCALINGS:
        yield f"cannot honour the RoPE scaling type {rope['rope_type']}; jaxlm has {', '.join(_SCALINGS)}"
        return
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", *_SCALINGS[rope["rope_type"]]}
    for name, value in rope.items():
        if name not in known and (name, value) != ("truncate", True):
            yield f"cannot honour {name} in the RoPE settings"


def _problems_from_version_2(given: Json) -> Iterator[str]:
    """A run with `data.reader_version` 1 may have started on such a file, and must still resume."""
    yield from (f"cannot honour {name}: {fix}" for name, fix in _REFUSED_FROM_VERSION_2.items() if given.get(name))
    layers, kinds = given["num_hidden_layers"], given.get("layer_types")
    if kinds and len(kinds) != layers:
        yield f"layer_types has {len(kinds)} entries, but num_hidden_layers is {layers}"
    if given["model_type"] == "gpt_neox":  # versions of `transformers` differ on which of two names counts
        rope = _rope(given)
        implied = {"rope_theta": rope["rope_theta"] or 10_000, "partial_rotary_factor": rope["partial_rotary_factor"]}
        implied["head_dim"] = given["hidden_size"] // (given["num_attention_heads"] or 1)
        for name, value in implied.items():
            if given.get(name) not in (None, value):
                yield f"cannot honour {name}={given[name]}, since the other settings make it {value}; remove it"
        if given["rotary_pct"] == 0:
            yield "cannot honour rotary_pct=0: attention always has rotary embeddings"


def _rope(given: Json) -> Json:
    """The RoPE settings in the form of `transformers` 5, from either version's."""
    stated = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise InputError(f"the RoPE settings must be an object, not {stated!r}")
    is_neox = given["model_type"] == "gpt_neox"
    theta, fraction = ("rotary_emb_base", "rotary_pct") if is_neox else ("rope_theta", "partial_rotary_factor")
    rope = {"rope_theta": given.get(theta), "partial_rotary_factor": given.get(fraction) or 1}
    rope["rope_type"] = stated.get("type", "default")
    return rope | {name: value for name, value in stated.items() if value is not None}


def _rope_values(given: Json) -> Json:
    rope, original = _rope(given), "original_max_position_embeddings"
    rope[original] = given.get(original) or rope.get(original) or given["max_position_embeddings"]
    values = {ours: rope.get(theirs) for theirs, ours in _SCALINGS[rope["rope_type"]].items()}
    values["rope_scaling"] = rope["rope_type"].replace("default", "none")
    return values | {"rope_theta": rope["rope_theta"], "rope_fraction": rope["partial_rotary_factor"]}


def _window_values(given: Json) -> Json:
    family, window = given["model_type"], given.get("sliding_window")
    is_qwen = family.startswith("qwen")
    if not window or family in ("llama", "gpt_neox") or (is_qwen and not given.get("use_sliding_window")):
        return {}
    first_local = given["max_window_layers"] if is_qwen else 0
    if not (isinstance(first_local, int | float) or given.get("layer_types")):
        raise InputError(f"max_window_layers must be a whole number, not {first_local!r}")
    kinds = [_LAYER_TYPES[kind] for kind in given.get("layer_types") or ()]
    kinds = kinds or ["global" if layer < first_local else "local" for layer in range(given["num_hidden_layers"])]
    return {"window": window, "attention_pattern": kinds} if "local" in kinds else {}


def _as_family(model: ModelConfig, family: str) -> Json:
    file: Json = {"architectures": [_FAMILIES[family][0]], "model_type": family}
    file |= {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()}
    file |= {"max_position_embeddings": model.context_length, "tie_word_embeddings": model.tie_embeddings}
    # Version 5 reads version 4's form of the RoPE settings, and not the reverse.
    scaling = {theirs: getattr(model, ours) for theirs, ours in _SCALINGS.get(model.rope_scaling, {}).items()}
    file["rope_scaling"] = {"rope_type": model.rope_scaling, **scaling} if scaling else None
    if family in ("llama", "qwen3", "gpt_neox"):
        file["attention_bias"] = model.attention_bias == "all"
    if family == "gpt_neox":
        file |= {"hidden_act": "gelu_pytorch_tanh" if model.activation == "gelu_tanh" else "gelu"}
        file |= {"layer_norm_eps": model.norm_eps, "use_parallel_residual": model.parallel_residual}
        return file | {"rotary_emb_base": model.rope_theta, "rotary_pct": model.rope_fraction}

    file |= {"hidden_act": "silu", "rms_norm_eps": model.norm_eps, "rope_theta": model.rope_theta}
    file |= {"num_key_value_heads": model.kv_heads, "head_dim": model.head_dim}
    file |= {"mlp_bias": model.mlp_bias} if family == "llama" else {"sliding_window": model.window or None}
    if family.startswith("qwen"):
        file |= {"use_sliding_window": bool(model.window), "max_window_layers": 0}
    if model.attention_pattern and family not in ("llama", "mistral"):
        unit = ["sliding_attention" if window else "full_attention" for window in model.windows]
        file["layer_types"] = unit * (model.layers // len(unit))
    return file
