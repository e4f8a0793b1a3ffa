"""Check whether a run fits in a GPU's or TPU's memory and estimate its speed, without the hardware or the data."""

import contextlib
import json
from collections.abc import Sequence

from jaxlm.cli.options import config_parser, parse_with_config


def main(arguments: Sequence[str]) -> None:
    parser = config_parser("plan", __doc__)
    parser.add_argument(
        "--target",
        help="a chip and a size, as in v5e-8 or h100-16. The chips are v5e, v5p, v6e, a100, a100_40gb, h100, h200, "
        "b200, l4 and rtx4090 (default: this machine's devices)",
    )
    parser.add_argument(
        "--search", action="store_true", help="find the fastest mesh, micro-batch size and remat policy that fit"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options, config = parse_with_config(parser, arguments)

    import jax

    from jaxlm.parallel.compiling import use_compile_cache
    from jaxlm.plan.planner import as_json, as_text, make_plan
    from jaxlm.plan.targets import named_target
    from jaxlm.training.estimates import local_target

    if options.target is None:
        target = local_target()
    else:
        target = named_target(options.target)
        jax.config.update("jax_platforms", "cpu")  # leaves this machine's own accelerators to whoever has them
    with use_compile_cache() if options.target is None else contextlib.nullcontext():
        plan = make_plan(config, target, options.search)
    print(json.dumps(as_json(plan)) if options.json else as_text(plan))
