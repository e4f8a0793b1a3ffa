"""What a start changes about the run that it resumes: the events for its record, and what to refuse or warn of."""

import logging
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlm.checkpoint.format import is_checkpoint
from jaxlm.checkpoint.manager import Restored, Saved, step_of
from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.errors import InputError
from jaxlm.monitor.logger import MetricsLogger
from jaxlm.monitor.records import Row
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.run_folder import changes_since

if TYPE_CHECKING:
    from jaxlm.training.setup import Run

log = logging.getLogger(__name__)

_JUMP = 1.2  # a learning rate that changes by this factor, up or down, is announced


def check_steps_left(newest: Saved | None, config: Config, fingerprints: Mapping[str, Any], steps: int) -> None:
    """Refuses a change that no step would follow, since the record would then credit it with the old result."""
    if not newest:
        return
    step, stop_at = step_of(newest), config.train.stop_at or math.inf
    if step > steps:
        raise InputError(f"{newest.path} is at step {step:,}, past the budget of {steps:,} steps")
    if step >= min(steps, stop_at) and (changes := changes_since(newest.metadata, config, fingerprints)):
        end, fix = ("the budget", "a longer budget") if step == steps else ("train.stop_at", "a later train.stop_at")
        raise InputError(
            f"changing {', '.join(changes)} would train nothing: {newest.path} is at step {step:,}, and has reached "
            f"{end}. Give {fix}, --resume with an earlier checkpoint, another out_dir, or --resume start_over"
        )


def record_start(run: "Run", restored: Restored, logger: MetricsLogger) -> list[Row]:
    """Logs what changes as the run goes on from a state. Returns all its changes and branches so far."""
    history = list(restored.metadata.get("history", []))
    if event := _event(run, restored):
        history.append(event)
        _announce(run, restored, event)
    for event in history:
        if event["step"] == restored.step:  # the report forgets what came after a state that the run goes back to
            logger.log_event(**event)
    return history


def _event(run: "Run", restored: Restored) -> Row | None:
    """The `branched` or `changed` event of going on from a state, unless the run goes on as it was."""
    if not (saved := restored.metadata):
        return None
    config, row = run.program.config, (saved.get("rows") or [{}])[-1]
    changes = changes_since(saved, config, run.metadata["data"])
    if "data fingerprint" in changes:  # a path alone is no change
        changes["data.train"] = saved["config"]["data"]["train"], config.data.train
    event: Row = {"event": "changed", "step": restored.step, "changes": changes}
    if changes and (old := row.get("lr")) is not None:
        new = learning_rate(config.optim, row["step"], run.steps)
        event |= {"lr_jump": [old, new]} if max(old, new) > _JUMP * min(old, new) else {}
    parent = re.sub(r"/checkpoints(/set-aside)?/[\d-]+$", "", restored.path)
    if not restored.is_own and parent != run.folder:
        # By the loss, the report can tell whether the parent's folder still holds that run.
        return event | {"event": "branched", "parent": parent, "parent_loss": row.get("loss")}
    return event if changes else None


def _announce(run: "Run", restored: Restored, event: Row) -> None:
    step, earlier = restored.step, config_from_json(restored.metadata["config"])
    for name, (old, new) in event["changes"].items():
        log.info(f"From step {step + 1:,}, {name} is {new}; it was {old}")
    if jump := event.get("lr_jump"):
        stable = math.floor(earlier.optim.decay_start(run.dataset.budget(earlier)))
        path, advice = f"{event.get('parent', run.folder)}/checkpoints/{stable}", ""
        if earlier.optim.schedule == "wsd" and stable < step and is_checkpoint(path):
            advice = f". To go on from before the decay, give --resume {path}"
        log.warning(f"the learning rate jumps from {jump[0]:.3g} to {jump[1]:.3g} at step {step + 1:,}{advice}")
    known = {part.source for stage in run.dataset.past_stages(restored.metadata) for part in stage.parts}
    if not known:
        log.warning("an earlier jaxlm did not record how far this run has read each source, so rows may repeat")
    elif "seed" in event["changes"] or "data.seq_len" in event["changes"]:
        log.warning("another seed or data.seq_len shuffles the data anew, so text from this epoch may repeat")
    elif "data.train" in event["changes"]:
        for name in (name for source, name in run.dataset.names.items() if source not in known):
            log.info(f"{name} is new to this run, or has changed, so it starts its first epoch")
