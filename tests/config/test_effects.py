"""Fields that the tests of their own areas leave at one value."""

import numpy as np
import pytest

from jaxlm import LoraConfig, ModelConfig
from jaxlm.inference.scoring import Score
from jaxlm.model.lora import model_to_train
from jaxlm.training.validation import Validation
from tests.data.support import dataset_of
from tests.formats.support import logits_of, write_model
from tests.support import small_program


def test_the_norm_s_epsilon_and_the_rope_ramp_change_the_logits(tmp_path):
    def logits(**changes):
        write_model(tmp_path, layers=1, rope_scaling="llama3", rope_factor=4.0, rope_original_length=128, **changes)
        return logits_of(tmp_path, np.arange(32)[None])

    usual = logits()
    for changes in ({"norm_eps": 0.1}, {"rope_slow_turns": 3.0}, {"rope_fast_turns": 16.0}):
        assert np.abs(logits(**changes) - usual).max() > 0.01, changes


@pytest.mark.parametrize(("alpha", "scale"), [(None, 2), (1, 0.25)])
def test_lora_alpha_scales_the_adapters(alpha, scale):
    model = model_to_train(ModelConfig(vocab_size=8).resolved(), LoraConfig(rank=4, alpha=alpha))
    assert model.blocks.attention.q.adapter.scale == model.blocks.mlp.down.adapter.scale == scale


@pytest.mark.parametrize("batches", [0, 1, 2])
def test_eval_batches_is_how_many_are_scored(text_file, batches):
    corpus, scored = dataset_of(text_file, holdout=0.2), []
    validation = Validation(small_program({"eval.batches": batches}), corpus, 6)
    validation.scorer = lambda params, table, rows: scored.extend(rows) or [Score(1, 1)]
    validation({})
    assert len(set(scored)) == (8 * batches or len(corpus.valid[str(text_file)]))
