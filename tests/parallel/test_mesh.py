from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxlm import MeshConfig
from jaxlm.errors import InputError
from jaxlm.parallel import sharding as mesh_module
from jaxlm.parallel.devices import default_precision, multiplies_in_bfloat16, peak_flops
from jaxlm.parallel.distributed import join_cluster
from jaxlm.parallel.sharding import build_mesh
from jaxlm.training.state import abstract_state
from tests.support import small_program


@pytest.mark.parametrize(
    ("given", "sizes"),
    [({}, (1, 8, 1)), ({"data": 2}, (2, 4, 1)), ({"tensor": 2}, (1, 4, 2)), ({"fsdp": 2, "tensor": 2}, (2, 2, 2))],
)
def test_unset_axes_take_what_is_left(given, sizes):
    assert tuple(build_mesh(MeshConfig(**given), jax.devices()).shape.values()) == sizes


@pytest.mark.parametrize("given", [{"data": 3}, {"fsdp": 16}, {"data": 2, "fsdp": 2}])
def test_a_mesh_must_use_every_device(given):
    with pytest.raises(InputError, match=r"number of devices \(8\)"):
        build_mesh(MeshConfig(**given), jax.devices())


@dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform = device_kind = "gpu"


@pytest.mark.parametrize(("given", "axes_across"), [({}, [0]), ({"data": 8}, [0]), ({"data": 2, "tensor": 2}, [0, 1])])
def test_slow_links_run_along_data_first(monkeypatch, given, axes_across):
    monkeypatch.setattr(mesh_module, "Mesh", lambda grid, names: grid)
    grid = build_mesh(MeshConfig(**given), [Gpu(id=n, slice_index=n % 4) for n in range(16)])
    nodes = np.vectorize(lambda device: device.slice_index)(grid)
    assert [axis for axis in range(3) if np.ptp(nodes, axis).any()] == axes_across


def test_weights_and_moments_are_sharded():
    program = small_program({"mesh.data": 2, "mesh.tensor": 2, "model.vocab_size": 260}, devices=8)
    matrices = [leaf for path, leaf in jax.tree.leaves_with_path(abstract_state(program)) if leaf.size > 64]
    assert len(matrices) == 3 * 9
    assert all(np.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size / 4 for leaf in matrices)


def test_peaks_match_whole_names():
    kinds = ("TPU v5", "TPU v5 lite", "NVIDIA L4", "NVIDIA L40S", "NVIDIA GeForce RTX 4090 Laptop GPU", "cpu")
    peaks = [peak_flops(SimpleNamespace(device_kind=kind)) for kind in kinds]
    assert peaks == [459e12, 197e12, 121e12, 362e12, None, None]


def test_bfloat16_is_the_default_from_ampere_on():
    gpus = [SimpleNamespace(platform="gpu", compute_capability=version) for version in ("7.5", "8.0", "10.0")]
    assert [multiplies_in_bfloat16(device) for device in [*gpus, jax.devices()[0]]] == [False, True, True, False]


def test_a_gpu_with_float16_tensor_cores_alone_trains_in_float16():
    gpus = [SimpleNamespace(platform="gpu", compute_capability=version) for version in ("6.0", "7.0", "7.5", "12.0")]
    chosen = [default_precision(device) for device in [*gpus, SimpleNamespace(platform="tpu"), jax.devices()[0]]]
    assert chosen == ["float32", "fp16-mixed", "fp16-mixed", "bf16-mixed", "bf16-mixed", "float32"]


def test_half_a_cluster_description_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(InputError, match="JAX_PROCESS_ID is not set"):
        join_cluster()
