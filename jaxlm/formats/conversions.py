"""The keys of `config.json` that a family states in a form of its own, read and written."""

from typing import Any

from jaxlm.config.fields import Positive, conform, describe
from jaxlm.config.model import ModelConfig
from jaxlm.errors import InputError
from jaxlm.formats.family import Conversion, Json


def number(file: Json, key: str, kind: object = Positive) -> Any:
    """The value of a key that is about to be computed with."""
    try:
        return conform(file.get(key), kind)
    except ValueError:
        raise InputError(f"{key} must be {describe(kind)}, not {file.get(key)!r}") from None


def _every(interval: int, layers: int) -> list[bool]:
    """For each layer, whether it is an `interval`th one. With 0, none is."""
    return [interval > 0 and (layer + 1) % interval == 0 for layer in range(layers)]


def _interval(file: Json, key: str, marker: object) -> int:
    """The inverse of `_every`, for a list with an entry for each layer."""
    marked = [entry == marker for entry in file[key]] if isinstance(file[key], list) else []
    interval = marked.index(True) + 1 if any(marked) else 0
    if marked != _every(interval, file["num_hidden_layers"]):
        raise InputError(f"{key} must have an entry for each layer, with {marker} at a regular interval")
    return interval


def _read_no_rope(file: Json) -> Json:
    if file.get("no_rope_layers") is None:
        return {"no_rope_interval": file["no_rope_layer_interval"]}
    return {"no_rope_interval": _interval(file, "no_rope_layers", 0)}


NO_ROPE_LAYERS = Conversion(  # despite the name, 1 marks a layer that has RoPE
    _read_no_rope,
    lambda model: {"no_rope_layers": [int(not nope) for nope in _every(model.no_rope_interval, model.layers)]},
)


def _read_linear_layers(file: Json) -> Json:
    listed = file.get("layer_types")
    interval = _interval(file, "layer_types", "full_attention") if listed else file["full_attention_interval"]
    if interval in (0, 1) or "sliding_attention" in (listed or ()):
        raise InputError("layer_types must have both linear_attention and full_attention, and no others")
    return {"attention_interval": interval}


def _write_linear_layers(model: ModelConfig) -> Json:
    full = _every(model.attention_interval, model.layers)
    return {"layer_types": ["full_attention" if is_full else "linear_attention" for is_full in full]}


LINEAR_ATTENTION_LAYERS = Conversion(_read_linear_layers, _write_linear_layers)


def _read_qwen3_moe(file: Json) -> Json:
    dense = file.get("mlp_only_layers") or []
    if not isinstance(dense, list) or dense != list(range(len(dense))):
        raise InputError(f"mlp_only_layers={dense} is not supported: only the first layers can be dense")
    # `transformers` 5 saves the number of experts under another name than the published files have.
    return {"dense_layers": len(dense), "experts": file.get("num_local_experts", file["num_experts"])}


QWEN3_MOE_LAYERS = Conversion(_read_qwen3_moe, lambda model: {"mlp_only_layers": list(range(model.dense_layers))})


def _read_query_scalar(file: Json) -> Json:
    scalar = number(file, "query_pre_attn_scalar")
    return {"attention_scale": None if scalar == file["head_dim"] else scalar**-0.5}


QUERY_PRE_ATTN_SCALAR = Conversion(
    _read_query_scalar, lambda model: {"query_pre_attn_scalar": round(model.score_multiplier**-2)}
)

GRANITE_MULTIPLIERS = Conversion(
    lambda file: {
        "embedding_scale": number(file, "embedding_multiplier"),
        "attention_scale": number(file, "attention_multiplier"),
        "residual_scale": number(file, "residual_multiplier"),
        "logit_scale": 1 / number(file, "logits_scaling"),
    },
    lambda model: {
        "embedding_multiplier": model.embedding_multiplier,
        "attention_multiplier": model.score_multiplier,
        "residual_multiplier": model.residual_scale,
        "logits_scaling": 1 / model.logit_scale,
    },
)

GPT2_MLP_WIDTH = Conversion(lambda file: {"mlp_width": file.get("n_inner") or 4 * file["n_embd"]}, lambda _: {})
