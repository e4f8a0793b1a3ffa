"""The model's section of the config, and how its unset fields come from a preset, a trained model or the defaults."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from jaxlm.config.fields import Count, Natural, Positive, Section, Share
from jaxlm.config.user_code import import_not_allowed, is_import_path
from jaxlm.errors import did_you_mean, refuse

# The fields that may change after training, because they leave the weights as they are.
_ADJUSTABLE = (
    *("context_length", "window", "attention_pattern", "norm_eps"),
    *("rope_theta", "rope_scaling", "rope_factor", "rope_original_length", "rope_slow_turns", "rope_fast_turns"),
)
# The other fields of a model with experts, and their defaults. In a dense model they stay None.
_EXPERT_DEFAULTS = {
    "experts_per_token": 2,
    "normalize_top_k": True,
    "shared_expert_width": 0,
    "shared_expert_gate": False,
    "dense_layers": 0,
}


def _unset(fallback: Any = None) -> Any:
    """A field that is None until `resolved`, so that a value that the user set can be told from a default."""
    return dataclasses.field(default=None, metadata={"fallback": fallback})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The model architecture. The defaults describe a Llama."""

    preset: str | None = _unset()
    """A published architecture, which supplies the fields that are not set. `jaxlm models` lists the presets."""
    layers: Count = _unset(4)
    """Number of transformer layers."""
    width: Count = _unset(256)
    """Hidden size (d_model): the size of the embeddings and the residual stream."""
    heads: Count = _unset(4)
    """Number of attention heads."""
    kv_heads: Count = _unset()
    """Number of key and value heads, for grouped-query attention (GQA). By default, `model.heads`."""
    head_dim: Count = _unset()
    """Size of each attention head. By default, width / heads."""
    mlp_width: Count = _unset()
    """Intermediate size of the MLP. By default, 8/3 of the width, rounded up to a multiple of 16."""
    vocab_size: Count = _unset()
    """Vocabulary size: the rows of the embedding table. By default, the tokenizer's size. When jaxlm trains a
    tokenizer, this is its target size."""
    context_length: Count = _unset()
    """The model's maximum sequence length. By default, `data.seq_len`."""
    tie_embeddings: bool = _unset(False)
    """Tie the weights of the output head to the embedding table."""
    norm: Literal["rms", "layer"] = _unset("rms")
    """The normalization: RMSNorm, or LayerNorm with a bias."""
    norm_eps: Positive = _unset(1e-5)
    """The epsilon that each norm adds to the variance."""
    qk_norm: bool = _unset(False)
    """QK-norm: normalize each head's queries and keys, as Qwen3 does."""
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = _unset("swiglu")
    """The MLP's activation function: SwiGLU, which is gated, or GELU, exact or in its tanh approximation."""
    attention_bias: Literal["none", "qkv", "all"] = _unset("none")
    """Which attention projections have a bias: none, the queries, keys and values, or the output as well."""
    mlp_bias: bool = _unset(False)
    """Give the MLP's projections a bias."""
    experts: Natural = _unset(0)
    """Mixture of experts (MoE): the number of experts that replace each layer's MLP. 0 is a dense model."""
    experts_per_token: Count = _unset()
    """Top-k routing: the number of experts that each token goes to. By default, 2."""
    expert_width: Count = _unset()
    """Intermediate size of each expert. By default, `model.mlp_width`."""
    normalize_top_k: bool = _unset()
    """Rescale the router's probabilities of a token's experts to add up to 1. By default, true."""
    shared_expert_width: Natural = _unset()
    """Intermediate size of a shared expert, which every token also goes to. For several, give the sum of their sizes.
    By default there is none."""
    shared_expert_gate: bool = _unset()
    """Scale the shared expert's output by a learned sigmoid gate, as Qwen3.5 does. By default, false."""
    dense_layers: Natural = _unset()
    """The number of leading layers that keep a dense MLP in a model with experts. By default, 0."""
    parallel_residual: bool = _unset(False)
    """Run attention and the MLP in parallel on the layer's input, as GPT-NeoX does."""
    block: str | None = _unset()
    """A custom transformer block: the import path of a class to use for each layer in place of `jaxlm.extend.Block`.
    To load a checkpoint that has one, give the same path again."""
    rope_theta: Positive = _unset(10_000.0)
    """Base frequency of the rotary position embeddings (RoPE)."""
    rope_fraction: Share = _unset(1.0)
    """The fraction of each head's dimensions that RoPE rotates."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = _unset("none")
    """The RoPE scaling method, for extending the context length."""
    rope_factor: Positive = _unset()
    """The RoPE scaling factor."""
    rope_original_length: Count = _unset()
    """With `llama3` or `yarn`: the context length before scaling. By default, that of `init_from`."""
    rope_slow_turns: Positive = _unset()
    """With `llama3` or `yarn`: frequencies that rotate fewer times than this in the original context are scaled in
    full. It is Hugging Face's `low_freq_factor` or `beta_slow`. By default, 1."""
    rope_fast_turns: Positive = _unset()
    """With `llama3` or `yarn`: frequencies that rotate more times than this are not scaled. It is Hugging Face's
    `high_freq_factor` or `beta_fast`. By default, 4, or 32 for `yarn`."""
    window: Natural = _unset(0)
    """Sliding window attention: each token attends to this many tokens, itself included. 0 is full attention."""
    attention_pattern: tuple[Literal["global", "local"] | list[Any], ...] = _unset(())
    """Which layers use the sliding window (`local`) and which use full attention (`global`). Give a pattern that
    repeats, a full list, or GPT-NeoX's form, [[["global", "local"], 6]], in which a count may be "all". By default,
    every layer uses the window."""

    @property
    def has_gated_mlp(self) -> bool:
        """Gated activations are named as SwiGLU, GeGLU and ReGLU are. Each function is in `layers.ACTIVATIONS`."""
        return self.activation.endswith("glu")

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_fraction)

    @property
    def windows(self) -> tuple[int, ...]:
        """The sliding window of each layer in one repeat of the attention pattern. 0 is full attention."""
        kinds = _repeating_unit(self.attention_pattern or ["local"], self.layers)
        return tuple(self.window if kind == "local" else 0 for kind in kinds)

    def resolved(self) -> Self:
        """A copy with the preset and defaults filled in. `vocab_size` and `context_length` may still be None."""
        model = self._with_defaults()
        kinds: Any = _repeating_unit(model.attention_pattern or ["local"], model.layers)
        return dataclasses.replace(model, attention_pattern=kinds if len(kinds) > 1 else ())

    def over(self, trained: Self) -> Self:
        """The resolved config of a `trained` model, changed by the fields that the user set here.

        A stored block is someone else's code, so it is accepted only if the user has named it here too.
        """
        if trained.block and self.block is None:
            argument = f"block={trained.block!r}"
            in_python = f"pass {argument} to jaxlm.load, or to ModelConfig in a config with init_from"
            raise import_not_allowed("the checkpoint", {"model.block": trained.block}, in_python)
        refuse(
            _unchangeable(name, value, getattr(trained, name))
            for name, value in vars(self).items()
            if name not in _ADJUSTABLE and value not in (None, getattr(trained, name))
        )
        model = self._inheriting(vars(trained))
        refuse(model.problems())
        return model.resolved()

    def problems(self) -> Iterator[str]:
        if self.preset and self.preset not in PRESETS:
            yield f"unknown model.preset {self.preset}{did_you_mean(self.preset, PRESETS) or '; see `jaxlm models`'}"
            return
        if self.block is not None and not is_import_path(self.block):
            yield f"model.block must be an import path such as my_block.MyBlock, not {self.block!r}"
        given, model = self._with_preset(), self._with_defaults()
        if given.head_dim is None and model.width % model.heads:
            yield f"model.heads ({model.heads}) must divide model.width ({model.width})"
        elif model.rope_dim % 2 or not model.rope_dim:
            yield f"RoPE needs model.head_dim x model.rope_fraction to be even and above 0, not {model.rope_dim}"
        if model.heads % model.kv_heads:
            yield f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})"
        yield from model._expert_problems()
        yield from model._scaling_problems()
        yield from model._pattern_problems()

    def _expert_problems(self) -> Iterator[str]:
        if not self.experts:
            given = (name for name in ("expert_width", *_EXPERT_DEFAULTS) if getattr(self, name) is not None)
            yield from (f"model.{name} needs model.experts" for name in given)
            return
        if self.experts_per_token > self.experts:
            yield f"model.experts_per_token ({self.experts_per_token}) must not exceed model.experts ({self.experts})"
        if self.dense_layers >= self.layers:
            yield f"model.dense_layers ({self.dense_layers}) must be less than model.layers ({self.layers})"
        if self.shared_expert_gate and not self.shared_expert_width:
            yield "model.shared_expert_gate needs model.shared_expert_width"
        if self.block:
            yield "model.experts cannot be used with model.block, which builds its own MLP"

    def _scaling_problems(self) -> Iterator[str]:
        ramp = ("rope_original_length", "rope_slow_turns", "rope_fast_turns")
        used = {"none": (), "linear": ("rope_factor",)}.get(self.rope_scaling, ("rope_factor", *ramp))
        for name in ("rope_factor", *ramp):
            if (getattr(self, name) is None) == (name in used):
                yield f"model.rope_scaling={self.rope_scaling} {'needs' if name in used else 'takes no'} model.{name}"
        if "rope_fast_turns" in used and self.rope_fast_turns <= self.rope_slow_turns:
            yield "model.rope_fast_turns must exceed model.rope_slow_turns"
        if self.rope_scaling == "yarn" and self.rope_theta <= 1:
            yield "model.rope_scaling=yarn needs a model.rope_theta above 1"

    def _pattern_problems(self) -> Iterator[str]:
        try:
            kinds = self.attention_pattern and _repeating_unit(self.attention_pattern, self.layers)
        except ValueError as error:
            yield f"model.attention_pattern {error}"
            return
        if "local" in kinds and not self.window:
            yield "model.attention_pattern has `local` layers, which need model.window"
        if kinds == ("global",) and self.window:
            yield "model.window has no effect, since model.attention_pattern has no `local` layer"

    def _with_preset(self) -> Self:
        return dataclasses.replace(self._inheriting(PRESETS[self.preset]), preset=None) if self.preset else self

    def _with_defaults(self) -> Self:
        fields = dataclasses.fields(self)
        model = self._with_preset()._filled(**{field.name: field.metadata["fallback"] for field in fields})
        if fast_turns := {"llama3": 4.0, "yarn": 32.0}.get(model.rope_scaling):
            model = model._filled(rope_slow_turns=1.0, rope_fast_turns=fast_turns)
        model = model._filled(
            kv_heads=model.heads,
            head_dim=model.width // model.heads,
            mlp_width=16 * math.ceil(model.width / 6),
        )
        return model._filled(expert_width=model.mlp_width, **_EXPERT_DEFAULTS) if model.experts else model

    def _inheriting(self, base: dict[str, Any]) -> Self:
        if self.rope_scaling not in (None, base.get("rope_scaling")):  # the base's values are for another method
            original = base.get("rope_original_length") or base.get("context_length")
            base = base | dict.fromkeys(("rope_factor", "rope_slow_turns", "rope_fast_turns"))
            base["rope_original_length"] = original if self.rope_scaling in ("llama3", "yarn") else None
        return self._filled(**base)

    def _filled(self, **fallbacks: Any) -> Self:
        missing = {name: value for name, value in fallbacks.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)


def _unchangeable(name: str, value: Any, trained: Any) -> str:
    if name == "block":
        fix = "give that path" if trained else "leave it unset"
        return f"model.block cannot be {value}: the weights were trained with {trained or 'the built-in block'}; {fix}"
    return f"model.{name} cannot be {value}: the weights were trained with {trained}; leave it unset"


def _repeating_unit(pattern: Sequence[Any], layers: int) -> tuple[str, ...]:
    """The shortest sequence of `global` and `local` that repeats to give every layer. Raises ValueError if invalid."""
    groups, described = [], 0
    for item in [[pattern, "all"]] if all(isinstance(item, str) for item in pattern) else pattern:
        if isinstance(item, str) or len(item) != 2 or not isinstance(item[0], list | tuple):
            raise ValueError(f'has {item!r} in place of [kinds, count], such as [["global", "local"], 6]')
        count = _repeat_count(item[0], item[1], layers - described)
        groups.append((item[0], count))
        described += len(item[0]) * count
    if described != layers:
        raise ValueError(f"describes {described} layers, and model.layers is {layers}")
    kinds = [kind for group, count in groups for kind in list(group) * count]
    return next(tuple(kinds[:size]) for size in range(1, layers + 1) if kinds[:size] * (layers // size) == kinds)


def _repeat_count(kinds: Sequence[str], count: Any, layers_left: int) -> int:
    """How many times one group of an attention pattern repeats."""
    if not kinds or any(kind not in ("global", "local") for kind in kinds):
        raise ValueError(f"takes `global` and `local`, not {kinds!r}")
    if count == "all":
        if layers_left % len(kinds):
            raise ValueError(f"repeats every {len(kinds)} layers, which does not fit {layers_left} layers")
        count = max(layers_left // len(kinds), 0)
    if not isinstance(count, int) or count < 0:
        raise ValueError(f'has the count {count!r}; give an integer or "all"')
    return count


# --- Presets: the architectures of published models ---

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
