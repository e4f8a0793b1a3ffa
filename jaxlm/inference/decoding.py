"""The model's forward pass over a cache of keys and values, for a few new tokens at a time.

Prompts are padded on the left, so every row writes to the same slot of the cache. A prompt and each token after it
go through one function, which compiles once for each power of two in the rows, the chunk and the cache's length.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.inference.sampling import Sampling, sample
from jaxlm.kernels.attention import visible
from jaxlm.kernels.matmul import matmul
from jaxlm.model.rope import Rotation, rotation
from jaxlm.model.transformer import Block, Transformer
from jaxlm.model.weights import Params, bind
from jaxlm.parallel.mesh import row_shards
from jaxlm.parallel.sharding import constrain, jit_on, sharding, spec

Cache = list[tuple[jax.Array, jax.Array]]
"""Each layer's keys and values, [rows, kv_heads, slots, head_dim]."""

_CACHE_AXES = ("batch", "heads", None, None)
_SHORTEST_CHUNK, _LONGEST_CHUNK, _FEWEST_SLOTS = 16, 256, 128


def by_layer(params: Params, dtype: Any) -> dict[str, Any]:
    """Empties `params` into the form that decodes fastest: each stacked weight as a list of its layers, transposed.

    A slice of a stacked weight would be copied at every token, and `matmul` wants its kernel's transpose.
    """
    names = sorted(params, key=lambda name: -params[name].size)
    return {name: _split(params.pop(name), dtype) if name.startswith("blocks.") else params.pop(name) for name in names}


def restacked(weights: dict[str, Any]) -> Params:
    """The inverse of `by_layer`, which empties `weights`."""
    return {
        name: _join(weights.pop(name)) if name.startswith("blocks.") else weights.pop(name) for name in list(weights)
    }


@functools.partial(jax.jit, static_argnums=1)
def _split(stacked: jax.Array, dtype: Any) -> list[jax.Array]:
    return [layer.T.astype(dtype) if layer.ndim > 1 else layer for layer in stacked]


@jax.jit
def _join(layers: list[jax.Array]) -> jax.Array:
    return jnp.stack([layer.T for layer in layers])


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Decoder:
    def __init__(self, model: Transformer, dtype: Any, mesh: Mesh) -> None:
        self._config, self._dtype, self._mesh = model.config, dtype, mesh
        self._cache_layout = NamedSharding(mesh, spec(*_CACHE_AXES))
        forward = functools.partial(_forward, model, dtype)
        self._forward = jit_on(mesh, forward, donate_argnums=1, out_shardings=(sharding(mesh), self._cache_layout))
        self._sample = jit_on(mesh, sample, static_argnums=(0, 1))

    def steps(
        self, weights: dict[str, Any], prompts: Sequence[np.ndarray], sampling: Sampling, vocab: int, first: int = 0
    ) -> Iterator[tuple[np.ndarray, jax.Array]]:
        """`sampling.max_tokens` times, each prompt's next token among the first `vocab`, and the logits behind it.

        The prompts are numbered from `first`, and each draws its own random numbers, whatever batch it is in.
        """
        shards, longest = row_shards(self._mesh), max(map(len, prompts))
        rows = shards * power_of_two(-(-len(prompts) // shards))
        chunk = min(power_of_two(max(longest, _SHORTEST_CHUNK)), _LONGEST_CHUNK)
        length = -(-longest // chunk) * chunk
        padded, starts = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
        for row, prompt in enumerate(prompts):
            starts[row] = length - len(prompt)
            padded[row, starts[row] :] = prompt

        cache = self._empty_cache(rows, power_of_two(max(length + sampling.max_tokens, _FEWEST_SLOTS)))
        for slot in range(0, length, chunk):
            logits, cache = self._forward(weights, cache, padded[:, slot : slot + chunk], np.int32(slot), starts)
        seed = np.random.SeedSequence(sampling.seed).generate_state(2)
        for step in range(sampling.max_tokens):
            tokens, behind = self._sample(sampling.rule, vocab, logits, seed, np.int32(first), np.int32(step)), logits
            if step + 1 < sampling.max_tokens:  # sent before the host waits for this token
                logits, cache = self._forward(weights, cache, tokens, np.int32(length + step), starts)
            yield np.asarray(tokens)[: len(prompts), 0], behind

    def _empty_cache(self, rows: int, slots: int) -> Cache:
        shape = (rows, self._config.kv_heads, slots, self._config.head_dim)
        zeros = functools.partial(jnp.zeros, shape, self._dtype, device=self._cache_layout)
        return [(zeros(), zeros()) for _ in range(self._config.layers)]


def _forward(
    model: Transformer, dtype: Any, weights: dict[str, Any], cache: Cache, tokens: jax.Array, slot: Any, starts: Any
) -> tuple[jax.Array, Cache]:
    """The logits [rows, vocab] after `tokens` [rows, chunk], which go in from `slot`. A row begins at its start."""

    def at_layer(layer: int) -> Transformer:
        return bind(model, {name: w[layer].T if isinstance(w, list) else w for name, w in weights.items()})

    slots = slot + jnp.arange(tokens.shape[1])
    rotate = rotation(model.config, slots - starts[:, None])
    ends, updated = at_layer(0), []
    x = ends.embed(tokens, dtype)
    for layer, (held, window) in enumerate(zip(cache, itertools.cycle(model.config.windows))):
        x, held = _layer(at_layer(layer).blocks, x, rotate, held, slots, starts, window)
        updated.append(held)
    last = ends.norm(x[:, -1:])
    return matmul(last, ends.output_head.T.astype(dtype))[:, 0].astype(jnp.float32), updated


@functools.partial(jax.jit, static_argnums=6)  # so that it is traced once, not once for each layer
def _layer(block: Block, x: jax.Array, rotate: Rotation, held: Any, slots: Any, starts: Any, window: int) -> Any:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        nonlocal held
        held = keys, values = tuple(
            constrain(jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), slots[0], axis=2), *_CACHE_AXES)
            for old, new in zip(held, (k, v), strict=True)
        )
        rows, kv_heads, capacity, size = keys.shape
        mask = visible(slots, jnp.arange(capacity), window) & (jnp.arange(capacity) >= starts[:, None, None])
        grouped = q.reshape(rows, len(slots), kv_heads, -1, size)
        scores = jnp.einsum("bqhgd,bhkd->bhqgk", grouped, keys, preferred_element_type=jnp.float32) / size**0.5
        # Finite, so that padding, which sees nothing, puts no NaN in the cache.
        attention = jax.nn.softmax(jnp.where(mask[:, None, :, None], scores, -1e30)).astype(values.dtype)
        return jnp.einsum("bhqgk,bhkd->bqhgd", attention, values).reshape(q.shape)

    x, _ = block(x, rotate, attend)
    return x, held
