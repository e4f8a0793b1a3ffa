"""The extra memory and time of resuming a run that has logged a million rows, over one that has logged a hundred."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

FLAGS = [
    *("--model.layers=1", "--model.width=32", "--model.heads=2", "--model.kv_heads=2", "--model.mlp_width=32"),
    *("--model.vocab_size=257", "--data.tokenizer=bytes", "--data.seq_len=32", "--train.steps=10000000"),
    *("--eval.at_start=false", "--eval.every=0", "--log.every=1", "--log.to", "tensorboard", "csv"),
]
LOST_ROWS = 50  # logged after the checkpoint, as by a run that was killed


def make_run(flags: list[str], count: int) -> None:
    """A checkpoint at step `count`, and copies of a real row for every step, in `metrics.jsonl` and the trackers."""
    import jaxlm
    from jaxlm.config.loading import load_config
    from jaxlm.monitor.timers import Timers
    from jaxlm.monitor.trackers import Trackers
    from jaxlm.recovery.watchdog import Watchdog
    from jaxlm.training.loop import Trainer
    from jaxlm.training.setup import prepare_run

    config = load_config("tiny", [*flags, "--train.stop_at=2"])
    row, run, timers = jaxlm.fit(config), prepare_run(config), Timers()
    trainer = Trainer(run, timers, Watchdog(timers, config.recovery.stall_seconds))
    with trainer.logger, trainer.checkpoints:
        trainer.resume()
        trainer.state.step = trainer.last_step = count
        trainer.save_if_due()
    last = count + LOST_ROWS
    with Path(config.out_dir, "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(row | {"step": step}) + "\n" for step in range(1, last + 1))
    trackers = Trackers(config, run.folder, 0)
    trackers.rewind(last, [row | {"step": last}])
    trackers.close(seconds=3600)


def resume(flags: list[str], step: int) -> tuple[float, float]:
    """The seconds and the peak megabytes of a whole command that trains one step."""
    command = [sys.executable, "-m", "jaxlm", "train", "--config=tiny", *flags, f"--train.stop_at={step}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        messages = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status or f"checkpoints/{step - 1}\n" not in messages:
        raise SystemExit(messages)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the long run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        Path(text := f"{scratch}/text.txt").write_text("The cat sat on the mat.\n" * 10_000)
        runs = {
            count: [*FLAGS, f"--data.train={text}", f"--out_dir={scratch}/{count}"] for count in (100, options.rows)
        }
        # In another process: a child's peak memory is never less than its parent's was.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            list(pool.map(make_run, runs.values(), runs))
        turns = range(1, options.repeats + 1)
        short, long = zip(*([resume(flags, n + turn) for n, flags in runs.items()] for turn in turns), strict=True)
        size = os.path.getsize(f"{scratch}/{options.rows}/metrics.jsonl")
    for count, results in zip(runs, (short, long), strict=True):
        print(f"{count:>9,} rows:", ", ".join(f"{seconds:.1f} s and {peak:,.0f} MB" for seconds, peak in results))
    seconds = min(seconds for seconds, _ in long) - min(seconds for seconds, _ in short)
    peak = max(peak for _, peak in long) - min(peak for _, peak in short)
    print(f"{size / 1e6:,.0f} MB of metrics cost {seconds:+.1f} s at best, and {peak:+,.0f} MB at worst")


if __name__ == "__main__":
    main()
