"""Export a model as a Hugging Face folder that `transformers` loads, or a LoRA adapter as one that `peft` loads."""

from collections.abc import Sequence

import jaxlm
from jaxlm.cli.options import model_parser, parse_with_changes
from jaxlm.errors import printable


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("export", __doc__)
    parser.add_argument("out", metavar="OUT", help="the local folder to create")
    parser.add_argument(
        "--format",
        choices=["hf", "peft"],
        default="hf",
        help="hf (the default) writes the whole model, and merges any LoRA adapter into the base weights; "
        "peft writes only the adapter",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="the weights' dtype (default: float32)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    options, changes = parse_with_changes(parser, arguments)

    import jax

    jax.config.update("jax_platforms", "cpu")  # a training run may be using the accelerator
    jaxlm.export(**vars(options), **vars(changes))
    print(printable(options.out))
