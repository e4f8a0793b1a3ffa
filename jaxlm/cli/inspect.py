"""Show the exact global batch of a step."""

import json
from collections.abc import Sequence

import numpy as np

from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.data.batch import Batch
from jaxlm.data.corpus import find_sources, open_corpus
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.training.base import starting_point


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("inspect", __doc__)
    parser.add_argument("--step", type=int, default=1, help="counted from 1 (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the five arrays by name, not the text")
    options, config = parse_with_config(parser, arguments)
    if options.step < 1:
        parser.error("--step is counted from 1")

    from jaxlm.monitor.console import messages_shown

    with messages_shown():
        config, _, tokenizer = starting_point(config)
        corpus = open_corpus(config, find_sources(config.data), tokenizer)
    batch = corpus.batch(options.step)
    if options.json:
        print(json.dumps({name: array.tolist() for name, array in batch._asdict().items()}))
        return
    for number, arrays in enumerate(zip(*batch, strict=True)):
        _show_row(number, Batch(*arrays), corpus.tokenizer)


def _show_row(number: int, row: Batch, tokenizer: Tokenizer) -> None:
    for segment in range(1, row.segments.max() + 1):
        inside = row.segments == segment
        print(f"--- row {number}, segment {segment}: {inside.sum()} tokens, {row.weights[inside].sum():.0f} trained")
        ids = row.tokens[inside]
        pieces = np.split(ids, np.flatnonzero(ids == tokenizer.eos_id) + 1)
        print("<eos>".join(tokenizer.decode(piece.tolist()) for piece in pieces))
