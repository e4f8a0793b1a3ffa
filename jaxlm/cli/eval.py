"""Measure a model's loss on data, or run tasks of lm-evaluation-harness on it."""

import importlib.util
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from jaxlm.cli.options import add_precision, model_parser, parse_with_changes
from jaxlm.config.sections import TEXT_FIELDS, Format, rename_problems
from jaxlm.errors import InputError, printable, refuse


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("eval", __doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--data", metavar="PATH", help="any source that data.train takes")
    subject.add_argument("--tasks", nargs="+", metavar="TASK", help="names of the harness's tasks, or YAML files")

    def add_data_option(name: str, **how: Any) -> None:
        """Also by its name in a config, which is the one that messages about data give."""
        parser.add_argument(f"--{name}", f"--data.{name}", help=f"as data.{name}, for --data", **how)

    add_data_option("format", choices=get_args(Format), default="auto")
    add_data_option("text_field", metavar="NAME")
    add_data_option("rename", nargs="+", default=(), metavar="THEIRS=OURS")
    add_data_option("bad_rows", choices=["stop", "skip"], default="stop")
    add_data_option("chat_template", metavar="NAME")
    parser.add_argument("--seq_len", type=int, help="tokens in a row (default: the context; for --data, up to 2,048)")
    parser.add_argument("--limit", type=int, help="score only this many documents, or examples of each task")
    parser.add_argument("--shots", type=int, help="solved examples before each question (default: the task's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_precision(parser)
    options, changes = parse_with_changes(parser, arguments)
    if any(count is not None and count < 1 for count in (options.limit, options.seq_len)):
        parser.error("--limit and --seq_len must be at least 1")
    fields, skips_bad_rows = options.text_field or TEXT_FIELDS, options.bad_rows == "skip"
    for_data = options.text_field or options.rename or options.chat_template or options.format != "auto"
    if for_data if options.tasks else options.shots is not None:
        parser.error("--shots goes with --tasks, and --format, --text_field, --rename and --chat_template with --data")
    refuse(rename_problems("--rename", options.rename))
    if options.tasks and not importlib.util.find_spec("lm_eval"):
        raise InputError("--tasks needs lm-evaluation-harness: pip install lm-eval")

    from jaxlm.data.sources import find_source, unused_renames
    from jaxlm.formats.saved_model import open_model
    from jaxlm.inference.evaluation import evaluate
    from jaxlm.inference.language_model import LanguageModel
    from jaxlm.monitor.console import messages_shown
    from jaxlm.parallel.distributed import is_leader

    source = None
    with messages_shown():
        if not options.tasks:
            source = find_source(options.data, fields, skips_bad_rows, options.rename, options.format, held_out=True)
            refuse(unused_renames("--rename", [source]))
        model = LanguageModel(open_model(options.model, changes, options.base), options.precision)
    results: Mapping[str, Any]
    with messages_shown(is_leader()):
        if source:
            results = evaluate(model, source, options.seq_len, options.limit, options.chat_template)
        else:
            from jaxlm.inference.harness import run_tasks

            tasks = [name for word in options.tasks for name in ([word] if os.path.isfile(word) else word.split(","))]
            results = run_tasks(model, tasks, options.seq_len, options.shots, options.limit)
    if is_leader():
        print(json.dumps(results) if options.json else printable(_table(results)))


def _table(results: Mapping[str, Any], indent: str = "") -> str:
    def line(name: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{name}\n{_table(value, '  ')}"
        return f"{indent + name:<32}{f'{value:,.4f}' if isinstance(value, float) else value}"

    return "\n".join(itertools.starmap(line, results.items()))
