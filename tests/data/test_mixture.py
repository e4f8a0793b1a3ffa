import collections

import numpy as np
import pytest

from jaxlm.data.dataset import Mixture
from jaxlm.errors import InputError
from tests.data.support import EOS, data_config, dataset_of, write_jsonl


class Table:
    def __init__(self, rows, tokens):
        self.rows, self.tokens = rows, tokens

    def __len__(self):
        return self.rows


@pytest.mark.parametrize("seed", range(12))
def test_shares_hold_in_any_window_and_each_source_has_whole_epochs(seed):
    random = np.random.default_rng(seed)
    count = seed % 6 + 2
    sizes, fill, weights = random.integers(1, 40, count), random.integers(1, 100, count), random.random(count) + 0.01
    mixture = Mixture([Table(int(n), int(n * f)) for n, f in zip(sizes, fill, strict=True)], weights.tolist(), seed)
    shares = weights / fill / (weights / fill).sum()
    for start in (10**18 + seed, 0):
        picks = np.array([mixture.locate(start + place) for place in range(1500)])
        counts = np.cumsum(picks[:, :1] == np.arange(count), 0)
        assert np.abs(counts - np.arange(1, 1501)[:, None] * shares).max() <= 3
    for table, size in enumerate(sizes):
        rows = picks[picks[:, 0] == table, 1]
        epochs = rows[: len(rows) // size * size].reshape(-1, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 8 or len(np.unique(epochs, axis=0)) == len(epochs)


def test_weights_are_shares_of_tokens_when_lengths_differ_a_hundredfold(tmp_path):
    """The third source is half a row long, so it needs twice as many rows."""
    texts = {"a": ["a" * 9] * 2000, "b": ["b" * 999] * 7, "c": ["c" * 50]}
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", documents) for name, documents in texts.items()]
    dataset = dataset_of(*sources, weights=(0.7, 0.2999, 0.0001), seq_len=100)
    tables, tokens = list(dataset.train.values()), np.zeros(3)
    for (table, row), times in collections.Counter(map(dataset.mixture.locate, range(50_000))).items():
        tokens[table] += times * (tables[table][row].segments > 0).sum()
    np.testing.assert_allclose(tokens / tokens.sum(), [0.7, 0.2999, 0.0001], rtol=0.02)
    np.testing.assert_allclose(list(dataset.shares.values()), [0.7, 0.2999, 0.0001])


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
        ("ab", (1, 0), {}, "data.weights must be .* above 0"),
        ("aa", (), {}, "names a twice"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(sources, weights, changes, message):
    with pytest.raises(InputError, match=message):
        data_config(*sources, weights=weights, changes=changes)
