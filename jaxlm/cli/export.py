"""Export a model, or only its LoRA adapter, as a Hugging Face folder or as a GGUF file for llama.cpp and Ollama."""

from collections.abc import Sequence

import jaxlm
from jaxlm.cli.options import model_parser, parse_with_changes
from jaxlm.errors import printable


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("export", __doc__)
    parser.add_argument("out", metavar="OUT", help="the local folder, or the .gguf file, to create")
    parser.add_argument(
        "--format",
        choices=["hf", "peft", "gguf", "gguf-lora"],
        default="hf",
        help="hf (the default) and gguf write the whole model, and merge any LoRA adapter into the base weights; "
        "peft and gguf-lora write only the adapter",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "q8_0", "q4_0"],
        default="float32",
        help="the weights' dtype; q8_0 and q4_0 need --format gguf (default: float32)",
    )
    parser.add_argument(
        "--push", metavar="OWNER/NAME", help="also upload it to the Hugging Face Hub, with a model card"
    )
    parser.add_argument(
        "--inexact_tokenizer", action="store_true", help="with gguf: accept that llama.cpp gives some texts other ids"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export, in OUT and on the Hub")
    options, changes = parse_with_changes(parser, arguments)

    import jax

    jax.config.update("jax_platforms", "cpu")  # a training run may be using the accelerator
    jaxlm.export(**vars(options), **vars(changes))
    print(printable(options.out))
