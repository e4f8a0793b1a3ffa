"""The model families of `transformers` that jaxlm imports and exports, one `Family` record each.

To add a family, add its record to `FAMILIES`, and a variant to `tests/formats/test_parity.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxlm.config import ModelConfig, presets
from jaxlm.config.fields import typed
from jaxlm.config.sections import READER_VERSION
from jaxlm.errors import InputError, refuse
from jaxlm.formats.hf_config import (
    Activation,
    AttentionBias,
    ConfigPart,
    Json,
    Keys,
    NeoxRope,
    QwenSlidingWindow,
    Rope,
    Sizes,
    SlidingWindow,
    common_problems,
)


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
    architecture: str
    """The model's class in `transformers`."""
    sizes: Sizes
    parts: tuple[ConfigPart, ...]
    """The rest of its `config.json`."""
    defaults: Json
    """What `transformers` assumes for a key that the file leaves out."""
    fixed: Json = field(default_factory=dict)
    """`ModelConfig` fields that every model of the family has, and that no key states."""
    tensors: tuple[TensorRule, ...]
    peft_targets: tuple[str, ...] = ("q_proj", "v_proj")
    """The modules that PEFT adapts if an adapter names no `target_modules`."""
    presets: Mapping[str, Json] = field(default_factory=dict)
    """Its published models. The table is in `config/presets.py`, since `ModelConfig` cannot import this module."""
    heads_must_divide_width: bool = False
    """Whether `transformers` insists on this even when `head_dim` is given."""
    replaces_tokenizer: bool = False
    """Whether `transformers` 5 builds the family's own tokenizer, whichever class the folder names."""

    def read_config(self, file: Mapping[str, Any], version: int = READER_VERSION) -> ModelConfig:
        """The resolved config that computes what `transformers` would. Raises each unsupported setting by name."""
        file = self.defaults | dict(file)
        refuse(self.sizes.problems(file, version))
        problems = list(common_problems(file, self.sizes.read(file)["layers"], version))
        refuse(problems + [problem for part in self.parts for problem in part.problems(file, version)])
        model = self._translate(file)
        refuse(model.problems())
        return model.resolved()

    def write_config(self, model: ModelConfig) -> Json:
        """The `config.json` that comes closest to a resolved config. It is exact if the family `lacks` nothing."""
        file: Json = {"architectures": [self.architecture], "model_type": self.model_type}
        for part in (self.sizes, *self.parts):
            file |= part.write(model)
        return file

    def lacks(self, model: ModelConfig) -> list[str]:
        """The settings of a resolved config that would change if it were written and read back."""
        read_back = vars(self._translate(self.defaults | self.write_config(model)).resolved())
        return [f"model.{name}={value}" for name, value in vars(model).items() if read_back[name] != value]

    def rule_for(self, module: str) -> TensorRule:
        """The rule that holds a jaxlm module, such as `blocks.attention.q`."""
        return {held: rule for rule in self.tensors for held in rule.holds}[module]

    def _translate(self, file: Json) -> ModelConfig:
        fields = dict(self.fixed)
        for part in (self.sizes, *self.parts):
            fields |= part.read(file)
        return typed(ModelConfig(**fields), "model.")


def family_named(model_type: Any) -> Family:
    """The family of a `config.json`."""
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    supported = ", ".join(family.model_type for family in FAMILIES)
    raise InputError(f"model_type is {model_type}, which is not supported; jaxlm reads {supported}")


def family_for(model: ModelConfig) -> Family:
    """The first family that can describe a resolved config exactly."""
    candidates = [family for family in FAMILIES if not (family.heads_must_divide_width and model.width % model.heads)]
    nearest = min(candidates, key=lambda family: len(family.lacks(model)))
    if lacking := nearest.lacks(model):
        raise InputError(
            "no model family in `transformers` has this combination of settings; "
            f"the nearest, {nearest.model_type}, lacks {', '.join(lacking)}"
        )
    return nearest


_SIZES = Sizes(
    layers="num_hidden_layers",
    width="hidden_size",
    heads="num_attention_heads",
    mlp_width="intermediate_size",
    vocab_size="vocab_size",
    context_length="max_position_embeddings",
)

# Llama's, which most families build on.
_LLAMA_PARTS = (
    Keys(kv_heads="num_key_value_heads", head_dim="head_dim"),
    Keys(norm_eps="rms_norm_eps", tie_embeddings="tie_word_embeddings"),
    Activation(silu="swiglu", swish="swiglu"),
    Rope(),
)
_LLAMA_DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
_LLAMA_TENSORS = (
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
)

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    sizes=_SIZES,
    parts=(*_LLAMA_PARTS, AttentionBias(), Keys(mlp_bias="mlp_bias")),
    defaults=_LLAMA_DEFAULTS,
    tensors=_LLAMA_TENSORS,
    presets=presets.LLAMA,
    heads_must_divide_width=True,
)

MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    sizes=_SIZES,
    parts=(*_LLAMA_PARTS, SlidingWindow(writes_layer_types=False)),
    defaults=_LLAMA_DEFAULTS | {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    tensors=_LLAMA_TENSORS,
    presets=presets.MISTRAL,
)

MINISTRAL = replace(
    MISTRAL,
    model_type="ministral",
    architecture="MinistralForCausalLM",
    parts=(*_LLAMA_PARTS, SlidingWindow()),
    presets={},
)

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    sizes=_SIZES,
    parts=(*_LLAMA_PARTS, QwenSlidingWindow()),
    defaults=_LLAMA_DEFAULTS
    | {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"attention_bias": "qkv"},
    tensors=_LLAMA_TENSORS,
    presets=presets.QWEN2,
    replaces_tokenizer=True,
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    sizes=_SIZES,
    parts=(*_LLAMA_PARTS, QwenSlidingWindow(), AttentionBias()),
    defaults=QWEN2.defaults | {"head_dim": 128},
    fixed={"qk_norm": True},
    tensors=(
        *_LLAMA_TENSORS,
        TensorRule("model.layers.{}.self_attn.q_norm", "blocks.attention.q_norm"),
        TensorRule("model.layers.{}.self_attn.k_norm", "blocks.attention.k_norm"),
    ),
    presets=presets.QWEN3,
)

GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    sizes=_SIZES,
    parts=(
        Keys(norm_eps="layer_norm_eps", tie_embeddings="tie_word_embeddings"),
        Keys(parallel_residual="use_parallel_residual"),
        Activation(gelu="gelu", gelu_pytorch_tanh="gelu_tanh", gelu_fast="gelu_tanh", gelu_new="gelu_tanh"),
        NeoxRope(),
        AttentionBias(),
    ),
    defaults={
        "attention_bias": True,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
    },
    fixed={"norm": "layer", "mlp_bias": True},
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
    presets=presets.GPT_NEOX,
    heads_must_divide_width=True,
)

FAMILIES = (LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, GPT_NEOX)
"""An export takes the first that fits, so a Mistral without a window is written as a Llama."""
