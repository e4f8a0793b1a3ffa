"""List the preset architectures that --model.preset takes, with their sizes and families."""

import argparse
from collections.abc import Sequence

from jaxlm.config import ModelConfig
from jaxlm.formats.families import FAMILIES

_COLUMNS = ("layers", "width", "heads", "kv_heads", "mlp_width", "experts", "vocab_size", "context_length")


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("jaxlm models", description=__doc__).parse_args(arguments)

    from jaxlm.model.transformer import Transformer
    from jaxlm.model.weights import count_parameters

    print(f"{'preset':16}{'parameters':>15}", *_COLUMNS, "family", sep="  ")
    for family in FAMILIES:
        for name in family.presets:
            model = ModelConfig(preset=name).resolved()
            sizes = (f"{getattr(model, column):>{len(column)},}" for column in _COLUMNS)
            print(f"{name:16}{count_parameters(Transformer(model)):>15,}", *sizes, family.model_type, sep="  ")
