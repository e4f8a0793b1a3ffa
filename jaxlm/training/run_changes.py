"""What a start changes about the run that it resumes: the events for its record, and what to refuse or warn of."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxlm.checkpoint.format import is_checkpoint
from jaxlm.checkpoint.manager import Restored, Saved, step_of
from jaxlm.config import Config, DataConfig, ObjectiveConfig, OptimConfig
from jaxlm.config.loading import config_from_json
from jaxlm.data.dataset import Dataset
from jaxlm.errors import InputError, Interrupted
from jaxlm.monitor.logger import MetricsLogger
from jaxlm.monitor.records import Row
from jaxlm.storage import run_of
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.run_folder import changes_since, how_to_start_over

if TYPE_CHECKING:
    from jaxlm.training.setup import Run

log = logging.getLogger(__name__)

_JUMP = 1.2  # a learning rate that changes by this factor, up or down, is announced


def refuse_idle_changes(newest: Saved | None, config: Config, fingerprints: Mapping[str, Any], steps: int) -> None:
    """Refuses a change that no step would follow, since the record would then credit it with another's result."""
    if not newest:
        return
    step, changes = step_of(newest), changes_since(newest.metadata, config, fingerprints)
    if step > steps:
        raise InputError(f"{newest.path} is at step {step:,}, past the budget of {steps:,} steps")
    if changes and step >= min(steps, config.train.stop_at or steps):
        end, fix = ("the budget", "a longer budget") if step == steps else ("train.stop_at", "a later train.stop_at")
        raise InputError(
            f"changing {', '.join(changes)} would train nothing: {newest.path} is at step {step:,}, and has reached "
            f"{end}. Give {fix}, or --resume with an earlier checkpoint. {how_to_start_over(config)}"
        )
    is_in_a_stage = any(first <= step + 1 for first, _ in config.data.stages)
    if "data.weights" in changes and "data.stages" not in changes and is_in_a_stage:
        raise InputError(f"at step {step + 1:,}, data.stages has replaced data.weights; change data.stages instead")
    if changes and changes.keys() <= {"data.weights", "data.stages"}:
        before = config_from_json(newest.metadata["config"]).data
        if _mixtures(before, step + 1, steps) == _mixtures(config.data, step + 1, steps):
            raise InputError(
                f"changing {', '.join(changes)} would train nothing: steps {step + 1:,} to {steps:,}, "
                "which are all that is left, would keep their weights"
            )


def _mixtures(data: DataConfig, first: int, last: int) -> dict[int, tuple[float, ...]]:
    """The weights that a range of steps gets, by the step from which they apply."""
    return {max(step, first): weights for step, weights in [(1, data.weights), *data.stages] if step <= last}


def validation_identity(dataset: Dataset, fingerprints: Mapping[str, Any]) -> dict[str, Any]:
    """What a validation scores, and how. Scores compare only while this stays the same."""
    config = dataset.config
    objective = replace(config.objective, reference=None, teacher=None)  # those count by their weights
    models = [value for name, value in sorted(fingerprints.items()) if name.startswith(("reference", "teacher"))]
    return {
        "validation data": dataset.fingerprint_of(dataset.valid),
        "validation rows": config.eval.batches * config.train.batch_size or "all",
        "scoring": [config.data.seq_len, config.data.documents, json.dumps(_set_fields(objective)), *models],
    }


def _set_fields(objective: ObjectiveConfig) -> dict[str, Any]:
    """So that a field which a later release adds is no change."""
    return {name: value for name, value in vars(objective).items() if value != getattr(ObjectiveConfig(), name)}


def record_start(run: "Run", restored: Restored, logger: MetricsLogger) -> list[Row]:
    """Logs what changes as the run goes on from a state. Returns all its changes and branches so far."""
    if run.dataset.budget(run.program.config) != run.steps:
        raise Interrupted("the run went back to before its batch size changed, and so needs another number of steps")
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
    before, now = saved.get("retention", {}).get("validation"), run.checkpoints.retention.validation
    for name in ("validation data", "validation rows") if before else ():  # they need no permission, but move val_loss
        changes |= {name: (before[name], now[name])} if before[name] != now[name] else {}
    event: Row = {"event": "changed", "step": restored.step, "changes": changes}
    if changes and row.get("lr") is not None:
        lr = learning_rate(config.optim, row["step"], run.steps)
        event |= _jumps(config_from_json(saved["config"]).optim, row["lr"], config.optim, lr)
    parent = run_of(restored.path)
    if not restored.is_own and parent != run.folder:
        # By the loss, the report can tell whether the parent's folder still holds that run.
        return event | {"event": "branched", "parent": parent, "parent_loss": row.get("loss")}
    return event if changes else None


def _jumps(before: OptimConfig, old_lr: float, now: OptimConfig, new_lr: float) -> Row:
    """The embeddings and the head follow the learning rate in proportion, so they count only if their own changed."""
    rates = {"lr": [old_lr, new_lr]}
    for name, multiplier in now.lr_multipliers.items():
        if getattr(before, name) != getattr(now, name):
            rates[name] = [old_lr * before.lr_multipliers[name], new_lr * multiplier]
    return {f"{name}_jump": pair for name, pair in rates.items() if max(pair) > _JUMP * min(pair)}


def _announce(run: "Run", restored: Restored, event: Row) -> None:
    step, earlier = restored.step, config_from_json(restored.metadata["config"])
    for name, (old, new) in event["changes"].items():
        if name not in (*run.metadata["data"], "validation data"):  # a fingerprint tells a person nothing
            old, new = (json.dumps(value, ensure_ascii=False) for value in (old, new))
            log.info(f"From step {step + 1:,}, {name} is {new}; it was {old}")
    if jump := event.get("lr_jump"):
        stable = earlier.optim.last_stable_step(run.dataset.budget(earlier))
        path, advice = f"{event.get('parent', run.folder)}/checkpoints/{stable}", ""
        if stable and stable < step and is_checkpoint(path):
            advice = f". To go on from before the decay, give --resume {path} and another --out_dir"
        log.warning(f"the learning rate jumps from {jump[0]:.3g} to {jump[1]:.3g} at step {step + 1:,}{advice}")
    for name in earlier.optim.lr_multipliers:
        if jump := event.get(f"{name}_jump"):
            log.warning(f"the rate of optim.{name} jumps from {jump[0]:.3g} to {jump[1]:.3g} at step {step + 1:,}")
    known = {part.source for stage in run.dataset.past_stages(restored.metadata) for part in stage.parts}
    if not known:
        log.warning("an earlier jaxlm did not record how far this run has read each source, so rows may repeat")
    elif "seed" in event["changes"] or "data.seq_len" in event["changes"]:
        log.warning("another seed or data.seq_len shuffles the data anew, so text from this epoch may repeat")
    elif "data.train" in event["changes"]:
        for name in (name for source, name in run.dataset.names.items() if source not in known):
            log.info(f"{name} is new to this run, or has changed, so it starts its first epoch")
        if run.program.config.train.epochs:
            log.warning("train.epochs counts the rows of all sources together, so some may get more epochs than others")
