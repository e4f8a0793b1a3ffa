"""What the default tracker costs beside `metrics.jsonl` alone, and how long the report of a long run takes."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from etils import epath

from jaxlm import Config
from jaxlm.monitor.records import Records, Row
from jaxlm.monitor.report.page import render_report
from jaxlm.monitor.trackers import Trackers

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="for the report; a row is 10 steps")
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        folder, logged = epath.Path(scratch), list(rows(5000))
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


if __name__ == "__main__":
    main()
