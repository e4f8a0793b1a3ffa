"""Print the global batch of any training step. Give it the same config and flags as the run."""

import itertools
import json
import sys
from collections.abc import Sequence

import numpy as np

from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.data.dataset import Dataset, open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.data.rows import Batch, ChatRows
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import printable
from jaxlm.training.run_folder import follow_run, resumed_model, with_resumed_reader
from jaxlm.training.starting_point import starting_point

_COLOUR, _BRACKETS = ("\x1b[1;32m", "\x1b[0m"), ("⟦", "⟧")


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("inspect", __doc__)
    parser.add_argument("--step", type=int, default=1, help="the step, counted from 1 (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the batch's arrays as JSON, not as text")
    options, config = parse_with_config(parser, arguments)
    if options.step < 1:
        parser.error("--step must be at least 1")

    config = with_resumed_reader(config)
    sources = find_sources(config)
    run = resumed_model(config, sources)
    config, _, tokenizer = starting_point(config, run)
    dataset = open_dataset(config, sources, tokenizer)
    follow_run(dataset, run)
    batch = dataset.batch(options.step)
    if options.json:
        print(json.dumps({name: array.tolist() for name, array in batch._asdict().items()}))
        return
    if config.objective.name == "grpo":
        return _show_prompts(dataset, options.step)
    for number, arrays in enumerate(zip(*batch, strict=True)):
        row, table = Batch(*arrays), dataset.locate(options.step, number)[0]
        for segment in range(1, row.segments.max() + 1):
            part = Batch(*(array[row.segments == segment] for array in row))
            side = f" ({'chosen' if segment % 2 else 'rejected'})" if config.objective.name == "dpo" else ""
            counts = f"{len(part.tokens)} tokens, {part.weights.sum():.0f} trained"
            print(f"--- row {number}, segment {segment}{side}: {counts}")
            print((_conversation if isinstance(table, ChatRows) else _text)(part, dataset.tokenizer))


def _show_prompts(dataset: Dataset, step: int) -> None:
    """The completions depend on the weights, so they are not shown."""
    for number, (ids, columns, _) in enumerate(dataset.prompts(step)):
        print(
            f"--- rows {number * dataset.samples} to {(number + 1) * dataset.samples - 1}: {len(ids)} tokens of prompt"
        )
        print(printable(dataset.tokenizer.as_json.decode_with_special_tokens(ids.tolist())))
        for name, value in columns.items():
            if name != "prompt":
                print(printable(f"[{name}] {json.dumps(value, ensure_ascii=False)}"))


def _text(segment: Batch, tokenizer: Tokenizer) -> str:
    pieces = np.split(segment.tokens, np.flatnonzero(segment.tokens == tokenizer.eos_id) + 1)
    return printable("<eos>".join(tokenizer.decode(piece.tolist()) for piece in pieces))


def _conversation(segment: Batch, tokenizer: Tokenizer) -> str:
    """The conversation with its special tokens. The tokens that are trained on are highlighted."""
    ids, decode = [segment.tokens[0], *segment.targets], tokenizer.as_json.decode_with_special_tokens
    switches = np.flatnonzero(np.diff([0, 0, *segment.weights, 0]))
    # Decoded from the start each time, since a piece on its own may lose its leading space.
    text, cuts = decode(ids), [0, *(len(decode(ids[:switch])) for switch in switches)]
    marks = itertools.cycle(_COLOUR if sys.stdout.isatty() else _BRACKETS)
    pieces = (printable(text[start:stop]) + next(marks) for start, stop in itertools.pairwise(cuts))
    return "".join(pieces) + printable(text[cuts[-1] :])
