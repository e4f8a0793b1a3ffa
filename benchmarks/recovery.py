"""Seeded faults on real workers: repair from snapshots, beside plain restart from a checkpoint every 100 steps."""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "--model.layers 2 --model.width 128 --model.mlp_width 344 --model.vocab_size 257 --data.tokenizer bytes"
RUN = "--data.seq_len 128 --train.batch_size 16 --log.every 1 --checkpoint.every 100 --recovery.stall_seconds 3"
NO_VALIDATION = "--eval.every 0 --eval.at_start false --eval.at_end false --eval.prompt none"
UNPROTECTED = "--recovery.snapshot_every 0 --recovery.compare_replicas false --recovery.rollback false"


class Strike(NamedTuple):
    step: int
    delay: float  # so that it lands anywhere within a step
    rank: int
    signal: int


class Run:
    def __init__(self, folder: Path, options: argparse.Namespace, flags: str = "") -> None:
        self.folder, self.began = folder, time.monotonic()
        launch = f"launch local --processes {options.processes} --shrink_after 0 --restarts 100"
        train = f"--config tiny {MODEL} {RUN} {NO_VALIDATION} --train.steps {options.steps} --optim.name adamw"
        command = f"{launch} -- {train} --mesh.data 2 --log.to none {flags}".split()
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": "1",
            "JAX_COMPILATION_CACHE_DIR": f"{folder.parent}/compiled",
        }
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jaxlm", *command, "--out_dir", folder], env=environment, stderr=subprocess.DEVNULL
        )

    def read(self, name: str) -> list[Any]:
        file = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    def events(self, kind: str) -> list[Any]:
        return [event for event in self.read("events") if event["event"] == kind]

    def step(self) -> int:
        file = self.folder / "metrics.jsonl"
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def wait_until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            if self.process.poll() is not None:
                sys.exit(f"the run ended early:\n{(self.folder / 'logs/rank-0.log').read_text()}")
            time.sleep(0.03)

    def seconds_to_step_1(self) -> float:
        self.wait_until(self.step)
        return time.monotonic() - self.began

    def suffer(self, strike: Strike) -> dict[str, Any]:
        self.wait_until(lambda: self.step() >= strike.step)
        time.sleep(strike.delay)
        failures = len(self.events("failed"))
        pid = [event["pid"] for event in self.events("worker_started") if event["rank"] == strike.rank][-1]
        os.kill(pid, strike.signal)
        struck = time.monotonic()
        self.wait_until(lambda: len(self.events("failed")) > failures)
        reached, recoveries = self.step(), len(self.events("recovered"))
        self.wait_until(lambda: len(self.events("recovered")) > recoveries)
        resumed = self.events("recovered")[-1]["step"]
        self.wait_until(lambda: self.step() > resumed)
        return {"resumed": resumed, "steps_lost": max(reached - resumed, 0), "seconds": time.monotonic() - struck}

    def finish(self) -> "Run":
        if self.process.wait():
            sys.exit((self.folder / "logs/rank-0.log").read_text())
        return self

    def final_checksums(self) -> Any:
        step = self.events("finished")[-1]["step"]
        return json.loads((self.folder / f"checkpoints/{step}/about/manifest.json").read_text())["arrays"]


def under_fire(run: Run, strikes: list[Strike], unbroken: Run) -> dict[str, Any]:
    """A fault counts as bit-identical if every later loss, and the final state, equal the unbroken run's."""
    faults = [run.suffer(strike) for strike in strikes]
    ends_alike = run.finish().final_checksums() == unbroken.final_checksums()
    losses, expected = ([row["loss"] for row in each.read("metrics")] for each in (run, unbroken))
    lost = [fault["steps_lost"] for fault in faults]
    result = {
        "bit_identical": sum(ends_alike and losses[f["resumed"] :] == expected[f["resumed"] :] for f in faults),
        "mean_steps_lost": statistics.mean(lost),
        "most_steps_lost": max(lost),
        "goodput": run.events("finished")[-1]["goodput"],
    }
    for name, number in [("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP)]:
        seconds = [fault["seconds"] for fault, strike in zip(faults, strikes, strict=True) if strike.signal == number]
        result[f"median_seconds_from_{name}"] = statistics.median(seconds) if seconds else None
    return result


def protection_share(rows: list[Any]) -> float:
    """Of the training time after the first tenth, by the run's own timers."""
    first, last = rows[len(rows) // 10], rows[-1]
    spent = {phase: last[f"time/{phase}"] - first[f"time/{phase}"] for phase in ("protection", "step", "data", "other")}
    return float(spent["protection"] / sum(spent.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30, help="one in ten is a freeze, and the rest are kills")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--processes", type=int, default=2, help="in two replicas")
    parser.add_argument("--snapshot_every", default="none", help="by default, the trainer's own choice")
    parser.add_argument("--pairs", type=int, default=3, help="of short runs with and without protection")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the runs")
    options = parser.parse_args()
    chance, protected = random.Random(options.seed), f"--recovery.snapshot_every {options.snapshot_every}"
    moments = sorted(chance.sample(range(2, options.steps * 9 // 10), options.faults))
    signals = itertools.cycle([*[signal.SIGKILL] * 9, signal.SIGSTOP])
    strikes = [Strike(at, chance.uniform(0, 0.1), chance.randrange(options.processes), next(signals)) for at in moments]

    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(options.out or scratch, str(number)) for number in itertools.count())
        result: dict[str, Any] = {}
        unbroken = Run(next(folders), options, protected)
        result["seconds_to_step_1_with_nothing_compiled"] = unbroken.seconds_to_step_1()
        result["protection_share"] = protection_share(unbroken.finish().read("metrics"))
        for name, flags in [("snapshots", protected), ("plain_restart", UNPROTECTED)]:
            run = Run(next(folders), options, flags)
            result.setdefault("seconds_to_step_1", run.seconds_to_step_1())
            result[name] = under_fire(run, strikes, unbroken)
            print(name, result[name], file=sys.stderr)

        def rate(flags: str) -> float:
            rows = Run(next(folders), options, f"{flags} --train.stop_at 99").finish().read("metrics")
            return statistics.harmonic_mean(row["tokens_per_s"] for row in rows[10:])

        orders = itertools.cycle([(protected, UNPROTECTED), (UNPROTECTED, protected)])  # the machine's speed drifts
        pairs = [{flags: rate(flags) for flags in next(orders)} for _ in range(options.pairs)]
        result["speed_over_unprotected"] = [pair[protected] / pair[UNPROTECTED] for pair in pairs]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
