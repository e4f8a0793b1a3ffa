"""`jaxlm export`: any MODEL for `transformers` or llama.cpp, or its LoRA adapter alone for `peft` or llama.cpp."""

import contextlib
import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import MeshConfig, ModelConfig
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.data.tokenizer_files import GENERATION_FILE, PLAIN_CLASS, SENTENCEPIECE_FILE, SETTINGS_FILE, SPEC_FILE
from jaxlm.errors import InputError, refuse
from jaxlm.formats.config_json import family_for, write_config
from jaxlm.formats.family import Family, Json
from jaxlm.formats.hub import HubRepository
from jaxlm.formats.model_card import hub_id, loading_commands, model_card
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.safetensors_files import Arrays, write_json, write_weights
from jaxlm.formats.saved_model import AdaptedModel, SavedModel, open_as_stored
from jaxlm.formats.sentencepiece_model import sentencepiece_model
from jaxlm.model.lora import is_adapter
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, abstract_params
from jaxlm.parallel.sharding import build_mesh
from jaxlm.storage import full_path, is_remote, read_bytes

log = logging.getLogger(__name__)

_Name = str | os.PathLike[str]
_Write = Callable[[Path], None]
_FLOATS = ("float32", "bfloat16")
_DTYPES = {"hf": _FLOATS, "peft": _FLOATS, "gguf": (*_FLOATS, "q8_0", "q4_0"), "gguf-lora": _FLOATS}
_MERGED_FORMAT = {"peft": "hf", "gguf-lora": "gguf"}  # by each format that holds only an adapter
_EXPORTED_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.(json|model)"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
# `transformers` would prefer these, from another program's upload, to what an export says.
_ON_THE_HUB = re.compile(
    _EXPORTED_FILE.pattern
    + r"|chat_template\.jinja|additional_chat_templates/.*|(special_tokens_map|added_tokens)\.json"
)
_OR_OVERWRITE = "or replace it with --overwrite (overwrite=True in Python)"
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
    push: str | None = None,
    inexact_tokenizer: bool = False,
) -> Path:
    """See `jaxlm.export`. It changes no setting of JAX, so the caller chooses which platforms JAX starts."""
    refuse(_argument_problems(model, out, format, dtype, overwrite, base))
    if inexact_tokenizer and format != "gguf":
        raise InputError(f"--inexact_tokenizer is for --format gguf, not for {format}")
    path, is_file = Path(full_path(out)), format.startswith("gguf")
    replaces = re.compile(re.escape(path.name)) if is_file else _ON_THE_HUB
    repository = None if push is None else HubRepository(push, replaces, overwrite)
    saved = _open(os.fspath(model), os.fspath(base) if base else None, format, changes, quantize)
    if any(Path(source.location).resolve() == path.resolve() for source in saved.sources):
        raise InputError(f"{out} holds weights that this export reads; choose another folder")
    check_path = functools.partial(_check_file if is_file else _check_folder, path.resolve(), overwrite)
    check_path()
    if repository and format == "peft" and not hub_id(saved.sources[1]):
        raise InputError(
            f"a PEFT adapter names its base, and {saved.sources[1].name} is not on the Hub; "
            "push the merged model with --format hf, or export the adapter without --push, "
            "and then push that folder with --format peft --base OWNER/NAME"
        )

    writers: dict[str, Callable[[Any, str], _Write]] = {
        "hf": _hf_writer,
        "peft": _peft_writer,
        "gguf": functools.partial(_gguf_writer, inexact_tokenizer=inexact_tokenizer),
        "gguf-lora": _gguf_lora_writer,
    }
    with jax.set_mesh(None):  # the caller may have set a mesh of its own
        write = writers[format](saved, dtype)
        if repository:
            saved.check_weights()
            repository.create()
        with _atomic(path.resolve()) as draft:
            write(draft)
            check_path()  # again, since writing may have taken minutes
    if path.suffix == ".gguf" and not is_file:
        log.warning(f"{out} is a folder in the {format} format; for a GGUF file, delete it and give --format gguf")
    if repository:
        repository.upload(path, model_card(saved, format, dtype, repository.name, path.name))
    commands = loading_commands(saved, format, os.fspath(out))
    log.info("\n".join(["To load it:", *(f"  {tool + ':':14}{command}" for tool, command in commands.items())]))
    return path


def warn_unless_exportable(model: ModelConfig) -> None:
    """For the start of a run, while the architecture can still change."""
    try:
        if model.block:
            raise InputError("`transformers` does not have its custom block")
        family_for(model)
    except InputError as error:
        log.warning(f"`jaxlm export` will refuse this model: {error}")


def _open(model: str, base: str | None, format: str, changes: ModelConfig, quantize: str | None) -> SavedModel:
    saved = open_as_stored(model, base)
    if block := saved.config.block or changes.block:  # before `apply`, which would only ask the user to allow it
        reader = "llama.cpp" if format.startswith("gguf") else "`transformers`"
        raise InputError(
            f"cannot export {model} as {format}: it uses a custom block (model.block={block}), which {reader} "
            "does not have; use it with `jaxlm generate`, `jaxlm eval` or `jaxlm.load`"
        )
    saved.apply(changes, quantize)
    if format in _MERGED_FORMAT and not isinstance(saved, AdaptedModel):
        raise InputError(f"{saved.name} has no LoRA adapter; export it with --format {_MERGED_FORMAT[format]}")
    chooses = "--quantize chooses the base that a LoRA adapter is merged into"
    if quantize and format in _MERGED_FORMAT:
        raise InputError(f"{chooses}, and --format {format} merges none")
    if quantize not in (None, "none") and not isinstance(saved, AdaptedModel):
        fix = "; for a smaller file, give --dtype q8_0 or q4_0" if format == "gguf" else ""
        raise InputError(f"{chooses}, and {model} has no adapter{fix}")
    if jax.process_count() > 1:
        raise InputError(f"cannot export from a job of {jax.process_count()} processes; run `jaxlm export` after it")
    return saved


# --- The formats. Each function refuses what it can without the weights, and returns the function that writes ---


def _hf_writer(saved: SavedModel, dtype: str) -> _Write:
    family, tokenizer = family_for(saved.config), saved.tokenizer

    def write(folder: Path) -> None:
        folder.mkdir()
        write_config_files(folder, family, saved.config, tokenizer, dtype)
        write_weights(folder, family, saved.config, load_on_host(saved, dtype))

    return write


def _peft_writer(saved: AdaptedModel, dtype: str) -> _Write:
    refuse(_changes_to_base(saved, "peft"))
    family, tokenizer = saved.family, saved.tokenizer

    def write(folder: Path) -> None:
        folder.mkdir()
        adapter = {name: values.astype(jnp.dtype(dtype)) for name, values in saved.unpadded_adapter.items()}
        base = saved.base.location
        write_adapter(folder, family, saved.config, adapter, saved.scale, saved.dropout, base, saved.quantize)
        _write_tokenizer(folder, family, saved.config, tokenizer)
        if saved.quantize in _BITSANDBYTES and not saved.base.is_4bit:
            settings = f"BitsAndBytesConfig({_BITSANDBYTES[saved.quantize]})"
            log.info(f"This adapter was trained on {saved.base.name} in {saved.quantize}; load that with {settings}")

    return write


def _gguf_writer(saved: SavedModel, dtype: str, inexact_tokenizer: bool) -> _Write:
    from jaxlm.formats.gguf_files import model_writer  # every training run imports this file, and needs no `gguf`

    return model_writer(
        saved.config, saved.tokenizer, dtype, functools.partial(_read_in_turn, saved), inexact_tokenizer
    )


def _gguf_lora_writer(saved: AdaptedModel, dtype: str) -> _Write:
    from jaxlm.formats.gguf_files import adapter_writer

    merge = "--format gguf, which merges the adapter into the base weights"
    refuse(_changes_to_base(saved, "gguf-lora"))
    if whole := sorted(name for name in saved.adapter if not is_adapter(name)):
        raise InputError(
            f"{saved.name} also trained {', '.join(whole[:3])} in full, and a GGUF adapter holds only LoRA matrices; "
            f"use {merge}"
        )
    write = adapter_writer(saved.config, saved.adapter, saved.scale, dtype)
    if saved.quantize != "none":
        log.info(f"This adapter was trained on {saved.base.name} in {saved.quantize}, which llama.cpp does not have")
    with contextlib.suppress(InputError):  # the base may have no tokenizer to compare
        ours, theirs = saved.tokenizer, saved.base.tokenizer
        if ours.chat_templates != theirs.chat_templates or set(ours.stop_ids) - set(theirs.stop_ids):
            log.warning(
                f"llama.cpp takes the chat template and the stop tokens from the base, and those of {saved.base.name} "
                f"are not the ones that this adapter was trained with; to keep them, use {merge}"
            )
    return write


def _changes_to_base(saved: AdaptedModel, format: str) -> Iterator[str]:
    """Added tokens are left to the format: they come with tables that train in full."""
    for name, value in vars(saved.config).items():
        if value != getattr(saved.base.config, name) and name not in ("context_length", "vocab_size", "init_scale"):
            yield (
                f"model.{name} is {value}, but {getattr(saved.base.config, name)} in the base model, and a "
                f"{'PEFT' if format == 'peft' else 'GGUF'} adapter cannot change it; "
                f"use --format {_MERGED_FORMAT[format]}, which merges the adapter into the base weights"
            )


# --- Reading the weights ---


def load_on_host(saved: SavedModel, dtype: str) -> Params:
    """All the weights on one CPU device, with any adapter merged into them."""
    return saved.load(_abstract_on_host(saved, dtype))


def _abstract_on_host(saved: SavedModel, dtype: str) -> dict[str, Any]:
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError("export needs JAX's CPU backend; add cpu to JAX_PLATFORMS, or run `jaxlm export`") from None
    return abstract_params(Transformer(saved.config), build_mesh(MeshConfig(), [cpu]), jnp.dtype(dtype))


def _read_in_turn(saved: SavedModel, batches: list[dict[str, Any]]) -> Iterator[Arrays]:
    abstract = _abstract_on_host(saved, "float32")
    parts = [{name: abstract[name].update(dtype=dtype) for name, dtype in batch.items()} for batch in batches]
    for params in saved.load_in_turn(parts):
        yield {name: np.asarray(params.pop(name)) for name in list(params)}


# --- The small files of a folder ---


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
    for name in ("auto_map", "name_or_path", "special_tokens_map_file", "tokenizer_file"):  # of other folders
        settings.pop(name, None)
    if not str(settings.get("tokenizer_class")).startswith("Qwen2"):
        settings["tokenizer_class"] = PLAIN_CLASS
        if family.replaces_tokenizer:
            settings["auto_map"] = {"AutoTokenizer": [None, PLAIN_CLASS]}  # the one setting that it does not overrule
    settings["model_max_length"] = config.context_length
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    with contextlib.suppress(ValueError):  # it is not SentencePiece
        # llama.cpp's converter takes the scores from this file, and adds a BOS and a space unless it is told not to.
        pieces = sentencepiece_model(tokenizer)
        (folder / SENTENCEPIECE_FILE).write_bytes(pieces.SerializeToString())
        settings["add_bos_token"] = bool(len(tokenizer.encode([""])[0]))
        if not pieces.normalizer_spec.add_dummy_prefix:
            settings["add_prefix_space"] = False
    write_json(folder / SETTINGS_FILE, settings)
    write_json(folder / GENERATION_FILE, _generation_config(tokenizer))
    (folder / SPEC_FILE).write_bytes(files[SPEC_FILE])


def _generation_config(tokenizer: Tokenizer) -> Json:
    generation = {"bos_token_id": tokenizer.as_json.token_id("bos_token"), **tokenizer.as_json.generation}
    generation.pop("_from_model_config", None)  # it would let config.json overrule this file
    return generation


# --- The arguments, and the place to write to ---


def _argument_problems(model: Any, out: Any, format: Any, dtype: Any, overwrite: Any, base: Any) -> Iterator[str]:
    for name, value in {"model": model, "out": out, "base": "" if base is None else base}.items():
        if not isinstance(value, str | os.PathLike):
            yield f"{name} must be a string or a path, not {value!r:.200}"
        elif name == "out" and is_remote(value):
            yield f"cannot export to {value}: give a local folder or file, and then upload it"
        elif name == "out" and format in ("gguf", "gguf-lora") and not os.fspath(value).endswith(".gguf"):
            yield f"--format {format} writes one file, whose name must end in .gguf, not {value}"
    if format not in tuple(_DTYPES):
        yield f"format must be {_either(tuple(_DTYPES))}, not {format!r}"
    elif not isinstance(dtype, str) or dtype not in _DTYPES[format]:
        fix = f"; {dtype} needs --format gguf" if str(dtype) in set(_DTYPES["gguf"]) - set(_FLOATS) else ""
        yield f"dtype must be the string {_either(_DTYPES[format])}, not {dtype!r}{fix}"
    if not isinstance(overwrite, bool):
        yield f"overwrite must be True or False, not {overwrite!r}"


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


def _check_folder(path: Path, overwrite: bool) -> None:
    if path.is_file():
        raise InputError(f"{path} is a file; choose another folder")
    if path.exists() and (entries := sorted(entry.name for entry in path.iterdir())):
        if others := [name for name in entries if not _EXPORTED_FILE.fullmatch(name)]:
            raise InputError(f"{path} holds {others[0]}, which is not part of an export; choose another folder")
        if not overwrite:
            raise InputError(f"{path} already holds a model; choose another folder, {_OR_OVERWRITE}")


def _check_file(path: Path, overwrite: bool) -> None:
    if path.exists():
        if not (path.is_file() and read_bytes(str(path), 0, 4) in (b"GGUF", b"")):
            raise InputError(f"{path} exists, and is not a GGUF file; choose another name")
        if not overwrite:
            raise InputError(f"{path} already exists; choose another name, {_OR_OVERWRITE}")


@contextlib.contextmanager
def _atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary name for a file or a folder. That is renamed to `path` on success, and removed on failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name[:40]}.unfinished-", dir=path.parent) as scratch:
        yield Path(scratch, "new")
        if path.is_dir():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").replace(path)
