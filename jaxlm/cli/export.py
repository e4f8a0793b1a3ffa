"""Write a model as a folder that `transformers` loads."""

from collections.abc import Sequence
from pathlib import Path

from jaxlm.cli.model_options import model_parser, parse_with_changes


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("export", __doc__)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to create")
    parser.add_argument("--format", choices=["hf"], default="hf")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    options, changes = parse_with_changes(parser, arguments)

    import jax

    from jaxlm.inference.export import export_model
    from jaxlm.inference.saved import open_model

    jax.config.update("jax_platforms", "cpu")  # a run may be using the accelerator
    export_model(open_model(options.model, changes), options.out, options.dtype, options.overwrite)
    print(options.out)
