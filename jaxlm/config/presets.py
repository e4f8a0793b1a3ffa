"""The architectures of published models, which `model.preset` names."""

from typing import Any

Presets = dict[str, dict[str, Any]]  # values of fields of `ModelConfig`, by the name of the preset


def _shape(layers: int, width: int, heads: int, kv_heads: int, mlp_width: int, **rest: Any) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width, **rest}


def _gemma_3_shape(layers: int, *sizes: int, **rest: Any) -> dict[str, Any]:
    """Every sixth layer is global, though six seldom divides their number."""
    pattern = tuple("local" if (layer + 1) % 6 else "global" for layer in range(layers))
    return _shape(layers, *sizes, attention_pattern=pattern, **rest)


def _experts(experts: int, per_token: int, **rest: Any) -> dict[str, Any]:
    return {"experts": experts, "experts_per_token": per_token, **rest}


_TIED = {"tie_embeddings": True}
_LLAMA_2 = {"vocab_size": 32_000, "context_length": 4096}
_LLAMA_3 = {"vocab_size": 128_256, "context_length": 8192, "rope_theta": 5e5}
_LLAMA_3_1 = _LLAMA_3 | {
    "context_length": 131_072,
    "rope_scaling": "llama3",
    "rope_factor": 8.0,
    "rope_original_length": 8192,
}
_LLAMA_3_2 = _LLAMA_3_1 | _TIED | {"rope_factor": 32.0}
_SMOLLM_2 = _TIED | {"vocab_size": 49_152, "context_length": 8192, "rope_theta": 1e5}
_MISTRAL = {"vocab_size": 32_000, "context_length": 32_768}
_QWEN = {"vocab_size": 151_936, "context_length": 32_768, "rope_theta": 1e6, "norm_eps": 1e-6}
_QWEN_2 = _QWEN | {"attention_bias": "qkv"}
_QWEN_3 = _QWEN | {"context_length": 40_960, "head_dim": 128, "qk_norm": True}
_PYTHIA = {
    "vocab_size": 50_304,
    "context_length": 2048,
    "norm": "layer",
    "activation": "gelu",
    "attention_bias": "all",
    "mlp_bias": True,
    "parallel_residual": True,
    "rope_fraction": 0.25,
}
_GPT_2 = _TIED | {
    "vocab_size": 50_257,
    "learned_positions": 1024,
    "norm": "layer",
    "activation": "gelu_tanh",
    "attention_bias": "all",
    "mlp_bias": True,
}
_SMOLLM_3 = _TIED | _LLAMA_3 | {"context_length": 65_536, "rope_theta": 5e6, "norm_eps": 1e-6, "no_rope_interval": 4}
_GRANITE = _TIED | {"vocab_size": 49_159, "context_length": 131_072, "rope_theta": 1e7}
_GRANITE |= {"embedding_scale": 12.0, "attention_scale": 1 / 64, "residual_scale": 0.22, "logit_scale": 1 / 8}
_PHI_3 = {"vocab_size": 32_064, "context_length": 4096, "window": 2047}
_PHI_4 = {"vocab_size": 100_352, "context_length": 16_384, "rope_theta": 2.5e5}
_OLMO_2: dict[str, Any] = {"vocab_size": 100_352, "context_length": 4096, "rope_theta": 5e5, "norm_eps": 1e-6}
_OLMO_2 |= {"norm_position": "after", "qk_norm": "all_heads"}
_OLMO_3 = _OLMO_2 | {"vocab_size": 100_278, "context_length": 65_536, "rope_local_theta": 5e5}
_OLMO_3 |= {"rope_scaling": "yarn", "rope_factor": 8.0, "rope_original_length": 8192}
_OLMO_3 |= {"window": 4096, "attention_pattern": ("local", "local", "local", "global")}
_OLMOE = {"vocab_size": 50_304, "context_length": 4096, "qk_norm": "all_heads", "normalize_top_k": False}
_GEMMA = _TIED | {
    "head_dim": 256,
    "norm": "zero_centered_rms",
    "norm_position": "both",
    "norm_eps": 1e-6,
    "activation": "geglu",
    "embedding_scale": "sqrt_width",
}
_GEMMA_2 = _GEMMA | {"vocab_size": 256_000, "context_length": 8192, "attention_soft_cap": 50.0, "logit_soft_cap": 30.0}
_GEMMA_2 |= {"window": 4096, "attention_pattern": ("local", "global")}
_GEMMA_3 = _GEMMA | {"vocab_size": 262_144, "context_length": 32_768, "qk_norm": True, "window": 512}
_GEMMA_3 |= {"rope_theta": 1e6, "rope_local_theta": 1e4}
_GEMMA_3_LARGE = _GEMMA_3 | {"vocab_size": 262_208, "context_length": 131_072, "window": 1024}
_GEMMA_3_LARGE |= {"rope_scaling": "linear", "rope_factor": 8.0}
_GEMMA_3_27B = _GEMMA_3_LARGE | {"head_dim": 128, "attention_scale": 168**-0.5}
_GPT_OSS = {
    "vocab_size": 201_088,
    "context_length": 131_072,
    "head_dim": 64,
    "activation": "clamped_swiglu",
    "attention_bias": "all",
    "attention_sinks": True,
    "mlp_bias": True,
    "window": 128,
    "attention_pattern": ("local", "global"),
    "rope_theta": 1.5e5,
    "rope_scaling": "yarn",
    "rope_factor": 32.0,
    "rope_original_length": 4096,
    "rope_truncate": False,
}
_QWEN_3_5 = _QWEN_3 | {"vocab_size": 248_320, "context_length": 262_144, "head_dim": 256, "norm": "zero_centered_rms"}
_QWEN_3_5 |= {"rope_theta": 1e7, "rope_fraction": 0.25, "attention_gate": True}
_QWEN_3_5 |= {"attention_interval": 4, "delta_key_heads": 16, "delta_value_heads": 32}
_QWEN_3_5_MOE = _QWEN_3_5 | {"shared_expert_gate": True}

# Each table belongs to one record in `formats/families.py`, which `config` cannot import.
FAMILY_PRESETS: dict[str, Presets] = {
    "llama": {
        "smollm2-135m": _SMOLLM_2 | _shape(30, 576, 9, 3, 1536),
        "smollm2-360m": _SMOLLM_2 | _shape(32, 960, 15, 5, 2560),
        "smollm2-1.7b": _SMOLLM_2 | _shape(24, 2048, 32, 32, 8192, rope_theta=1.3e5),
        "tinyllama-1.1b": _LLAMA_2 | _shape(22, 2048, 32, 4, 5632, context_length=2048),
        "llama2-7b": _LLAMA_2 | _shape(32, 4096, 32, 32, 11_008),
        "llama2-13b": _LLAMA_2 | _shape(40, 5120, 40, 40, 13_824),
        "llama2-70b": _LLAMA_2 | _shape(80, 8192, 64, 8, 28_672),
        "llama3-8b": _LLAMA_3 | _shape(32, 4096, 32, 8, 14_336),
        "llama3.1-8b": _LLAMA_3_1 | _shape(32, 4096, 32, 8, 14_336),
        "llama3.1-70b": _LLAMA_3_1 | _shape(80, 8192, 64, 8, 28_672),
        "llama3.2-1b": _LLAMA_3_2 | _shape(16, 2048, 32, 8, 8192),
        "llama3.2-3b": _LLAMA_3_2 | _shape(28, 3072, 24, 8, 8192),
    },
    "mistral": {
        "mistral-7b-v0.1": _MISTRAL | _shape(32, 4096, 32, 8, 14_336, window=4096),
        "mistral-7b-v0.3": _MISTRAL | _shape(32, 4096, 32, 8, 14_336, vocab_size=32_768, rope_theta=1e6),
    },
    "qwen2": {
        "qwen2.5-0.5b": _QWEN_2 | _TIED | _shape(24, 896, 14, 2, 4864),
        "qwen2.5-1.5b": _QWEN_2 | _TIED | _shape(28, 1536, 12, 2, 8960),
        "qwen2.5-7b": _QWEN_2 | _shape(28, 3584, 28, 4, 18_944, vocab_size=152_064),
    },
    "qwen3": {
        "qwen3-0.6b": _QWEN_3 | _TIED | _shape(28, 1024, 16, 8, 3072),
        "qwen3-1.7b": _QWEN_3 | _TIED | _shape(28, 2048, 16, 8, 6144),
        "qwen3-4b": _QWEN_3 | _TIED | _shape(36, 2560, 32, 8, 9728),
        "qwen3-8b": _QWEN_3 | _shape(36, 4096, 32, 8, 12_288),
    },
    "gpt_neox": {
        "pythia-70m": _PYTHIA | _shape(6, 512, 8, 8, 2048),
        "pythia-160m": _PYTHIA | _shape(12, 768, 12, 12, 3072),
        "pythia-410m": _PYTHIA | _shape(24, 1024, 16, 16, 4096),
        "pythia-1b": _PYTHIA | _shape(16, 2048, 8, 8, 8192),
        "pythia-6.9b": _PYTHIA | _shape(32, 4096, 32, 32, 16_384, vocab_size=50_432),
    },
    "smollm3": {"smollm3-3b": _SMOLLM_3 | _shape(36, 2048, 16, 4, 11_008)},
    "granite": {"granite3.3-2b": _GRANITE | _shape(40, 2048, 32, 8, 8192)},
    "phi3": {
        "phi3-mini-4k": _PHI_3 | _shape(32, 3072, 32, 32, 8192),
        "phi4-14b": _PHI_4 | _shape(40, 5120, 40, 10, 17_920),
    },
    "gpt2": {"gpt2-124m": _GPT_2 | _shape(12, 768, 12, 12, 3072)},
    "olmo2": {"olmo2-7b": _OLMO_2 | _shape(32, 4096, 32, 32, 11_008)},
    "olmo3": {"olmo3-7b": _OLMO_3 | _shape(32, 4096, 32, 32, 11_008)},
    "gemma2": {
        "gemma2-2b": _GEMMA_2 | _shape(26, 2304, 8, 4, 9216),
        "gemma2-9b": _GEMMA_2 | _shape(42, 3584, 16, 8, 14_336),
    },
    "gemma3_text": {
        "gemma3-270m": _GEMMA_3 | _gemma_3_shape(18, 640, 4, 1, 2048),
        "gemma3-1b": _GEMMA_3 | _gemma_3_shape(26, 1152, 4, 1, 6912),
        "gemma3-4b": _GEMMA_3_LARGE | _gemma_3_shape(34, 2560, 8, 4, 10_240),
        "gemma3-27b": _GEMMA_3_27B | _gemma_3_shape(62, 5376, 32, 16, 21_504),
    },
    "mixtral": {"mixtral-8x7b": _MISTRAL | _shape(32, 4096, 32, 8, 14_336, rope_theta=1e6) | _experts(8, 2)},
    "qwen3_moe": {
        "qwen3-30b-a3b": _QWEN_3 | _shape(48, 2048, 32, 4, 6144) | _experts(128, 8, expert_width=768),
        "qwen3-235b-a22b": _QWEN_3 | _shape(94, 4096, 64, 4, 12_288) | _experts(128, 8, expert_width=1536),
    },
    "olmoe": {"olmoe-1b-7b": _OLMOE | _shape(16, 2048, 16, 16, 1024) | _experts(64, 8)},
    "gpt_oss": {
        "gpt-oss-20b": _GPT_OSS | _shape(24, 2880, 64, 8, 2880) | _experts(32, 4),
        "gpt-oss-120b": _GPT_OSS | _shape(36, 2880, 64, 8, 2880) | _experts(128, 4),
    },
    "qwen3_5_text": {
        "qwen3.5-0.8b": _QWEN_3_5 | _TIED | _shape(24, 1024, 8, 2, 3584, delta_value_heads=16),
        "qwen3.5-9b": _QWEN_3_5 | _shape(32, 4096, 16, 4, 12_288),
    },
    "qwen3_5_moe_text": {
        "qwen3.5-35b-a3b": _QWEN_3_5_MOE | _shape(40, 2048, 16, 2, 512) | _experts(256, 8, shared_expert_width=512),
    },
}
PRESETS = {name: preset for family in FAMILY_PRESETS.values() for name, preset in family.items()}
