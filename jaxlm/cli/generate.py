"""Generate text: continue each prompt, or answer it as a chat message with --chat."""

import argparse
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxlm.cli.options import add_precision, load_model, model_parser, parse_with_changes
from jaxlm.config.columns import MESSAGE_FIELDS
from jaxlm.config.sections import READER_VERSION
from jaxlm.data.chat.conversation import TOO_DEEP, Conversation
from jaxlm.data.chat.examples import to_prompt
from jaxlm.data.records import BadRow, Record
from jaxlm.errors import InputError, printable
from jaxlm.monitor.console import messages_shown

log = logging.getLogger(__name__)

Prompt = str | Conversation

_SAMPLING_FLAGS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
_TEMPLATE_FIELDS = ("system", "tools", "functions", "documents", "chat_template_kwargs")


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("generate", __doc__)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--prompt", action="append", metavar="TEXT", help="a prompt; repeat the flag for several")
    lines = (
        'a file with one prompt on each line, or a .jsonl file of {"prompt": TEXT} or {"messages": [...]} '
        "(default: standard input)"
    )
    given.add_argument("--prompts", type=Path, metavar="FILE", help=lines)
    parser.add_argument("--chat", action="store_true", help="apply the chat template to each prompt")
    parser.add_argument("--json", action="store_true", help='print a JSON line with "prompt" and "text" for each')
    parser.add_argument("--batch_size", type=int, default=8, help="prompts in each batch (default: 8)")
    add_precision(parser)
    add_sampling(parser, max_tokens=128)
    options, changes = parse_with_changes(parser, arguments)
    if not (options.prompt or options.prompts) and sys.stdin.isatty():
        parser.error("give --prompt TEXT or --prompts FILE, or pipe prompts in")
    prompts = options.prompt or read_prompts(options.prompts)

    from jaxlm.parallel.distributed import is_leader

    model = load_model(options, changes)
    asked = [
        [{"role": "user", "content": each}] if options.chat and isinstance(each, str) else each for each in prompts
    ]
    with messages_shown(is_leader()):
        pieces = _in_order(model.stream(asked, batch_size=options.batch_size, **sampling_options(options)))
        for text in _as_json(prompts, pieces) if options.json else _as_text(asked, pieces):
            if is_leader():
                print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    """A flag that is not given sets no option. `max_tokens` is the default that the help names."""
    group = parser.add_argument_group("sampling", argument_default=argparse.SUPPRESS)
    length = f"maximum number of new tokens (default: {max_tokens:,})"
    group.add_argument("--max_tokens", type=int, help=length)
    group.add_argument("--temperature", type=float, help="0 is greedy (default: 0, or 1 with --top_k or --top_p)")
    group.add_argument("--top_k", type=int, help="top-k sampling: use only the k most likely tokens")
    group.add_argument(
        "--top_p", type=float, help="nucleus sampling: use the most likely tokens up to this total probability"
    )
    group.add_argument("--seed", type=int, help="random seed (default: 0)")
    group.add_argument("--stop", action="append", metavar="TEXT", help="a stop sequence; may be repeated")


def sampling_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in _SAMPLING_FLAGS}


def read_prompts(path: Path | None) -> list[Prompt]:
    name = path or "standard input"
    try:
        text = (path.expanduser().read_bytes() if path else sys.stdin.buffer.read()).decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    if not lines:
        raise InputError(f"{name} contains no prompts")
    is_json = path and path.suffix.lower() == ".jsonl"
    if not is_json and re.match(r'[\[{\s]*"(prompt|messages|role)"\s*:', text):
        log.warning(f"{name} is read as plain text, a prompt on each line; give JSON rows in a .jsonl file")
    return [_json_prompt(line, f"{name}:{number}") if is_json else line for number, line in lines]


def _json_prompt(line: str, place: str) -> Prompt:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: not JSON ({error.msg}); write each prompt on a line of its own") from None
    except RecursionError:
        raise InputError(f"{place}: {TOO_DEEP}") from None
    fields = {"messages": row} if isinstance(row, list) else row if isinstance(row, dict) else {}
    if isinstance(text := fields.get("prompt"), str):
        return text
    if not (messages := next(filter(None, map(fields.get, ("prompt", *MESSAGE_FIELDS))), None)):
        raise InputError(f'{place}: expected an object with a string in "prompt", or a list of messages in "messages"')
    # Parsed as in training, so that the model sees what it was trained on.
    fields = {name: fields[name] for name in _TEMPLATE_FIELDS if name in fields} | {"messages": messages}
    if isinstance(parsed := to_prompt(Record(place, fields), {}, READER_VERSION, templates_text=True), BadRow):
        raise InputError(str(parsed))
    return parsed.prompt


def _in_order(pieces: Iterable[Any]) -> Iterator[Any]:
    """Groups the streamed pieces by prompt. A prompt's pieces come as soon as all earlier prompts have finished."""
    waiting: dict[int, list[Any]] = {}
    current = 0
    for piece in pieces:
        waiting.setdefault(piece.prompt, []).append(piece)
        while ready := waiting.pop(current, None):
            yield from ready
            current += ready[-1].is_last


def _as_text(prompts: Sequence[Any], pieces: Iterable[Any]) -> Iterator[str]:
    """A text with its continuation, and a conversation's answer alone."""
    for number, own in itertools.groupby(pieces, lambda piece: piece.prompt):
        yield ("---\n" if number else "") + (prompts[number] if isinstance(prompts[number], str) else "")
        yield from (piece.text + "\n" * piece.is_last for piece in own)


def _as_json(prompts: Sequence[Prompt], pieces: Iterable[Any]) -> Iterator[str]:
    for number, own in itertools.groupby(pieces, lambda piece: piece.prompt):
        prompt = each.messages if isinstance(each := prompts[number], Conversation) else each
        yield json.dumps({"prompt": prompt, "text": "".join(piece.text for piece in own)}) + "\n"
