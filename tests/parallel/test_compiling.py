"""The default options, against the real compilers. Compiled only."""

import jax
import jax.numpy as jnp
import pytest

from jaxlm.config import MeshConfig
from jaxlm.parallel.compiling import compile_with, deterministic_options, overlap_options
from jaxlm.parallel.sharding import build_mesh, constrain, jit_on, sharding
from jaxlm.plan.targets import named_target


def mesh_of(target):
    return build_mesh(MeshConfig(), named_target(target).devices())


def lower(mesh, function, *arrays):
    """Each array is a shape, logical axes and a dtype."""
    shapes = (jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, axes)) for shape, axes, dtype in arrays)
    return jit_on(mesh, function, out_shardings=None).lower(*shapes)


def sharded_layers(mesh):
    def layer(x, weights):
        return constrain(jnp.tanh(constrain(x @ weights[0], "batch")) @ weights[1], "batch"), None

    weights = ((8, 1024, 1024), (None, "width", None), jnp.bfloat16)
    rows = ((256 * mesh.size, 1024), ("batch", None), jnp.bfloat16)
    return lower(mesh, lambda x, *weights: jax.lax.scan(layer, x, weights)[0], rows, weights, weights)


@pytest.mark.parametrize(
    ("target", "sign"),
    [
        pytest.param("v5p-128", "DEVICE_TYPE_SPARSECORE", marks=pytest.mark.tpu_compiler),
        pytest.param("v6e-256", "DEVICE_TYPE_SPARSECORE", marks=pytest.mark.tpu_compiler),
        pytest.param("h100-8", '"is_pipelined":true', marks=pytest.mark.gpu_compiler),
    ],
)
def test_the_compiler_knows_every_option_and_overlaps_only_with_them(target, sign):
    mesh = mesh_of(target)
    lowered = sharded_layers(mesh)
    assert sign in compile_with(lowered, mesh, overlap_options(mesh, pipelines=True), {}).as_text()
    assert sign not in lowered.compile().as_text()


@pytest.mark.gpu_compiler
def test_an_embeddings_gradient_has_no_atomic_sums_when_deterministic():
    mesh = mesh_of("h100-1")
    arrays = [((64, 128), (None, None), jnp.float32), ((256,), (None,), jnp.int32), ((256, 128), (None, None), "f")]
    lowered = lower(mesh, lambda table, ids, rows: table.at[ids].add(rows), *arrays)

    def collides(step):
        return any(" scatter(" in line and "unique_indices=true" not in line for line in step.as_text().splitlines())

    assert collides(lowered.compile())
    assert not collides(compile_with(lowered, mesh, deterministic_options(mesh), {}))


@pytest.mark.parametrize(
    ("target", "variable", "name"),
    [
        ("h100-8", "XLA_FLAGS", "xla_gpu_enable_latency_hiding_scheduler"),
        ("v6e-8", "LIBTPU_INIT_ARGS", "xla_tpu_enable_sparse_core_collective_offload_all_gather"),
    ],
)
def test_the_users_own_flags_win(monkeypatch, target, variable, name):
    class Mesh:
        size, devices = 8, type("Grid", (), {"flat": [named_target(target).chip]})

    defaults = overlap_options(Mesh, pipelines=True)
    monkeypatch.setenv(variable, f"--xla_dump_to=/tmp --{name}=false")
    assert defaults.keys() - overlap_options(Mesh, pipelines=True).keys() == {name}


@pytest.mark.smoke
def test_an_unknown_option_is_left_out_unless_it_is_required(caplog):
    lowered, mesh = jax.jit(lambda x: x + 1).lower(1), build_mesh(MeshConfig(), jax.devices()[:1])
    assert compile_with(lowered, mesh, {"xla_gpu_deterministic_ops": True}, {"xla_renamed": True})(1) == 2
    assert "has no xla_renamed" in caplog.text
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_renamed"):
        compile_with(lowered, mesh, {"xla_renamed": True}, {})
