"""The model families of `transformers` that jaxlm imports and exports, one `Family` record each.

To add a family, add its record to `FAMILIES`, and a variant to `tests/formats/test_parity.py`.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxlm.config import presets
from jaxlm.config.presets import Presets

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
    presets=presets.LLAMA,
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
    presets=presets.MISTRAL,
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
    presets=presets.QWEN2,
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
    presets=presets.QWEN3,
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
    presets=presets.GPT_NEOX,
    heads_must_divide_width=True,
)

FAMILIES = (LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, GPT_NEOX)
"""An export takes the first that fits, so a Mistral without a window is written as a Llama."""
