"""The model's section of the config, and how its unset fields come from a preset, a trained model or the defaults."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from jaxlm.config.fields import Count, Natural, Positive, Section, Share
from jaxlm.config.presets import PRESETS
from jaxlm.config.user_code import import_not_allowed, is_import_path
from jaxlm.errors import did_you_mean, refuse

# The fields that may change after training, because they leave the weights as they are.
_ADJUSTABLE = (
    *("context_length", "window", "attention_pattern", "norm_eps"),
    *("rope_theta", "rope_scaling", "rope_factor", "rope_original_length", "rope_slow_turns", "rope_fast_turns"),
    *("rope_truncate", "rope_local_theta"),
)
# The other fields of a model with experts, and their defaults. In a dense model they stay None.
_EXPERT_DEFAULTS = {
    "experts_per_token": 2,
    "normalize_top_k": True,
    "shared_expert_width": 0,
    "shared_expert_gate": False,
    "dense_layers": 0,
}
# Likewise for a model with Gated DeltaNet layers.
_DELTA_DEFAULTS = {"delta_key_dim": 128, "delta_value_dim": 128, "delta_conv_size": 4}
# A field's value that switches a part of the model off, and the fields of a preset that go with that part.
_SWITCHES = {
    "window": (0, ("attention_pattern", "rope_local_theta")),
    "experts": (0, ("expert_width", *_EXPERT_DEFAULTS)),
    "attention_interval": (1, ("delta_key_heads", "delta_value_heads", *_DELTA_DEFAULTS)),
}
# The fields that each `rope_scaling` needs. It takes none of the others.
_RAMP = ("rope_factor", "rope_original_length", "rope_slow_turns", "rope_fast_turns")
_SCALING_FIELDS = {
    "none": (),
    "linear": ("rope_factor",),
    "llama3": _RAMP,
    "yarn": (*_RAMP, "rope_truncate"),
    "longrope": ("rope_factor", "rope_original_length", "rope_short_factors", "rope_long_factors"),
}
_ALL_SCALING_FIELDS = tuple(dict.fromkeys(name for names in _SCALING_FIELDS.values() for name in names))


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
    norm: Literal["rms", "layer", "zero_centered_rms"] = _unset("rms")
    """The normalization: RMSNorm, LayerNorm with a bias, or RMSNorm that multiplies by 1 + weight, as Gemma's does."""
    norm_position: Literal["before", "after", "both"] = _unset("before")
    """Where attention and the MLP have a norm: on their input (pre-norm), on their output, as in OLMo 2, or on both,
    as in Gemma."""
    norm_eps: Positive = _unset(1e-5)
    """The epsilon that each norm adds to the variance."""
    qk_norm: bool | Literal["all_heads"] = _unset(False)
    """QK-norm: normalize each head's queries and keys, as Qwen3 does, or `all_heads` together, as OLMo does."""
    activation: Literal["swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_tanh", "relu2"] = _unset("swiglu")
    """The MLP's activation function. Gated: SwiGLU, Gemma's GeGLU, or gpt-oss's clamped SwiGLU. Not gated: GELU, exact
    or in its tanh approximation, or squared ReLU."""
    attention_bias: Literal["none", "qkv", "all"] = _unset("none")
    """Which attention projections have a bias: none, the queries, keys and values, or the output as well."""
    attention_scale: Positive = _unset()
    """Multiplies the attention scores. By default, 1 / sqrt(head_dim)."""
    attention_soft_cap: Positive = _unset()
    """Soft-caps the attention scores, to cap x tanh(scores / cap), as Gemma 2 does. By default there is no cap."""
    attention_sinks: bool = _unset(False)
    """Give each head a learned logit that joins the softmax's denominator, as gpt-oss does."""
    attention_gate: bool = _unset(False)
    """Gated attention: multiply the heads' output by a sigmoid of the layer's input, as Qwen3.5 does."""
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
    attention_interval: Count = _unset(1)
    """A hybrid model: only every nth layer has attention, and the others have Gated DeltaNet, a linear attention."""
    delta_key_heads: Count = _unset()
    """Number of query and key heads in Gated DeltaNet. By default, `model.heads`."""
    delta_value_heads: Count = _unset()
    """Number of value heads in Gated DeltaNet. By default, `model.delta_key_heads`."""
    delta_key_dim: Count = _unset()
    """Size of each query and key head in Gated DeltaNet. By default, 128."""
    delta_value_dim: Count = _unset()
    """Size of each value head in Gated DeltaNet. By default, 128."""
    delta_conv_size: Count = _unset()
    """Number of tokens that Gated DeltaNet's convolution covers. By default, 4."""
    embedding_scale: Positive | Literal["sqrt_width"] = _unset(1.0)
    """Multiplies the token embeddings. Gemma's is `sqrt_width`."""
    residual_scale: Positive = _unset(1.0)
    """Multiplies what attention and the MLP add to the residual stream."""
    logit_scale: Positive = _unset(1.0)
    """Multiplies the last hidden states, and so the logits."""
    logit_soft_cap: Positive = _unset()
    """Soft-caps the logits, to cap x tanh(logits / cap), as Gemma 2 does. By default there is no cap."""
    init_scale: Positive = _unset(1.0)
    """Multiplies the initial weights of the layers' input projections, such as the queries' and the MLP's first."""
    parallel_residual: bool = _unset(False)
    """Run attention and the MLP in parallel on the layer's input, as GPT-NeoX does."""
    block: str | None = _unset()
    """A custom transformer block: the import path of a class to use for each layer in place of `jaxlm.extend.Block`.
    To load a checkpoint that has one, give the same path again."""
    learned_positions: Natural = _unset(0)
    """The rows of a table of learned position embeddings, which replaces RoPE, as in GPT-2. 0 uses RoPE."""
    no_rope_interval: Natural = _unset(0)
    """NoPE: every nth layer has no RoPE, as in SmolLM3. 0 uses RoPE in every layer."""
    rope_theta: Positive = _unset(10_000.0)
    """Base frequency of the rotary position embeddings (RoPE)."""
    rope_local_theta: Positive = _unset()
    """Gives the layers with a sliding window a RoPE of their own, with this base and no scaling, as Gemma 3 does."""
    rope_fraction: Share = _unset(1.0)
    """The fraction of each head's dimensions that RoPE rotates."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = _unset("none")
    """The RoPE scaling method, for extending the context length."""
    rope_factor: Positive = _unset()
    """The RoPE scaling factor."""
    rope_original_length: Count = _unset()
    """With `llama3`, `yarn` or `longrope`: the context length before scaling. By default, that of `init_from`."""
    rope_slow_turns: Positive = _unset()
    """With `llama3` or `yarn`: frequencies that rotate fewer times than this in the original context are scaled in
    full. It is Hugging Face's `low_freq_factor` or `beta_slow`. By default, 1."""
    rope_fast_turns: Positive = _unset()
    """With `llama3` or `yarn`: frequencies that rotate more times than this are not scaled. It is Hugging Face's
    `high_freq_factor` or `beta_fast`. By default, 4, or 32 for `yarn`."""
    rope_truncate: bool = _unset()
    """With `yarn`: round the ends of the ramp between those frequencies to whole dimensions. By default, true."""
    rope_short_factors: tuple[Positive, ...] = _unset()
    """With `longrope`: what each frequency is divided by."""
    rope_long_factors: tuple[Positive, ...] = _unset()
    """With `longrope`: the same beyond the original context. jaxlm stays within it, and keeps these for export."""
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

    @property
    def embedding_multiplier(self) -> float:
        return math.sqrt(self.width) if self.embedding_scale == "sqrt_width" else self.embedding_scale

    @property
    def score_multiplier(self) -> float:
        return self.attention_scale or 1 / math.sqrt(self.head_dim)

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
            raise import_not_allowed("the checkpoint", {"model.block": [trained.block]}, in_python)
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
        elif (model.rope_dim % 2 or not model.rope_dim) and not model.learned_positions:
            yield f"RoPE needs model.head_dim x model.rope_fraction to be even and above 0, not {model.rope_dim}"
        if model.heads % model.kv_heads:
            yield f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})"
        yield from model._expert_problems()
        yield from model._delta_problems()
        yield from model._position_problems()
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

    def _delta_problems(self) -> Iterator[str]:
        if self.attention_interval == 1:
            given = (name for name, value in vars(self).items() if name.startswith("delta_") and value)
            yield from (f"model.{name} needs a model.attention_interval above 1" for name in given)
            return
        if self.attention_interval > self.layers:
            yield f"model.attention_interval ({self.attention_interval}) must not exceed model.layers ({self.layers})"
        if self.delta_value_heads % self.delta_key_heads:
            yield f"model.delta_key_heads ({self.delta_key_heads}) must divide model.delta_value_heads"
        for name in ("block", "dense_layers"):
            if getattr(self, name):
                yield f"model.attention_interval cannot be used with model.{name}"

    def _position_problems(self) -> Iterator[str]:
        """For a config whose `context_length` is filled in wherever it has a limit."""
        if self.rope_local_theta and not self.window:
            yield "model.rope_local_theta needs model.window"
        if self.learned_positions:
            if self.context_length > self.learned_positions:
                yield f"model.context_length must not exceed model.learned_positions ({self.learned_positions:,})"
            for field in dataclasses.fields(self):
                if "rope" in field.name and getattr(self, field.name) != field.metadata["fallback"]:
                    yield f"model.{field.name} has no effect, since model.learned_positions replaces RoPE"
        if self.rope_scaling == "longrope" and self.rope_original_length:
            if self.context_length > self.rope_original_length:
                yield (
                    f"with LongRoPE, model.context_length must not exceed {self.rope_original_length:,}: "
                    "beyond that, `transformers` changes the frequencies of earlier tokens too"
                )
            for name in ("rope_short_factors", "rope_long_factors"):
                if (factors := getattr(self, name)) is not None and len(factors) != self.rope_dim // 2:
                    yield f"model.{name} needs {self.rope_dim // 2} numbers, one for each frequency"

    def _scaling_problems(self) -> Iterator[str]:
        used = _SCALING_FIELDS[self.rope_scaling]
        for name in _ALL_SCALING_FIELDS:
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
        if not self.preset:
            return self
        preset = PRESETS[self.preset]
        if len(pattern := preset.get("attention_pattern", ())) == preset["layers"]:  # it lists every layer
            preset = preset | {"attention_pattern": pattern[: self.layers]}
        for name, (off, dependents) in _SWITCHES.items():
            if getattr(self, name) == off:
                preset = {field: value for field, value in preset.items() if field not in dependents}
        return dataclasses.replace(self._inheriting(preset), preset=None)

    def _with_defaults(self) -> Self:
        fields = dataclasses.fields(self)
        model = self._with_preset()._filled(**{field.name: field.metadata["fallback"] for field in fields})
        if fast_turns := {"llama3": 4.0, "yarn": 32.0}.get(model.rope_scaling):
            model = model._filled(rope_slow_turns=1.0, rope_fast_turns=fast_turns)
        if model.rope_scaling == "yarn":
            model = model._filled(rope_truncate=True)
        model = model._filled(context_length=_last_position(model))
        if model.attention_interval > 1:
            key_heads = model.delta_key_heads or model.heads
            model = model._filled(delta_key_heads=key_heads, delta_value_heads=key_heads, **_DELTA_DEFAULTS)
        model = model._filled(
            kv_heads=model.heads,
            head_dim=model.width // model.heads,
            mlp_width=16 * math.ceil(model.width / 6),
        )
        return model._filled(expert_width=model.mlp_width, **_EXPERT_DEFAULTS) if model.experts else model

    def _inheriting(self, base: dict[str, Any]) -> Self:
        if self.rope_scaling not in (None, base.get("rope_scaling")):  # the base's values are for another method
            original = base.get("rope_original_length") or base.get("context_length")
            base = base | dict.fromkeys(_ALL_SCALING_FIELDS)
            if "rope_original_length" in _SCALING_FIELDS[self.rope_scaling]:
                base["rope_original_length"] = original
        if self.window == 0:
            base = base | {"rope_local_theta": None}
        return self._filled(**base)

    def _filled(self, **fallbacks: Any) -> Self:
        missing = {name: value for name, value in fallbacks.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)


def or_extend(model: ModelConfig) -> str:
    """Advice to append to a message about a context that is too short, or nothing if the model allows no more."""
    if (last := _last_position(model)) is None:
        return ", or extend the model with --model.context_length and perhaps --model.rope_scaling"
    return f", or raise --model.context_length, up to {last:,}" if model.context_length < last else ""


def _last_position(model: ModelConfig) -> int | None:
    """The longest context that learned positions or LongRoPE allow. Other models have no limit."""
    return model.learned_positions or (model.rope_original_length if model.rope_scaling == "longrope" else None)


def _unchangeable(name: str, value: Any, trained: Any) -> str:
    if name == "block":
        fix = "give that path" if trained else "leave it unset"
        return f"model.block cannot be {value}: the weights were trained with {trained or 'the built-in block'}; {fix}"
    if name == "init_scale":
        return "model.init_scale is for new weights, and these are trained; leave it unset"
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
