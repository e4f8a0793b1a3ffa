"""Tokenize and validate the data before training, and print its statistics."""

import argparse
import re
from collections.abc import Sequence

from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.config import Config
from jaxlm.data.cache import Cache, Shard
from jaxlm.data.dataset import Dataset, open_dataset
from jaxlm.data.listing import some_of
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.post_training import PromptRows
from jaxlm.data.prepare import Sources, choose_tokenizer, data_problems, find_sources
from jaxlm.data.rows import ChatRows
from jaxlm.data.sources import RecordSource
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import InputError, printable
from jaxlm.training.run_folder import follow_run, resumed_model, with_resumed_reader
from jaxlm.training.starting_point import starting_point

_HEADINGS = ("source", "documents", "tokens", "trained tokens", "tokens/char", "share", "epochs")


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("prepare", __doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="only validate: list every bad row, and exit 2 if any")
    mode.add_argument(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="tokenize only part I of N (from 0), so that N jobs can share the work through one cache",
    )
    options, config = parse_with_config(parser, arguments)

    config = with_resumed_reader(config)
    if options.check:
        return _check(config)
    sources = find_sources(config)
    run = resumed_model(config, sources)
    config, _, inherited = starting_point(config, run)
    if options.shard:
        tokenizer = choose_tokenizer(config, sources, inherited)
        cache, every = Cache(config.data), sources.train + sources.valid
        cache.prepare(every, tokenizer, options.shard)
        if not cache.finish(every, tokenizer):
            print(f"Shard {options.shard.number}/{options.shard.total} is done; others are not yet.")
            return
    dataset = open_dataset(config, sources, inherited)
    follow_run(dataset, run)
    _show_statistics(dataset, config)
    _show_unused_fields(sources)


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N-1, such as 0/8")
    return Shard(int(match[1]), int(match[2]))


def _check(config: Config) -> None:
    config, _, inherited = starting_point(config, resumed_model(config))
    tokenizer = open_tokenizer(config.data.tokenizer, config.data.version) if config.data.tokenizer else inherited
    tokenizer = tokenizer and with_tokens(tokenizer, config.data.add_tokens)
    vocab_size = tokenizer.vocab_size if tokenizer else config.model.vocab_size or 2**31
    count = 0
    for problem in data_problems(config, tokenizer, vocab_size):
        print(printable(problem))
        count += 1
    if count:
        raise InputError(f"the data has {count:,} {'problem' if count == 1 else 'problems'}")
    print("No bad rows.")


def _show_statistics(dataset: Dataset, config: Config) -> None:
    steps = dataset.budget(config)
    shares, epochs, lines = dataset.shares(steps), dataset.epochs(steps), [_HEADINGS]
    for name, (store, _, stats) in dataset.tokenized.items():
        density = f"{len(store) / stats.characters:.3f}" if stats.characters else "-"
        trained, share, passes = "-", "validation", "-"
        about = "~" if store.is_estimated else ""  # large token files are counted from a sample
        documents, tokens = store.documents // (2 if config.objective.name == "dpo" else 1), f"{len(store):,}"
        if config.objective.name == "grpo":  # the store also holds the prompts' columns
            tokens = f"{store.count(lambda span: span.ids % 2 == 0, 0, len(store)):,}"
        if table := dataset.train.get(name):
            trained = "-" if isinstance(table, PromptRows) else f"{about}{table.targets:,}"
            share, passes = f"{shares[name]:.2%}", f"{epochs[name]:,.2f}"
        lines.append((printable(name), f"{about}{documents:,}", tokens, trained, density, share, passes))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *figures in lines:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")
    for name, table in dataset.train.items():
        if isinstance(table, ChatRows):
            fullness = table.tokens / (len(table) * table.seq_len)
            print(f"\n{printable(name)}: packed into {len(table):,} rows of {table.seq_len:,}, {fullness:.1%} full")
    for name, (_, _, stats) in dataset.tokenized.items():
        for kind in stats.rows:
            print(f"\n{printable(name)}: {stats.summary(kind)}, such as")
            print(*(f"  {printable(example)}" for example in stats.examples[kind]), sep="\n")


def _show_unused_fields(sources: Sources) -> None:
    for source in [] if sources.offline else {each.name: each for each in sources.train + sources.valid}.values():
        if isinstance(source, RecordSource) and (fields := source.unused_fields()):
            print(printable(f"\n{source.name}: fields left out: {some_of(map(repr, fields), 40)}"))
