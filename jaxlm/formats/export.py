"""Any MODEL as a Hugging Face folder, or an adapter as a PEFT one, on one CPU."""

from pathlib import Path

import jax
import jax.numpy as jnp

from jaxlm.config import MeshConfig
from jaxlm.errors import InputError, refuse
from jaxlm.formats.hf_config import write_config
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.saved_model import AdaptedModel, SavedModel
from jaxlm.formats.writing import new_folder, write_description, write_tokenizer, write_weights
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, abstract_params
from jaxlm.parallel.sharding import build_mesh


def export_model(saved: SavedModel, out: Path, dtype: str, overwrite: bool) -> None:
    with new_folder(out, overwrite) as draft:
        write_description(draft, saved.config, saved.tokenizer, dtype)
        write_weights(draft, saved.config, load_on_host(saved, dtype))


def export_adapter(saved: SavedModel, out: Path, dtype: str, overwrite: bool) -> None:
    if not isinstance(saved, AdaptedModel):
        raise InputError(f"{saved.name} has no LoRA adapter; export it with --format hf")
    refuse(
        f"an adapter cannot carry model.{name}={value}, which its base lacks; merge it with --format hf"
        for name, value in vars(saved.config).items()
        if value != getattr(saved.base.config, name) and name != "context_length"
    )
    with new_folder(out, overwrite) as draft:
        adapter = {name: values.astype(jnp.dtype(dtype)) for name, values in saved.adapter.items()}
        write_adapter(draft, saved.config, adapter, saved.scale, saved.dropout, saved.base.location)
        write_tokenizer(draft, write_config(saved.config), saved.tokenizer)


def load_on_host(saved: SavedModel, dtype: str) -> Params:
    mesh = build_mesh(MeshConfig(), jax.local_devices(backend="cpu")[:1])
    return saved.load(abstract_params(Transformer(saved.config), mesh, jnp.dtype(dtype)))
