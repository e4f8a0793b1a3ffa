"""From documents to rows, epochs and validation."""

import collections
import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.data.mixture import shuffled
from jaxlm.data.rows import stack_rows
from jaxlm.kernels.logprobs import token_losses
from jaxlm.model.weights import bind
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.state import initial_state
from tests.data.support import EOS, batches, data_config, dataset_of, make_texts, write_jsonl, write_megatron
from tests.support import read_jsonl, small_program

A, B, C, D, E, F = b"abcdef"


def all_rows(table):
    return stack_rows([table[index] for index in range(len(table))])


@pytest.mark.parametrize(
    ("mode", "segments", "positions", "weights"),
    [
        ("isolated", "11122 11200", "01201 01000", "11011 10100"),
        ("joined", "11111 11100", "01234 01200", "11111 11100"),
        ("joined_no_eod_loss", "11111 11100", "01234 01200", "11011 10100"),
    ],
)
def test_the_three_modes_by_hand(tmp_path, mode, segments, positions, weights):
    (table,) = dataset_of(
        write_jsonl(tmp_path / "a.jsonl", ["ab", "cde", "f"]), seq_len=5, documents=mode
    ).train.values()
    rows = all_rows(table)
    assert rows.tokens.tolist() == [[A, B, EOS, C, D], [E, EOS, F, 0, 0]]
    assert rows.targets.tolist() == [[B, EOS, C, D, E], [EOS, F, EOS, 0, 0]]
    for array, digits in [(rows.segments, segments), (rows.positions, positions), (rows.weights, weights)]:
        assert array.tolist() == [list(map(int, row)) for row in digits.split()]
    assert table.targets == weights.count("1")


def test_padding_comes_from_structure_and_not_from_ids(tmp_path):
    """Here documents end in 0, as padding is, which also stands inside one."""
    (table,) = dataset_of(write_megatron(tmp_path / "a", [[5, 0, 6, 0], [7, 0]]), seq_len=6).train.values()
    assert table[0].segments.tolist() == [1, 1, 1, 1, 2, 0]
    assert table[0].weights.tolist() == [1, 1, 1, 0, 1, 0]


@pytest.mark.parametrize("mode", ["isolated", "joined", "joined_no_eod_loss"])
@pytest.mark.parametrize("seed", range(6))
def test_each_token_is_a_target_once_an_epoch(tmp_path, mode, seed):
    """Every token has an id of its own. Documents are both far shorter and far longer than a row."""
    random = np.random.default_rng(seed)
    documents = np.split(np.arange(250), np.unique(random.integers(1, 250, random.integers(1, 60))))
    changes = {"train.batch_size": 1, "seed": seed}
    dataset = dataset_of(
        write_megatron(tmp_path / "a", documents), seq_len=seed * 5 + 1, documents=mode, changes=changes
    )
    firsts = {ids[0] for ids in documents} if mode == "isolated" else {0}  # no token is EOS
    owner = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    for epoch in range(2):
        targets = []
        for step in range(dataset.rows_per_epoch):
            row = dataset.batch(epoch * dataset.rows_per_epoch + step + 1)
            targets += row.targets[row.weights > 0].tolist()
            filled = row.segments > 0
            assert (row.targets[filled] == row.tokens[filled] + 1).all()
            if mode == "isolated":
                assert (row.segments[filled] == owner[row.tokens[filled]] - owner[row.tokens[0, 0]] + 1).all()
        assert sorted(targets) == sorted(set(range(250)) - firsts)
        assert next(iter(dataset.train.values())).targets == len(targets)


def test_a_packed_document_scores_as_it_does_alone(tmp_path):
    program = small_program()
    params = initial_state(program).params

    def score(params, batch):
        model = bind(program.model, params)
        hidden, _ = model(batch.tokens, batch.segments, batch.positions, program.execution)
        return token_losses(hidden, model.output_head, batch.targets)

    score = jit_on(program.mesh, score)

    def losses_of_the_last(*texts, **data):
        batch = dataset_of(write_jsonl(tmp_path / f"{texts[0]}.jsonl", texts), **data).batch(1, [0])
        return jax.device_get(score(params, batch))[batch.segments > 0][-len(texts[-1]) :]

    alone = losses_of_the_last("the cat sat")
    np.testing.assert_allclose(losses_of_the_last("a dog", "the cat sat"), alone, atol=1e-5)
    np.testing.assert_allclose(losses_of_the_last("some mat", "the cat sat"), alone, atol=1e-5)
    assert np.abs(losses_of_the_last("a dog", "the cat sat", documents="joined") - alone).max() > 1e-2


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, 3, 0) for index in range(size)) == list(range(size))


def test_sorted_topics_come_out_mixed_and_in_a_new_order_each_epoch(tmp_path):
    dataset = dataset_of(write_jsonl(tmp_path / "a.jsonl", [topic * 4000 for topic in "abcde"]), seq_len=8)
    size = dataset.rows_per_epoch
    first, second = ([dataset.locate(1, epoch * size + i)[1] for i in range(size)] for epoch in range(2))
    for start in range(size - 200):
        counts = collections.Counter(5 * row // size for row in first[start : start + 200])
        assert all(18 < counts[topic] < 62 for topic in range(5))  # 40, within four standard deviations
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.1


def test_the_seed_decides_the_order_and_prefetching_does_not(text_file):
    dataset = dataset_of(text_file)
    assert batches(dataset) == batches(dataset_of(text_file)) != batches(dataset_of(text_file, changes={"seed": 1}))
    for step, batch in zip(range(5, 9), dataset.batches(range(5, 9), [1, 6]), strict=True):
        np.testing.assert_equal(tuple(batch), tuple(array[[1, 6]] for array in dataset.batch(step)))


def test_the_end_of_a_source_is_held_out_unless_there_is_a_validation_set(tmp_path, text_file, warnings):
    source = write_megatron(tmp_path / "a", [np.arange(200)])
    dataset = dataset_of(source, holdout=0.1)
    for tables, expected in [(dataset.train, range(180)), (dataset.valid, range(180, 200))]:
        rows = all_rows(tables[str(source)])
        assert {*rows.tokens[rows.segments > 0], *rows.targets[rows.segments > 0]} == set(expected)
    dataset = dataset_of(source, holdout=0.1, valid=str(text_file))
    assert (dataset.tokens, list(dataset.valid)) == (200, [str(text_file)])
    assert "in both" not in warnings.text
    dataset_of(text_file, valid=str(text_file))
    assert "in both data.train and data.valid" in warnings.text


@pytest.mark.slow
def test_validation_is_reported_for_each_source_and_overall(tmp_path, text_file):
    valid = [str(write_jsonl(tmp_path / f"{count}.jsonl", make_texts(count))) for count in (3, 9)]

    def first_row(name, sources):
        changes = {"out_dir": str(tmp_path / name), "eval.batches": 0, "train.stop_at": 1}
        jaxlm.fit(data_config(text_file, valid=tuple(sources), changes=changes))
        return read_jsonl(tmp_path / name / "metrics.jsonl")[0]

    both, alone = first_row("both", valid), first_row("alone", valid[:1])
    losses, targets = (
        [both[f"val_loss/{name}"] for name in valid],
        [len("".join(make_texts(n)).encode()) for n in (3, 9)],
    )
    assert losses[0] == pytest.approx(alone["val_loss"], abs=1e-6)
    assert both["val_loss"] == pytest.approx(np.average(losses, weights=targets), abs=1e-6)


def test_inspect_shows_a_step_as_text_or_json(tmp_path, text_file, command):
    config = data_config(write_jsonl(tmp_path / "a.jsonl", ["ab", "café"]), changes={"train.batch_size": 1})
    assert command("inspect", config)[1].splitlines() == [
        "--- row 0, segment 1: 3 tokens, 2 trained",
        "ab<eos>",
        "--- row 0, segment 2: 5 tokens, 5 trained",
        "café",
    ]
    shown = json.loads(command("inspect", data_config(text_file), "--step", 7, "--json")[1])
    assert list(shown) == ["tokens", "targets", "segments", "positions", "weights"]
    assert [shown] == batches(dataset_of(text_file), [7])
