"""A stand-in for the processes of a cluster that starts at once: a thread for each."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax


def on_each_process(monkeypatch, count, work, modules):
    """What `work(process)` gives in each, where `modules` use `all_gather_object`. Raises what the first one raises."""
    own, values, meeting = threading.local(), [None] * count, threading.Barrier(count, timeout=60)

    def all_gather_object(value):
        values[own.index] = json.dumps(value)
        meeting.wait()
        everyones = [json.loads(text) for text in values]
        meeting.wait()
        return everyones

    def start(index):
        own.index = index
        return work(index)

    with monkeypatch.context() as patch, ThreadPoolExecutor(count) as pool:
        patch.setattr(jax, "process_index", lambda: own.index)
        patch.setattr(jax, "process_count", lambda: count)
        for module in modules:
            patch.setattr(module, "all_gather_object", all_gather_object)
        return list(pool.map(start, range(count)))
