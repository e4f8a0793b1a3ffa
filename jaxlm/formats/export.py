"""`jaxlm export`: any MODEL as a folder that `transformers` loads, or its LoRA adapter as one that `peft` loads."""

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.config import MeshConfig, ModelConfig
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.data.tokenizer_files import GENERATION_FILE, PLAIN_CLASS, SETTINGS_FILE, SPEC_FILE
from jaxlm.errors import InputError, refuse
from jaxlm.formats.config_json import family_for, write_config
from jaxlm.formats.family import Family, Json
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.safetensors_files import write_json, write_weights
from jaxlm.formats.saved_model import AdaptedModel, SavedModel, open_as_stored
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, abstract_params
from jaxlm.parallel.sharding import build_mesh
from jaxlm.storage import full_path, is_remote

log = logging.getLogger(__name__)

_Name = str | os.PathLike[str]
_EXPORTED_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_BITSANDBYTES = {
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True',
    "int8": "load_in_8bit=True",
}


def export_model(
    model: _Name,
    out: _Name,
    format: str,
    dtype: str,
    overwrite: bool,
    base: _Name | None,
    changes: ModelConfig,
    quantize: str | None = None,
) -> Path:
    """See `jaxlm.export`. It changes no setting of JAX, so the caller chooses which platforms JAX starts."""
    refuse(_argument_problems(model, out, format, dtype, overwrite, base))
    saved, folder = open_as_stored(os.fspath(model), os.fspath(base) if base else None), Path(full_path(out))
    if block := saved.config.block or changes.block:  # before `apply`, which would only ask the user to allow it
        raise InputError(
            f"cannot export {model} as {format}: it uses a custom block (model.block={block}), which `transformers` "
            "does not have; use it with `jaxlm generate`, `jaxlm eval` or `jaxlm.load`"
        )
    saved.apply(changes, quantize)
    if quantize and format == "peft":
        raise InputError(
            "--quantize chooses the base that a LoRA adapter is merged into, and --format peft merges none"
        )
    if quantize not in (None, "none") and not isinstance(saved, AdaptedModel):
        raise InputError(f"--quantize chooses the base that a LoRA adapter is merged into, and {model} has no adapter")
    if any(Path(source.location).resolve() == folder.resolve() for source in saved.sources):
        raise InputError(f"{out} holds weights that this export reads; choose another folder")
    if jax.process_count() > 1:
        raise InputError(f"cannot export from a job of {jax.process_count()} processes; run `jaxlm export` after it")
    with jax.set_mesh(None):  # the caller may have set a mesh of its own
        if format == "peft":
            _export_adapter(saved, folder, dtype, overwrite)
        else:
            family = family_for(saved.config)
            with _atomic_folder(folder, overwrite) as draft:
                write_config_files(draft, family, saved.config, saved.tokenizer, dtype)
                write_weights(draft, family, saved.config, load_on_host(saved, dtype))
    return folder


def warn_unless_exportable(model: ModelConfig) -> None:
    """For the start of a run, while the architecture can still change."""
    try:
        if model.block:
            raise InputError("`transformers` does not have its custom block")
        family_for(model)
    except InputError as error:
        log.warning(f"`jaxlm export` will refuse this model: {error}")


def _export_adapter(saved: SavedModel, folder: Path, dtype: str, overwrite: bool) -> None:
    if not isinstance(saved, AdaptedModel):
        raise InputError(f"{saved.name} has no LoRA adapter; export it with --format hf")
    refuse(
        f"model.{name} is {value}, but {getattr(saved.base.config, name)} in the base model, and a PEFT adapter "
        "cannot change it; use --format hf, which merges the adapter into the base weights"
        for name, value in vars(saved.config).items()
        if value != getattr(saved.base.config, name) and name != "context_length"
    )
    family = saved.family
    with _atomic_folder(folder, overwrite) as draft:
        adapter = {name: values.astype(jnp.dtype(dtype)) for name, values in saved.adapter.items()}
        base = saved.base.location
        write_adapter(draft, family, saved.config, adapter, saved.scale, saved.dropout, base, saved.quantize)
        _write_tokenizer(draft, family, saved.config, saved.tokenizer)
    if saved.quantize in _BITSANDBYTES and not saved.base.is_4bit:
        settings = f"BitsAndBytesConfig({_BITSANDBYTES[saved.quantize]})"
        log.info(f"This adapter was trained on {saved.base.name} in {saved.quantize}; load that with {settings}")


def load_on_host(saved: SavedModel, dtype: str) -> Params:
    """All the weights on one CPU device, with any adapter merged into them."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError("export needs JAX's CPU backend; add cpu to JAX_PLATFORMS, or run `jaxlm export`") from None
    return saved.load(abstract_params(Transformer(saved.config), build_mesh(MeshConfig(), [cpu]), jnp.dtype(dtype)))


def write_config_files(folder: Path, family: Family, config: ModelConfig, tokenizer: Tokenizer, dtype: str) -> None:
    """Writes all of a Hugging Face folder but its weights."""
    generation = _generation_config(tokenizer)
    token_ids = {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    write_json(folder / "config.json", write_config(family, config) | token_ids | {"torch_dtype": dtype})
    _write_tokenizer(folder, family, config, tokenizer)


def _write_tokenizer(folder: Path, family: Family, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Writes the tokenizer, its chat templates and its stop tokens."""
    files = tokenizer.as_json.files
    settings = json.loads(files[SETTINGS_FILE])
    settings.pop("auto_map", None)
    if not str(settings.get("tokenizer_class")).startswith("Qwen2"):
        settings["tokenizer_class"] = PLAIN_CLASS
        if family.replaces_tokenizer:
            settings["auto_map"] = {"AutoTokenizer": [None, PLAIN_CLASS]}  # the one setting that it does not overrule
    settings["model_max_length"] = config.context_length
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(folder / SETTINGS_FILE, settings)
    write_json(folder / GENERATION_FILE, _generation_config(tokenizer))
    (folder / SPEC_FILE).write_bytes(files[SPEC_FILE])


def _generation_config(tokenizer: Tokenizer) -> Json:
    generation = {"bos_token_id": tokenizer.as_json.token_id("bos_token"), **tokenizer.as_json.generation}
    generation.pop("_from_model_config", None)  # it would let config.json overrule this file
    return generation


def _argument_problems(model: Any, out: Any, format: Any, dtype: Any, overwrite: Any, base: Any) -> Iterator[str]:
    for name, value in {"model": model, "out": out, "base": "" if base is None else base}.items():
        if not isinstance(value, str | os.PathLike):
            yield f"{name} must be a string or a path, not {value!r:.200}"
        elif name == "out" and is_remote(value):
            yield f"cannot export to {value}: give a local folder, and then upload it"
    if format not in ("hf", "peft"):
        yield f"format must be hf or peft, not {format!r}"
    if not isinstance(dtype, str) or dtype not in ("float32", "bfloat16"):
        yield f"dtype must be the string float32 or bfloat16, not {dtype!r}"
    if not isinstance(overwrite, bool):
        yield f"overwrite must be True or False, not {overwrite!r}"


@contextlib.contextmanager
def _atomic_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary folder to fill. It is renamed to `path` on success, and removed on failure."""
    path = path.resolve()
    if path.is_file():
        raise InputError(f"{path} is a file; choose another folder")
    if path.exists() and (entries := sorted(entry.name for entry in path.iterdir())):
        if others := [name for name in entries if not _EXPORTED_FILE.fullmatch(name)]:
            raise InputError(f"{path} holds {others[0]}, which is not part of an export; choose another folder")
        if not overwrite:
            raise InputError(
                f"{path} already holds a model; choose another folder, "
                "or replace it with --overwrite (overwrite=True in Python)"
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name[:40]}.unfinished-", dir=path.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        yield draft
        if path.exists():
            path.rename(Path(scratch, "old"))
        draft.rename(path)
