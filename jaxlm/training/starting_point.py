"""What a run starts from: new weights, a base model, or the checkpoint that it resumes.

JAX is imported only if there is a model to open, since commands that look at the data need it for nothing else.
"""

import logging
from typing import TYPE_CHECKING, NamedTuple

from jaxlm.config.fields import override
from jaxlm.config.model import or_extend
from jaxlm.config.sections import Config
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.storage import full_path

if TYPE_CHECKING:
    from jaxlm.formats.saved_model import CheckpointModel, SavedModel

log = logging.getLogger(__name__)


class Start(NamedTuple):
    config: Config  # with its model resolved
    base: "SavedModel | None"
    tokenizer: Tokenizer | None  # the base's, unless the config names another


def starting_point(config: Config, resumed: "CheckpointModel | None" = None) -> Start:
    """The base is the checkpoint that the run resumes or, failing that, `init_from`. LoRA always needs the latter."""
    base: SavedModel | None = resumed
    if config.init_from and (config.lora.rank or not resumed):
        from jaxlm.formats.saved_model import open_base

        # A run stands for its newest checkpoint, but an adapter belongs to the one that it started on.
        started_on = resumed.checkpoint.metadata.get("base", "") if resumed else ""
        name = started_on if started_on.startswith(f"{full_path(config.init_from)}/") else config.init_from
        base = open_base(name, config.data.version)
        if config.data.tokenizer:
            log.warning(f"data.tokenizer replaces the tokenizer of {config.init_from}; their ids must mean the same")
    model = config.model.over(base.config) if base and config.init_from else config.model.resolved()
    context, seq_len = model.context_length or config.data.seq_len, config.data.seq_len
    if seq_len > context:
        raise InputError(
            f"data.seq_len ({seq_len:,}) exceeds the model's context of {context:,} tokens; lower it{or_extend(model)}"
        )
    config = override(config, {"model": model, "model.context_length": context})
    if config.lora.rank:  # spelt out, so that a checkpoint does not depend on the defaults
        config = override(config, {"lora": config.lora.resolved(model)})
    return Start(config, base, (resumed or base).tokenizer if base and not config.data.tokenizer else None)
