"""Evaluate a model: measure its loss and perplexity on data, or run lm-evaluation-harness tasks."""

import importlib.util
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from jaxlm.cli.options import add_precision, load_model, model_parser, parse_with_changes
from jaxlm.config.columns import TEXT_FIELDS, rename_problems
from jaxlm.config.sections import Format
from jaxlm.errors import InputError, printable, refuse
from jaxlm.monitor.console import messages_shown


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("eval", __doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--data", metavar="PATH", help="the data to score: any source that data.train takes")
    subject.add_argument("--tasks", nargs="+", metavar="TASK", help="lm-evaluation-harness task names or YAML files")

    def add_data_option(name: str, help: str, **details: Any) -> None:
        """Each also has its config name, such as --data.format, because error messages about data suggest that."""
        parser.add_argument(f"--{name}", f"--data.{name}", help=f"with --data: {help}", **details)

    add_data_option(
        "format", "the file format, if the extension does not say it", choices=get_args(Format), default="auto"
    )
    add_data_option("text_field", "the field or column that holds the text", metavar="NAME")
    add_data_option("rename", "rename columns of chat data", nargs="+", default=(), metavar="THEIRS=OURS")
    add_data_option("bad_rows", "what to do with a row that cannot be read", choices=["stop", "skip"], default="stop")
    add_data_option("chat_template", "chatml, plain, a .jinja file or another model", metavar="NAME")
    parser.add_argument(
        "--seq_len", type=int, help="sequence length (default: the model's context length; with --data, at most 2,048)"
    )
    parser.add_argument("--limit", type=int, help="score only this many documents, or examples of each task")
    parser.add_argument("--shots", type=int, help="few-shot examples for each question (default: the task's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_precision(parser)
    options, changes = parse_with_changes(parser, arguments)
    if any(count is not None and count < 1 for count in (options.limit, options.seq_len)):
        parser.error("--limit and --seq_len must be at least 1")
    fields, skips_bad_rows = options.text_field or TEXT_FIELDS, options.bad_rows == "skip"
    has_data_options = options.text_field or options.rename or options.chat_template or options.format != "auto"
    if (options.tasks and has_data_options) or (not options.tasks and options.shots is not None):
        parser.error("--shots needs --tasks; --format, --text_field, --rename and --chat_template need --data")
    refuse(rename_problems("--rename", options.rename))
    if options.tasks and not importlib.util.find_spec("lm_eval"):
        raise InputError("--tasks needs lm-evaluation-harness: pip install lm-eval")

    from jaxlm.data.sources import find_source, unused_renames
    from jaxlm.inference.evaluation import evaluate
    from jaxlm.parallel.distributed import is_leader

    source = None
    if not options.tasks:
        source = find_source(options.data, fields, skips_bad_rows, options.rename, options.format, held_out=True)
        refuse(unused_renames("--rename", [source]))
    model = load_model(options, changes)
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
