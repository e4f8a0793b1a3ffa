"""The grouped matmul's back ends. A TPU's and a Hopper GPU's run in interpreters, and are compiled or lowered."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import MeshConfig
from jaxlm._compat import jax_is_at_least
from jaxlm.errors import InputError
from jaxlm.kernels.grouped_matmul import BACKENDS, Backend, Workload, candidates, choose_backend, grouped_matmul
from jaxlm.parallel.sharding import build_mesh
from tests.accelerators import h100s

# Empty groups in each place, one group with every row, and rows that are left over.
SIZES = [(0, 3, 0, 290, 0), (0, 0, 300, 0, 0), (128, 0, 1, 100, 71), (0, 0, 0, 0, 0)]


def results(name):
    def forward_and_backward(x, kernels, d_out, sizes):
        out, backward = jax.vjp(lambda x, kernels: grouped_matmul(x, kernels, sizes, BACKENDS[name]), x, kernels)
        return out, *backward(d_out)

    return jax.jit(forward_and_backward)


def assert_right(name, cases, rows=300, inputs=24, outputs=40, dtype=np.float32):
    random, run = np.random.default_rng(0), results(name)
    shapes = ((rows, inputs), (5, inputs, outputs), (rows, outputs))
    x, kernels, d_out = (random.integers(-1, 2, shape).astype(np.float32) for shape in shapes)  # so nothing rounds
    for sizes in cases:
        expected = [np.zeros_like(each) for each in (d_out, x, kernels)]
        for group, end in enumerate(np.cumsum(sizes)):
            own = slice(end - sizes[group], end)
            expected[0][own], expected[1][own] = x[own] @ kernels[group], d_out[own] @ kernels[group].T
            expected[2][group] = x[own].T @ d_out[own]
        actual = run(*(each.astype(dtype) for each in (x, kernels, d_out)), np.int32(sizes))
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(np.float32(got), wanted)


@pytest.mark.parametrize("name", ["tiles", "tile-loop"])
def test_padded_tiles(name):
    assert_right(name, SIZES)
    assert_right(name, [(0, 1, 0, 0, 1), (0, 0, 2, 0, 0), (1, 0, 0, 0, 0)], rows=2)  # as in generation


@pytest.mark.slow
def test_megablox_in_the_interpreter():
    from jax.experimental.pallas import tpu

    with tpu.force_tpu_interpret_mode(tpu.InterpretParams(uninitialized_memory="nan")):
        assert_right("megablox", SIZES, inputs=128, outputs=192, dtype=jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not jax_is_at_least(0, 12, 1), reason="older interpreters lack what the kernels use")
def test_hopper_in_the_interpreter():
    from jax.experimental.pallas import mosaic_gpu

    with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams()):
        assert_right("hopper", SIZES[:1], inputs=64, outputs=128, dtype=jnp.bfloat16)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("rows", "groups", "inputs", "outputs"),
    [(4096, 8, 2048, 768), pytest.param(4, 32, 2880, 2880, marks=pytest.mark.full_size, id="gpt-oss decoding")],
)
def test_the_hopper_kernels_compile_and_spill_nothing(rows, groups, inputs, outputs, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    device = h100s(1)[0]
    assert candidates(Workload(inputs, outputs, jnp.bfloat16), device) == ("hopper", "tiles")
    whole = jax.NamedSharding(build_mesh(MeshConfig(), [device]), jax.P())
    shapes = ((rows, inputs), (groups, inputs, outputs), (rows, outputs))
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=whole) for shape in shapes]
    program = results("hopper").lower(*arrays, jax.ShapeDtypeStruct((groups,), jnp.int32, sharding=whole)).compile()
    assert len(re.findall(r'custom_call_target="mosaic_gpu', program.as_text())) == 3
    reports = [file.read_text() for file in tmp_path.glob("*.ptxas")]
    assert reports
    for report in reports:
        assert " 0 bytes spill stores, 0 bytes spill loads" in report
        assert not re.search("Performance Loss|serialized", report), report


@pytest.mark.parametrize(
    ("platform", "capability", "hidden", "dtype", "names"),
    [
        ("tpu", None, 100, jnp.bfloat16, ("megablox", "tiles")),
        ("tpu", None, 128, jnp.float16, ("tiles",)),
        ("gpu", "8.0", 128, jnp.bfloat16, ("tiles",)),
        ("gpu", "9.0", 100, jnp.bfloat16, ("tiles",)),
        ("gpu", "9.0", 128, jnp.float32, ("tiles",)),
        ("cpu", None, 128, jnp.float32, ("tile-loop", "tiles")),
    ],
)
def test_a_back_end_is_tried_only_where_it_can_run(platform, capability, hidden, dtype, names):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert candidates(Workload(256, hidden, dtype), device) == names


def test_a_back_end_that_leaves_rows_unwritten_or_cannot_run_fails_its_check(monkeypatch, caplog):
    def unwritten(x, kernels, sizes, transpose):
        out = BACKENDS["tiles"].product(x, kernels, sizes, transpose=transpose)
        return out.at[-1].set(jnp.nan) if transpose else out

    monkeypatch.setitem(BACKENDS, "faulty", Backend(unwritten, BACKENDS["tiles"].kernel_gradient))
    workload, device = Workload(8, 16, jnp.float32), jax.devices()[0]
    assert choose_backend(["faulty", "tiles"], workload, device) == "tiles"
    assert "the faulty grouped matmul failed its start-up check: its dx is off by nan%" in caplog.text
    with pytest.raises(InputError, match="the megablox grouped matmul failed its start-up check"):
        choose_backend(["megablox"], workload, device)
