"""List the architectures that --model.preset takes."""

import argparse
from collections.abc import Sequence

from jaxlm.config import ModelConfig
from jaxlm.config.presets import PRESETS

_COLUMNS = ("layers", "width", "heads", "kv_heads", "mlp_width", "vocab_size", "context_length")


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("jaxlm models", description=__doc__).parse_args(arguments)

    from jaxlm.model.transformer import Transformer
    from jaxlm.model.weights import count_parameters

    print(f"{'preset':16}{'parameters':>15}", *_COLUMNS, sep="  ")
    for name in PRESETS:
        model = ModelConfig(preset=name).resolved()
        sizes = (f"{getattr(model, column):>{len(column)},}" for column in _COLUMNS)
        print(f"{name:16}{count_parameters(Transformer(model)):>15,}", *sizes, sep="  ")
