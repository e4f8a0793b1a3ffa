"""Running, disturbing and comparing whole runs."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

import jaxlm
from jaxlm.config.fields import override
from jaxlm.training import loop
from jaxlm.training.setup import prepare_run
from tests.support import assert_trees_equal, read_jsonl, saved_arrays

_VARYING = ("tokens_per_s", "mfu", "time/", "memory_bytes", "peak_memory_bytes")


def fit(config, changes=None):
    return jaxlm.fit(override(config, changes or {}))


def history(folder):
    """The metrics that do not depend on the machine."""
    rows = read_jsonl(Path(folder, "metrics.jsonl"))
    return [{key: row[key] for key in row if not key.startswith(_VARYING)} for row in rows]


def events(folder, kind):
    return [event for event in read_jsonl(Path(folder, "events.jsonl")) if event["event"] == kind]


def assert_same_run(folder, expected, step):
    assert history(folder) == history(expected)
    for tree in ("params", "optimizer", "counters"):
        assert_trees_equal(*(saved_arrays(Path(run, "checkpoints", str(step)), tree) for run in (folder, expected)))


def wrap_step(monkeypatch, wrapper):
    """Makes later runs call `wrapper(step)` in place of their compiled step."""

    class Wrapped:
        def __init__(self, step):
            self._call, self.memory_analysis = wrapper(step), step.memory_analysis

        def __call__(self, *arguments):
            return self._call(*arguments)

    def prepare(*given, **named):
        run = prepare_run(*given, **named)
        return dataclasses.replace(run, train_step=Wrapped(run.train_step))

    monkeypatch.setattr(loop, "prepare_run", prepare)


def before_step(monkeypatch, number, action):
    """Calls `action` just before a run's `number`th call of its step. If it returns a state, that is used."""

    def wrapper(step):
        calls = iter(range(1, 10**9))
        return lambda state, *rest: step((next(calls) == number and action(state)) or state, *rest)

    wrap_step(monkeypatch, wrapper)


def flip_a_bit(state, device):
    """The state with the lowest bit of one weight changed on one device alone."""

    name, array = next(iter(state.params.items()))
    shards = {shard.device: np.array(shard.data) for shard in array.addressable_shards}
    shards[device].reshape(-1).view(np.uint32)[3] ^= 1
    placed = [jax.device_put(values, where) for where, values in shards.items()]
    flipped = jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)
    return state._replace(params=state.params | {name: flipped})
