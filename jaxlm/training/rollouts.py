"""GRPO's batches: sample completions of a step's prompts from the training weights, and score them.

The prompts and the random keys come from the step, and nothing outlives it. So a resumed run samples the same text.
"""

import dataclasses
import logging
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import Config
from jaxlm.data.dataset import Dataset
from jaxlm.data.post_training import PromptRows, StoredPrompt, completed_row
from jaxlm.data.rows import Batch, stack_rows
from jaxlm.inference.generation import Generator, Sampling, by_layer
from jaxlm.model.weights import Params, Weights
from jaxlm.monitor.records import Row
from jaxlm.parallel.distributed import all_gather_object, own_rank
from jaxlm.parallel.sharding import jit_on, local_rows, shard_rows
from jaxlm.training.batches import with_extra_arrays
from jaxlm.training.grpo import advantages, spread
from jaxlm.training.rewards import RewardError, Rewards
from jaxlm.training.state import Program, step_seed

log = logging.getLogger(__name__)

_ROWS_PROBED = 100


class Completion(NamedTuple):
    ids: np.ndarray  # with its stop token, if it reached one
    has_stopped: bool
    entropy: float  # summed over its tokens


class Rollout(NamedTuple):
    """Each prompt's completions are consecutive."""

    completions: list[Completion]
    scores: np.ndarray  # [completions, reward functions]
    rewards: np.ndarray  # [prompts, samples]


def check_rewards(config: Config, dataset: Dataset) -> None:
    if config.objective.rewards:
        Rewards(config.objective).check_columns(_columns(dataset))


class Rollouts:
    """Every process gets the same results. `steps` is the budget."""

    def __init__(self, program: Program, dataset: Dataset, steps: int) -> None:
        self._program, self._dataset, self._steps = program, dataset, steps
        settings: Any = program.config.objective
        self._sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature)
        self._generator = Generator(program.model, program.execution.dtype, program.mesh)
        self._rewards, self._columns, self._has_warned = Rewards(settings), _columns(dataset), False
        vocab, temperature = dataset.tokenizer.vocab_size, settings.temperature
        self._entropy = jit_on(program.mesh, lambda logits: _entropy(logits[:, :vocab] / temperature))

    def batch(self, params: Params, step: int) -> tuple[Batch, tuple[Row, str]]:
        """The step's global batch, its metrics, and a sample of its text."""
        config, mesh, samples = self._program.config, self._program.mesh, self._dataset.samples
        prompts = self._dataset.prompts(step)
        rollout = self.sample(params, prompts, step - 1, seed=step_seed(self._program, step))
        mine = local_rows(mesh, config.train.batch_size)
        rows = [
            completed_row(prompts[at // samples].ids, rollout.completions[at].ids, config.data.seq_len) for at in mine
        ]
        batch: Any = with_extra_arrays(self._program.objective, stack_rows(rows))
        batch = batch._replace(advantages=advantages(rollout.rewards).ravel()[mine])
        to_log = self.metrics([rollout]), self._shown(prompts, rollout)
        return shard_rows(mesh, batch, config.train.batch_size), to_log

    def sample(
        self, params: Params, prompts: Sequence[StoredPrompt], steps_done: int, seed: np.ndarray, first: int = 0
    ) -> Rollout:
        """The prompts are numbered from `first`, for their random keys."""
        weights = by_layer(self._program.model, dict(params), self._program.execution.dtype)
        self._generator.check_custom_block(weights)
        sampling = dataclasses.replace(self._sampling, seed=int(seed.view(np.uint64)[0]))
        at_once = self._program.sampled_at_once
        completions = [
            completion
            for at in range(0, len(prompts), at_once)
            for completion in self._complete(weights, prompts[at : at + at_once], sampling, first + at)
        ]
        scores = self._scores(prompts, completions, steps_done)
        rewards = self._rewards.total(scores).reshape(len(prompts), -1)
        if not self._has_warned and (unscored := np.isnan(rewards).any(1)).any():
            self._has_warned, prompt = True, prompts[int(unscored.argmax())]
            log.warning(f"{prompt}: every reward function returned None, so such completions are not trained on")
        return Rollout(completions, scores, rewards)

    def metrics(self, rollouts: Sequence[Rollout]) -> Row:
        completions = [completion for rollout in rollouts for completion in rollout.completions]
        scores, rewards = (np.concatenate([getattr(each, name) for each in rollouts]) for name in ("scores", "rewards"))
        tokens = sum(len(completion.ids) for completion in completions)
        each = dict(zip(self._rewards.names, scores.T, strict=True)) if scores.shape[1] > 1 else {}
        return {
            "reward": _mean(rewards),
            **{f"reward/{name}": _mean(values) for name, values in each.items()},
            "reward_std": _mean(spread(rewards)),
            "entropy": sum(completion.entropy for completion in completions) / tokens,
            "completion_length": tokens / len(completions),
            "completions_truncated": sum(not each.has_stopped for each in completions) / len(completions),
        }

    def _shown(self, prompts: Sequence[StoredPrompt], rollout: Rollout) -> str:
        """The first prompt, with its best and its worst completion."""
        decode, rewards = self._dataset.tokenizer.decode, rollout.rewards[0]
        order = np.argsort(-rewards, kind="stable")
        texts = (f"[reward {rewards[at]:.4g}] {decode(rollout.completions[at].ids.tolist())}" for at in order[[0, -1]])
        return "\n".join([decode(prompts[0].ids.tolist()).rstrip(), *texts])

    def _complete(
        self, weights: Weights, prompts: Sequence[StoredPrompt], sampling: Sampling, first: int
    ) -> list[Completion]:
        """Decodes until every completion has stopped, or has `max_tokens`."""
        tokenizer, samples = self._dataset.tokenizer, self._dataset.samples
        ids, count = [prompt.ids for prompt in prompts], len(prompts) * samples
        tokens, entropies, lengths, running = [], [], np.zeros(count, int), np.ones(count, bool)
        shape, vocab = self._program.sampling_shape, tokenizer.vocab_size
        for drawn, logits in self._generator.steps(weights, ids, sampling, vocab, first * samples, shape):
            tokens.append(drawn)
            entropies.append(self._entropy(logits))
            lengths += running
            running &= ~np.isin(drawn, tokenizer.stop_ids)
            if not running.any():
                break
        by_row = zip(np.stack(tokens, 1), np.stack(jax.device_get(entropies), 1), lengths, running, strict=False)
        return [Completion(ids[:n], not runs, float(entropy[:n].sum())) for ids, entropy, n, runs in by_row]

    def _scores(
        self, prompts: Sequence[StoredPrompt], completions: Sequence[Completion], steps_done: int
    ) -> np.ndarray:
        """Each process scores the whole groups of some prompts, so a slow or random function runs once for a row."""
        samples, tokenizer = self._dataset.samples, self._dataset.tokenizer
        groups = np.arange(len(completions)).reshape(-1, samples)
        share = np.array_split(groups, jax.process_count())[own_rank()]
        rows = [(prompts[at // samples], completions[at].ids.tolist()) for at in share.ravel().tolist()]
        names = dict.fromkeys([*self._columns, *(name for prompt in prompts for name in prompt.columns)])
        arguments: dict[str, Any] = {name: [prompt.columns.get(name) for prompt, _ in rows] for name in names}
        texts = [tokenizer.decode(ids[: len(ids) - (ids[-1] in tokenizer.stop_ids)]) for _, ids in rows]
        arguments["prompts"] = arguments.pop("prompt")
        arguments["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(arguments["prompts"], texts, strict=True)
        ]
        arguments["completion_ids"] = [ids for _, ids in rows]
        arguments["trainer_state"] = types.SimpleNamespace(global_step=steps_done, max_steps=self._steps)
        try:
            own = self._rewards(arguments, lambda row: rows[row][0].location()).tolist() if rows else []
        except RewardError as error:
            own = str(error)
        everyone = all_gather_object(own)
        if failures := [each for each in everyone if isinstance(each, str)]:
            raise RewardError(failures[0])
        return np.array([row for each in everyone for row in each], float)


def _columns(dataset: Dataset) -> list[str]:
    """The names of the columns beside the prompt, in some rows from all over each source."""
    tables = (table for table in [*dataset.train.values(), *dataset.valid.values()] if isinstance(table, PromptRows))
    rows = (table.prompt(at) for table in tables for at in range(0, len(table), len(table) // _ROWS_PROBED + 1))
    return list(dict.fromkeys(name for row in rows for name in row.columns if name != "prompt"))


def _entropy(logits: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(logits)
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def _mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan
