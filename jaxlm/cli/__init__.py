"""The `jaxlm` command. Each subcommand is a module with a `main(arguments)` that parses, calls and prints."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from jaxlm import __version__
from jaxlm._compat import check_versions
from jaxlm.errors import Interrupted, JaxlmError, OutOfMemoryError, StorageError
from jaxlm.monitor.console import messages_shown, say

COMMANDS = {
    "train": "pretrain, fine-tune or post-train a model, or resume a run",
    "prepare": "tokenize and validate the data, and print its statistics",
    "inspect": "print the batch of any training step",
    "plan": "check whether a run fits on given GPUs or TPUs, and find the best settings",
    "launch": "train in several processes or on a cluster, with automatic restarts",
    "eval": "measure a model's loss and perplexity, or run benchmark tasks",
    "generate": "generate text from prompts",
    "chat": "chat with a model in the terminal",
    "export": "save a model or a LoRA adapter in Hugging Face, PEFT or GGUF format",
    "report": "plot the metrics of runs in one HTML page",
    "models": "list the model presets",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="jaxlm", description="Pretrain, fine-tune and post-train language models with JAX."
    )
    parser.add_argument("--version", action="version", version=f"jaxlm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose, add_help=False)
    command = parser.parse_args(arguments[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # data may hold characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_versions()
        with messages_shown():
            importlib.import_module(f"jaxlm.cli.{command}").main(arguments[1:])
    except JaxlmError as error:
        say(f"error: {error}")
        return error.exit_code
    except MemoryError as error:
        say(f"error: this machine is out of memory. {error}".strip())
        return OutOfMemoryError.exit_code
    except KeyboardInterrupt:
        say("interrupted")
        return Interrupted.exit_code
    except OSError as error:
        # A broken pipe means that a reader such as `| head` has closed, except in commands that print no results.
        if not isinstance(error, BrokenPipeError) or command in ("train", "launch"):
            say(f"error: {error}")
            return StorageError.exit_code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would complain again at exit
    return 0
