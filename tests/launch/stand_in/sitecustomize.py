"""On PYTHONPATH, turns each worker into a cheap one that notes what reached it, and then does as files tell it."""

import json
import os
import signal
import sys
import time

if "jaxlm.train" in sys.orig_argv:
    folder, rank = os.environ["STAND_IN"], os.environ.get("JAX_PROCESS_ID", "0")

    def note(event):
        facts = {"rank": int(rank), "pid": os.getpid(), "arguments": sys.orig_argv[3:], "folder": os.getcwd()}
        line = json.dumps({"event": event, **facts, "environment": dict(os.environ)}) + "\n"
        os.write(os.open(f"{folder}/notes.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT), line.encode())

    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(1)
        note("saved")
        os._exit(75)

    signal.signal(signal.SIGTERM, save)
    print(f"worker {rank} is training", flush=True)
    note("started")
    while True:
        for order in (f"{folder}/exit-{rank}", f"{folder}/exit"):
            if os.path.islink(order):
                print(f"last words of {rank}", end="", flush=True)
                os._exit(int(os.readlink(order)))
        time.sleep(0.1)
