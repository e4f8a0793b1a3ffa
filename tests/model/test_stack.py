"""A scan over layers that differ must not hold a second copy of the matrices, unless it trains them."""

import jax
import numpy as np
import pytest

from jaxlm.inference.scoring import Scorer
from jaxlm.training.autofit import compile_step
from jaxlm.training.estimates import shard_bytes
from jaxlm.training.state import abstract_frozen, abstract_state
from tests.support import assert_trees_close, differentiator, random_batch, random_state, small_program

ALTERNATING = {"model.window": 8, "model.attention_pattern": ("local", "global"), "train.scan_layers": True}
LARGE = ALTERNATING | {"model.layers": 32, "model.experts": 64, "model.expert_width": 64}
LORA = {"init_from": "base", "lora.rank": 2, "train.remat": "full"}


def test_scoring_copies_no_matrices():
    program = small_program(LARGE)
    params, scorer = abstract_state(program).params, Scorer(program.model, program.execution, program.mesh, 8, 32)
    compiled = scorer._score_rows.lower(params, random_batch(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes(params) / 2


@pytest.mark.slow
def test_lora_with_remat_copies_no_frozen_matrices():
    program = small_program(LARGE | LORA)
    assert compile_step(program).memory_analysis().temp_size_in_bytes < shard_bytes(abstract_frozen(program)) / 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_matrices_read_in_place_give_the_unrolled_gradients():
    pattern = {"model.layers": 5, "model.attention_pattern": ("local", "global", "local", "global", "local")}
    changes = ALTERNATING | LORA | pattern | {"lora.dropout": 0.1, "lora.also_train": ("norms",)}
    unrolled = small_program(changes | {"train.scan_layers": False})
    random = np.random.default_rng(1)
    frozen = jax.tree.map(lambda like: random.normal(0, 0.1, like.shape).astype(like.dtype), abstract_frozen(unrolled))
    arguments = (random_state(unrolled).params, frozen, random_batch(0))
    scanned = small_program(changes | {"mesh.data": 2, "mesh.fsdp": 2}, 4)
    assert_trees_close(differentiator(scanned)(*arguments), differentiator(unrolled)(*arguments), 1e-5)
