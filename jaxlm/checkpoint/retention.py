"""Which checkpoints are kept however old they are: the milestones, every `keep_every` steps, and the best."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json

log = logging.getLogger(__name__)


class Retention:
    """It follows from the rows of metrics alone, so every process agrees on it, before and after a restart.

    `budget` gives a config's length in steps. Scores compare only while `validation`, what is scored, stays the same.
    """

    def __init__(self, config: Config, budget: Callable[[Config], int], validation: Mapping[str, Any]) -> None:
        self._config, self._budget, self.validation = config, budget, validation
        self.metric, self._sign = ("val_reward", -1) if config.objective.name == "grpo" else ("val_loss", 1)
        self._milestones = self._milestones_of(config)
        self._scores: dict[int, float | None] = {}  # by step; None if it was not finite
        self._unsaved = {0}  # validated steps that are known to have no checkpoint
        self._update()

    def state_dict(self) -> dict[str, Any]:
        scores, best = list(self._scores.items()), self.best() if self._config.checkpoint.keep_best else None
        return {"milestones": sorted(self._milestones), "validation": self.validation, "scores": scores, "best": best}

    def restore(self, metadata: Mapping[str, Any], last_row: Mapping[str, Any], saved_steps: Collection[int]) -> None:
        """A state is saved before it is validated, so its own score is only in `last_row`."""
        saved, reached = metadata.get("retention", {}), metadata["position"]["step"] if metadata else 0
        is_comparable = saved.get("validation", self.validation) == self.validation
        past = list(saved.get("milestones", ()))
        if saved.get("best") is not None and not (is_comparable and self._config.checkpoint.keep_best):
            past += [*saved["best"], reached]  # a ranking ends here, and this very step may have led it
        if metadata and not saved:  # from an earlier release
            past += self._milestones_of(config_from_json(metadata["config"]))
        self._milestones = self._milestones_of(self._config) | {step for step in past if step <= reached}
        self._scores = dict(saved.get("scores", ())) if is_comparable else {}
        if is_comparable:
            self.observe(last_row)
        self._unsaved = {0, *self._scores} - set(saved_steps)
        self._update()

    def observe(self, row: Mapping[str, Any]) -> None:
        """Also without `keep_best`, which a later start may ask for."""
        if self.metric in row:
            self._scores[row["step"]] = row[self.metric]
            self._update()

    def best(self, extra: int = 0) -> list[int]:
        """The steps of the `keep_best` best checkpoints, and of `extra` more. The best comes first."""
        return [step for step in self._ranked if step not in self._unsaved][: self._config.checkpoint.keep_best + extra]

    def score(self, step: int) -> float | None:
        return self._scores[step]

    def log_best(self) -> None:
        if best := self.best():
            path = f"{self._config.out_dir.rstrip('/')}/best"
            log.info(f"{path} is step {best[0]:,}, whose {self.metric} is {self.score(best[0]):.4f}")

    def since_best(self, after: int) -> int:
        """How many validations have followed the best one. If the run changed `after` a step, none before counts."""
        start = next((step for step in self._ranked if step > after or not after), after)
        return sum(step > start for step in self._scores)

    def _update(self) -> None:
        finite = [(self._sign * score, step) for step, score in self._scores.items() if score is not None]
        self._ranked = [step for _, step in sorted(finite)]
        steps, every = {*self._milestones, *self.best()}, self._config.checkpoint.keep_every
        # A new function each time: a save that prunes in the background must not count on a best that is still unsaved.
        self.is_kept: Callable[[int], bool] = lambda step: step in steps or (every > 0 and step % every == 0)

    def _milestones_of(self, config: Config) -> set[int]:
        steps = self._budget(config)
        return {steps, config.optim.last_stable_step(steps) or steps}
