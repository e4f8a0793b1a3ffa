"""The attention kernels through the real compilers. Compiled only: nothing here runs."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from jaxlm.config.sections import MeshConfig
from jaxlm.kernels.attention import AttentionSpec, attend
from jaxlm.kernels.attention_cudnn import cudnn_attention
from jaxlm.kernels.attention_pallas import hopper_attention, splash_attention
from jaxlm.model.remat import REMAT_POLICIES
from jaxlm.parallel.sharding import build_mesh
from tests.accelerators import h100s


def compile_gradient(kernel, devices, shape, window=0, dtype=jnp.bfloat16):
    """Of packed rows, as a layer under `train.remat=attention` takes it. Several `devices` split each row."""
    rows, length, heads, kv_heads, head_dim = shape
    mesh = build_mesh(MeshConfig(context=len(devices)), devices)
    whole = jax.NamedSharding(mesh, jax.P())
    qkv = [
        jax.ShapeDtypeStruct((rows, length, n, head_dim), dtype, sharding=whole) for n in (heads, kv_heads, kv_heads)
    ]
    segments = jax.ShapeDtypeStruct((rows, length), jnp.int32, sharding=whole)

    def loss(qkv, segments):
        return jnp.square(attend(kernel, *qkv, segments, AttentionSpec(window))).sum()

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        gradient = jax.value_and_grad(jax.checkpoint(loss, policy=REMAT_POLICIES["attention"]))
        return jax.jit(gradient).lower(qkv, segments).compile()


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "shape",
    [
        (4, 2048, 32, 4, 64),
        (1, 8192, 32, 8, 128),
        # With a head to a program, the loop over heads is gone, and registers are given out differently.
        *(pytest.param((1, 1000, 6, 6, size), marks=pytest.mark.full_size) for size in (64, 128)),
    ],
    ids=str,
)
def test_the_hopper_kernels_spill_nothing_and_keep_their_products_asynchronous(shape, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    program = compile_gradient(hopper_attention, h100s(1), shape).as_text()
    assert len(re.findall(r'custom_call_target="mosaic_gpu', program)) == 3
    reports = {re.match(r"attention_([a-z]+)", file.name)[1]: file.read_text() for file in tmp_path.glob("*.ptxas")}
    assert set(reports) == {"forward", "dq", "dkv"}
    for report in reports.values():
        assert "for 'sm_90a'" in report
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
        assert not re.search("Performance Loss|serialized|wait is injected|ignored", report), report


@pytest.mark.gpu_compiler
def test_packed_rows_cost_one_cudnn_kernel_each_way_and_no_conditional():
    step = compile_gradient(cudnn_attention, h100s(1), (2, 4096, 8, 2, 64), window=256)
    program = step.as_text()
    calls = [line for line in program.splitlines() if 'custom_call_target="__cudnn$fmha' in line]
    assert sorted("Backward" in line for line in calls) == [False, True]
    assert all(re.search(r"sliding_window_length\W+256\b", line) and '"CAUSAL"' in line for line in calls)
    assert not re.search(r" (conditional|while)\(", program)
    mask_bytes = 2 * 2 * 4096**2  # one for all heads, with no gradient
    assert mask_bytes < step.memory_analysis().temp_size_in_bytes < 1.5 * mask_bytes


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("kernel", "window", "target", "calls"),
    [
        (cudnn_attention, 256, r"__cudnn\$fmha", 2 * 2),
        pytest.param(hopper_attention, 0, "mosaic_gpu", 2 * 3, marks=pytest.mark.exhaustive),
    ],
)
def test_context_parallelism_runs_each_kernel_once_for_each_half_of_the_queries(kernel, window, target, calls):
    program = compile_gradient(kernel, h100s(4), (1, 8192, 8, 2, 128), window).as_text()
    assert len(re.findall(f'custom_call_target="{target}', program)) == calls


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("topology", "length", "head_dim", "dtype", "block"),
    [
        ("v6e:2x2", 8192, 128, jnp.float32, 1024),
        ("v5p:2x2x1", 8192, 128, jnp.bfloat16, 512),
        ("v5e:2x2", 700, 64, jnp.bfloat16, 384),
    ],
)
def test_splash_blocks_suit_the_generation_and_fit(topology, length, head_dim, dtype, block):
    device = topologies.get_topology_desc(topology, "tpu").devices[0]
    program = compile_gradient(splash_attention, [device], (1, length, 4, 2, head_dim), dtype=dtype).as_text()
    assert set(re.findall(r'block_q\\*": (\d+)', program)) == {str(block)}
