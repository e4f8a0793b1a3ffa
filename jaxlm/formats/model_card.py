"""Describing an export: the commands that load it, and the model card that goes to the Hub with it.

A card may be read by anyone. So it names a file only by the last part of its path, and shows each value as code.
"""

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxlm.checkpoint.format import Checkpoint, is_checkpoint
from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import listed
from jaxlm.errors import printable
from jaxlm.formats.config_json import family_for
from jaxlm.formats.saved_model import AdaptedModel, SavedModel
from jaxlm.model.lora import is_adapter
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared
from jaxlm.storage import is_remote, read_bytes, run_of

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf", "gguf-lora": "gguf"}
_METRICS = ("loss", "val_loss", "val_perplexity", "reward", "reward_accuracy", "val_reward", "val_reward_accuracy")
_Row = tuple[str, ...]


def loading_commands(saved: SavedModel, format: str, place: str) -> dict[str, str]:
    """By tool. `place` is the export's path or its Hub id."""
    quoted = shlex.quote(place)
    if format == "hf":
        loading = f"transformers.AutoModelForCausalLM.from_pretrained({json.dumps(place, ensure_ascii=False)})"
        return {"transformers": loading, "vLLM": f"vllm serve {quoted}"}
    if format == "peft":
        base = shlex.quote(saved.sources[1].location.partition("@")[0] if hub_id(saved.sources[1]) else "BASE")
        loading = f"peft.AutoPeftModelForCausalLM.from_pretrained({json.dumps(place, ensure_ascii=False)})"
        # vLLM refuses an adapter with `modules_to_save`.
        has_whole_weights = isinstance(saved, AdaptedModel) and not all(map(is_adapter, saved.adapter))
        if is_checkpoint(saved.sources[1].location):  # which only jaxlm reads
            first = f"jaxlm export {shlex.quote(saved.sources[1].location)} BASE"
            loading = f"{first} && jaxlm export {quoted} ADAPTER --format peft --base BASE"
            return {"jaxlm": f"{loading}  # then load ADAPTER in peft{'' if has_whole_weights else ' or vLLM'}"}
        if has_whole_weights:
            return {"peft": loading, "vLLM": f"jaxlm export {quoted} MERGED && vllm serve MERGED"}
        return {"peft": loading, "vLLM": f"vllm serve {base} --enable-lora --lora-modules tuned={quoted}"}
    path = os.path.join(".", os.path.expanduser(place))  # Ollama takes a bare name for one of its own models
    if format == "gguf":
        files, lines = f"-m {quoted}", [f"FROM {path}"]
    else:
        files, lines = f"-m BASE.gguf --lora {quoted}", ["FROM ./BASE.gguf", f"ADAPTER {path}"]
    run = f"llama-cli {files}" if saved.tokenizer.chat_template else f'llama-completion {files} -p "Once upon a time"'
    modelfile = f"printf '%s\\n' {shlex.join(lines)} > Modelfile"
    return {"llama.cpp": run, "Ollama": f"{modelfile} && ollama create my-model && ollama run my-model"}


def hub_id(saved: SavedModel) -> str | None:
    """Without its revision. A model that is not on the Hub has none."""
    return None if os.path.isabs(saved.location) or is_remote(saved.location) else saved.location.partition("@")[0]


def model_card(saved: SavedModel, format: str, dtype: str, repository: str, file: str) -> str:
    """The `README.md` for `repository`. `file` is the export's name there, if it is one file."""
    record = Checkpoint(saved.location).metadata if is_checkpoint(saved.location) else None
    run = config_from_json(record["config"]) if record else None
    base_id, base = _base_of(saved, run)
    is_gguf, is_lora = format.startswith("gguf"), format in ("peft", "gguf-lora")
    header = {
        "library_name": _LIBRARIES[format],
        "pipeline_tag": "text-generation",
        "tags": ["jaxlm", *["gguf"] * is_gguf, *["lora"] * is_lora],
        "base_model": base_id,
        "base_model_relation": "adapter" if is_lora and base_id else None,
    }
    parameters = sum(math.prod(param.shape) for param in declared(Transformer(saved.config)).values())
    what = f"{_code(family_for(saved.config).model_type)} model with {parameters:,} parameters"
    origin = f" It {'applies to' if is_lora else 'comes from'} {_code(base)}." if base else ""
    commands = {"Download": shlex.join(["hf", "download", repository, file, "--local-dir", "."])} if is_gguf else {}
    commands |= loading_commands(saved, format, file if is_gguf else repository)
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items() if value), "---"]),
        f"# {_code(repository.partition('/')[2])}",
        f"{'A LoRA adapter for a' if is_lora else 'A'} {what} and a context of {saved.config.context_length:,} "
        f"tokens, exported by jaxlm in {dtype}.{origin}",
        "## Use",
        *(f"{tool}:\n\n    {' '.join(printable(command).splitlines())}" for tool, command in commands.items()),
    ]
    if record and run:
        parts += ["## Training", _table(("setting", "value"), _settings(run, record["position"]))]
        if results := list(_results(_with_validation(record.get("rows", []), saved.location))):
            parts += ["## Results", _table(("metric", "value", "step"), results)]
        if history := list(_history(record.get("history", []))):
            parts += ["## Changes during training", _table(("after step", "change", "from", "to"), history)]
    return "\n\n".join(parts) + "\n"


def _base_of(saved: SavedModel, run: Config | None) -> tuple[str | None, str | None]:
    """The Hub id of the model that this one was made from, if it has one, and a name to show for that model."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(saved, AdaptedModel):
        return hub_id(saved.base), hub_id(saved.base) or _public(saved.base.location)
    if not (run and run.init_from):
        return hub_id(saved), hub_id(saved)
    # `runs/tiny` has the form of a Hub id too, so only a model that was downloaded counts as one.
    repository, _, revision = run.init_from.partition("@")
    try:
        is_on_hub = isinstance(try_to_load_from_cache(repository, "config.json", revision=revision or None), str)
    except ValueError:
        is_on_hub = False
    return (repository, repository) if is_on_hub else (None, _public(run.init_from))


def _settings(run: Config, position: Mapping[str, int]) -> Iterator[_Row]:
    settings = {
        "steps": f"{position['step']:,}",
        "tokens": f"{position['tokens']:,}",
        "objective.name": run.objective.name,
        "data.train": list(listed(run.data.train)),
        "data.weights": run.data.weights,
        "data.stages": run.data.stages,
        "data.add_tokens": run.data.add_tokens,
        "data.seq_len": run.data.seq_len,
        "train.batch_size": run.train.batch_size,
        "train.precision": run.train.precision,
        "optim.name": run.optim.name,
        "optim.lr": run.optim.lr,
        "optim.schedule": run.optim.schedule,
        "lora.rank": run.lora.rank,
        "lora.quantize": run.lora.quantize != "none" and run.lora.quantize,
    }
    return ((_code(name), _shown(name, value)) for name, value in settings.items() if value)


def _with_validation(rows: list[dict[str, Any]], checkpoint: str) -> list[dict[str, Any]]:
    """A checkpoint is saved before it is validated, so only its run's metrics have its own scores."""
    with contextlib.suppress(FileNotFoundError, ValueError):  # it was copied elsewhere, or a line is half written
        for row in map(json.loads, read_bytes(f"{run_of(checkpoint)}/metrics.jsonl").splitlines()):
            if rows and all(row.get(name) == rows[-1].get(name) for name in ("step", "loss")):
                return [*rows, row]
    return rows


def _results(rows: list[dict[str, Any]]) -> Iterator[_Row]:
    """The latest value of each metric."""
    for name in _METRICS:
        if measured := [row for row in rows if isinstance(row.get(name), float)]:
            yield _code(name), f"{measured[-1][name]:.4f}", f"{measured[-1]['step']:,}"


def _history(events: list[dict[str, Any]]) -> Iterator[_Row]:
    for event in events:
        step = f"{event['step']:,}"
        if event["event"] == "branched":
            yield step, "branched", _code(_public(event["parent"])), ""
        for name, values in event["changes"].items():
            if name != "out_dir":
                yield step, _code(name), *(_shown(name, value) for value in values)


def _shown(name: str, value: Any) -> str:
    value = value if name == "data.add_tokens" else _public(value)  # a token such as </think> is not a path
    return _code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _public(value: Any) -> Any:
    """Keeps only the last part of each path or URL in a value, or the name of a data set on the Hub."""
    if isinstance(value, list | tuple):
        return list(map(_public, value))
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if dataset := re.match(r"hf://datasets/[^/]+/[^/]+", value):
        return dataset[0]
    path = value.partition("?")[0] if is_remote(value) else value
    return run_of(re.sub(r"^\w+://[^/]*", "", path).rstrip("/")).rpartition("/")[2] or "..."


def _code(text: str) -> str:
    """A code span that no text can end early, also in a table's cell."""
    text = printable(text).replace("\n", "\\n").replace("|", "\\|")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(header: _Row, rows: Iterable[_Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))
