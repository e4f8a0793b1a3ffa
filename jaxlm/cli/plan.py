"""Say whether a run fits on a target, what it exchanges and how long it may take, without the target or the data."""

import contextlib
import json
from collections.abc import Sequence

from jaxlm.cli.options import config_parser, parse_with_config


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("plan", __doc__)
    parser.add_argument(
        "--target",
        help="v5e, v5p, v6e, a100, a100_40gb, h100, h200, b200, l4 or rtx4090, and a size, as in v5e-8 or h100-16 "
        "(default: the devices here)",
    )
    parser.add_argument("--search", action="store_true", help="find the best mesh, micro-batch and remat that fit")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options, config = parse_with_config(parser, arguments)

    import jax

    from jaxlm.monitor.console import messages_shown
    from jaxlm.parallel.compiling import use_compile_cache
    from jaxlm.training.planner.plan import make_plan
    from jaxlm.training.planner.search import best_plan, open_settings, search
    from jaxlm.training.planner.sketch import resolved, sketch
    from jaxlm.training.planner.summary import as_data, as_text
    from jaxlm.training.planner.targets import named_target, target_at_hand

    if options.target is None:
        target = target_at_hand()
    else:
        target = named_target(options.target)
        jax.config.update("jax_platforms", "cpu")  # leaves this machine's own accelerators to whoever has them
    with messages_shown(), use_compile_cache() if options.target is None else contextlib.nullcontext():
        config = resolved(config)
        plan = search(config, target) if options.search else best_plan(open_settings(sketch(config, target)), make_plan)
    print(json.dumps(as_data(plan)) if options.json else as_text(plan))
