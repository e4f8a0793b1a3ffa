"""Running jaxlm, or a peer, in a process of its own."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json

HERE = Path(__file__).parent
Result = dict[str, Any]


def time_jaxlm(flags: list[str], warmup: int, steps: int, **environment: str) -> tuple[Result, Config]:
    """A real run's rate over `steps` steps after `warmup`, from its own metrics; and its resolved config."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"--out_dir {folder} --train.stop_at {warmup + steps} --log.every {warmup}".split()
        command = [sys.executable, "-m", "jaxlm.train", *flags, *settings]
        started, first_step = time.perf_counter(), None
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
            assert process.stderr
            said = []
            for line in process.stderr:
                said.append(line)
                if first_step is None and line.startswith("step 1/"):
                    first_step = time.perf_counter() - started
        if process.returncode:
            sys.exit("".join(said))
        rows, events = (
            [json.loads(line) for line in Path(folder, name).read_text().splitlines()]
            for name in ("metrics.jsonl", "events.jsonl")
        )
        config = config_from_json(json.loads(Path(folder, "config.json").read_text()))
    timed = [row for row in rows if row["step"] >= warmup]
    seconds = sum((row["tokens"] - last["tokens"]) / row["tokens_per_s"] for last, row in itertools.pairwise(timed))
    rate = (timed[-1]["tokens"] - timed[0]["tokens"]) / seconds
    return {"tokens_per_s": rate, "peak_bytes": events[-1]["peak_bytes"], "first_step_s": first_step}, config


def result_of(*command: Any) -> Any:
    """The JSON on the last line that a command prints."""
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
