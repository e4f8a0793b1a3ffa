"""Devices that the real TPU and GPU compilers accept, though they are not here."""

from jax.experimental import topologies

from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.parallel.mesh import build_mesh
from jaxlm.training.program import Program
from jaxlm.training.step import lower_step

H100_BYTES = 84_942_979_072
V5E_BYTES = 16 * 2**30

# An H100 SXM, as XLA's GpuTargetConfigProto.
_H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3" driver_version: "13.0.0" runtime_version: "13.0.0"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {H100_BYTES} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


def h100s(count):
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices


def v5e_8():
    return topologies.get_topology_desc("v5e:2x4", "tpu", chips_per_host_bounds=(2, 2, 1), num_slices=1).devices


def compile_step(name, flags, devices, preset=None):
    """The real training step of a shipped config. `preset` stands in for the architecture of its `init_from`."""
    config = override(load_config(name, flags.split()), {"model.preset": preset})
    program = Program(override(config, {"model": config.model.resolved()}), build_mesh(config.mesh, devices))
    assert program.precision == "bf16-mixed"
    return lower_step(program).compile()
