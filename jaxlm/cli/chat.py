"""Chat with a model in the terminal. Each line of input is a message. Ctrl-C stops an answer, and Ctrl-D ends."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxlm.cli.generate import add_sampling, sampling_options
from jaxlm.cli.options import add_precision, load_model, model_parser, parse_with_changes
from jaxlm.errors import InputError, printable
from jaxlm.monitor.console import say

if TYPE_CHECKING:
    from jaxlm.inference.chat import Chat

log = logging.getLogger(__name__)

_MAX_TOKENS = 1024


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("chat", __doc__)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_precision(parser)
    add_sampling(parser, _MAX_TOKENS)
    options, changes = parse_with_changes(parser, arguments)

    import jax

    from jaxlm.inference.chat import Chat
    from jaxlm.inference.generation import Sampling
    from jaxlm.parallel.compiling import use_compile_cache

    model = load_model(options, changes)
    if jax.process_count() > 1:
        raise InputError(f"cannot chat in a job of {jax.process_count()} processes; use `jaxlm generate --chat`")
    chat = Chat(model, Sampling(**{"max_tokens": _MAX_TOKENS, **sampling_options(options)}), options.system)
    with use_compile_cache():
        if sys.stdin.isatty():
            _converse(chat)
        else:
            for message in _piped_messages():
                _print_answer(chat, message)


def _converse(chat: "Chat") -> None:
    """At a terminal, neither a refused message nor an interrupted answer ends the conversation."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` line editing and a history)

    say("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            if (message := input("\n> ")).strip():
                _print_answer(chat, message)
        except InputError as error:
            say(f"error: {error}")
        except UnicodeDecodeError:
            say(f"error: that line is not {sys.stdin.encoding} text")
        except KeyboardInterrupt:
            say("\nInterrupted. Ctrl-D ends the chat.")
        except EOFError:
            return print()


def _piped_messages() -> Iterator[str]:
    """Each line as soon as it arrives, so that another program can hold the conversation."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # bytes that are not UTF-8 are refused with their message
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.removesuffix("\n") for line in sys.stdin if line.strip())


def _print_answer(chat: "Chat", message: str) -> None:
    for piece in chat.answer(message):
        print(printable(piece), end="", flush=True)  # also into a pipe, which may end at a terminal
    print(flush=True)
    if chat.warning:
        log.warning(chat.warning)
