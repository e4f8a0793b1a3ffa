"""The Gated DeltaNet layer, with large random weights."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.config import MeshConfig, ModelConfig
from jaxlm.kernels.attention import CACHE_AXES
from jaxlm.model.delta_net import DeltaCache, GatedDeltaNet
from jaxlm.model.weights import abstract_params, bind, declared, initial_params
from jaxlm.parallel.sharding import build_mesh, jit_on, sharding
from jaxlm.plan.hlo import collectives
from tests.accelerators import h100s

CONFIG = ModelConfig(width=16, layers=2, norm_eps=1e-3, init_scale=1.0)
LAYER = GatedDeltaNet(CONFIG, 2, 6, key_dim=8, value_dim=5, conv_size=4)
_rng = np.random.default_rng(0)
PARAMS = {name: _rng.normal(0, 0.5, param.shape).astype(np.float32) for name, param in declared(LAYER).items()}
PARAMS["a_log"] += np.linspace(-5, 2, 6, dtype=np.float32)  # from long memories to none
X, D_OUT = _rng.normal(size=(2, 2, 75, 16)).astype(np.float32)
POSITIONS = np.tile(np.arange(75), (2, 1))


def mesh_of(fsdp=1, tensor=1):
    return build_mesh(MeshConfig(fsdp=fsdp, tensor=tensor), jax.devices()[: fsdp * tensor])


def differentiate(params, x, positions):
    out, backward = jax.vjp(lambda params, x: bind(LAYER, params)(x, positions), params, x)
    return out, *backward(D_OUT)


@functools.cache
def on_one_device():
    return jit_on(mesh_of(), differentiate)


def assert_close(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.abs(np.asarray(x) - np.asarray(y)).max() <= tolerance * np.abs(y).max()


def alone(document):
    """The layer's output for [tokens, width] at the start of a row."""
    x = np.zeros_like(X)
    x[0, : len(document)] = document
    return np.asarray(on_one_device()(PARAMS, x, POSITIONS)[0])[0, : len(document)]


def as_transformers(params):
    def joined(pattern):
        return np.concatenate([params[pattern.format(name)] for name in "qkv"], axis=1).T

    return {
        "in_proj_qkv.weight": joined("{}.kernel"),
        "conv1d.weight": joined("{}_conv")[:, None],
        **{f"in_proj_{name}.weight": params[f"{name}.kernel"].T for name in "zab"},
        "out_proj.weight": params["o.kernel"].T,
        "A_log": params["a_log"],
        "dt_bias": params["dt_bias"],
        "norm.weight": params["norm_scale"],
    }


@pytest.mark.reference
def test_the_output_and_gradients_equal_those_of_transformers():
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    sizes = {"hidden_size": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 5}
    theirs = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**heads, **sizes, rms_norm_eps=1e-3), 0)
    theirs.load_state_dict({name: torch.tensor(x) for name, x in as_transformers(PARAMS).items()})
    x = torch.tensor(X, requires_grad=True)
    expected = theirs(x)
    expected.backward(torch.tensor(D_OUT))

    out, d_params, d_x = jax.device_get(on_one_device()(PARAMS, X, POSITIONS))
    np.testing.assert_allclose(out, expected.detach().numpy(), rtol=0, atol=1e-4)
    gradients = {name: param.grad.numpy() for name, param in theirs.named_parameters()}
    assert_close((as_transformers(d_params), d_x), (gradients, x.grad.numpy()), 1e-4)


def test_packed_documents_equal_the_same_documents_alone():
    bounds = [[0, 1, 3, 30, 75], [0, 63, 64, 75]]
    positions = np.array([np.concatenate([np.arange(size) for size in np.diff(row)]) for row in bounds])
    packed = on_one_device()(PARAMS, X, positions)[0]
    for row, starts in enumerate(bounds):
        for start, end in itertools.pairwise(starts):
            assert_close(packed[row, start:end], alone(X[row, start:end]))


def test_left_padded_prompts_in_pieces_and_then_single_tokens_equal_the_full_pass():
    def feed(arrays, x, positions):
        cache = DeltaCache(*arrays)
        return bind(LAYER, PARAMS)(x, positions, cache), (cache.tail, cache.state)

    mesh, starts, pieces = mesh_of(tensor=2), np.array([[2], [19]]), []
    layout = sharding(mesh, (2, 2, 1, 1), CACHE_AXES)
    feed = jit_on(mesh, feed, out_shardings=(sharding(mesh), layout))
    arrays = tuple(jnp.zeros(like.shape, like.dtype, device=layout) for like in LAYER.cache_shapes(2, np.float32))
    for start, end in itertools.pairwise([0, 10, 20, 30, *range(31, 37)]):
        out, arrays = feed(arrays, X[:, start:end], POSITIONS[:, start:end] - starts)
        pieces.append(np.asarray(out))
    for row, (start,) in enumerate(starts):
        assert_close(np.concatenate(pieces, axis=1)[row, start:], alone(X[row, start:36]))


def test_a_tensor_parallel_mesh_equals_one_device_and_moves_no_heads():
    mesh = mesh_of(tensor=2)
    layout = {name: like.sharding for name, like in abstract_params(LAYER, mesh, np.float32).items()}
    assert [name for name, each in layout.items() if each.is_fully_replicated] == ["norm_scale"]
    arguments = jax.device_put(PARAMS, layout), X, POSITIONS % 40
    with jax.set_mesh(mesh):
        step = jax.jit(differentiate).lower(*arguments).compile()
    assert set(collectives(step.as_text())) == {"all-reduce"}
    assert_close(step(*arguments), on_one_device()(PARAMS, *arguments[1:]))


def test_a_new_layer_remembers_beyond_its_convolution():
    params = jax.device_get(jax.jit(lambda: initial_params(LAYER, jax.random.key(0)))())
    changed = X.copy()
    changed[:, :10] *= -1
    before, after = (np.asarray(on_one_device()(params, x, POSITIONS)[0])[:, 30:40] for x in (X, changed))
    assert np.abs(after - before).max() > 0.05 * np.abs(before).max()


@pytest.mark.gpu_compiler
@pytest.mark.full_size
def test_a_layer_of_qwen3_5_9b_needs_little_memory_on_an_h100():
    layer = GatedDeltaNet(
        ModelConfig(width=4096, layers=32, norm_eps=1e-6, init_scale=1.0), 16, 32, 128, 128, conv_size=4
    )
    mesh, length = build_mesh(MeshConfig(), h100s(1)), 8192
    x = jax.ShapeDtypeStruct((1, length, 4096), jnp.bfloat16, sharding=sharding(mesh))
    positions = jax.ShapeDtypeStruct((1, length), jnp.int32, sharding=sharding(mesh))

    def loss(params, x, positions):
        return jnp.square(bind(layer, params)(x, positions)).sum()

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        step = jax.jit(jax.grad(loss, (0, 1))).lower(abstract_params(layer, mesh, jnp.bfloat16), x, positions).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2**30
