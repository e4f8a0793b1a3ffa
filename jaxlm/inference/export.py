"""Any MODEL as a Hugging Face folder, on one CPU."""

from pathlib import Path

import jax
import jax.numpy as jnp

from jaxlm.config import MeshConfig
from jaxlm.huggingface.writing import new_folder, write_description, write_weights
from jaxlm.inference.saved import SavedModel
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, abstract_params
from jaxlm.parallel.mesh import build_mesh


def export_model(saved: SavedModel, out: Path, dtype: str, overwrite: bool) -> None:
    with new_folder(out, overwrite) as draft:
        write_description(draft, saved.config, saved.tokenizer, dtype)
        write_weights(draft, saved.config, load_on_host(saved, dtype))


def load_on_host(saved: SavedModel, dtype: str) -> Params:
    mesh = build_mesh(MeshConfig(), jax.local_devices(backend="cpu")[:1])
    return saved.load(abstract_params(Transformer(saved.config), mesh, jnp.dtype(dtype)))
