"""lm-evaluation-harness on a jaxlm model. Needs the `lm-eval` extra."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxlm.config.fields import typed
from jaxlm.config.model import or_extend
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.inference.generation import Sampling
from jaxlm.inference.language_model import LanguageModel
from jaxlm.inference.scoring import Passage

_BATCH_SIZE = 8
_LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first one given counts
# Generation arguments that jaxlm lacks, each with the value at which it does nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_NEUTRAL |= {"min_length": 0, "min_new_tokens": 0, "min_p": 0, "typical_p": 1}
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "seed")
_NO_EFFECT = ("length_penalty", "early_stopping", "use_cache", "pad_token_id")  # on a single beam's text


def run_tasks(
    model: LanguageModel, tasks: Sequence[str], seq_len: int | None, shots: int | None, limit: int | None
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A task is one of the harness's names, or a YAML file."""
    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # indexing its thousands of tasks takes seconds
    known = manager.all_tasks
    refuse(
        f"--tasks: {name} is neither an lm-eval task nor a file{did_you_mean(name, known)}"
        for name in names
        if name not in known
    )
    with contextlib.redirect_stdout(sys.stderr):  # it prints its progress
        results = simple_evaluate(
            _Adapter(model, seq_len or model.config.context_length),
            tasks=list(tasks),
            task_manager=manager,
            num_fewshot=shots,
            limit=limit,
            log_samples=False,
            torch_random_seed=None,
        )
    return dict(results["results"])


class _Adapter(TemplateLM):
    """As the harness's own models do, it drops the start of a request that is longer than `seq_len`."""

    def __init__(self, model: LanguageModel, seq_len: int) -> None:
        super().__init__()
        self._model, self._seq_len = model, seq_len

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        bos = self._model.tokenizer.as_json.token_id("bos_token")
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._model.tokenizer
        encode = tokenizer.encode_rendered if add_special_tokens is False else tokenizer.encode
        return list(encode([string])[0].tolist())

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        passages = [self._passage(context, answer) for _, context, answer in requests]
        scores = self._model.score_ids(passages, self._seq_len, count_misses=True)
        return [(-score.nats, not score.misses) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, passages = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self._seq_len, context_len=1):
                owners.append(number)
                passages.append(self._passage(*make_disjoint_window(window)))
        nats = [score.nats for score in self._model.score_ids(passages, self._seq_len)]
        return list((-np.bincount(owners, nats, len(requests))).tolist())

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike, prompts = collections.defaultdict(list), []
        for number, request in enumerate(requests):
            context, options = request.args[:2]
            sampling = _sampling(options)
            if (room := self._seq_len - sampling.max_tokens) < 1:
                raise InputError(
                    f"a task asks for {sampling.max_tokens} new tokens, which leaves no room for its prompt in a "
                    f"context of {self._seq_len}; {self._advice()}"
                )
            prompts.append(np.array(self.tok_encode(context)[-room:], np.int32))
            if length := options.get("max_length"):  # which counts the prompt too
                sampling = dataclasses.replace(sampling, max_tokens=max(length - len(prompts[-1]), 1))
            alike[sampling].append(number)
        texts = [""] * len(requests)
        for sampling, numbers in alike.items():
            for piece in self._model.stream_ids([prompts[number] for number in numbers], sampling, _BATCH_SIZE):
                texts[numbers[piece.prompt]] += piece.text
        return texts

    def _advice(self) -> str:
        config = self._model.config
        return "raise --seq_len" if self._seq_len < config.context_length else f"leave the task out{or_extend(config)}"

    def _passage(self, context: list[int], answer: list[int]) -> Passage:
        if len(answer) > self._seq_len:
            raise InputError(
                f"a task's answer has {len(answer):,} tokens, more than the context of {self._seq_len:,}; "
                f"{self._advice()}"
            )
        ids = ((context or [self.prefix_token_id]) + answer)[-self._seq_len - 1 :]
        return Passage(np.array(ids, np.int32), len(ids) - len(answer))


def _sampling(options: dict[str, Any]) -> Sampling:
    """As the harness reads a task's generation_kwargs: greedy, unless do_sample or a temperature says otherwise."""
    given = {name: value for name, value in options.items() if value is not None}
    lengths = [given.pop(name) for name in _LENGTH_NAMES if name in given]
    stops = [given.pop(name, []) for name in ("until", "stop")]  # the harness adds an `until` where a task has none
    values: dict[str, Any] = {"max_tokens": int(lengths[0]) if lengths else 256, "temperature": 0.0}
    values["stop"] = [text for stop in stops for text in (stop if isinstance(stop, list | tuple) else [stop])]
    if given.pop("do_sample", float(given.get("temperature", 0)) > 0):
        values |= {"temperature": float(given.pop("temperature", 1)), "top_p": given.pop("top_p", 1.0)}
        values |= {"top_k": max(given.pop("top_k", 0), 0), "seed": given.pop("seed", 0)}
    else:
        given = {name: value for name, value in given.items() if name not in _ONLY_FOR_SAMPLING}
    refuse(
        f"{name}: {value} in a task's generation_kwargs is not supported; remove it from a copy of the task's YAML file"
        for name, value in given.items()
        if name not in (*_NO_EFFECT, "max_length") and value != _NEUTRAL.get(name)
    )
    return typed(Sampling(**values))
