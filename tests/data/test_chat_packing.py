"""Whole conversations in rows: each once an epoch, and every one that is cut or left out accounted for."""

import sys
from collections import Counter

import numpy as np
import pytest

from jaxlm.data.rows import pack
from jaxlm.errors import InputError, StorageError
from tests.data.chats import stored, turns, write_rows
from tests.data.support import data_config, dataset_of, make_texts, write_jsonl

PLAIN = {"chat_template": "plain", "seq_len": 128}
FRAME = len("User:\n\n\nAssistant:\n")


def pairs(count):
    return [{"prompt": str(number), "completion": "y" * (1 + number * 7 % 40)} for number in range(count)]


def rows_of(dataset, indices):
    return (table[row] for table, row in (dataset.locate(1, index) for index in indices))


def conversations_in(rows):
    """The ids and the weights of each segment, which must have positions from 0."""
    for tokens, targets, segments, positions, weights in rows:
        assert not any(array[segments == 0].any() for array in (tokens, targets, positions, weights))
        for inside in (segments == segment for segment in range(1, segments.max() + 1)):
            assert positions[inside].tolist() == list(range(inside.sum()))
            assert tokens[inside][1:].tolist() == targets[inside][:-1].tolist()
            yield (tokens[inside][0], *targets[inside]), tuple(weights[inside])


def by_hand(row):
    prompt, answer = f"User:\n{row['prompt']}\n\nAssistant:\n".encode(), row["completion"].encode()
    return (*prompt, *answer, 256, 10), (*[0] * (len(prompt) - 1), *[1] * (len(answer) + 1), 0)


@pytest.mark.parametrize(
    ("count", "mean", "spread", "capacity", "fullness"),
    [(400, 205, 0.3, 1024, 0.98), (200_000, 200, 0.8, 1024, 0.999), (3000, 3, 1, 5, 0.9), (1, 8, 0, 8, 1)],
)
def test_packing_uses_each_item_once_and_fills_the_rows(count, mean, spread, capacity, fullness):
    sizes = np.random.default_rng(0).lognormal(np.log(mean), spread, count).round().clip(1, capacity).astype(int)
    items, bounds = pack(sizes, capacity)
    filled = np.add.reduceat(sizes[items], bounds[:-1])
    assert np.array_equal(np.sort(items), np.arange(count))
    assert (filled.max() <= capacity, filled.mean() / capacity >= fullness) == (True, True), filled.mean()


@pytest.mark.parametrize("documents", ["isolated", "joined"])
def test_an_epoch_has_each_conversation_once_and_the_next_a_new_order(tmp_path, small_parts, documents):
    rows = pairs(100)
    dataset = dataset_of(write_rows(tmp_path / "a.jsonl", rows), documents=documents, holdout=0.05, **PLAIN)
    size, (valid,) = dataset.rows_per_epoch, dataset.valid.values()
    epochs = [list(conversations_in(rows_of(dataset, range(first, first + size)))) for first in (0, size)]
    assert Counter(epochs[0]) == Counter(epochs[1]) == Counter(map(by_hand, rows[:95]))
    assert epochs[0] != epochs[1]
    assert Counter(conversations_in(valid)) == Counter(map(by_hand, rows[95:]))


@pytest.mark.parametrize(("count", "holdout", "held_out"), [(1, 0.5, 0), (2, 0.01, 1), (2, 0.99, 1), (9, 0, 0)])
def test_at_least_one_conversation_is_held_out_but_never_all(tmp_path, count, holdout, held_out):
    dataset = dataset_of(write_rows(tmp_path / "a.jsonl", pairs(count)), holdout=holdout, **PLAIN)
    assert sum(len(list(conversations_in(table))) for table in dataset.valid.values()) == held_out


def test_long_conversations_and_those_without_targets_are_counted_and_located(tmp_path, command):
    """With its end token, the first fills a row of 40 exactly."""
    sizes = [(10, 30 - FRAME), (10, 31 - FRAME), (41 - FRAME, 1)]
    rows = [{"prompt": "x" * prompt, "completion": "y" * answer} for prompt, answer in sizes]
    source = write_rows(tmp_path / "a.jsonl", [*rows, {"messages": turns("x")}, {"prompt": "x", "completion": ""}])

    def prepared(too_long):
        config = data_config(source, chat_template="plain", seq_len=40, too_long=too_long)
        _, output, messages = command("prepare", config)
        warnings = "".join(line for line in messages.splitlines(keepends=True) if line.startswith("warning"))
        assert "no assistant tokens" in warnings
        assert command("prepare", config, "--check") == (0, "No bad rows.\n", warnings)
        table, _, *kinds = output.replace(f"{source}:", "").split("\n\n")
        summaries = (kind.strip().partition(", such as\n") for kind in kinds)
        lines = {what: sorted(int(row.split(":")[0]) for row in rows.splitlines()) for what, _, rows in summaries}
        return table.splitlines()[1].split()[1:4], lines, messages

    figures, lines, messages = prepared("truncate")
    assert figures == ["2", "82", "24"]
    assert lines == {
        "1 conversation was truncated": [2],
        "2 conversations have no assistant tokens to train on": [3, 4],
        "1 empty row was skipped": [5],
    }
    assert f"1 conversation was truncated, such as {source}:2" in messages
    figures, lines, _ = prepared("drop")
    assert figures == ["1", "41", "12"]
    assert lines == {
        "2 conversations were dropped as too long": [2, 3],
        "1 conversation has no assistant tokens to train on": [4],
        "1 empty row was skipped": [5],
    }
    refusal = r"(?s)has no tokens to train on.*4 conversations have no assistant tokens.*a\.jsonl:1: .*data\.seq_len"
    with pytest.raises(InputError, match=refusal):
        dataset_of(source, chat_template="plain", seq_len=8)
    assert command("prepare", data_config(source, chat_template="plain", seq_len=8), "--check")[0] == 2
    # Without the tokenizer that the run would train, lengths are not known.
    code, _, messages = command(
        "prepare", data_config(source, chat_template="plain", seq_len=8, tokenizer=None), "--check"
    )
    assert (code, "1 conversation has no assistant tokens" in messages) == (0, True)


def test_chat_and_text_mix_by_their_share_of_tokens(tmp_path):
    chat, text = write_rows(tmp_path / "a.jsonl", pairs(50)), write_jsonl(tmp_path / "b.jsonl", make_texts())
    dataset = dataset_of(chat, text, weights=(3, 1), **PLAIN)
    tokens = Counter()
    for row in rows_of(dataset, range(200)):
        tokens[bytes(row.tokens[:5].clip(0, 255).tolist()) == b"User:"] += (row.segments > 0).sum()
    assert tokens[True] / tokens.total() == pytest.approx(0.75, abs=0.01)
    assert (dataset.chat_tokens, dataset_of(text).chat_tokens) == ({256: "<|endoftext|>"}, {})


def test_the_fingerprint_and_the_checksums_cover_the_mask(tmp_path, cache):
    source, row = tmp_path / "a.jsonl", {"messages": turns("a", "b", "c", "d")}
    every, last = (dataset_of(write_rows(source, [row | {"only_last": x}]), **PLAIN) for x in (False, True))
    assert stored(every)[0][0] == stored(last)[0][0]
    assert every.fingerprint != last.fingerprint
    for file in cache.glob("*/*.bin"):
        file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    with pytest.raises(StorageError, match="damaged"):
        last.batch(1)


def test_shards_and_a_trained_tokenizer_work_on_conversations(tmp_path, small_parts, command):
    source = write_rows(tmp_path / "a.jsonl", [*pairs(30), *[{"prompt": "x" * 900, "completion": "é"}] * 4, *pairs(30)])
    options = {"tokenizer": None, "chat_template": "plain", "seq_len": 70, "changes": {"model.vocab_size": 280}}
    outputs = [command("prepare", data_config(source, **options), "--shard", f"{shard}/2")[1] for shard in (0, 1)]
    assert ("others are not yet" in outputs[0], "4 conversations have no assistant" in outputs[1]) == (True, True)
    assert stored(dataset_of(source, **options)) == stored(dataset_of(source, cache_dir=tmp_path / "other", **options))


def test_inspect_highlights_what_trains(tmp_path, command, monkeypatch):
    config = data_config(write_rows(tmp_path / "a.jsonl", [{"messages": turns("a", "é", "c", "日本")}]), **PLAIN)
    text = "User:\na\n\nAssistant:\n{0}é<|endoftext|>{1}\nUser:\nc\n\nAssistant:\n{0}日本<|endoftext|>{1}\n"
    assert f"10 trained\n{text.format('⟦', '⟧')}" in command("inspect", config)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert text.format("\x1b[1;32m", "\x1b[0m") in command("inspect", config)[1]
