"""Choosing the next token."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.config.fields import Count, Natural, NonNegative, Section, Share


class Rule(NamedTuple):
    """The part of `Sampling` that is compiled in."""

    temperature: float
    top_k: int
    top_p: float


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How text is generated."""

    max_tokens: Count = 128
    """The most tokens to add to each prompt."""
    temperature: NonNegative | None = None
    """0 takes the likeliest token. By default 0, or 1 with top_k or top_p."""
    top_k: Natural = 0
    """Draw among this many of the likeliest tokens. 0 is all."""
    top_p: Share = 1.0
    """Draw among the fewest likeliest tokens whose probabilities reach this sum."""
    seed: Natural = 0
    """The same seed gives the same text."""
    stop: tuple[str, ...] = ()
    """Texts that end a generation, as the model's stop tokens do. They are left out of it."""

    @property
    def rule(self) -> Rule:
        draws = self.top_k > 0 or self.top_p < 1
        return Rule(float(draws) if self.temperature is None else self.temperature, self.top_k, self.top_p)


def sample(rule: Rule, vocab: int, logits: jax.Array, seed: jax.Array, first: jax.Array, step: jax.Array) -> jax.Array:
    """[rows, 1] from [rows, logits], of which any beyond `vocab` only pad the embedding table."""
    logits = logits[:, :vocab]
    if not rule.temperature:
        return logits.argmax(-1, keepdims=True)

    def draw(row: jax.Array, number: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(seed), number), step)
        if not rule.top_k and rule.top_p == 1:
            return jax.random.categorical(key, row)
        best, tokens = jax.lax.top_k(row, min(rule.top_k or vocab, vocab))
        chances = jax.nn.softmax(best)
        return tokens[jax.random.categorical(key, jnp.where(chances.cumsum() - chances < rule.top_p, best, -jnp.inf))]

    return jax.vmap(draw)(logits / rule.temperature, first + jnp.arange(len(logits)))[:, None]
