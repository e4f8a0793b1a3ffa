"""A real jaxlm run that trains only when `mfu.py` gives it a turn. Its arguments are those of `jaxlm train`.

The run is held where it asks for its next batch. Loading, logging and all else between two steps is in the time.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxlm import cli
from jaxlm.data.dataset import Dataset
from jaxlm.parallel.devices import peak_memory

every_batch = Dataset.batches


def in_turns(*arguments: Any) -> Iterator[Any]:
    batches = every_batch(*arguments)
    for line in sys.stdin:
        started = time.perf_counter()
        for _ in range(json.loads(line)):
            yield next(batches)
        jax.block_until_ready(jax.live_arrays())
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "peak_bytes": peak_memory(jax.local_devices()[0])}), flush=True)
    os._exit(0)  # nobody wants its checkpoint


if __name__ == "__main__":
    Dataset.batches = in_turns
    sys.exit(cli.main(["train", *sys.argv[1:]]))
