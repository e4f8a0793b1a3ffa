"""A soft cap and sinks, which a custom block gives to `attend`."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.errors import InputError
from jaxlm.extend import Block, weight
from jaxlm.kernels import selection
from jaxlm.kernels.attention import AttentionSpec, reference
from jaxlm.kernels.attention_cudnn import cudnn_attention
from jaxlm.kernels.attention_pallas import hopper_attention, splash_attention
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.training.state import Program, abstract_state
from tests.model.support import assert_cached_decoding_equals_the_full_pass
from tests.support import assert_trees_close, differentiator, random_batch, random_state, small_program


class Capped(Block):
    def __call__(self, x, rotate, attend):
        return super().__call__(x, rotate, functools.partial(attend, soft_cap=50.0, sinks=None))


class CappedWithSinks(Block):
    def __init__(self, config):
        super().__init__(config)
        self.sinks = weight(("heads", config.heads), role="bias")

    def __call__(self, x, rotate, attend):
        return super().__call__(x, rotate, functools.partial(attend, scale=2.0, soft_cap=1.0, sinks=self.sinks[...]))


CAPPED, BOTH = ({"model.block": f"{__name__}.{name}"} for name in ("Capped", "CappedWithSinks"))
KERNELS = {
    "reference": reference,
    "xla": xla_attention,
    "xla in a loop": functools.partial(xla_attention, block=8),
    "splash": functools.partial(splash_attention, interpret=True),
}
SEGMENTS = np.int32(np.arange(45) >= np.array([[11], [30]]))
BEHIND = np.arange(45)[:, None] - np.arange(45)
MASK = ((BEHIND >= 0) & (BEHIND < 20) & (SEGMENTS[:, :, None] == SEGMENTS[:, None]))[:, None]
SPEC = AttentionSpec(window=20, scale=0.3)


def inputs():
    """q, k, v and sinks, and the output's gradient."""
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.standard_normal((2, 45, heads, 64), np.float32) for heads in (4, 2, 2, 4))
    return (q, k, v, np.float32([-1, 0.5, 2, 4])), d_out


def results(function):
    arrays, d_out = inputs()
    out, backward = jax.vjp(function, *arrays)
    return out, *backward(d_out)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_matches_a_softmax_with_one_more_column(kernel):
    def plain(q, k, v, sinks):
        scores = 2 * jnp.tanh(0.3 * jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 2)
        columns = [jnp.where(MASK, scores, -jnp.inf), jnp.broadcast_to(sinks[:, None, None], (2, 4, 45, 1))]
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.concatenate(columns, -1))[..., :-1], v.repeat(2, 2))

    def ours(q, k, v, sinks):
        return KERNELS[kernel](q, k, v, SEGMENTS, SPEC._replace(soft_cap=2.0), sinks)

    assert_trees_close(*jax.jit(lambda: (results(ours), results(plain)))(), 1e-4)


@pytest.mark.reference
@pytest.mark.parametrize("kernel", ["reference", "xla in a loop", "splash"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_kernel_matches_transformers(family, kernel):
    import torch

    eager = pytest.importorskip(f"transformers.models.{family}.modeling_{family}").eager_attention_forward
    arrays, d_out = inputs()
    *qkv, sinks = tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    module = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    mask, cap = torch.tensor(np.where(MASK, 0, -1e30), dtype=torch.float32), 2.0 if family == "gemma2" else None
    out, _ = eager(module, *(x.transpose(1, 2) for x in qkv), mask, scaling=0.3, softcap=cap)
    grads = torch.autograd.grad(out, tensors, torch.tensor(d_out), materialize_grads=True)

    def ours(q, k, v, sinks):
        return KERNELS[kernel](q, k, v, SEGMENTS, SPEC._replace(soft_cap=cap), None if cap else sinks)

    assert_trees_close(jax.jit(lambda: results(ours))(), tuple(x.detach().numpy() for x in (out, *grads)), 1e-4)


def test_a_block_with_both_trains_on_a_tensor_parallel_mesh_as_with_the_reference_on_one_device(monkeypatch):
    monkeypatch.setitem(selection.KERNELS, "reference", reference)
    alone = small_program(BOTH)
    arguments = (random_state(alone).params, {}, random_batch(0))
    expected = differentiator(Program(alone.config, alone.mesh, "reference"))(*arguments)
    assert np.abs(expected[1]["blocks.sinks"]).max() > 1e-3
    how = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.remat": "attention", "train.scan_layers": True}
    sharded = small_program(BOTH | how, devices=8)
    assert abstract_state(sharded).params["blocks.sinks"].sharding.shard_shape((2, 4)) == (2, 2)
    assert_trees_close(differentiator(sharded)(*arguments), expected, 1e-5)


def test_the_kv_cache_has_both():
    program = small_program(BOTH | {"mesh.tensor": 2}, devices=2)
    assert_cached_decoding_equals_the_full_pass(program, random_state(program).params)


def test_a_gpu_run_takes_a_kernel_that_has_the_options_and_refuses_one_that_does_not(monkeypatch):
    monkeypatch.setattr(Program, "device", SimpleNamespace(platform="gpu"))
    assert "cudnn" in small_program({"model.block": "examples.custom_block.GatedBlock"}).kernels
    assert small_program(CAPPED).kernels == ("xla",)
    with pytest.raises(InputError, match=r"attention=cudnn has no soft_cap, which .* use train.attention=auto"):
        _ = small_program(CAPPED | {"train.attention": "cudnn"}).kernels
    with pytest.raises(InputError, match="attention=pallas has no soft_cap or sinks"):
        _ = small_program(BOTH | {"train.attention": "pallas"}).kernels


@pytest.mark.parametrize("kernel", [cudnn_attention, hopper_attention])
def test_a_kernel_never_ignores_them(kernel):
    *qkv, sinks = inputs()[0]
    for options in [(AttentionSpec(soft_cap=50.0),), (AttentionSpec(), sinks)]:
        with pytest.raises(NotImplementedError, match="neither a soft cap nor sinks"):
            kernel(*qkv, None, *options)


@pytest.mark.parametrize(
    ("block", "kernel", "fault"),
    [
        (CAPPED, lambda q, k, v, ids, spec: reference(q, k, v, ids, spec._replace(soft_cap=None)), "output"),
        (BOTH, lambda q, k, v, ids, spec, sinks: reference(q, k, v, ids, spec._replace(scale=None), sinks), "output"),
        (BOTH, lambda *given: reference(*given[:5]), "output"),
        (BOTH, lambda *given: reference(*given[:5], jax.lax.stop_gradient(given[5])), "dsinks"),
    ],
)
def test_the_start_up_check_covers_the_blocks_options(monkeypatch, block, kernel, fault):
    program = small_program(block | {"train.precision": "bf16-mixed"})
    monkeypatch.setitem(selection.KERNELS, "pallas", kernel)
    assert selection.choose_kernel(["xla"], program.attention_workload, program.device) == "xla"
    with pytest.raises(InputError, match=f"its {fault} is off"):
        selection.choose_kernel(["pallas"], program.attention_workload, program.device)
