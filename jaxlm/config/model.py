"""The architecture's settings."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from jaxlm.config.fields import Count, Natural, Positive, Section, Share
from jaxlm.config.imports import is_import_path
from jaxlm.config.presets import PRESETS
from jaxlm.errors import did_you_mean, refuse

# What trained weights can be given anew: how far attention reaches, and how positions are counted.
_ADJUSTABLE = (
    *("context_length", "window", "attention_pattern", "norm_eps"),
    *("rope_theta", "rope_scaling", "rope_factor", "rope_original_length", "rope_slow_turns", "rope_fast_turns"),
)


def _unset(fallback: Any = None) -> Any:
    """A field that is None until `resolved`, so that a setting can be told from a default."""
    return dataclasses.field(default=None, metadata={"fallback": fallback})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The transformer. Left alone, its options describe a Llama."""

    preset: str | None = _unset()
    """A published architecture, from `jaxlm models`, that supplies the fields which are not set."""
    layers: Count = _unset(4)
    """Number of transformer blocks."""
    width: Count = _unset(256)
    """Size of the residual stream."""
    heads: Count = _unset(4)
    """Number of query heads."""
    kv_heads: Count = _unset()
    """Number of key and value heads. By default, as many as query heads."""
    head_dim: Count = _unset()
    """Size of each head. By default, width / heads."""
    mlp_width: Count = _unset()
    """Hidden size of the MLP. By default, 8/3 of the width, rounded up to a multiple of 16."""
    vocab_size: Count = _unset()
    """Rows of the embedding table. By default, the tokenizer's size; a trained tokenizer aims for this."""
    context_length: Count = _unset()
    """The most tokens that the model may be given at once. By default, data.seq_len."""
    tie_embeddings: bool = _unset(False)
    """Use the embedding table as the output head."""
    norm: Literal["rms", "layer"] = _unset("rms")
    """RMSNorm, or LayerNorm with a bias."""
    norm_eps: Positive = _unset(1e-5)
    """Added to the variance in each norm."""
    qk_norm: bool = _unset(False)
    """Normalise each head's queries and keys, as Qwen3 does."""
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = _unset("swiglu")
    """A gated MLP, or a plain one with the exact or the approximate GELU."""
    attention_bias: Literal["none", "qkv", "all"] = _unset("none")
    """Which of attention's four projections have a bias."""
    mlp_bias: bool = _unset(False)
    """Give the MLP's projections a bias."""
    parallel_residual: bool = _unset(False)
    """Attention and the MLP both read the block's input, as in GPT-NeoX."""
    block: str | None = _unset()
    """The import path of a class to use for each layer, in place of `jaxlm.extend.Block`."""
    rope_theta: Positive = _unset(10_000.0)
    """Base of the rotary frequencies."""
    rope_fraction: Share = _unset(1.0)
    """The share of each head that is rotated."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = _unset("none")
    """How the rotary frequencies are slowed to reach a longer context."""
    rope_factor: Positive = _unset()
    """With RoPE scaling: by how much."""
    rope_original_length: Count = _unset()
    """With `llama3` or `yarn`: the context before it was stretched. By default, that of `init_from`."""
    rope_slow_turns: Positive = _unset()
    """With `llama3` or `yarn`: a frequency with fewer turns in the original context is slowed in full. By default 1."""
    rope_fast_turns: Positive = _unset()
    """With `llama3` or `yarn`: a frequency with more turns is left alone. By default 4, or 32 for `yarn`."""
    window: Natural = _unset(0)
    """Sliding window: a token attends to this many tokens, itself included. 0 is no limit."""
    attention_pattern: tuple[Literal["global", "local"] | list[Any], ...] = _unset(())
    """Which layers use the window (`local`) and which do not (`global`): a pattern that repeats, a full list, or
    GPT-NeoX's form, [[["global", "local"], 6]], where a count may be "all". By default, every layer uses it."""

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_fraction)

    @property
    def windows(self) -> tuple[int, ...]:
        """Each layer's window, for as many layers as it takes the pattern to repeat."""
        kinds = repeating_unit(self.attention_pattern or ["local"], self.layers)
        return tuple(self.window if kind == "local" else 0 for kind in kinds)

    def problems(self) -> Iterator[str]:
        if self.preset and self.preset not in PRESETS:
            yield f"no model.preset {self.preset}{did_you_mean(self.preset, PRESETS) or '; see `jaxlm models`'}"
            return
        if self.block is not None and not is_import_path(self.block):
            yield f"model.block must be an import path such as my_block.MyBlock, not {self.block!r}"
        given, model = self._with_preset(), self._with_defaults()
        if given.head_dim is None and model.width % model.heads:
            yield f"model.heads ({model.heads}) must divide model.width ({model.width})"
        elif model.rope_dim % 2 or not model.rope_dim:
            yield f"rotary embeddings need an even head size (times model.rope_fraction), not {model.rope_dim}"
        if model.heads % model.kv_heads:
            yield f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})"
        yield from model._scaling_problems()
        yield from model._pattern_problems()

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
            kinds = self.attention_pattern and repeating_unit(self.attention_pattern, self.layers)
        except ValueError as error:
            yield f"model.attention_pattern {error}"
            return
        if "local" in kinds and not self.window:
            yield "model.attention_pattern has `local` layers, which need model.window"
        if kinds == ("global",) and self.window:
            yield "model.window has no effect, since model.attention_pattern has no `local` layer"

    def resolved(self) -> Self:
        """A copy with every field that applies set. `vocab_size` and `context_length` may wait for the data."""
        model = self._with_defaults()
        kinds: Any = repeating_unit(model.attention_pattern or ["local"], model.layers)
        return dataclasses.replace(model, attention_pattern=kinds if len(kinds) > 1 else ())

    def over(self, trained: Self) -> Self:
        """The resolved config of a trained model, with those fields changed that are set here."""
        changes = {name: value for name, value in vars(self).items() if value not in (None, getattr(trained, name))}
        refuse(
            f"model.{name} cannot be {value}: the weights were trained with {getattr(trained, name)}; leave it unset"
            for name, value in changes.items()
            if name not in _ADJUSTABLE
        )
        model = self._inheriting(vars(trained))
        refuse(model.problems())
        return model.resolved()

    def _with_preset(self) -> Self:
        return dataclasses.replace(self._inheriting(PRESETS[self.preset]), preset=None) if self.preset else self

    def _with_defaults(self) -> Self:
        fields = dataclasses.fields(self)
        model = self._with_preset()._filled(**{field.name: field.metadata["fallback"] for field in fields})
        if fast_turns := {"llama3": 4.0, "yarn": 32.0}.get(model.rope_scaling):
            model = model._filled(rope_slow_turns=1.0, rope_fast_turns=fast_turns)
        return model._filled(
            kv_heads=model.heads,
            head_dim=model.width // model.heads,
            mlp_width=16 * math.ceil(model.width / 6),
        )

    def _inheriting(self, base: dict[str, Any]) -> Self:
        if self.rope_scaling not in (None, base.get("rope_scaling")):  # the base's numbers are another method's
            original = base.get("rope_original_length") or base.get("context_length")
            base = base | dict.fromkeys(("rope_factor", "rope_slow_turns", "rope_fast_turns"))
            base["rope_original_length"] = original if self.rope_scaling in ("llama3", "yarn") else None
        return self._filled(**base)

    def _filled(self, **fallbacks: Any) -> Self:
        missing = {name: value for name, value in fallbacks.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)


def repeating_unit(pattern: Sequence[Any], layers: int) -> tuple[str, ...]:
    """The shortest run of kinds that, repeated, gives each layer's. Raises ValueError, saying why, if none does."""
    groups, described = [], 0
    for item in [[pattern, "all"]] if all(isinstance(item, str) for item in pattern) else pattern:
        if isinstance(item, str) or len(item) != 2 or not isinstance(item[0], list | tuple):
            raise ValueError(f'has {item!r} in place of [kinds, count], such as [["global", "local"], 6]')
        count = _count(item[0], item[1], layers - described)
        groups.append((item[0], count))
        described += len(item[0]) * count
    if described != layers:
        raise ValueError(f"describes {described} layers, and model.layers is {layers}")
    kinds = [kind for group, count in groups for kind in list(group) * count]
    return next(tuple(kinds[:size]) for size in range(1, layers + 1) if kinds[:size] * (layers // size) == kinds)


def _count(kinds: Sequence[str], count: Any, layers_left: int) -> int:
    """How often a group of kinds repeats."""
    if not kinds or any(kind not in ("global", "local") for kind in kinds):
        raise ValueError(f"takes `global` and `local`, not {kinds!r}")
    if count == "all":
        if layers_left % len(kinds):
            raise ValueError(f"repeats every {len(kinds)} layers, which does not fit {layers_left} layers")
        count = max(layers_left // len(kinds), 0)
    if not isinstance(count, int) or count < 0:
        raise ValueError(f'has the count {count!r}; give a whole number or "all"')
    return count
