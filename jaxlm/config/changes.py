"""Which settings may change when a run resumes."""

from dataclasses import replace
from typing import Any

from jaxlm.config.fields import flatten
from jaxlm.config.sections import Config

# A resumed run may change where and how fast it goes, and what it reports. Data, a reference model and a teacher
# are compared by content, not by path.
_FREE_TO_CHANGE = (
    *("out_dir", "resume", "allow_changes", "mesh.", "eval.", "checkpoint.", "log.", "recovery."),
    *("data.train", "data.valid", "data.tokenizer", "data.chat_template", "data.cache_dir", "data.reader_version"),
    *("train.stop_at", "train.max_time", "train.micro_batch_size", "train.remat", "train.scan_layers"),
    *("train.attention", "train.deterministic", "train.offload"),
    *("model.context_length", "objective.reference", "objective.teacher"),
)
# Weights mean nothing in another model, on another base, or to another tokenizer; nor moments to another optimizer.
NEVER_TO_CHANGE = ("model.", "lora.", "base", "tokenizer", "optim.name")
AFFECT_BATCHES = (
    *("seed", "init_from", "data.", "train.batch_size", "model.vocab_size"),
    *("objective.samples", "objective.max_tokens"),
)


def differences(saved: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each changed setting that would give other weights: any not in `_FREE_TO_CHANGE`."""
    old, new = (flatten(replace(each, objective=each.objective.resolved(each.data.seq_len))) for each in (saved, now))
    if new["model.vocab_size"] is None or now.init_from:  # it follows the tokenizer or the base, which are compared
        del new["model.vocab_size"]
    if now.lora.rank:  # its base, too, counts by content
        del new["init_from"]
    return {
        name: (old[name], new[name]) for name in new if old[name] != new[name] and not name.startswith(_FREE_TO_CHANGE)
    }
