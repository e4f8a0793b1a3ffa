"""A run at one step, and moving it to another. Resuming, repairing and rolling back are all `_go_to`."""

import contextlib
import copy
import logging
import time
from collections.abc import Iterable
from typing import Any

from jaxlm.checkpoint.format import DamagedCheckpoint
from jaxlm.config.loading import config_from_json
from jaxlm.errors import Diverged
from jaxlm.model.lora import is_adapter
from jaxlm.model.weights import Params
from jaxlm.monitor.timers import Timers
from jaxlm.recovery.channel import supervisor_info
from jaxlm.recovery.guard import Guard, Setback
from jaxlm.recovery.keeper import SnapshotKeeper
from jaxlm.recovery.snapshot import Snapshot
from jaxlm.storage import FolderLost
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.estimates import shard_bytes
from jaxlm.training.identity import differences
from jaxlm.training.logbook import Logbook
from jaxlm.training.run import Run
from jaxlm.training.saved_states import Saved, step_of
from jaxlm.training.state import State, abstract_frozen, abstract_state, initial_state

log = logging.getLogger(__name__)


class Timeline:
    state: State
    guard: Guard
    step: int
    tokens: int  # Python's integers, which do not wrap

    def __init__(self, run: Run, timers: Timers, logbook: Logbook) -> None:
        self._run, self._timers, self._logbook, self._config = run, timers, logbook, run.program.config
        self._abstract, self._frozen_shapes = abstract_state(run.program), abstract_frozen(run.program)
        self.frozen: Params = {}
        self._states = run.folder.states
        self.snapshots = SnapshotKeeper(
            self._config.recovery, run.program.mesh, shard_bytes(self._abstract), run.hosts, peak_bytes(run.train_step)
        )
        self.saved_step, self.saved_at = 0, time.monotonic()  # of the newest checkpoint
        self._briefing, self._corruptions = supervisor_info(), list[int]()
        self._frozen_compared_at = 0
        self.launched_at = (
            self._briefing.launched_at if self._briefing else time.time() - sum(timers.seconds().values())
        )

    @property
    def weights(self) -> Params:
        return self.frozen | self.state.params

    @property
    def is_suspect(self) -> bool:
        return bool(self.guard.abnormal_since)

    @property
    def skipped_steps(self) -> int:
        """By the step itself, for a gradient that was not finite, and on purpose."""
        return int(self.state.counters["skipped_steps"]) + self.guard.skipped_up_to(self.step)

    def resume(self) -> None:
        """Goes to the newest state that the folder holds, or to step 0."""
        folder, fault = self._run.folder, self._briefing and self._briefing.fault
        began, compiling = time.time(), self._timers.seconds()["compile"]
        saved = self._go_to(folder.states.newest_first(), is_setback=bool(fault))
        folder.records.add_event(
            "resumed" if self.step else "started", step=self.step, attention=self._run.program.kernel
        )
        if saved:
            log.info(f"Resuming from {saved.path}")
        if fault:
            seconds = {"start": began - fault.restarted_at - compiling, "compile": compiling}
            self._tell("recovered", fault.cause, saved, fault.step, fault.seconds | seconds, began)

    def roll_back(self, setback: Setback) -> None:
        """Goes back to before the harm, or raises `Diverged` if that has been tried too often."""
        try:
            self.compare_replicas()  # a bad byte can look like a bad batch
        except Setback as mismatch:
            setback = mismatch.with_traceback(None)
        began, reached, skipped, is_probing = time.time(), self.step, self.guard.skipped, self.guard.is_probing
        self.guard.allow_rollback(setback, [last for _, last in skipped] if setback.last else self._corruptions)
        if not setback.last:
            self._corruptions.append(reached)
            self.frozen = {}  # the bad bit may be there
        del self.state  # so that the devices never hold two
        saved = self._go_to(self._states.before(setback.first, self.snapshots.held.values()), is_setback=True)
        batches = [max(setback.first, self.step + 1), setback.last] if setback.last else None
        self.guard.skipped, self.guard.is_probing = ([*skipped, batches], True) if batches else (skipped, is_probing)
        log.warning(f"{setback}; going back to step {self.step:,}")
        self._tell("rolled_back", str(setback), saved, reached, {}, began, from_step=reached, skipped=batches)

    def give_up(self, error: Diverged) -> None:
        """Leaves the folder so that the next start begins from the last good state."""
        folder, good = self._run.folder, min(self.guard.last_good_step + 1, self.step)
        self._states.checkpoints.rewind(int(good))
        self.snapshots.rewind(int(good))
        self.rescue()
        folder.records.add_event("diverged", step=self.step, cause=str(error))

    def take_snapshot(self) -> None:
        self.snapshots.take(self.step, self.state._asdict(), self._facts(), self.guard.last_good_step)

    def compare_replicas(self) -> None:
        self.snapshots.compare(self.state._asdict(), self.step)
        if self.frozen:  # a bad bit there taints every replica's state alike, from the moment that it flips
            self.snapshots.compare(self.frozen, self._frozen_compared_at + 1)
            self._frozen_compared_at = self.step

    def save(self) -> None:
        # A rollback may yet go back to before this step, and `give_up` to before a slow rise.
        doubt_from = self.step if self.is_suspect or self.guard.is_high else 0
        if self.guard.rising_from and not (self.guard.suspect_from or self.guard.is_probing):
            doubt_from = self.guard.rising_from
        self._states.save(self.step, self.state._asdict(), self._facts(), self._run.corpus.tokenizer.files, doubt_from)
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def rescue(self, patience: float | None = None) -> bool:
        with contextlib.suppress(FolderLost):  # and then there is nowhere to write
            return self.snapshots.rescue(self._states.snapshots, patience)
        return True

    def _facts(self) -> dict[str, Any]:
        """All that is not an array, and must come back with the arrays."""
        return self._run.metadata | {
            "position": {"step": self.step, "tokens": self.tokens},
            "guard": {name: copy.deepcopy(value) for name, value in vars(self.guard).items() if name != "config"},
            "rows": self._logbook.latest_rows(),
            "seconds": self._timers.seconds(),
            "time": time.time(),
        }

    def _go_to(self, candidates: Iterable[Saved], is_setback: bool) -> Saved | None:
        """To the first candidate that is sound. Nothing in the folder changes until that has been loaded."""
        run, saved = self._run, self._load(candidates)
        facts = saved.metadata if saved else {}
        self.step, self.tokens = (step_of(saved), facts["position"]["tokens"]) if saved else (0, 0)
        self.guard = Guard(self._config.recovery, **copy.deepcopy(facts.get("guard", {})))
        if saved and self._has_changed_since(saved):
            self.guard.forget_losses()  # another kind of loss is normal now

        run.folder.describe(self._config, run.fingerprints)
        for path, cause in self._states.rewind(self.step).items():
            log.warning(f"{cause}; it is set aside")
            run.folder.records.add_event("damaged", path=path, cause=cause)
        self.snapshots.rewind(self.step)
        self._frozen_compared_at = self.step
        self.saved_step = self._states.newest_checkpoint_step() if isinstance(saved, Snapshot) else self.step
        if is_setback:
            self._timers.go_back(facts.get("seconds", {}), time.time() - max(facts.get("time", 0), self.launched_at))
        else:
            self._timers.add(facts.get("seconds", {}))
        self._logbook.rewind(self.step, facts.get("rows", []) if saved and self._states.owns(saved) else [])
        return saved

    def _has_changed_since(self, saved: Saved) -> bool:
        changes = differences(config_from_json(saved.metadata["config"]), self._config)
        return bool(changes) or saved.metadata["data"] != self._run.fingerprints

    def _load(self, candidates: Iterable[Saved]) -> Saved | None:
        for saved in candidates:
            try:
                self.state = State(**saved.load(**self._abstract._asdict()))
            except DamagedCheckpoint as error:
                self._states.pass_over(saved, error)
                continue
            if self._frozen_shapes and not self.frozen:
                self._load_base()
            return saved
        self._states.refuse_to_start_over()
        self.state = initial_state(self._run.program, self._load_base())
        return None

    def _load_base(self) -> Params:
        """Sets the frozen weights, and returns the first values of those that train."""
        self.frozen, base = {}, self._run.base
        wanted = self._abstract.params | self._frozen_shapes
        given = base.load({name: like for name, like in wanted.items() if not is_adapter(name)}) if base else {}
        self.frozen = {name: given.pop(name) for name in self._frozen_shapes}
        return given

    def _tell(
        self,
        event: str,
        cause: str,
        saved: Saved | None,
        reached: int,
        seconds: dict[str, float],
        began: float,
        **more: Any,
    ) -> None:
        self._run.folder.records.add_event(
            event,
            cause=cause,
            source="snapshot" if isinstance(saved, Snapshot) else "checkpoint" if saved else "start",
            step=self.step,
            steps_lost=max(reached - self.step, 0),
            seconds=seconds | {"restore": time.time() - began},
            **more,
        )
