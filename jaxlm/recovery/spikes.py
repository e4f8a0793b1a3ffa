"""Detecting loss spikes and divergence, and remembering which batches are skipped.

Every verdict follows from the sequence of losses alone, and the detector's state is saved in each checkpoint. So a
run that is interrupted at any moment still skips the very same batches.
"""

import copy
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxlm.config import RecoveryConfig
from jaxlm.errors import Diverged

log = logging.getLogger(__name__)

_REMEDY = "lower optim.lr or fix the data, and resume with --allow_changes; or give --recovery.rollback false"

_WINDOW = 32  # losses that say what is normal
_FEWEST = 16  # before which only a non-finite step is abnormal
_NOISES = 4  # a spike stands this many times the usual step-to-step change above all but one of them
_PATIENCE = 5  # abnormal steps in a row that make a rollback
# These three are multiples of `recovery.spike`.
_RISE = 1  # above the lowest ceiling, a loss has risen
_BLOW_UP = 3  # above it for a whole window, the run has diverged
_RISE_FROM_FIRST = 4  # above the first loss, which may be that of an easy batch, a loss has risen
_MOST_IDLE = 50  # steps in a row without an update
_MEMORY = 1000  # steps for which a rollback counts against the limit


class Rollback(NamedTuple):
    """The steps from `first` on are not to be trusted. If their data is to blame, `last` is the last such batch."""

    cause: str
    first: int
    last: int | None = None

    @property
    def is_corruption(self) -> bool:
        return self.last is None


class SpikeDetector:
    """Checkpoints hold its public attributes by name, so none may be renamed. A new one starts at its value here."""

    def __init__(
        self, config: RecoveryConfig, vocab_size: int = 1, steps: int = 0, stages: Collection[int] = ()
    ) -> None:
        """`stages` are the steps at which the data mixture changes, and with it what loss is normal."""
        self._stages = stages
        self._config, self._uniform_loss, self._steps = config, math.log(vocab_size), steps
        self._corruptions: list[int] = []  # the steps at which replicas have differed, in this process's life
        self._reset()

    def _reset(self) -> None:
        self.idle = 0  # steps in a row without an update
        self.skipped: list[list[int]] = []  # [first, last] for each rollback
        self.is_probing = False  # whether the last of those may still grow
        self.forget_losses()

    def forget_losses(self) -> None:
        self.recent: list[float] = []  # the latest normal losses
        self.suspect_from = 0  # where the present run of abnormal steps began; 0 if there is none
        self.suspects: list[float] = []  # their finite losses
        self.first_loss: float | None = None
        self.lowest_ceiling: float | None = None  # see `_ceiling`, which follows a slow rise
        self.rising_from = 0  # where the present slow rise began; 0 if there is none
        self.is_high = False  # the latest normal loss, which may prove to be the start of one

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({name: value for name, value in vars(self).items() if not name.startswith("_")})

    def load_state_dict(self, saved: Mapping[str, Any], keeps_skipped: bool = False) -> None:
        """A rollback `keeps_skipped`, since the older state does not know of the latest bad batches."""
        kept = {"skipped": self.skipped, "is_probing": self.is_probing} if keeps_skipped else {}
        self._reset()
        vars(self).update(copy.deepcopy(saved), **kept)

    def observe(self, step: int, loss: float, updated: bool, overflowed: bool = False) -> Rollback | None:
        """Judges a trained step, and raises `Diverged` if no rollback would help.

        A gradient that only `overflowed` its loss scale is no sign of divergence.
        """
        self._count_idle(step, not updated)
        if step in self._stages and len(self.suspects) < 2:  # unless a spike is under way
            self.forget_losses()
        if not self._config.rollback:
            self.rising_from, self.is_high = 0, False  # a checkpoint may hold them, and nothing else would end them
            return None
        if (updated or overflowed) and self._is_normal(loss, is_wary=len(self.suspects) > 1):
            # A spike that ends by itself was noise, and shows how high noise goes.
            self.recent, self.suspect_from, self.suspects = [*self.recent, *self.suspects, loss][-_WINDOW:], 0, []
            self._follow_trend(step)
        elif rollback := self._add_suspect(step, loss, updated):
            return rollback
        if self.rising_from and step in (self._steps, self.rising_from + _WINDOW - 1):
            log.warning(f"{self._describe_rise(step)}; optim.lr may be too high")
        return None

    def count(self, rollback: Rollback, step: int) -> None:
        """Raises `Diverged` if there have been too many rollbacks of this kind lately."""
        earlier = self._corruptions if rollback.is_corruption else [last for _, last in self.skipped]
        if sum(at > rollback.first - _MEMORY for at in earlier) >= self._config.max_rollbacks:
            remedy = "replace the faulty host" if rollback.is_corruption else _REMEDY
            raise Diverged(f"{rollback.cause}, after {self._config.max_rollbacks} rollbacks; {remedy}")
        if rollback.is_corruption:
            self._corruptions.append(step)

    def skip(self, rollback: Rollback, restored_step: int) -> list[int] | None:
        """Rules out the batches that are to blame, if any are. Returns the first and the last."""
        if rollback.last is None:
            return None
        batches = [max(rollback.first, restored_step + 1), rollback.last]
        self.skipped, self.is_probing = [*self.skipped, batches], True
        return batches

    def may_skip(self, step: int) -> bool:
        """If so, `skips` needs every earlier step to have been observed."""
        return bool(self.skipped) and step <= self.skipped[-1][1] + 1

    def skips(self, step: int, batch_loss: Callable[[], float]) -> bool:
        """Whether this step's batch is left out. Bad data can go on, so a range grows while its loss is abnormal."""
        if step in self._stages and self.may_skip(step):
            self.forget_losses()
        if self.is_probing and step == self.skipped[-1][1] + 1:
            self.is_probing = self._config.rollback and not self._is_normal(batch_loss(), is_wary=True)
            self.skipped[-1][1] += self.is_probing
        if is_skipped := any(first <= step <= last for first, last in self.skipped):
            self.suspect_from, self.suspects = 0, []
            self._count_idle(step, True)
        return is_skipped

    def skipped_up_to(self, step: int) -> int:
        return sum(max(min(last, step) - first + 1, 0) for first, last in self.skipped)

    @property
    def abnormal_since(self) -> int:
        """The first of the steps that have looked abnormal, or 0."""
        return self.rising_from or self.suspect_from or (self.skipped[-1][0] if self.is_probing else 0)

    @property
    def last_good_step(self) -> float:
        """The latest that a rollback could return to. A batch can do harm that shows only in the next one's loss."""
        return self.suspect_from - 2 if self.suspect_from else math.inf

    def in_doubt_from(self, step: int) -> int:
        """The run may yet need a checkpoint from before this step. 0 if the state at `step` is in no doubt."""
        if self.rising_from and not (self.suspect_from or self.is_probing):
            return self.rising_from
        return step if self.abnormal_since or self.is_high else 0

    def _add_suspect(self, step: int, loss: float, updated: bool) -> Rollback | None:
        self.suspect_from = self.suspect_from or step
        self.suspects += [loss] * math.isfinite(loss)
        if step - self.suspect_from + 1 < _PATIENCE:
            return None
        usual = f" from about {statistics.median(self.recent):.2f}" if self.recent else ""
        sign = f"the loss went{usual} to {loss:.2f}" if updated else "the gradient was not finite"
        # A replay that is not deterministic can spike before it reaches a range, which then means nothing.
        self.skipped = [batches for batches in self.skipped if batches[1] < step]
        first = max(self.suspect_from - 1, self.skipped[-1][1] + 1 if self.skipped else 1)
        return Rollback(f"{sign} in steps {self.suspect_from:,} to {step:,}", first, step)

    def _is_normal(self, loss: float, is_wary: bool) -> bool:
        if not math.isfinite(loss) or len(self.recent) < _FEWEST:
            return math.isfinite(loss)
        # Repetitive junk is learnt in a few steps, and its loss then falls far below that of real text.
        too_low = is_wary and loss < min(self.recent) - self._margin()
        return loss <= self._ceiling() and not too_low

    def _margin(self) -> float:
        # From differences, which a falling loss hardly widens.
        noise = statistics.median(abs(after - before) for before, after in itertools.pairwise(self.recent))
        return max(self._config.spike, _NOISES * noise)

    def _ceiling(self) -> float:
        """The highest loss that is not a spike."""
        return sorted(self.recent)[-2] + self._margin()

    def _follow_trend(self, step: int) -> None:
        """Catches a rise that is too slow to be a spike. No batch is to blame for it, so there is no rollback."""
        spike = self._config.spike
        if self.first_loss is None or self.lowest_ceiling is None:
            # One batch says little of the rest, but no healthy model stays worse than a uniform guess.
            self.first_loss, self.lowest_ceiling = self.recent[-1], max(self.recent[-1], self._uniform_loss) + spike
        if len(self.recent) >= _FEWEST:
            self.lowest_ceiling = min(self.lowest_ceiling, self._ceiling())
        high = min(self.lowest_ceiling + _RISE * spike, self.first_loss + _RISE_FROM_FIRST * spike)
        self.is_high = bool(self.recent[-1] > high)
        has_risen = min(self.recent[-_PATIENCE:]) > high
        self.rising_from = (self.rising_from or step - _PATIENCE + 1) if has_risen else 0
        if min(self.recent) > self.lowest_ceiling + _BLOW_UP * spike:
            self.suspect_from = self.rising_from
            raise Diverged(f"{self._describe_rise(step)}; {_REMEDY}")

    def _describe_rise(self, step: int) -> str:
        return f"the loss has risen to {self.recent[-1]:.2f}, and was high in steps {self.rising_from:,} to {step:,}"

    def _count_idle(self, step: int, is_idle: bool) -> None:
        self.idle = self.idle + 1 if is_idle else 0
        if self.idle >= _MOST_IDLE:
            raise Diverged(f"steps {step - self.idle + 1:,} to {step:,} were all skipped; {_REMEDY}")
