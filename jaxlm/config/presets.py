"""The architectures of published models, which `model.preset` names."""

from typing import Any

Presets = dict[str, dict[str, Any]]  # values of fields of `ModelConfig`, by the name of the preset


def _shape(layers: int, width: int, heads: int, kv_heads: int, mlp_width: int, **rest: Any) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width, **rest}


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
}
PRESETS = {name: preset for family in FAMILY_PRESETS.values() for name, preset in family.items()}
