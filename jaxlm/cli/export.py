"""Write a model as a folder that `transformers` loads, or a LoRA adapter as one that `peft` loads."""

from collections.abc import Sequence
from pathlib import Path

from jaxlm.cli.options import model_parser, parse_with_changes
from jaxlm.errors import InputError, printable
from jaxlm.storage import full_path, is_remote


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("export", __doc__)
    parser.add_argument("out", metavar="OUT", help="the folder to create")
    parser.add_argument("--format", choices=["hf", "peft"], default="hf", help="`hf` merges an adapter (default)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    options, changes = parse_with_changes(parser, arguments)
    if is_remote(options.out):
        raise InputError(f"cannot export to {options.out}: give a local folder, and then upload it")
    out = Path(full_path(options.out))

    import jax

    from jaxlm.formats.export import export_adapter, export_model
    from jaxlm.formats.saved_model import open_model
    from jaxlm.monitor.console import messages_shown

    jax.config.update("jax_platforms", "cpu")  # a run may be using the accelerator
    export = export_adapter if options.format == "peft" else export_model
    saved = open_model(options.model, changes, options.base)
    if any(Path(source.location).resolve() == out.resolve() for source in saved.sources):
        raise InputError(f"{options.out} holds weights that this export reads; choose another folder")
    with messages_shown():
        export(saved, out, options.dtype, options.overwrite)
    print(printable(options.out))
