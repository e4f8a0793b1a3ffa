"""What a run starts from: new weights, a base model, or the checkpoint that it resumes.

JAX is imported only if there is a model to open, since commands that look at the data need it for nothing else.
"""

import contextlib
import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxlm.config.fields import override
from jaxlm.config.loading import config_from_json
from jaxlm.config.model import ModelConfig, or_extend
from jaxlm.config.sections import Config
from jaxlm.data.new_tokens import missing_tokens, token_problems, with_tokens
from jaxlm.data.tokenizer import Tokenizer, open_tokenizer
from jaxlm.errors import InputError, refuse
from jaxlm.storage import full_path, run_of

if TYPE_CHECKING:
    from jaxlm.formats.saved_model import CheckpointModel, SavedModel

log = logging.getLogger(__name__)


class Start(NamedTuple):
    config: Config  # with its model resolved
    base: "SavedModel | None"
    tokenizer: Tokenizer | None  # the base's or else the teacher's, unless the config names another


def starting_point(config: Config, resumed: "CheckpointModel | None" = None) -> Start:
    """The base is the checkpoint that the run resumes or, failing that, `init_from`. LoRA always needs the latter."""
    refuse(token_problems(config.data.add_tokens))
    if resumed and config.data.add_tokens and (lacking := missing_tokens(resumed.tokenizer, config.data.add_tokens)):
        raise InputError(
            f"data.add_tokens: {resumed.name} lacks {shlex.join(lacking)}, and a run that resumes keeps its "
            "tokenizer; start a new run from it, with --init_from and another --out_dir"
        )
    base: SavedModel | None = resumed
    if config.init_from and (config.lora.rank or not resumed):
        original = _open(config.init_from, config, resumed, "base")
        if (base := _with_new_tokens(original, config)) is not original:
            log.info(f"Adding tokens to {config.init_from}, whose embedding table gets {base.config.vocab_size:,} rows")
        if base is not original and config.lora.rank:  # or the new rows would stay frozen
            tables = dict.fromkeys([*config.lora.also_train, "embeddings", "head"])
            config = override(config, {"lora.also_train": tuple(tables)})
        if config.data.tokenizer:
            log.warning(f"data.tokenizer replaces the tokenizer of {config.init_from}; their ids must mean the same")
    model = _model_over(base, config.model) if base and config.init_from else config.model.resolved()
    context, seq_len = model.context_length or config.data.seq_len, config.data.seq_len
    if seq_len > context:
        raise InputError(
            f"data.seq_len ({seq_len:,}) exceeds the model's context of {context:,} tokens; lower it{or_extend(model)}"
        )
    config = override(config, {"model": model, "model.context_length": context})
    config = override(config, {"objective": config.objective.resolved(seq_len)})
    if config.lora.rank:  # spelt out, so that a checkpoint does not depend on the defaults
        config = override(config, {"lora": config.lora.resolved(model)})
        config = override(config, {"lora.quantize": base.quantize_for(config.lora.quantize)}) if base else config
    inherited = None if config.data.tokenizer else resumed or base or open_reference(config)
    return Start(config, base, inherited.tokenizer if inherited else None)


def open_reference(config: Config, resumed: "CheckpointModel | None" = None) -> "SavedModel | None":
    """The model to load the reference or the teacher from. None if that is LoRA's base, or the run's random start."""
    objective, setting = config.objective, config.objective.reference_setting
    if not (name := objective.teacher or objective.reference):
        before = resumed.checkpoint.metadata["config"].get("objective", {}).get("name", "lm") if resumed else None
        if objective.has_reference and before not in (None, objective.name):
            raise InputError(
                f"the run to resume was not trained with {objective.name}, so its first weights are no reference; "
                "give it as init_from with another out_dir, or set objective.reference"
            )
        start = config.init_from if objective.has_reference and not config.lora.rank else None
        return _with_new_tokens(_open(start, config, resumed, "reference"), config) if start else None
    try:
        saved = _open(name, config, resumed, "reference")
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None
    if saved.config.block not in (None, config.model.block):
        raise InputError(f"{setting}: {name} has the custom model.block {saved.config.block}, which this run lacks")
    if config.data.seq_len > (context := saved.config.context_length or config.data.seq_len):
        raise InputError(f"data.seq_len ({config.data.seq_len:,}) exceeds the context of {name}, {context:,} tokens")
    return saved if objective.teacher else _with_new_tokens(saved, config)  # a teacher cannot teach what it never saw


def _with_new_tokens(saved: "SavedModel", config: Config) -> "SavedModel":
    """`saved` with rows for those of `data.add_tokens` that it lacks, or itself if there are none."""
    from jaxlm.formats.resized_model import ResizedModel

    data = config.data
    if not data.add_tokens:
        return saved
    old = open_tokenizer(data.tokenizer, data.version) if data.tokenizer else saved.tokenizer
    if (extended := with_tokens(old, data.add_tokens)) is old or old.vocab_size > saved.config.vocab_size:
        return saved
    if ordinary := [token for token in missing_tokens(old, data.add_tokens) if token in old.as_json.vocabulary]:
        log.warning(f"{ordinary[0]} is in the vocabulary already; as a special token, it is left out of generated text")
    first_new, trained = old.vocab_size, _added_tokens(saved)
    while first_new in trained and trained[first_new] == extended.as_json.added_tokens.get(first_new):
        first_new += 1  # `data.tokenizer` lacks this token, but an earlier run has added it and trained its rows
    return saved if data.tokenizer and first_new == extended.vocab_size else ResizedModel(saved, extended, first_new)


def _model_over(base: "SavedModel", given: ModelConfig) -> ModelConfig:
    """`ModelConfig.over`, which also takes the `vocab_size` from before tokens were added, as in the first config."""
    if given.vocab_size and given.vocab_size < base.config.vocab_size and (added := _added_tokens(base)):
        since = range(given.vocab_size, base.tokenizer.vocab_size)
        if since and all(index in added for index in since):
            given = replace(given, vocab_size=base.config.vocab_size)
    return given.over(base.config)


def _added_tokens(saved: "SavedModel") -> dict[int, str]:
    with contextlib.suppress(InputError):  # with `data.tokenizer`, the model need not have one
        return saved.tokenizer.as_json.added_tokens
    return {}


def _open(name: str, config: Config, resumed: "CheckpointModel | None", key: str) -> "SavedModel":
    """`RUN` and `RUN/best` move on to later checkpoints, but a resumed run keeps the one that it has under `key`."""
    from jaxlm.checkpoint.format import where_moved
    from jaxlm.formats.saved_model import open_base

    path, metadata = full_path(name), resumed.checkpoint.metadata if resumed else {}
    started_on = metadata.get(key, "")
    is_same_best = started_on and path == f"{run_of(started_on)}/best" and path in _models_named_in(metadata)
    if not (started_on.startswith(f"{path}/") or is_same_best):
        return open_base(name, config.data.version)
    try:
        return open_base(started_on, config.data.version)
    except InputError as error:
        setting = "init_from" if key == "base" else config.objective.reference_setting
        fix = f"restore it, give a copy of it in {setting}, or train anew with --resume start_over"
        fix += where_moved(started_on)
        raise InputError(f"this run started with {started_on}, and needs it to resume; {fix}\n{error}") from None


def _models_named_in(metadata: Mapping[str, Any]) -> set[str]:
    config = config_from_json(metadata["config"])
    return {
        full_path(name) for name in (config.init_from, config.objective.reference, config.objective.teacher) if name
    }
