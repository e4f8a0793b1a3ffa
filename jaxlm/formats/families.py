"""The model families of `transformers` that jaxlm imports and exports, one `Family` record each.

To add a family, add its record to `FAMILIES`, and a variant to `tests/formats/test_parity.py`.
"""

from dataclasses import replace

from jaxlm.formats import conversions
from jaxlm.formats.family import Family, TensorRule

_KEYS = {"kv_heads": "num_key_value_heads", "head_dim": "head_dim", "norm_eps": "rms_norm_eps"}
_QKV = ("blocks.attention.q", "blocks.attention.k", "blocks.attention.v")
_MLP = ("gate", "up", "down")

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
)

MINISTRAL = replace(MISTRAL, model_type="ministral", architecture="MinistralForCausalLM", window="layer_types")

_QWEN_DEFAULTS = LLAMA.defaults | {"max_position_embeddings": 32_768}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=_KEYS,
    defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28, **_QWEN_WINDOW},
    fixed={"attention_bias": "qkv"},
    activations=LLAMA.activations,
    window="qwen",
    tensors=LLAMA.tensors,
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
        TensorRule("gpt_neox.layers.{}.attention.query_key_value", *_QKV, interleaved_by="heads"),
        TensorRule("gpt_neox.layers.{}.attention.dense", "blocks.attention.o"),
        TensorRule("gpt_neox.layers.{}.post_attention_layernorm", "blocks.mlp_norm"),
        TensorRule("gpt_neox.layers.{}.mlp.dense_h_to_4h", "blocks.mlp.up"),
        TensorRule("gpt_neox.layers.{}.mlp.dense_4h_to_h", "blocks.mlp.down"),
        TensorRule("gpt_neox.final_layer_norm", "norm"),
        TensorRule("embed_out", "head"),
    ),
    peft_targets=("query_key_value",),
    heads_must_divide_width=True,
)

ARCEE = replace(
    LLAMA,
    model_type="arcee",
    architecture="ArceeForCausalLM",
    defaults={"hidden_act": "relu2", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    activations={"relu2": "relu2"},
)

SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    conversions=(conversions.NO_ROPE_LAYERS,),
    defaults=_QWEN_DEFAULTS
    | {"num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4}
    | {"tie_word_embeddings": True, "pad_token_id": 128_004},
    required={"sliding_window": None},
    heads_must_divide_width=False,
)

GRANITE = replace(
    LLAMA,
    model_type="granite",
    architecture="GraniteForCausalLM",
    conversions=(conversions.GRANITE_MULTIPLIERS,),
    defaults=LLAMA.defaults
    | {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1},
    ignored=("attention_dropout",),  # some published Granites have it
    heads_must_divide_width=False,
)

PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys=_KEYS,
    defaults={"hidden_act": "silu", "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"pad_token_id": 32_000},
    required={"resid_pdrop": 0, "embd_pdrop": 0},
    ignored=("auto_map",),  # the published files name a copy of the code that is now in `transformers`
    activations=LLAMA.activations,
    window="all",
    rope_types=("default", "longrope"),
    rope_fraction_key="partial_rotary_factor",
    tensors=(
        *LLAMA.tensors,
        TensorRule("model.layers.{}.self_attn.qkv_proj", *_QKV),
        TensorRule("model.layers.{}.mlp.gate_up_proj", "blocks.mlp.gate", "blocks.mlp.up"),
    ),
    peft_targets=(),
    replaces_tokenizer=True,
)

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    keys={"layers": "n_layer", "width": "n_embd", "heads": "n_head", "mlp_width": "n_inner"}
    | {"context_length": "n_positions", "learned_positions": "n_positions", "norm_eps": "layer_norm_epsilon"},
    conversions=(conversions.GPT2_MLP_WIDTH,),
    defaults={"activation_function": "gelu_new", "n_positions": 1024, "tie_word_embeddings": True},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    fixed={"norm": "layer", "attention_bias": "all", "mlp_bias": True},
    activations={"gelu_new": "gelu_tanh"} | GPT_NEOX.activations,
    activation_key="activation_function",
    rope_types=(),
    heads_must_divide_width=True,
    tensors=(
        TensorRule("transformer.wte", "embedding"),
        TensorRule("transformer.wpe", "position_embedding"),
        TensorRule("transformer.h.{}.ln_1", "blocks.attention_norm"),
        TensorRule("transformer.h.{}.attn.c_attn", *_QKV, layout="plain"),
        TensorRule("transformer.h.{}.attn.c_proj", "blocks.attention.o", layout="plain"),
        TensorRule("transformer.h.{}.ln_2", "blocks.mlp_norm"),
        TensorRule("transformer.h.{}.mlp.c_fc", "blocks.mlp.up", layout="plain"),
        TensorRule("transformer.h.{}.mlp.c_proj", "blocks.mlp.down", layout="plain"),
        TensorRule("transformer.ln_f", "norm"),
        TensorRule("lm_head", "head"),
    ),
    renames={r"^(?=wte|wpe|h\.|ln_f)": "transformer."},
    peft_targets=("c_attn",),
)


# --- Families with a norm after attention and after the MLP ---

_POST_NORMS = (
    TensorRule("model.layers.{}.post_attention_layernorm", "blocks.attention_post_norm"),
    TensorRule("model.layers.{}.pre_feedforward_layernorm", "blocks.mlp_norm"),
    TensorRule("model.layers.{}.post_feedforward_layernorm", "blocks.mlp_post_norm"),
)

OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    keys=_KEYS,
    defaults=LLAMA.defaults | {"rms_norm_eps": 1e-5},
    fixed={"norm_position": "after", "qk_norm": "all_heads"},
    activations=LLAMA.activations,
    has_attention_bias=True,
    tensors=(*QWEN3.tensors, *_POST_NORMS),
)

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults=OLMO2.defaults | {"rope_theta": 5e5, "sliding_window": 4096},
    required={"sliding_window_pattern": 4, "rope_local_base_freq": 5e5},
    window="layer_types",
)

# A multimodal checkpoint's `text_config` leaves out even sizes.
_GEMMA_DEFAULTS = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}

GEMMA2 = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    keys=_KEYS | {"attention_soft_cap": "attn_logit_softcapping", "logit_soft_cap": "final_logit_softcapping"},
    conversions=(conversions.QUERY_PRE_ATTN_SCALAR,),
    defaults=_GEMMA_DEFAULTS
    | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    required={"sliding_window_pattern": 2, "use_bidirectional_attention": False},
    fixed={"norm": "zero_centered_rms", "norm_position": "both", "embedding_scale": "sqrt_width"},
    activations={"gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"},
    activation_key="hidden_activation",
    has_attention_bias=True,
    window="layer_types",
    heads_must_divide_width=True,
    tensors=OLMO2.tensors,
)

GEMMA3_TEXT = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    keys=_KEYS | {"logit_soft_cap": "final_logit_softcapping"},
    defaults=_GEMMA_DEFAULTS
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    required={"attn_logit_softcapping": None, "use_bidirectional_attention": False},  # `transformers` ignores that cap
    fixed=GEMMA2.fixed | {"qk_norm": True},
)

GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    is_multimodal=True,
    required=GEMMA3_TEXT.required | {"final_logit_softcapping": None},  # this class ignores that cap too
    # The names of its modules, which PEFT uses.
    tensors=tuple(
        TensorRule(rule.module.replace("model.", "model.language_model."), *rule.holds) for rule in GEMMA2.tensors
    ),
    renames={r"^language_model\.model": "model.language_model", r"^language_model\.lm_head": "lm_head"},
    unused_tensors=("vision_tower", "multi_modal_projector", "model.vision_tower", "model.multi_modal_projector"),
)


# --- Mixtures of experts ---

_EXPERT_KEYS = _KEYS | {"experts_per_token": "num_experts_per_tok"}
_EXPERTS = (
    TensorRule("model.layers.{}.mlp.gate", "blocks.mlp.router"),
    *(TensorRule(f"model.layers.{{}}.mlp.experts.{{}}.{name}_proj", f"blocks.mlp.{name}") for name in _MLP),
)
_FUSED_EXPERTS = (
    TensorRule("model.layers.{}.mlp.experts.gate_up_proj", "blocks.mlp.gate.kernel", "blocks.mlp.up.kernel"),
    TensorRule("model.layers.{}.mlp.experts.down_proj", "blocks.mlp.down.kernel"),
    _EXPERTS[0],
)

MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys=_EXPERT_KEYS | {"experts": "num_local_experts", "expert_width": "intermediate_size"},
    defaults=MISTRAL.defaults
    | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    required={"router_jitter_noise": 0},
    tensors=(
        *LLAMA.tensors,
        TensorRule("model.layers.{}.block_sparse_moe.gate", "blocks.mlp.router"),
        TensorRule("model.layers.{}.block_sparse_moe.experts.{}.w1", "blocks.mlp.gate"),
        TensorRule("model.layers.{}.block_sparse_moe.experts.{}.w3", "blocks.mlp.up"),
        TensorRule("model.layers.{}.block_sparse_moe.experts.{}.w2", "blocks.mlp.down"),
    ),
    fused_experts=_FUSED_EXPERTS,
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys=_EXPERT_KEYS
    | {"experts": "num_experts", "expert_width": "moe_intermediate_size", "normalize_top_k": "norm_topk_prob"},
    conversions=(conversions.QWEN3_MOE_LAYERS,),
    defaults=_QWEN_DEFAULTS
    | {"num_key_value_heads": 4, "moe_intermediate_size": 768, **_QWEN_WINDOW}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
    required={"decoder_sparse_step": 1},
    window="all",
    tensors=(
        *QWEN3.tensors,
        *_EXPERTS,
        *(TensorRule(f"model.layers.{{}}.mlp.{name}_proj", f"dense_blocks.mlp.{name}") for name in _MLP),
    ),
    fused_experts=_FUSED_EXPERTS,
)

OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    keys={"kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps", "normalize_top_k": "norm_topk_prob"}
    | {"experts": "num_experts", "experts_per_token": "num_experts_per_tok", "expert_width": "intermediate_size"},
    defaults=OLMO2.defaults
    | {"max_position_embeddings": 4096, "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
    required={"clip_qkv": None},
    fixed={"qk_norm": "all_heads"},
    activations=LLAMA.activations,
    has_attention_bias=True,
    heads_must_divide_width=True,
    tensors=(*QWEN3.tensors, *_EXPERTS),
    fused_experts=_FUSED_EXPERTS,
)

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}

GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    keys=MIXTRAL.keys,
    defaults=MISTRAL.defaults
    | {"head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True, "sliding_window": 128}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 1.5e5}
    | {"rope_parameters": _GPT_OSS_ROPE},
    required={"sliding_window_pattern": 2, "swiglu_limit": 7, "swiglu_alpha": 1.702},
    fixed={"attention_sinks": True, "mlp_bias": True},
    activations={"silu": "clamped_swiglu"},
    has_attention_bias=True,
    window="layer_types",
    tensors=(
        *LLAMA.tensors,
        TensorRule("model.layers.{}.self_attn.sinks", "blocks.attention.sinks"),
        TensorRule("model.layers.{}.mlp.router", "blocks.mlp.router"),
        TensorRule(
            "model.layers.{}.mlp.experts.gate_up_proj",
            *("blocks.mlp.gate.kernel", "blocks.mlp.up.kernel"),
            interleaved_by="expert_width",
            layout="plain",
        ),
        TensorRule(
            "model.layers.{}.mlp.experts.gate_up_proj_bias",
            *("blocks.mlp.gate.bias", "blocks.mlp.up.bias"),
            interleaved_by="expert_width",
        ),
        TensorRule("model.layers.{}.mlp.experts.down_proj", "blocks.mlp.down.kernel", layout="plain"),
        TensorRule("model.layers.{}.mlp.experts.down_proj_bias", "blocks.mlp.down.bias"),
    ),
    reads_mxfp4=True,
)


# --- Hybrids of attention and Gated DeltaNet ---

_LINEAR, _DELTA = "model.layers.{}.linear_attn", "delta_blocks.attention"

QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    keys=_KEYS
    | {"delta_key_heads": "linear_num_key_heads", "delta_value_heads": "linear_num_value_heads"}
    | {"delta_key_dim": "linear_key_head_dim", "delta_value_dim": "linear_value_head_dim"}
    | {"delta_conv_size": "linear_conv_kernel_dim"},
    conversions=(conversions.LINEAR_ATTENTION_LAYERS,),
    defaults=_QWEN_DEFAULTS
    | {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    ignored=("linear_attention", "mrope_section", "mrope_interleaved"),  # for text, all of M-RoPE's sections agree
    fixed={"norm": "zero_centered_rms", "qk_norm": True, "attention_gate": True},
    activations=LLAMA.activations,
    has_attention_bias=True,
    rope_fraction_key="partial_rotary_factor",
    tensors=(
        *QWEN3.tensors,
        TensorRule("model.layers.{}.self_attn.q_proj", _QKV[0], "blocks.attention.output_gate", interleaved_by="heads"),
        TensorRule(f"{_LINEAR}.in_proj_qkv", *(f"{_DELTA}.{name}" for name in "qkv")),
        TensorRule(f"{_LINEAR}.conv1d.weight", *(f"{_DELTA}.{name}_conv" for name in "qkv"), layout="conv"),
        *(TensorRule(f"{_LINEAR}.in_proj_{name}", f"{_DELTA}.{name}") for name in "zab"),
        TensorRule(f"{_LINEAR}.out_proj", f"{_DELTA}.o"),
        TensorRule(f"{_LINEAR}.A_log", f"{_DELTA}.a_log"),
        TensorRule(f"{_LINEAR}.dt_bias", f"{_DELTA}.dt_bias"),
        TensorRule(f"{_LINEAR}.norm.weight", f"{_DELTA}.norm_scale"),
    ),
    renames={r"^model\.language_model": "model"},
    unused_tensors=("model.visual.", "mtp."),  # the second predicts further tokens, for speculative decoding
    peft_targets=(),
)

QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    keys=QWEN3_5_TEXT.keys
    | {"experts": "num_experts", "experts_per_token": "num_experts_per_tok"}
    | {"mlp_width": "moe_intermediate_size", "expert_width": "moe_intermediate_size"}
    | {"shared_expert_width": "shared_expert_intermediate_size"},
    defaults=QWEN3_5_TEXT.defaults
    | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    fixed=QWEN3_5_TEXT.fixed | {"shared_expert_gate": True},
    tensors=(
        *QWEN3_5_TEXT.tensors,
        *_EXPERTS,
        *(TensorRule(f"model.layers.{{}}.mlp.shared_expert.{name}_proj", f"blocks.mlp.shared.{name}") for name in _MLP),
        TensorRule("model.layers.{}.mlp.shared_expert_gate", "blocks.mlp.shared_gate"),
    ),
    fused_experts=_FUSED_EXPERTS,
    replaces_tokenizer=True,
)

QWEN3_5 = replace(QWEN3_5_TEXT, model_type="qwen3_5", is_multimodal=True)
QWEN3_5_MOE = replace(QWEN3_5_MOE_TEXT, model_type="qwen3_5_moe", is_multimodal=True)

FAMILIES = (
    *(LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, GPT_NEOX, ARCEE, SMOLLM3, GRANITE, PHI3, GPT2),
    *(OLMO2, OLMO3, GEMMA2, GEMMA3_TEXT, GEMMA3),
    *(MIXTRAL, QWEN3_MOE, OLMOE, GPT_OSS),
    *(QWEN3_5_TEXT, QWEN3_5_MOE_TEXT, QWEN3_5, QWEN3_5_MOE),
)
"""An export takes the first that fits, so a Mistral without a window is written as a Llama."""
