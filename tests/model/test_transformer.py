import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import ModelConfig
from jaxlm.config.loading import load_config
from jaxlm.data.rows import Batch
from jaxlm.inference.scoring import Scorer
from jaxlm.model.flops import flops_per_token
from jaxlm.model.layers import ACTIVATIONS, activate
from jaxlm.model.rope import rotation
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters
from jaxlm.training.state import initial_state
from jaxlm.training.step import lower_step
from tests.support import small_program


@pytest.mark.parametrize(("name", "count"), [("tiny", 7_096_576), ("llama_1b", 1_100_048_384)])
def test_parameter_counts(name, count):
    config = load_config(name).model.resolved()
    assert count_parameters(Transformer(config)) == count
    tied = Transformer(dataclasses.replace(config, tie_embeddings=True))
    assert count_parameters(tied) == count - config.vocab_size * config.width


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_function_keeps_only_its_inputs_for_the_backward_pass(name):
    hidden = [jax.ShapeDtypeStruct((2, 8, 16), jnp.bfloat16)] * (2 if name.endswith("glu") else 1)
    saved = jax.eval_shape(lambda hidden: jax.vjp(lambda x: activate(ACTIVATIONS[name], x), hidden)[1], hidden)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(saved)] == [(x.shape, x.dtype) for x in hidden]


def test_initialisation_is_litgpts():
    params = jax.device_get(initial_state(small_program({"model.width": 256, "model.layers": 4})).params)
    for name, values in params.items():
        if name.endswith("scale"):
            assert (values == 1).all()
        else:
            into_the_residual = name.endswith((".o.kernel", ".down.kernel"))
            assert values.std() == pytest.approx(1 / 64 if into_the_residual else math.sqrt(2 / 1280), rel=0.02), name
    gate, up = params["blocks.mlp.gate.kernel"], params["blocks.mlp.up.kernel"]
    for a, b in [(gate, up), (gate[0], gate[1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03


def test_late_positions_rotate_as_accurately_as_early_ones_in_bfloat16():
    x = np.random.default_rng(0).standard_normal((1, 8192, 1, 64)).astype(jnp.bfloat16)
    rotated = np.asarray(rotation(ModelConfig().resolved(), np.arange(8192)[None])(x), np.float64)[0, :, 0]
    pairs = x[0, :, 0, :32].astype(np.float64) + 1j * x[0, :, 0, 32:].astype(np.float64)
    exact = pairs * np.exp(1j * np.arange(8192)[:, None] / 10_000 ** (np.arange(32) / 32))
    error = np.abs(rotated[:, :32] + 1j * rotated[:, 32:] - exact)
    assert error[-256:].mean() < 1.1 * error[:256].mean() < 0.005


def test_packed_documents_do_not_see_each_other():
    program = small_program()
    random = np.random.default_rng(0)
    document, neighbour, other = random.integers(0, 256, 12), random.integers(0, 256, 20), random.integers(0, 256, 20)

    def row(*parts, one_stream=False):
        """Only `document`'s targets count."""
        tokens = np.concatenate(parts).astype(np.int32)
        segments = np.concatenate(
            [np.full(len(part), 1 if one_stream else n, np.int32) for n, part in enumerate(parts, 1)]
        )
        positions = np.concatenate([np.arange(len(part), dtype=np.int32) for part in parts])
        weights = np.concatenate([np.full(len(part), part is document, np.float32) for part in parts])
        return Batch(tokens, tokens, segments, positions, weights)

    rows = [row(document, other), row(neighbour, document), row(other, document), row(other, document, one_stream=True)]
    scorer = Scorer(program.model, program.execution, program.mesh, 4, 32)
    first, second, beside_another, joined = (
        score.nats for score in scorer(initial_state(program).params, rows, range(4))
    )
    assert second == beside_another == pytest.approx(first, rel=1e-6)
    assert joined != pytest.approx(first, rel=1e-4)


def test_a_scanned_program_does_not_grow_with_depth():
    shallow, deep = (lower_step(small_program({"model.layers": n, "train.scan_layers": True})) for n in (2, 40))
    assert len(deep.as_text().splitlines()) == len(shallow.as_text().splitlines())


@pytest.mark.parametrize(("window", "pairs"), [(0, 1 + 2 + 3 + 4), (2, 1 + 2 + 2 + 2), (9, 10)])
def test_flops_match_a_hand_count(window, pairs):
    model = small_program({"model.window": window}).model
    # Per layer: q and o, k and v, and the MLP. Then the head. A multiply-add is 2, and backward doubles forward.
    products = 3 * 2 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 257 * 32)
    per_pair = 3 * 2 * (2 * 2 * 4 * 8)  # layers x (scores, values) x heads x head size
    assert flops_per_token(model, 4) == (products + per_pair * pairs / 4, products + per_pair * 4)
