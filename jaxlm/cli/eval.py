"""Measure a model's loss on data, or run tasks of lm-evaluation-harness on it."""

import importlib.util
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.cli.model_options import add_precision, model_parser, parse_with_changes
from jaxlm.config.data import TEXT_FIELDS, rename_problems
from jaxlm.errors import InputError, refuse


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("eval", __doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--data", metavar="PATH", help="any source that data.train takes")
    subject.add_argument("--tasks", nargs="+", metavar="TASK", help="names of the harness's tasks, or YAML files")
    parser.add_argument("--text_field", metavar="NAME", help="the field of --data's rows that holds the text")
    parser.add_argument("--rename", nargs="+", default=(), metavar="THEIRS=OURS", help="as data.rename, for --data")
    parser.add_argument("--bad_rows", choices=["stop", "skip"], default="stop", help="as data.bad_rows, for --data")
    parser.add_argument("--seq_len", type=int, help="tokens in a row (default: the context; for --data, up to 2,048)")
    parser.add_argument("--limit", type=int, help="score only this many documents, or examples of each task")
    parser.add_argument("--shots", type=int, help="solved examples before each question (default: the task's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_precision(parser)
    options, changes = parse_with_changes(parser, arguments)
    if any(count is not None and count < 1 for count in (options.limit, options.seq_len)):
        parser.error("--limit and --seq_len must be at least 1")
    skips_bad_rows = options.bad_rows == "skip"
    if (options.text_field or options.rename) if options.tasks else options.shots is not None:
        parser.error("--shots goes with --tasks, and --text_field and --rename with --data")
    refuse(rename_problems("--rename", options.rename))
    if options.tasks and not importlib.util.find_spec("lm_eval"):
        raise InputError("--tasks needs lm-evaluation-harness: pip install lm-eval")

    from jaxlm.data.sources import find_source, unused_renames
    from jaxlm.inference.evaluation import evaluate
    from jaxlm.inference.language_model import LanguageModel
    from jaxlm.inference.opening import open_model
    from jaxlm.monitor.console import messages_shown
    from jaxlm.parallel.processes import is_leader

    source = None
    with messages_shown():
        if not options.tasks:
            source = find_source(options.data, options.text_field or TEXT_FIELDS, skips_bad_rows, options.rename)
            refuse(unused_renames("--rename", [source]))
        model = LanguageModel(open_model(options.model, changes, options.base), options.precision)
    results: Mapping[str, Any]
    with messages_shown(is_leader()):
        if source:
            results = evaluate(model, source, options.seq_len, options.limit)
        else:
            from jaxlm.inference.harness import run_tasks

            tasks = [name for names in options.tasks for name in names.split(",")]
            results = run_tasks(model, tasks, options.seq_len, options.shots, options.limit)
    if is_leader():
        print(json.dumps(results) if options.json else _table(results))


def _table(results: Mapping[str, Any], indent: str = "") -> str:
    def line(name: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{name}\n{_table(value, '  ')}"
        return f"{indent + name:<32}{f'{value:,.4f}' if isinstance(value, float) else value}"

    return "\n".join(itertools.starmap(line, results.items()))
