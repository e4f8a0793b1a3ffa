"""Generation: from prompts to streamed text, through sampling and decoding with a KV cache."""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.config.fields import Count, Natural, NonNegative, Section, Share
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer
from jaxlm.errors import InputError
from jaxlm.kernels.attention import CACHE_AXES, KVCache
from jaxlm.kernels.ops import matmul, soft_capped
from jaxlm.model.custom_block import attention_options
from jaxlm.model.delta_net import DeltaCache
from jaxlm.model.quantization import Quantized
from jaxlm.model.stack import LayerKind
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.model.weights import Params, Weights, bind, declared, dtype_of, is_matrix, is_stacked
from jaxlm.parallel.sharding import jit_on, row_shards, sharding, spec

log = logging.getLogger(__name__)

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a part of a character's bytes decodes to
_MIN_CHUNK, MAX_CHUNK, _MIN_SLOTS = 16, 256, 128

Cache = list[tuple[jax.Array, jax.Array]]
"""Each layer's keys and values, [rows, kv_heads, capacity, head_dim], or the two arrays of its `DeltaCache`."""


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How text is generated."""

    max_tokens: Count = 128
    """The most tokens to add to each prompt."""
    temperature: NonNegative | None = None
    """0 is greedy decoding. By default 0, or 1 with top_k or top_p."""
    top_k: Natural = 0
    """Sample from this many of the likeliest tokens. 0 is all."""
    top_p: Share = 1.0
    """Nucleus sampling: sample from the fewest likeliest tokens whose probabilities reach this sum."""
    seed: Natural = 0
    """The same seed gives the same text."""
    stop: tuple[str, ...] = ()
    """Texts that end a generation, as the model's stop tokens do. They are left out of it."""


class Piece(NamedTuple):
    """Some new text for one of the prompts."""

    prompt: int  # counted from 0
    text: str
    is_last: bool


class BatchShape(NamedTuple):
    """The sizes that generation is compiled for. The devices divide both counts of rows."""

    prompts: int  # rows in the prefill
    samples: int  # of each prompt
    rows: int  # in decoding
    chunk: int  # tokens in one call of the prefill
    slots: int  # in the KV cache


def group_shape(prompts: int, samples: int, longest: int, max_tokens: int, shards: int) -> BatchShape:
    """One shape for all batches of up to `prompts` prompts, with up to `longest` tokens each."""
    chunk = min(max(power_of_two(longest) // 8, _MIN_CHUNK), MAX_CHUNK)
    rows = _round_up(prompts * samples, shards)
    return BatchShape(_round_up(prompts, shards), samples, rows, chunk, _round_up(longest, chunk) + max_tokens)


class Generator:
    """Generates with a KV cache. Prompts are padded on the left, so that every row writes to the same slot.

    Prefill, in chunks, and decoding go through one function. It compiles once for each power of two in the number of
    rows, the chunk's length and the cache's length. `weights` are in the form that `by_layer` gives.
    """

    def __init__(self, model: Transformer, dtype: Any, mesh: Mesh) -> None:
        self.model, self._config, self._dtype, self._mesh = model, model.config, dtype, mesh
        self._cache_layout = NamedSharding(mesh, spec(*CACHE_AXES, mesh=mesh))
        forward = functools.partial(_next_logits, model, dtype)
        self._forward = jit_on(mesh, forward, donate_argnums=1, out_shardings=(sharding(mesh), self._cache_layout))
        self._repeat = jit_on(mesh, _take_rows, out_shardings=(sharding(mesh), self._cache_layout))
        self._sample = jit_on(mesh, sample, static_argnums=(0, 1))

    def stream(
        self, weights: Weights, tokenizer: Tokenizer, prompts: Sequence[np.ndarray], sampling: Sampling, batch_size: int
    ) -> Iterator[Piece]:
        """The continuations of `prompts`, which must be shorter than the context. Those of a batch are interleaved."""
        for first in range(0, len(prompts), batch_size):
            # An empty prompt becomes EOS, so the model starts as it would after another document.
            batch = [ids if len(ids) else np.array([tokenizer.eos_id]) for ids in prompts[first:][:batch_size]]
            budgets = [min(sampling.max_tokens, self._config.context_length - len(ids)) for ids in batch]
            texts = {row: Continuation(tokenizer, ids, sampling.stop) for row, ids in enumerate(batch)}
            limited, cut_off = dataclasses.replace(sampling, max_tokens=max(budgets)), []
            for count, (tokens, _) in enumerate(self.steps(weights, batch, limited, tokenizer.vocab_size, first), 1):
                for row in list(texts):
                    text, is_last = texts[row].add(int(tokens[row]), is_last=count == budgets[row])
                    if count == budgets[row] < sampling.max_tokens and not texts[row].has_stopped:
                        cut_off.append(row)
                    if text or is_last:
                        yield Piece(first + row, text, is_last)
                    if is_last:
                        del texts[row]
                if not texts:
                    break
            for row in cut_off:  # only now, so that no warning lands in the middle of a text
                log.warning(f"prompt {first + row + 1} filled the context after {budgets[row]} new tokens")

    def steps(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        sampling: Sampling,
        vocab: int,
        first: int = 0,
        shape: BatchShape | None = None,
    ) -> Iterator[tuple[np.ndarray, jax.Array]]:
        """Yields each prompt's next token, below `vocab`, and the logits it was chosen from, `max_tokens` times.

        The rows are numbered from `first`, and each draws its own random numbers, whatever batch it is in.
        With several `shape.samples`, a prompt gets that many consecutive rows, which share its prefill.
        """
        longest = max(map(len, prompts))
        shape = shape or self._shape(len(prompts), longest, sampling.max_tokens)
        chunk, length = shape.chunk, _round_up(longest, shape.chunk)
        padded, starts = np.zeros((shape.prompts, length), np.int32), np.zeros(shape.prompts, np.int32)
        for row, prompt in enumerate(prompts):
            starts[row] = length - len(prompt)
            padded[row, starts[row] :] = prompt

        cache = self._empty_cache(shape.prompts, shape.slots)
        for slot in range(0, length, chunk):
            logits, cache = self._forward(weights, cache, padded[:, slot : slot + chunk], np.int32(slot), starts)
        if shape.samples > 1:
            origins = np.arange(shape.rows, dtype=np.int32) // shape.samples % shape.prompts
            (logits, cache), starts = self._repeat((logits, cache), origins), starts[origins]
        sample = self.sampler(sampling, vocab, first)
        for step in range(sampling.max_tokens):
            tokens, used = sample(logits, step), logits
            if step + 1 < sampling.max_tokens:  # sent before the host waits for this token
                logits, cache = self._forward(weights, cache, tokens, np.int32(length + step), starts)
            yield np.asarray(tokens)[: len(prompts) * shape.samples, 0], used

    def sampler(self, sampling: Sampling, vocab: int, first: int) -> Callable[[jax.Array, int], jax.Array]:
        """The function from the logits and the number of one of the `steps` to its tokens, [rows, 1]."""
        seed = np.random.SeedSequence(sampling.seed).generate_state(2)
        static = Sampling(temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p)  # compiled in
        return lambda logits, step: self._sample(static, vocab, logits, seed, np.int32(first), np.int32(step))

    def run(self, weights: Weights, cache: Cache, ids: Sequence[int], slot: int) -> tuple[jax.Array, Cache]:
        """Continues one unpadded sequence from `slot`, and consumes its `cache`. Each shard of rows holds a copy."""
        rows = row_shards(self._mesh)
        tokens, starts = np.tile(np.array(ids, np.int32), (rows, 1)), np.zeros(rows, np.int32)
        return self._forward(weights, cache, tokens, np.int32(slot), starts)

    def empty_cache(self, slots: int) -> Cache:
        """For `run`."""
        return self._empty_cache(row_shards(self._mesh), slots)

    def cache_shapes(self, slots: int) -> list[Any]:
        """Those of an `empty_cache`."""
        return cache_shapes(self.model, row_shards(self._mesh), slots, self._dtype)

    def check_custom_block(self, weights: Weights) -> None:
        """Refuses a block whose tokens affect each other outside `attend`. The padding before a prompt shows that."""
        if not self._config.block:
            return
        rows, vocab = row_shards(self._mesh), self._config.vocab_size

        def logits_after(padding: int) -> np.ndarray:
            tokens = np.tile(np.array([padding] * (_MIN_CHUNK - 1) + [vocab // 2], np.int32), (rows, 1))
            starts = np.full(rows, _MIN_CHUNK - 1, np.int32)
            return self._forward(weights, self._empty_cache(rows, _MIN_SLOTS), tokens, np.int32(0), starts)[0]

        if not np.allclose(logits_after(0), logits_after(vocab - 1), rtol=1e-5, atol=1e-5, equal_nan=True):
            raise InputError(
                f"cannot generate with model.block {self._config.block}: it mixes tokens outside `attend`, "
                "as a convolution or a token shift does, and the KV cache holds only what passes through `attend`"
            )

    def _shape(self, prompts: int, longest: int, max_tokens: int) -> BatchShape:
        """In powers of two, so that few programs are compiled."""
        shards, chunk = row_shards(self._mesh), min(power_of_two(max(longest, _MIN_CHUNK)), MAX_CHUNK)
        rows = shards * power_of_two(-(-prompts // shards))
        return BatchShape(rows, 1, rows, chunk, power_of_two(max(_round_up(longest, chunk) + max_tokens, _MIN_SLOTS)))

    def _empty_cache(self, rows: int, slots: int) -> Cache:
        zeros = functools.partial(jnp.zeros_like, device=self._cache_layout)
        return jax.tree.map(zeros, cache_shapes(self.model, rows, slots, self._dtype))


def cache_shapes(model: Transformer, rows: int, slots: int, dtype: Any) -> list[Any]:
    """The shapes of a `Cache`."""
    config, own_window = model.config, attention_options(model.config).get("window")  # a custom block's

    def shapes(kind: LayerKind) -> Sequence[jax.ShapeDtypeStruct]:
        if kind.group == "delta_blocks":
            return getattr(model, kind.group).attention.cache_shapes(rows, dtype)
        window = kind.window if own_window is None else own_window
        # Room for the window of a chunk's first token, and for the rest of that chunk, in whole chunks.
        capacity = min(slots, MAX_CHUNK * (1 + math.ceil((window - 1) / MAX_CHUNK))) if window else slots
        keys = jax.ShapeDtypeStruct((rows, config.kv_heads, capacity, config.head_dim), dtype)
        return keys, keys

    return list(map(shapes, model.kinds))


def sample(how: Sampling, vocab: int, logits: jax.Array, seed: jax.Array, first: Any, step: Any) -> jax.Array:
    """The next tokens, [rows, 1]. Logits beyond `vocab` only pad the embedding table, and are never chosen."""
    logits, truncates = logits[:, :vocab], how.top_k > 0 or how.top_p < 1
    temperature = float(truncates) if how.temperature is None else how.temperature
    if not temperature:
        return logits.argmax(-1, keepdims=True)

    def draw(row: jax.Array, number: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(seed), number), step)
        if not truncates:
            return jax.random.categorical(key, row)
        best, tokens = jax.lax.top_k(row, min(how.top_k or vocab, vocab))
        probs = jax.nn.softmax(best)
        return tokens[jax.random.categorical(key, jnp.where(probs.cumsum() - probs < how.top_p, best, -jnp.inf))]

    return jax.vmap(draw)(logits / temperature, first + jnp.arange(len(logits)))[:, None]


def by_layer(model: Transformer, params: Params, dtype: Any) -> Weights:
    """The weights in the form that decodes fastest: each stacked weight as a list of its layers, transposed.

    A slice of a stacked weight would be copied at every token. It empties `params` as it goes, to save memory.
    """
    weights = {}
    for name, param in sorted(declared(model).items(), key=lambda item: -math.prod(item[1].shape)):
        array = params.pop(name)
        held_in = dtype_of(param, dtype) if is_matrix(param) else array.dtype
        weights[name] = _split(array, held_in) if is_stacked(param) else array
    return weights


def restacked(weights: Weights) -> Params:
    """The inverse of `by_layer`. It empties `weights` as it goes."""
    popped = ((name, weights.pop(name)) for name in list(weights))
    return {name: _join(value) if isinstance(value, list) else value for name, value in popped}


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _take_rows(tree: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _next_logits(
    model: Transformer, dtype: Any, weights: Weights, arrays: Cache, tokens: jax.Array, slot: Any, starts: Any
) -> tuple[jax.Array, Cache]:
    """The logits [rows, vocab] after `tokens` [rows, chunk], and the cache with those tokens written from `slot` on."""
    params: Any = {name: tuple(map(_transposed, w)) if isinstance(w, list) else w for name, w in weights.items()}
    model, slots = bind(model, params), slot + jnp.arange(tokens.shape[1])
    cache: list[Any] = [
        DeltaCache(*pair) if kind.group == "delta_blocks" else KVCache(*pair, slots, starts)
        for kind, pair in zip(model.kinds, arrays, strict=True)
    ]
    hidden, _ = model(tokens, None, slots - starts[:, None], Execution(dtype), cache)
    logits = matmul(hidden[:, -1:], model.output_head.T.astype(dtype))[:, 0].astype(jnp.float32)
    updated = [
        (layer.tail, layer.state) if isinstance(layer, DeltaCache) else (layer.keys, layer.values) for layer in cache
    ]
    return soft_capped(logits, model.config.logit_soft_cap), updated


@functools.partial(jax.jit, static_argnums=1)
def _split(stacked: Any, dtype: Any) -> list[Any]:
    if isinstance(stacked, Quantized):
        return [jax.tree.map(operator.itemgetter(layer), stacked) for layer in range(stacked.shape[0])]
    return [_transposed(layer).astype(dtype) for layer in stacked]


@jax.jit
def _join(layers: list[Any]) -> Any:
    return jax.tree.map(lambda *each: jnp.stack(each), *map(_transposed, layers))


def _transposed(weight: Any) -> Any:
    """Experts and quantized kernels stay as they are, since they would be copied back for every token."""
    return weight if isinstance(weight, Quantized) or weight.ndim > 2 else weight.T


class Continuation:
    """Detokenizes as tokens arrive. It holds back an unfinished character, and what may be the start of a stop text."""

    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, list(filter(None, [*stop, *tokenizer.stop_texts]))
        # A special token leaves no text, so one that `stop` spells is known by its id.
        added = tokenizer.added_tokens if self._stop and isinstance(tokenizer, JsonTokenizer) else {}
        self._stop_ids = {*tokenizer.stop_ids, *(index for index, text in added.items() if text in self._stop)}
        # A token's text can depend on those before it, as a first word's leading space does.
        whole = prompt.tolist()
        tails = (whole[-size:] for size in range(1, len(prompt)))
        self._ids = next((ids for ids in tails if tokenizer.decode(ids)[:1] not in ("", _UNFINISHED)), whole)
        self._start = self._given = len(tokenizer.decode(self._ids))
        self.has_stopped = False  # at a stop token or a stop text

    def add(self, token: int, is_last: bool) -> tuple[str, bool]:
        """The new text, and whether it is the last."""
        stops = token in self._stop_ids
        if not stops:
            self._ids.append(token)
        text = self._tokenizer.decode(self._ids)
        if found := [place for stop in self._stop if (place := text.find(stop, self._start)) >= 0]:
            text = text[: min(found)]
        self.has_stopped = stops or bool(found)
        is_last = is_last or self.has_stopped
        if not is_last:
            text = text.rstrip(_UNFINISHED)
            begun = (size for stop in self._stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(begun, default=0)]
        new, self._given = text[self._given :], max(self._given, len(text))
        return new, is_last
