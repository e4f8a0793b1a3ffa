import gc

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm import MeshConfig
from jaxlm.checkpoint import format as checkpoint_format
from jaxlm.formats import saved_model
from jaxlm.formats.saved_model import open_model
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from tests.support import ROOT, assert_trees_equal, saved_arrays


def test_a_float32_checkpoint_is_never_whole_in_memory_when_it_is_wanted_in_bfloat16(monkeypatch):
    model, held = open_model(str(ROOT / "tests/fixtures/format-1/run")), []
    checksums = checkpoint_format.checksums

    def float32_elements():
        return sum(array.size for array in jax.live_arrays() if array.dtype == jnp.float32)

    def noting_memory(tree):
        held.append(float32_elements() - before)
        return checksums(tree)

    monkeypatch.setattr(checkpoint_format, "checksums", noting_memory)
    monkeypatch.setattr(saved_model, "_ELEMENTS_AT_ONCE", 2000)
    gc.collect()  # or the arrays of earlier tests may be freed during the load
    before = float32_elements()
    loaded = model.load(abstract_params(model.transformer(), build_mesh(MeshConfig(), jax.devices()[:1]), jnp.bfloat16))
    assert 0 < max(held) <= 320 * 8  # the embedding table, of 3,752 parameters in all
    stored = saved_arrays(model.location)
    assert_trees_equal(loaded, {name: np.asarray(array).astype(jnp.bfloat16) for name, array in stored.items()})
