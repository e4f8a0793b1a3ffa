"""A folder that stock `transformers` loads."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxlm.config import ModelConfig
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.data.tokenizer_files import GENERATION_FILE, PLAIN_CLASS, SETTINGS_FILE, SPEC_FILE
from jaxlm.errors import InputError, StorageError
from jaxlm.formats.hf_config import Json, write_config
from jaxlm.formats.safetensors_files import INDEX_FILE, SINGLE_FILE
from jaxlm.formats.tensors import groups
from jaxlm.model.weights import Params

SHARD_BYTES = 2 * 10**9
_EXPORTED = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


@contextlib.contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """A draft to fill, which becomes `path` when it is whole, and is removed otherwise."""
    path = path.expanduser().resolve()
    if path.is_file():
        raise InputError(f"{path} is a file; choose another folder")
    if path.exists() and (entries := sorted(entry.name for entry in path.iterdir())):
        if others := [name for name in entries if not _EXPORTED.fullmatch(name)]:
            raise InputError(f"{path} holds something other than an exported model, {others[0]}; choose another folder")
        if not overwrite:
            raise InputError(f"{path} already holds a model; choose another folder, or replace it with --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name[:40]}.unfinished-", dir=path.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        yield draft
        if path.exists():
            path.rename(Path(scratch, "old"))
        draft.rename(path)


def write_description(folder: Path, config: ModelConfig, tokenizer: Tokenizer, dtype: str) -> None:
    """Everything but the weights."""
    model, generation = write_config(config), _generation(tokenizer)
    ids = {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    write_json(folder / "config.json", model | ids | {"torch_dtype": dtype})
    write_tokenizer(folder, model, tokenizer)


def write_tokenizer(folder: Path, model: Json, tokenizer: Tokenizer) -> None:
    """With its stop tokens, for the model whose `config.json` is `model`."""
    write_json(folder / GENERATION_FILE, _generation(tokenizer))
    files = tokenizer.as_json.files
    settings = json.loads(files[SETTINGS_FILE])
    settings.pop("auto_map", None)
    if not str(settings.get("tokenizer_class")).startswith("Qwen2"):
        settings["tokenizer_class"] = PLAIN_CLASS
        if model["model_type"] == "qwen2":  # or version 5 rebuilds the tokenizer as Qwen's, whatever class is named
            settings["auto_map"] = {"AutoTokenizer": [None, PLAIN_CLASS]}
    settings["model_max_length"] = model["max_position_embeddings"]
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(folder / SETTINGS_FILE, settings)
    (folder / SPEC_FILE).write_bytes(files[SPEC_FILE])


def write_weights(folder: Path, config: ModelConfig, params: Params, shard_bytes: int = SHARD_BYTES) -> None:
    """Empties `params` as it goes, so that the model is never in memory twice."""
    names: list[list[str]] = []
    total = 0
    for shard in _shards(_tensors(config, params), shard_bytes):
        write_tensors(folder / str(len(names)), shard)
        names.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(names) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    places: dict[str, str] = {}
    for number, held in enumerate(names):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(names):05}.safetensors")
        places |= dict.fromkeys(held, file.name)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    try:
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise StorageError(f"cannot write the weights: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and servers run as other users


def write_json(path: Path, content: Any) -> None:
    """A path that is not UTF-8 is written with JSON's escapes."""
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", "utf-8", "backslashreplace")


def _generation(tokenizer: Tokenizer) -> Json:
    generation = {"bos_token_id": tokenizer.as_json.token_id("bos_token"), **tokenizer.as_json.generation}
    generation.pop("_from_model_config", None)  # which would let config.json overrule this file
    return generation


def _tensors(config: ModelConfig, params: Params) -> Iterator[tuple[str, np.ndarray]]:
    for group in groups(config):
        weights = [np.asarray(params.pop(name)) for name in group.weights]
        for layer, name in enumerate(group.tensors):
            yield name, group.join([weight[layer] if group.is_stacked else weight for weight in weights])


def _shards(tensors: Iterable[tuple[str, np.ndarray]], limit: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > limit:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard
