import collections
import dataclasses
import hashlib
import json

import numpy as np
import pytest

from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json, load_config
from jaxlm.data import mixture
from jaxlm.data.mixture import Part, RowOrder, Stage
from jaxlm.errors import InputError
from tests.data.support import EOS, data_config, dataset_of, write_jsonl


def stage(step, batch_size, sizes, fill, weights):
    """The sources are called by their numbers."""
    parts = [Part(at, int(n), int(n * f), w) for at, (n, f, w) in enumerate(zip(sizes, fill, weights, strict=True))]
    return Stage(int(step), int(batch_size), 1, 8, tuple(part for part in parts if part.weight != 0))


def assert_whole_epochs(picks, sizes):
    for source, size in enumerate(sizes):
        rows = picks[picks[:, 0] == source, 1].tolist()
        epochs = [rows[first : first + size] for first in range(0, len(rows), size)]
        assert all(len(set(epoch)) == len(epoch) and set(epoch) <= set(range(size)) for epoch in epochs)
        assert size < 10 or len({tuple(epoch) for epoch in epochs}) == len(epochs)


@pytest.mark.parametrize("seed", range(12))
def test_shares_hold_in_any_window_and_each_source_has_whole_epochs(seed):
    random = np.random.default_rng(seed)
    count = seed % 6 + 2
    sizes, fill, weights = random.integers(1, 40, count), random.integers(1, 100, count), random.random(count) + 0.01
    order = RowOrder([stage(1, 1, sizes, fill, weights.tolist())], seed)
    shares = weights / fill / (weights / fill).sum()
    for start in (10**18 + seed, 0):
        picks = np.array([order.locate(start + place + 1, 0) for place in range(1500)])
        counts = np.cumsum(picks[:, :1] == np.arange(count), 0)
        assert np.abs(counts - np.arange(1, 1501)[:, None] * shares).max() <= 3
    assert_whole_epochs(picks, sizes)


@pytest.mark.parametrize("seed", range(40))
def test_over_any_stages_no_row_repeats_in_an_epoch_and_shares_hold(seed, monkeypatch):
    monkeypatch.setattr(mixture, "_BLOCK", 16)
    random = np.random.default_rng(seed)
    count = seed % 4 + 1
    sizes, fill = random.integers(1, 90, count), random.integers(1, 9, count)
    firsts = np.cumsum([1, *random.integers(1, 60, 5)])
    stages, picks = [], []
    for first in firsts[:-1]:
        weights = random.random(count) * (random.random(count) < 0.7) + (np.arange(count) == first % count)
        stages.append(stage(first, random.integers(1, 9), sizes, fill, weights.tolist()))
        if random.random() < 0.4:  # by size, which at step 1 is one shuffle of all sources
            stages[-1] = stages[-1]._replace(parts=tuple(part._replace(weight=None) for part in stages[-1].parts))
    order = RowOrder(stages, seed)
    for each, stop in zip(stages, firsts[1:], strict=True):
        found = [order.locate(step, row) for step in range(each.step, int(stop)) for row in range(each.batch_size)]
        picks += found
        assert {source for source, _ in found} <= {part.source for part in each.parts}
        if each.parts[0].weight:
            rates = np.array([part.weight / fill[part.source] for part in each.parts])
            counts = [sum(source == part.source for source, _ in found) for part in each.parts]
            assert np.abs(counts - len(found) * rates / rates.sum()).max() <= 2
    assert_whole_epochs(np.array(picks), sizes)
    assert order.locate(10**15, 0)[0] in [part.source for part in stages[-1].parts]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)
    texts = ([" ".join(map(str, random.integers(10**6, size=9))) for _ in range(count)] for count in (11, 30, 17))
    return [write_jsonl(folder / f"{name}.jsonl", each) for name, each in zip("abc", texts, strict=True)]


def digest(dataset, steps):
    return hashlib.sha256(b"".join(dataset.batch(step).tokens.tobytes() for step in steps)).hexdigest()[:12]


def saved_at(dataset, step, is_released=False):
    """A checkpoint's metadata."""
    saved = {"position": {"step": step}, "config": config_to_json(dataset.config)}
    saved |= {"data": {"data fingerprint": dataset.fingerprint}}
    saved |= {} if is_released else {"stages": [each.to_json() for each in dataset.order.stages]}
    return json.loads(json.dumps(saved))


@pytest.mark.parametrize("seed", range(16))
def test_changes_on_resuming_equal_the_same_changes_declared(sources, seed):
    """Each start lists only the sources that it reads."""
    random = np.random.default_rng(seed)
    firsts = np.cumsum([1, *random.integers(1, 12, 4)]).tolist()
    weights = [(random.integers(0, 3, 3) + (np.arange(3) == random.integers(3))).tolist() for _ in range(4)]
    weights[0] = [] if seed % 4 == 0 else weights[0]
    stages, changes = tuple(zip(firsts[1:-1], weights[1:], strict=True)), {"seed": seed}
    declared, saved = dataset_of(*sources, weights=weights[0], stages=stages, changes=changes), {}
    for each, first, stop in zip(weights, firsts, firsts[1:], strict=False):
        used = {source: weight for source, weight in zip(sources, each or [1] * 3, strict=True) if weight}
        resumed = dataset_of(*used, weights=list(used.values()) if each and len(used) > 1 else (), changes=changes)
        resumed.resume(saved)
        assert digest(resumed, range(first, stop)) == digest(declared, range(first, stop))
        saved = saved_at(resumed, stop - 1)


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("weights", [(), (3, 1, 2)])
def test_another_batch_size_reads_on_from_the_next_row(sources, weights, is_released):
    before = dataset_of(*sources, weights=weights, changes={"train.steps": None, "train.tokens": 10 * 8 * 32})
    after = dataclasses.replace(before, config=override(before.config, {"train.batch_size": 3}))
    after.resume(saved_at(before, 4, is_released))
    expected = np.concatenate([before.batch(step).tokens for step in range(1, 11)])
    assert after.budget(after.config) == 4 + 6 * 8 // 3
    np.testing.assert_array_equal(np.concatenate([after.batch(step).tokens for step in range(1, 21)]), expected)
    assert after.epoch(20) == before.epoch(10)


@pytest.mark.parametrize(
    ("count", "weights", "expected"),
    [(1, (), "e13a85f70115"), (1, (2,), "94c899c46b2d"), (3, (), "fbb123fa7762"), (3, (3, 1, 2), "cd811e116da1")],
)
def test_a_released_run_gets_the_batches_that_it_would_have_had(sources, count, weights, expected):
    """The digests are those of jaxlm 0.1.0."""
    dataset = dataset_of(*sources[:count], weights=weights)
    dataset.resume(saved_at(dataset, 7, is_released=True))
    assert digest(dataset, [*range(8, 60), 10**9]) == expected


def test_a_released_run_that_gains_a_source_goes_on_with_the_others(sources):
    resumed = dataset_of(*sources[1::-1], weights=(1, 2))
    resumed.resume(saved_at(dataset_of(sources[0]), 2, is_released=True))
    declared = dataset_of(*sources[:2], weights=(1, 0), stages=[(3, (2, 1))])
    assert digest(resumed, range(1, 20)) == digest(declared, range(1, 20))


def test_a_step_whose_source_is_gone_is_refused(sources):
    resumed = dataset_of(sources[1])
    resumed.resume(saved_at(dataset_of(sources[0]), 2))
    with pytest.raises(InputError, match=r"step 2 read data that data\.train no longer has"):
        resumed.batch(2)


def test_stages_are_a_flag():
    flags = ["--data.train", "a", "b", "--data.stages", "[[41, [0.5, 0.5]], [81, [0, 1]]]"]
    assert load_config("tiny", flags).data.stages == ((41, (0.5, 0.5)), (81, (0, 1)))
    with pytest.raises(InputError, match=r"data\.stages must be a list \(each item \[an integer"):
        load_config("tiny", [*flags[:-1], "[[41, 0.5, 0.5]]"])


def test_weights_are_shares_of_tokens_when_lengths_differ_a_hundredfold(tmp_path):
    """The third source is half a row long, so it needs twice as many rows."""
    texts = {"a": ["a" * 9] * 2000, "b": ["b" * 999] * 7, "c": ["c" * 50]}
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", documents) for name, documents in texts.items()]
    dataset = dataset_of(*sources, weights=(0.7, 0.2999, 0.0001), seq_len=100)
    tables, tokens = list(dataset.train.values()), np.zeros(3)
    for (table, row), times in collections.Counter(dataset.locate(1, index) for index in range(50_000)).items():
        tokens[tables.index(table)] += times * (table[row].segments > 0).sum()
    np.testing.assert_allclose(tokens / tokens.sum(), [0.7, 0.2999, 0.0001], rtol=0.02)
    np.testing.assert_allclose(list(dataset.shares(1).values()), [0.7, 0.2999, 0.0001])


def test_with_no_weights_an_epoch_holds_each_source_once(tmp_path):
    sources = write_jsonl(tmp_path / "a.jsonl", ["a" * 192]), write_jsonl(tmp_path / "b.jsonl", ["b" * 64])
    batch = dataset_of(*sources).batch(5)
    assert collections.Counter(batch.tokens.ravel().tolist()) == {ord("a"): 192, ord("b"): 64}
    assert (batch.targets == EOS).sum() == 2


@pytest.mark.parametrize(
    ("sources", "weights", "changes", "message"),
    [
        ("ab", (1, 2), {"train.steps": None, "train.epochs": 1}, "give train.steps or train.tokens"),
        ("ab", (1,), {}, "1 values for the 2 sources"),
        ("ab", (1, -1), {}, "data.weights must be .* at least 0"),
        ("ab", (0, 0), {}, "data.weights must give some source a weight above 0"),
        ("ab", (), {"data.stages": [(5, (1,))]}, "data.stages at step 5 has 1 values for the 2 sources"),
        ("ab", (), {"data.stages": [(5, (1, 1)), (5, (1, 2))]}, "must rise"),
        ("ab", (), {"data.stages": [(1, (1, 1))]}, "from 2 or later"),
        ("ab", (), {"data.stages": [(5, (1, 1))], "train.steps": None, "train.epochs": 1}, "with data.stages each"),
        ("aa", (), {}, "names a twice"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(sources, weights, changes, message):
    with pytest.raises(InputError, match=message):
        data_config(*sources, weights=weights, changes=changes)
