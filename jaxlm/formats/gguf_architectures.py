"""The architectures of llama.cpp: which one runs each family, its tensors' names, its settings, and what it lacks.

llama.cpp ignores a setting that an architecture does not read, so whatever it would compute differently is refused.
To add a family, add its record to `ARCHITECTURES`, and a variant to `tests/formats/test_llama_cpp.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxlm.config import ModelConfig
from jaxlm.errors import InputError, refuse
from jaxlm.formats.config_json import family_for
from jaxlm.formats.family import Family, Json, TensorRule
from jaxlm.model.rope import rope_gain

_QKV = ("blocks.attention.q", "blocks.attention.k", "blocks.attention.v")
_MLP = ("gate", "up", "down")
_DELTA = "delta_blocks.attention"

_TENSORS = (
    TensorRule("token_embd", "embedding"),
    TensorRule("position_embd", "position_embedding"),
    TensorRule("blk.{}.attn_norm", "blocks.attention_norm"),
    *(TensorRule(f"blk.{{}}.attn_{name}", f"blocks.attention.{name}") for name in ("q", "k", "v", "q_norm", "k_norm")),
    TensorRule("blk.{}.attn_sinks.weight", "blocks.attention.sinks"),
    TensorRule("blk.{}.attn_output", "blocks.attention.o"),
    TensorRule("blk.{}.post_attention_norm", "blocks.attention_post_norm"),
    TensorRule("blk.{}.ffn_norm", "blocks.mlp_norm"),
    *(TensorRule(f"blk.{{}}.ffn_{name}", f"blocks.mlp.{name}") for name in _MLP),
    TensorRule("blk.{}.post_ffw_norm", "blocks.mlp_post_norm"),
    TensorRule("output_norm", "norm"),
    TensorRule("output", "head"),
)
_EXPERTS = (  # one tensor holds all of a layer's
    TensorRule("blk.{}.ffn_gate_inp", "blocks.mlp.router"),
    *(TensorRule(f"blk.{{}}.ffn_{name}_exps", f"blocks.mlp.{name}") for name in _MLP),
    TensorRule("blk.{}.ffn_gate_inp_shexp", "blocks.mlp.shared_gate"),
    *(TensorRule(f"blk.{{}}.ffn_{name}_shexp", f"blocks.mlp.shared.{name}") for name in _MLP),
)
_FUSED_QKV = TensorRule("blk.{}.attn_qkv", *_QKV)
_RENAMED_MLP_NORM = TensorRule("blk.{}.post_attention_norm", "blocks.mlp_norm")
_HYBRID = (
    _RENAMED_MLP_NORM,
    TensorRule("blk.{}.attn_q", _QKV[0], "blocks.attention.output_gate", interleaved_by="heads"),
    TensorRule("blk.{}.attn_qkv", *(f"{_DELTA}.{name}" for name in "qkv")),
    TensorRule("blk.{}.ssm_conv1d.weight", *(f"{_DELTA}.{name}_conv" for name in "qkv"), layout="transposed"),
    TensorRule("blk.{}.attn_gate", f"{_DELTA}.z"),
    TensorRule("blk.{}.ssm_alpha", f"{_DELTA}.a"),
    TensorRule("blk.{}.ssm_beta", f"{_DELTA}.b"),
    TensorRule("blk.{}.ssm_out", f"{_DELTA}.o"),
    TensorRule("blk.{}.ssm_a", f"{_DELTA}.a_log"),
    TensorRule("blk.{}.ssm_dt.bias", f"{_DELTA}.dt_bias"),
    TensorRule("blk.{}.ssm_norm.weight", f"{_DELTA}.norm_scale"),
)


@dataclass(frozen=True)
class Architecture:
    """One `general.architecture` of llama.cpp."""

    name: str
    tensors: tuple[TensorRule, ...] = ()  # where they are not named as usual
    fixed: Json = field(default_factory=dict)  # `ModelConfig` fields that the family can vary, and llama.cpp cannot
    rope_scalings: tuple[str, ...] = ("none", "linear", "yarn")
    rotates_neighbours: bool = False  # RoPE pairs dimension 2i with 2i + 1, where jaxlm pairs the halves of a head
    window: Literal["never", "optional", "always"] = "never"
    needs_head: bool = False  # tied embeddings are written twice
    heads_fill_width: bool = False  # heads x head_dim must be the width
    scales_by_width_at: int | None = None  # Gemma's 27B, known by its depth, scales scores by sqrt(heads / width)

    def naming(self, model: ModelConfig) -> Family:
        """The model's family, with llama.cpp's names for its tensors."""
        return replace(family_for(model), tensors=(*_TENSORS, *(_EXPERTS if model.experts else ()), *self.tensors))


_NO_BIAS = {"attention_bias": "none"}
_LLAMA = Architecture("llama", rope_scalings=("none", "linear", "yarn", "llama3"), rotates_neighbours=True)
_OLMO2 = Architecture("olmo2", fixed=_NO_BIAS, window="optional", needs_head=True, heads_fill_width=True)

ARCHITECTURES = {  # by the family's `model_type`
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), _LLAMA),
    "qwen2": Architecture("qwen2", heads_fill_width=True),
    "qwen3": Architecture("qwen3", fixed=_NO_BIAS),
    "gpt_neox": Architecture("gptneox", (_FUSED_QKV,), {"attention_bias": "all"}, needs_head=True),
    "arcee": replace(_LLAMA, name="arcee", fixed=_NO_BIAS | {"mlp_bias": False}),
    "smollm3": Architecture(
        "smollm3", fixed=_NO_BIAS | {"mlp_bias": False, "no_rope_interval": 4}, rotates_neighbours=True
    ),
    "granite": replace(_LLAMA, name="granite"),
    "phi3": Architecture(
        "phi3",
        (_FUSED_QKV, TensorRule("blk.{}.ffn_up", "blocks.mlp.gate", "blocks.mlp.up")),
        rope_scalings=("none", "longrope"),
        heads_fill_width=True,
    ),
    "gpt2": Architecture("gpt2", (_FUSED_QKV,)),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2,
    "gemma2": Architecture("gemma2", fixed=_NO_BIAS | {"tie_embeddings": True}, window="always", scales_by_width_at=46),
    "gemma3_text": Architecture("gemma3", fixed=_NO_BIAS, window="optional", scales_by_width_at=62),
    "qwen3_moe": Architecture("qwen3moe", fixed=_NO_BIAS | {"normalize_top_k": True, "dense_layers": 0}),
    "olmoe": Architecture("olmoe", fixed=_NO_BIAS | {"normalize_top_k": False}, needs_head=True),
    "gpt_oss": Architecture(
        "gpt-oss", (_RENAMED_MLP_NORM,), {"attention_bias": "all"}, window="always", needs_head=True
    ),
    "qwen3_5_text": Architecture("qwen35", _HYBRID, _NO_BIAS),
    "qwen3_5_moe_text": Architecture("qwen35moe", _HYBRID, _NO_BIAS),
}


def architecture_for(model: ModelConfig) -> Architecture:
    """The architecture that computes what this resolved config does."""
    model_type = family_for(model).model_type
    if not (architecture := ARCHITECTURES.get(model_type)):
        raise InputError(f"jaxlm cannot write {model_type} models as GGUF; use --format hf")
    refuse(f"llama.cpp's {architecture.name} {problem}" for problem in _problems(architecture, model))
    return architecture


def hyperparameters(architecture: Architecture, model: ModelConfig) -> Json:
    """The file's settings, without the architecture's name that starts each key. A value's type is its stored type."""
    norm = "layer_norm" if model.norm == "layer" else "layer_norm_rms"
    settings: Json = {
        "block_count": model.layers,
        "vocab_size": model.vocab_size,
        "context_length": model.learned_positions or model.context_length,
        "embedding_length": model.width,
        "feed_forward_length": model.expert_width or model.mlp_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        f"attention.{norm}_epsilon": float(model.norm_eps),
        "attn_logit_softcapping": _real(model.attention_soft_cap),
        "final_logit_softcapping": _real(model.logit_soft_cap),
        "expert_count": model.experts or None,
        "expert_used_count": model.experts_per_token,
        "expert_feed_forward_length": model.expert_width,
        "expert_shared_feed_forward_length": model.shared_expert_width or None,
    }
    if not model.learned_positions:
        settings |= _rope_settings(model)
    if model.window and architecture.window != "never":
        settings |= {
            "attention.sliding_window": model.window,
            "attention.sliding_window_pattern": _window_period(model),
        }
    elif architecture.window == "always":
        settings["attention.sliding_window"] = model.context_length
    if model.attention_interval > 1:
        settings |= _hybrid_settings(model)
    if architecture.name == "gptneox":
        settings["use_parallel_residual"] = model.parallel_residual
    if architecture.name == "granite":
        settings |= {
            "embedding_scale": float(model.embedding_multiplier),
            "attention.scale": float(model.score_multiplier),
            "residual_scale": float(model.residual_scale),
            "logit_scale": 1 / model.logit_scale,
        }
    return {key: value for key, value in settings.items() if value is not None}


def _rope_settings(model: ModelConfig) -> Json:
    """Llama 3's scaling and LongRoPE's factors are tensors."""
    settings = {
        "rope.dimension_count": model.rope_dim,
        "rope.freq_base": float(model.rope_theta),
        "rope.freq_base_swa": float(model.rope_local_theta or model.rope_theta) if model.window else None,
        "rope.scaling.original_context_length": model.rope_original_length,
    }
    if model.rope_scaling in ("linear", "yarn"):
        return settings | {"rope.scaling.type": model.rope_scaling, "rope.scaling.factor": float(model.rope_factor)}
    return settings | {"rope.scaling.attn_factor": rope_gain(model) if model.rope_scaling == "longrope" else None}


def _hybrid_settings(model: ModelConfig) -> Json:
    return {
        "full_attention_interval": model.attention_interval,
        "ssm.conv_kernel": model.delta_conv_size,
        "ssm.state_size": model.delta_key_dim,
        "ssm.group_count": model.delta_key_heads,
        "ssm.time_step_rank": model.delta_value_heads,
        "ssm.inner_size": model.delta_value_heads * model.delta_value_dim,
        # M-RoPE deals the frequencies out to time, height and width in turn. In text, each is the token's position.
        "rope.dimension_sections": [*(len(range(axis, model.rope_dim // 2, 3)) for axis in range(3)), 0],
    }


def _window_period(model: ModelConfig) -> int | None:
    """The n for which just every nth layer has full attention, if there is one."""
    is_full = [not window for window in model.windows * (model.layers // len(model.windows))]
    if not any(is_full):
        return None
    period = is_full.index(True) + 1
    return period if is_full == [(layer + 1) % period == 0 for layer in range(model.layers)] else None


def _real(number: float | None) -> float | None:
    return None if number is None else float(number)


def _problems(architecture: Architecture, model: ModelConfig) -> Iterator[str]:
    for name, value in (architecture.fixed | _dependent_fields(architecture, model)).items():
        if getattr(model, name) != value:
            yield f"has only model.{name}={value}, not {getattr(model, name)}"
    if model.rope_scaling not in architecture.rope_scalings:
        yield f"has no model.rope_scaling={model.rope_scaling}"
    if model.rope_truncate is False:
        yield "always rounds the ends of YaRN's ramp; accept that change to the model with --model.rope_truncate true"
    if 0 < model.window < model.context_length and architecture.window == "never":
        yield f"has no model.window; export with --model.context_length {model.window}, within which it has no effect"
    if architecture.window != "never" and _window_period(model) is None:
        yield "has only a model.attention_pattern in which every nth layer is global, and the others are local"
    if architecture.name == "gemma2" and not (model.attention_soft_cap and model.logit_soft_cap):
        yield "needs both model.attention_soft_cap and model.logit_soft_cap"
    if architecture.scales_by_width_at:
        size = model.width // model.heads if model.layers == architecture.scales_by_width_at else model.head_dim
        if not math.isclose(model.score_multiplier, size**-0.5):
            yield f"has only model.attention_scale={size**-0.5:.4g} at this size, not {model.score_multiplier:.4g}"


def _dependent_fields(architecture: Architecture, model: ModelConfig) -> Json:
    """The values that llama.cpp assumes for some fields, given the others."""
    fields: Json = {}
    if architecture.heads_fill_width:
        fields["head_dim"] = model.width // model.heads
    if architecture.name == "olmoe":
        fields["kv_heads"] = model.heads
    if architecture.name == "olmo2" and model.rope_local_theta:
        fields["rope_local_theta"] = model.rope_theta
    if model.rope_scaling == "yarn":
        fields |= {"rope_slow_turns": 1, "rope_fast_turns": 32}
    if model.attention_interval > 1:
        fields["delta_value_dim"] = model.delta_key_dim
    return fields
