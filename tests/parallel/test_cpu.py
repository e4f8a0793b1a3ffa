import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxlm.parallel.cpu import cpu_options, tracing_for_cpu


@pytest.mark.smoke
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_compiler_knows_the_options_and_picks_the_library(deterministic):
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    compiled = jax.jit(jnp.matmul).lower(x, x).compile(cpu_options(x.dtype, deterministic))
    assert ("ynn_fusion" in compiled.as_text()) == (deterministic or platform.machine() != "x86_64")


def test_the_platform_is_that_of_the_mesh_in_scope():
    assert not tracing_for_cpu()
    with jax.set_mesh(Mesh(np.array(jax.devices()), "data")):
        assert tracing_for_cpu()
