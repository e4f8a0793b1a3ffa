"""The model families of `transformers` that jaxlm imports and exports, one `Family` record each.

The functions below the records translate a `config.json` to a `ModelConfig` and back.
To add a family, add its record to `FAMILIES`, and a variant to `tests/formats/test_parity.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxlm.config.fields import typed
from jaxlm.config.model import ModelConfig
from jaxlm.config.presets import FAMILY_PRESETS, Presets
from jaxlm.config.sections import READER_VERSION
from jaxlm.errors import InputError, refuse

Json = dict[str, Any]


class TensorRule:
    """A module of `transformers`, where `{}` is the layer's number, and the jaxlm modules whose weights it holds.

    Several modules are concatenated along their outputs. `interleaved_by` names a `ModelConfig` field: each module is
    then cut into that many pieces, and the pieces alternate.
    """

    def __init__(self, module: str, *holds: str, interleaved_by: str | None = None) -> None:
        self.module, self.holds, self.interleaved_by = module, holds, interleaved_by


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that jaxlm knows about one `model_type`."""

    model_type: str
    architecture: str  # the model's class in `transformers`
    keys: dict[str, str]  # `ModelConfig` fields that are copied as they are, each with its key in `config.json`
    defaults: Json  # what `transformers` assumes for a key that the file leaves out
    fixed: Json = field(default_factory=dict)  # `ModelConfig` fields that no key states
    activations: dict[str, str]  # each `hidden_act`, with its `model.activation`. The first synonym is written
    has_attention_bias: bool = False  # one boolean for the biases of all four attention projections
    # Which layers have the `sliding_window`. Qwen's needs `use_sliding_window`, and starts at `max_window_layers`.
    window: Literal["all", "layer_types", "qwen"] | None = None
    rope_theta_key: str = "rope_theta"
    rope_fraction_key: str | None = None  # if RoPE can rotate only a part of each head
    tensors: tuple[TensorRule, ...]
    peft_targets: tuple[str, ...] = ("q_proj", "v_proj")  # what PEFT adapts if `target_modules` is not given
    presets: Presets  # its published models
    heads_must_divide_width: bool = False  # whether `transformers` insists on this even when `head_dim` is given
    replaces_tokenizer: bool = False  # whether `transformers` 5 ignores the tokenizer class that the folder names

    def rule_for(self, module: str) -> TensorRule:
        """The rule that holds a jaxlm module, such as `blocks.attention.q`."""
        return {held: rule for rule in self.tensors for held in rule.holds}[module]


_KEYS = {"kv_heads": "num_key_value_heads", "head_dim": "head_dim", "norm_eps": "rms_norm_eps"}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=_KEYS | {"mlp_bias": "mlp_bias"},
    defaults={"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    activations={"silu": "swiglu", "swish": "swiglu"},
    has_attention_bias=True,
    tensors=(
        TensorRule("model.embed_tokens", "embedding"),
        TensorRule("model.layers.{}.input_layernorm", "blocks.attention_norm"),
        TensorRule("model.layers.{}.self_attn.q_proj", "blocks.attention.q"),
        TensorRule("model.layers.{}.self_attn.k_proj", "blocks.attention.k"),
        TensorRule("model.layers.{}.self_attn.v_proj", "blocks.attention.v"),
        TensorRule("model.layers.{}.self_attn.o_proj", "blocks.attention.o"),
        TensorRule("model.layers.{}.post_attention_layernorm", "blocks.mlp_norm"),
        TensorRule("model.layers.{}.mlp.gate_proj", "blocks.mlp.gate"),
        TensorRule("model.layers.{}.mlp.up_proj", "blocks.mlp.up"),
        TensorRule("model.layers.{}.mlp.down_proj", "blocks.mlp.down"),
        TensorRule("model.norm", "norm"),
        TensorRule("lm_head", "head"),
    ),
    presets=FAMILY_PRESETS["llama"],
    heads_must_divide_width=True,
)

MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys=_KEYS,
    defaults=LLAMA.defaults | {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    activations=LLAMA.activations,
    window="all",
    tensors=LLAMA.tensors,
    presets=FAMILY_PRESETS["mistral"],
)

MINISTRAL = replace(
    MISTRAL, model_type="ministral", architecture="MinistralForCausalLM", window="layer_types", presets={}
)

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=_KEYS,
    defaults=LLAMA.defaults
    | {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"attention_bias": "qkv"},
    activations=LLAMA.activations,
    window="qwen",
    tensors=LLAMA.tensors,
    presets=FAMILY_PRESETS["qwen2"],
    replaces_tokenizer=True,
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    keys=_KEYS,
    defaults=QWEN2.defaults | {"head_dim": 128},
    fixed={"qk_norm": True},
    activations=LLAMA.activations,
    has_attention_bias=True,
    window="qwen",
    tensors=(
        *LLAMA.tensors,
        TensorRule("model.layers.{}.self_attn.q_norm", "blocks.attention.q_norm"),
        TensorRule("model.layers.{}.self_attn.k_norm", "blocks.attention.k_norm"),
    ),
    presets=FAMILY_PRESETS["qwen3"],
)

GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    keys={"norm_eps": "layer_norm_eps", "parallel_residual": "use_parallel_residual"},
    defaults={
        "attention_bias": True,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
    fixed={"norm": "layer", "mlp_bias": True},
    activations={"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_new": "gelu_tanh"},
    has_attention_bias=True,
    rope_theta_key="rotary_emb_base",
    rope_fraction_key="rotary_pct",
    tensors=(
        TensorRule("gpt_neox.embed_in", "embedding"),
        TensorRule("gpt_neox.layers.{}.input_layernorm", "blocks.attention_norm"),
        TensorRule(
            "gpt_neox.layers.{}.attention.query_key_value",
            *("blocks.attention.q", "blocks.attention.k", "blocks.attention.v"),
            interleaved_by="heads",
        ),
        TensorRule("gpt_neox.layers.{}.attention.dense", "blocks.attention.o"),
        TensorRule("gpt_neox.layers.{}.post_attention_layernorm", "blocks.mlp_norm"),
        TensorRule("gpt_neox.layers.{}.mlp.dense_h_to_4h", "blocks.mlp.up"),
        TensorRule("gpt_neox.layers.{}.mlp.dense_4h_to_h", "blocks.mlp.down"),
        TensorRule("gpt_neox.final_layer_norm", "norm"),
        TensorRule("embed_out", "head"),
    ),
    peft_targets=("query_key_value",),
    presets=FAMILY_PRESETS["gpt_neox"],
    heads_must_divide_width=True,
)

FAMILIES = (LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, GPT_NEOX)
"""An export takes the first that fits, so a Mistral without a window is written as a Llama."""


# --- Reading and writing config.json ---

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

    def lacks(family: Family) -> list[str]:
        read_back = vars(_translate(family, family.defaults | write_config(family, model)).resolved())
        return [f"model.{name}={value}" for name, value in vars(model).items() if read_back[name] != value]

    candidates = [family for family in FAMILIES if not (family.heads_must_divide_width and model.width % model.heads)]
    nearest = min(candidates, key=lambda family: len(lacks(family)))
    if lacking := lacks(nearest):
        raise InputError(
            "no model family in `transformers` has this combination of settings; "
            f"the nearest, {nearest.model_type}, lacks {', '.join(lacking)}"
        )
    return nearest


def read_config(family: Family, file: Json, version: int = READER_VERSION) -> ModelConfig:
    """The resolved config that computes what `transformers` would. `version` is the run's `data.reader_version`."""
    file = family.defaults | file
    refuse(_problems(family, file))
    if version > 1:
        refuse(_problems_since_version_2(family, file))
    model = _translate(family, file)
    refuse(model.problems())
    return model.resolved()


def write_config(family: Family, model: ModelConfig) -> Json:
    """The family's closest `config.json` to a resolved config. Versions 4 and 5 of `transformers` both read it."""
    file: Json = {"architectures": [family.architecture], "model_type": family.model_type}
    file |= {key: getattr(model, field) for field, key in (_COMMON_KEYS | family.keys).items()}
    synonyms = [name for name, activation in family.activations.items() if activation == model.activation]
    file["hidden_act"] = (synonyms or list(family.activations))[0]
    if family.has_attention_bias:
        file["attention_bias"] = model.attention_bias == "all"

    # Version 5 reads version 4's form of the RoPE settings, but not the reverse.
    scaling = {key: getattr(model, field) for key, field in _ROPE_SCALINGS.get(model.rope_scaling, {}).items()}
    file["rope_scaling"] = {"rope_type": model.rope_scaling, **scaling} if scaling else None
    file[family.rope_theta_key] = model.rope_theta
    if family.rope_fraction_key:
        file[family.rope_fraction_key] = model.rope_fraction

    if family.window:
        file["sliding_window"] = model.window or None
    if family.window in ("layer_types", "qwen") and model.attention_pattern:
        unit = ["sliding_attention" if window else "full_attention" for window in model.windows]
        file["layer_types"] = unit * (model.layers // len(unit))
    if family.window == "qwen":
        file |= {"use_sliding_window": bool(model.window), "max_window_layers": 0}
    return file


def _translate(family: Family, file: Json) -> ModelConfig:
    """For a file that has no problems. None leaves a field at its default."""
    fields: Json = {field: file.get(key) for field, key in (_COMMON_KEYS | family.keys).items()}
    fields["activation"] = family.activations[file["hidden_act"]]
    fields["attention_bias"] = "all" if family.has_attention_bias and file.get("attention_bias") else "none"

    rope, original = _rope_parameters(family, file), "original_max_position_embeddings"
    rope[original] = file.get(original) or rope.get(original) or file["max_position_embeddings"]
    fields |= {field: rope.get(key) for key, field in _ROPE_SCALINGS[rope["rope_type"]].items()}
    fields |= {"rope_theta": rope["rope_theta"], "rope_fraction": rope["partial_rotary_factor"]}
    fields["rope_scaling"] = rope["rope_type"].replace("default", "none")
    return typed(ModelConfig(**fields | _window_fields(family, file) | family.fixed), "model.")


def _rope_parameters(family: Family, file: Json) -> Json:
    """The `rope_parameters` of `transformers` 5, from a file of either version."""
    stated = file.get("rope_scaling") or file.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise InputError(f"rope_scaling or rope_parameters must be a JSON object, not {stated!r}")
    return {
        "rope_theta": file.get(family.rope_theta_key),
        "partial_rotary_factor": file.get(family.rope_fraction_key or "partial_rotary_factor") or 1,
        "rope_type": stated.get("type", "default"),
        **{key: value for key, value in stated.items() if value is not None},
    }


def _window_fields(family: Family, file: Json) -> Json:
    is_qwen = family.window == "qwen"
    if not (family.window and file.get("sliding_window")) or (is_qwen and not file.get("use_sliding_window")):
        return {}
    kinds = [_LAYER_TYPES[kind] for kind in file.get("layer_types") or ()]
    if not kinds:
        first_local = file["max_window_layers"] if is_qwen else 0
        if not isinstance(first_local, int | float):
            raise InputError(f"max_window_layers must be an integer, not {first_local!r}")
        kinds = ["global" if layer < first_local else "local" for layer in range(file["num_hidden_layers"])]
    return {"window": file["sliding_window"], "attention_pattern": kinds} if "local" in kinds else {}


def _problems(family: Family, file: Json) -> Iterator[str]:
    """What jaxlm cannot compute as `transformers` would."""
    for key in _SIZES.values():
        if not isinstance(file.get(key), int):
            yield f"{key} must be an integer, not {file[key]!r}" if key in file else f"{key} is missing"
    yield from (f"{key} is not supported: {fix}" for key, fix in _UNSUPPORTED.items() if file.get(key))
    if file.get("is_causal") is False:
        yield "is_causal=false is not supported: attention is always causal"
    if str(file["hidden_act"]) not in family.activations:
        yield f"hidden_act={file['hidden_act']} is not supported; this family takes {', '.join(family.activations)}"

    if not isinstance(kinds := file.get("layer_types") or [], list):
        yield f"layer_types must be a list, not {kinds!r}"
    elif unknown := [kind for kind in map(str, kinds) if kind not in _LAYER_TYPES]:
        yield from (f"{kind} in layer_types is not supported; jaxlm has {', '.join(_LAYER_TYPES)}" for kind in unknown)

    rope = _rope_parameters(family, file)
    if rope["partial_rotary_factor"] != 1 and not family.rope_fraction_key:
        yield f"partial_rotary_factor is not supported for {family.model_type}"
    if str(rope["rope_type"]) not in _ROPE_SCALINGS:
        yield f"the RoPE scaling type {rope['rope_type']} is not supported; jaxlm has {', '.join(_ROPE_SCALINGS)}"
        return
    scaling_keys = _ROPE_SCALINGS[rope["rope_type"]]
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", *scaling_keys}
    for key, value in rope.items():
        if key not in known and (key, value) != ("truncate", True):
            yield f"the RoPE setting {key} is not supported"


def _problems_since_version_2(family: Family, file: Json) -> Iterator[str]:
    """A run with `data.reader_version` 1 may have started from a file that has these, and must still resume."""
    yield from (f"{key} is not supported: {fix}" for key, fix in _UNSUPPORTED_SINCE_VERSION_2.items() if file.get(key))
    layers, kinds = file["num_hidden_layers"], file.get("layer_types")
    if kinds and len(kinds) != layers:
        yield f"layer_types has {len(kinds)} entries, but the model has {layers} layers"
    if not family.rope_fraction_key:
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
