import json
import math

import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.config.fields import override
from tests.data.support import write_jsonl
from tests.support import ROOT


@pytest.mark.slow
def test_bits_per_byte_are_those_of_eval_and_of_a_hand_count(config, tmp_path, capsys):
    """The tokenizer of this run has pieces of several bytes, and characters of several pieces."""
    valid = str(write_jsonl(tmp_path / "valid.jsonl", ["the ferry", "café 日本"]))
    start = {"init_from": ROOT / "tests/fixtures/format-1/run", "model": jaxlm.ModelConfig(), "data.tokenizer": None}
    row = jaxlm.fit(override(config, start | {"data.valid": valid, "train.steps": 1}))

    assert main(["eval", config.out_dir, "--data", valid, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["tokens"] != 9 + 12
    assert row["val_bits_per_byte"] == pytest.approx(row["val_loss"] * scores["tokens"] / math.log(2) / (9 + 12))
    assert row["val_bits_per_byte"] == pytest.approx(scores["bits_per_byte"], rel=1e-5)
