"""lm-evaluation-harness on a jaxlm model. Needs the `lm-eval` extra."""

import collections
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxlm.config.checks import typed
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.inference.language_model import LanguageModel
from jaxlm.inference.passages import Passage
from jaxlm.inference.sampling import Sampling

_BATCH_SIZE = 8
_SAMPLING_OPTIONS = {"until": "stop", "max_gen_toks": "max_tokens", "max_new_tokens": "max_tokens"}


def run_tasks(
    model: LanguageModel, tasks: Sequence[str], seq_len: int | None, shots: int | None, limit: int | None
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A task is one of the harness's names, or a YAML file."""
    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # indexing its thousands of tasks takes seconds
    known = manager.all_tasks
    refuse(f"no task or task file {name}{did_you_mean(name, known)}" for name in names if name not in known)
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
        alike = collections.defaultdict(list)
        for number, request in enumerate(requests):
            alike[_sampling(request.args[1])].append(number)
        texts = [""] * len(requests)
        for sampling, numbers in alike.items():
            if (room := self._seq_len - sampling.max_tokens) < 1:
                raise InputError(
                    f"a task asks for {sampling.max_tokens} new tokens, and the context is {self._seq_len}"
                )
            prompts = [np.array(self.tok_encode(requests[number].args[0])[-room:], np.int32) for number in numbers]
            for piece in self._model.stream_ids(prompts, sampling, _BATCH_SIZE):
                texts[numbers[piece.prompt]] += piece.text
        return texts

    def _passage(self, context: list[int], answer: list[int]) -> Passage:
        if len(answer) > self._seq_len:
            raise InputError(f"a task's answer has {len(answer):,} tokens, and the context is {self._seq_len:,}")
        ids = ((context or [self.prefix_token_id]) + answer)[-self._seq_len - 1 :]
        return Passage(np.array(ids, np.int32), len(ids) - len(answer))


def _sampling(options: dict[str, Any]) -> Sampling:
    values: dict[str, Any] = {"max_tokens": 256} | {
        _SAMPLING_OPTIONS.get(name, name): value for name, value in options.items()
    }
    if (draws := values.pop("do_sample", None)) is not None:
        values["temperature"] = values.get("temperature", 1.0) if draws else 0.0
    return typed(Sampling(**values))
