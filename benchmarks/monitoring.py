"""What default logging and diagnostics cost beside a step, and how long the report of a long run takes."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxlm import Config
from jaxlm.checkpoint.manager import Restored
from jaxlm.config.loading import load_config
from jaxlm.monitor.records import Records, Row
from jaxlm.monitor.report import render_report
from jaxlm.monitor.timers import Timers
from jaxlm.monitor.trackers import Trackers
from jaxlm.parallel.cpu import keep_freed_memory, synchronous_cpu_dispatch
from jaxlm.parallel.sharding import shard_rows
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.diagnostics import to_metrics
from jaxlm.training.setup import prepare_run
from jaxlm.training.state import initial_state, step_seed

NAMES = ["loss", "lr", "grad_norm", "tokens_per_s", "mfu", *(f"other_{index}" for index in range(19))]


def rows(count: int) -> Iterator[Row]:
    """Of 25 numbers, about as many as a run logs."""
    for index, values in enumerate(np.random.default_rng(0).random((count, len(NAMES))), 1):
        yield {"step": 10 * index, **dict(zip(NAMES, values.tolist(), strict=True))}


def cpu_seconds(work: Callable[[], object]) -> float:
    """Over all threads."""
    started = time.process_time()
    work()
    return time.process_time() - started


@synchronous_cpu_dispatch()
def logging_share(scratch: str, pairs: int) -> float:
    """Of `tiny`'s time: a diagnosed step's extra time and a row's, over the plain steps between two rows."""
    run = prepare_run(load_config("tiny", ["--out_dir", scratch]))
    program, state = run.program, initial_state(run.program)
    inputs = ({}, shard_rows(program.mesh, run.dataset.batch(1), program.config.train.batch_size), np.float32(1e-4))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with keep_freed_memory(peak_bytes(run.train_step)), run.metrics_logger(Timers()) as logger:
        logger.rewind(Restored("start", 0.0), validates=False)
        for step, logs in enumerate([False, True] * (1 + pairs)):
            started = time.perf_counter()
            state, measures = run.train_step(state, *inputs, step_seed(program, step), np.bool_(logs))
            measures = jax.device_get(measures)
            logger.count_step()
            if logs:
                logger.begin_row(step, 0, 1e-4, to_metrics(measures, logger.latest_values), 0)
                logger.end_row({}, is_complete=True)
            seconds[logs].append(time.perf_counter() - started)
    extra = np.median(np.divide(seconds[True], seconds[False])[1:]) - 1
    return float(extra / program.config.log.every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="for the report; a row is 10 steps")
    parser.add_argument("--pairs", type=int, default=30, help="of a plain step and a logged one")
    options = parser.parse_args()
    count = options.rows
    with tempfile.TemporaryDirectory() as scratch:
        folder, logged = scratch, list(rows(5000))
        records = Records(folder)

        def track(new: list[Row]) -> None:
            with Trackers(Config(), folder, 0) as trackers:
                trackers.rewind(0, [])
                for row in new:
                    trackers.add(row)

        print(f"TensorBoard's import and start: {cpu_seconds(lambda: track([])):.2f} CPU-s, once")
        tracking = cpu_seconds(lambda: track(logged)) / len(logged)
        recording = cpu_seconds(lambda: list(map(records.add_metrics, logged))) / len(logged)
        print(f"a row in TensorBoard: {tracking * 1e6:.0f} us of CPU, {tracking / recording:.1f} x metrics.jsonl's")

        with Path(scratch, "metrics.jsonl").open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        started = time.perf_counter()
        cpu = cpu_seconds(lambda: render_report([scratch]))
        print(f"the report of {count:,} rows: {time.perf_counter() - started:.1f} s, {cpu:.1f} CPU-s")
    with tempfile.TemporaryDirectory() as scratch:
        print(f"default logging and diagnostics take {logging_share(scratch, options.pairs):.2%} of tiny's time")


if __name__ == "__main__":
    main()
