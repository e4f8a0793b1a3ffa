"""A saved model on this machine's devices: generating and scoring text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm.config import MeshConfig, ModelConfig
from jaxlm.config.fields import typed
from jaxlm.config.model import or_extend
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.templates import Message, render_chat
from jaxlm.data.records import NOT_UTF8, text_problem
from jaxlm.errors import InputError, refuse
from jaxlm.formats.saved_model import SavedModel
from jaxlm.inference.generation import Generator, Piece, Sampling, by_layer, power_of_two, restacked
from jaxlm.inference.scoring import Passage, Score, Scorer, pack, total
from jaxlm.kernels import grouped_matmul
from jaxlm.kernels.selection import KERNELS, Workload, candidates, choose_kernel
from jaxlm.model.custom_block import attention_options
from jaxlm.model.experts import expert_workload, with_backend
from jaxlm.model.transformer import Execution
from jaxlm.model.weights import Weights, abstract_params
from jaxlm.parallel.compiling import use_compile_cache
from jaxlm.parallel.devices import multiplies_in_bfloat16
from jaxlm.parallel.distributed import join_cluster
from jaxlm.parallel.sharding import build_mesh, row_shards

Prompt = str | Sequence[Message] | Conversation
"""Text to continue, or a conversation to answer."""

_MIN_SEQ_LEN, _DEFAULT_SEQ_LEN = 64, 2048


class LanguageModel:
    """What `jaxlm.load` returns. The weights are read when they are first used."""

    def __init__(self, saved: SavedModel, precision: str = "auto") -> None:
        if precision not in ("auto", "float32", "bfloat16"):
            raise InputError(f"precision must be auto, float32 or bfloat16, not {precision!r}")
        self.config, self.tokenizer = saved.config, saved.tokenizer
        saved.check_weights()
        join_cluster(allows_cpus=True)
        self._saved, self._model, self._device = saved, saved.transformer(), jax.local_devices()[0]
        in_bfloat16 = precision == "bfloat16" or (precision == "auto" and multiplies_in_bfloat16(self._device))
        self._dtype, self._mesh = jnp.bfloat16 if in_bfloat16 else jnp.float32, _mesh_for(saved.config)
        if self.config.experts:
            workload = expert_workload(self.config, self._mesh, self._dtype)
            names = grouped_matmul.candidates(workload, self._device)
            with_backend(self._model, grouped_matmul.choose_backend(names, workload, self._device))
        self._generator = Generator(self._model, self._dtype, self._mesh)
        self._scorers: dict[tuple[int, bool], Scorer] = {}
        self._weights: dict[str, Any] = {}
        self._is_by_layer = self._block_is_checked = False

    def generate(self, prompts: Prompt | Sequence[Prompt], *, batch_size: int = 8, **sampling: Any) -> Any:
        """The text that follows a prompt, or a list for a list of prompts. `sampling` sets `Sampling`'s fields."""
        encoded = list(map(self.encode, _listed(prompts)))
        texts = [""] * len(encoded)
        for piece in self.stream_ids(encoded, Sampling(**sampling), batch_size):
            texts[piece.prompt] += piece.text
        return texts[0] if _is_one(prompts) else texts

    def stream(self, prompts: Prompt | Sequence[Prompt], *, batch_size: int = 8, **sampling: Any) -> Iterator[Piece]:
        """As `generate`, but yields the text as it is generated."""
        return self.stream_ids(list(map(self.encode, _listed(prompts))), Sampling(**sampling), batch_size)

    def score(self, texts: str | Sequence[str], *, seq_len: int | None = None) -> Any:
        """The `Score` of a text, or a list for a list. It covers every token but the first, and a closing EOS."""
        encoded = self.tokenizer.encode(list(map(_checked, _listed(texts))))
        scores = self.score_ids([Passage(np.append(ids, self.tokenizer.eos_id)) for ids in encoded], seq_len)
        return scores[0] if isinstance(texts, str) else scores

    def stream_ids(self, prompts: Sequence[np.ndarray], sampling: Sampling, batch_size: int) -> Iterator[Piece]:
        sampling = typed(sampling)
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        refuse(
            f"prompt {number} has {len(ids):,} tokens, which leaves no room in the model's context of "
            f"{self.config.context_length:,}; shorten it{or_extend(self.config)}"
            for number, ids in enumerate(prompts, 1)
            if len(ids) >= self.config.context_length
        )
        generator, weights = self.decoder()

        def pieces() -> Iterator[Piece]:
            with use_compile_cache():
                yield from generator.stream(weights, self.tokenizer, prompts, sampling, batch_size)

        return pieces()

    @use_compile_cache()
    def decoder(self) -> tuple[Generator, Weights]:
        """The generator, and the weights in the form that it takes."""
        weights = self._weights_for(decoding=True)
        if not self._block_is_checked:
            self._generator.check_custom_block(weights)
            self._block_is_checked = True
        return self._generator, weights

    @use_compile_cache()
    def score_ids(self, passages: Sequence[Passage], seq_len: int | None, count_misses: bool = False) -> list[Score]:
        context = self.config.context_length
        seq_len = min(context, _DEFAULT_SEQ_LEN) if seq_len is None else seq_len
        if not 1 <= seq_len <= context:
            raise InputError(f"seq_len must be from 1 to the model's context of {context:,} tokens, not {seq_len:,}")
        # Attention costs less in shorter rows.
        length = min(seq_len, power_of_two(max([_MIN_SEQ_LEN, *(len(ids) - 1 for ids, _ in passages)])))
        rows, places = pack(passages, length)
        scored = self._scorer(length, count_misses).by_token(self._weights_for(decoding=False), rows, range(len(rows)))
        parts: list[list[Score]] = [[] for _ in passages]
        for passage, row, columns in places:
            parts[passage].append(Score.of(scored[row][:, columns]))
        return list(map(total, parts))

    def encode(self, prompt: Prompt, add_generation_prompt: bool = True) -> np.ndarray:
        if isinstance(prompt, str):
            return self.tokenizer.encode([_checked(prompt)])[0]
        if isinstance(prompt, Conversation):
            text = render_chat(
                self.tokenizer, prompt.messages, prompt.tools, add_generation_prompt, None, prompt.variables
            )
        elif _is_one(prompt) and all("role" in message for message in prompt):
            text = render_chat(self.tokenizer, prompt, None, add_generation_prompt)
        else:
            raise InputError(f"a prompt is text or a list of messages, each with a role, not {prompt!r:.100}")
        return self.tokenizer.encode_rendered([_checked(text)])[0]

    def _weights_for(self, decoding: bool) -> dict[str, Any]:
        """Scoring and decoding want the weights in different forms. Only one is kept."""
        if not self._weights:
            abstract = abstract_params(self._model, self._mesh, self._dtype, self._saved.quantize)
            self._weights = self._saved.load(abstract)
            self._is_by_layer = False
        if decoding != self._is_by_layer:
            self._weights = by_layer(self._model, self._weights, self._dtype) if decoding else restacked(self._weights)
            self._is_by_layer = decoding
        return dict(self._weights)  # a stream that is under way keeps its own

    def _scorer(self, length: int, count_misses: bool) -> Scorer:
        if (length, count_misses) not in self._scorers:
            config, group = self.config, self.config.heads // self.config.kv_heads
            options = attention_options(config)
            workload = Workload(length, group, config.head_dim, self._dtype, config.windows, True, options=options)
            kernel = choose_kernel(candidates("auto", self._device.platform, options), workload, self._device)
            how = Execution(self._dtype, KERNELS[kernel], packed=True)
            tokens_at_once = 512 if self._device.platform == "cpu" else 8192
            rows = row_shards(self._mesh) * max(tokens_at_once // length, 1)
            self._scorers[length, count_misses] = Scorer(self._model, how, self._mesh, rows, length, count_misses)
        return self._scorers[length, count_misses]


def _mesh_for(config: ModelConfig) -> Mesh:
    """Uses as much tensor parallelism as the heads allow, because decoding has few rows to split."""
    devices = jax.devices()
    sizes = (config.kv_heads, config.mlp_width, config.delta_key_heads, config.expert_width, config.shared_expert_width)
    tensor = math.gcd(len(devices) // jax.process_count(), *filter(None, sizes))
    return build_mesh(MeshConfig(tensor=tensor, fsdp=math.gcd(len(devices) // tensor, config.width)), devices)


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"expected text, not {text!r:.100}")
    if text_problem(text) == NOT_UTF8:
        raise InputError(f"{text[:40]!r} is not UTF-8 text")
    return text


def _is_one(items: Any) -> bool:
    """Whether it is one text or one conversation, and not several."""
    is_chat = isinstance(items, list | tuple) and len(items) > 0 and all(isinstance(item, Mapping) for item in items)
    return is_chat or isinstance(items, str)


def _listed(items: Any) -> list[Any]:
    return [items] if _is_one(items) or isinstance(items, Mapping) else list(items)
