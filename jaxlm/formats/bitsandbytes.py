"""Reading weights that bitsandbytes has stored in 4 bits: NF4 or FP4, with or without double quantization.

Beside a packed tensor `NAME`, a file has `NAME.absmax` and `NAME.quant_map`, perhaps `NAME.nested_absmax` and
`NAME.nested_quant_map`, and the rest of the state as JSON, in `NAME.quant_state.bitsandbytes__nf4` or `__fp4`.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxlm.errors import InputError
from jaxlm.formats.family import Json
from jaxlm.model.quantization import BLOCK, NESTED_BLOCK, NF4_LEVELS, SCALE_LEVELS, PackedNF4

STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
_OUTSIDE_THE_LAYERS = re.compile("lm_head|embed|vision|visual|projector|merger|modality")


def is_4bit(quantization: Any) -> bool:
    """Whether the `quantization_config` of a config.json is bitsandbytes' in 4 bits."""
    return isinstance(quantization, dict) and bool(quantization.get("load_in_4bit"))


def is_all_nf4(quantization: Json) -> bool:
    """Whether a 4-bit `quantization_config` stores every projection of the layers as `lora.quantize=nf4` does."""
    return (
        quantization.get("bnb_4bit_quant_type") == "nf4"
        and bool(quantization.get("bnb_4bit_use_double_quant"))
        and all(_OUTSIDE_THE_LAYERS.search(str(name)) for name in quantization.get("llm_int8_skip_modules") or [])
    )


class FourBitTensor:
    """`state` is the name of its JSON. `read` and `shapes` are of the file's own tensors."""

    def __init__(self, state: str, read: Callable[[str], np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.name, self._read = STATE.sub(r"\1", state), read
        try:
            settings = json.loads(read(state).tobytes())
            outputs, inputs = map(int, settings["shape"])
            self._block, self._nested_block = int(settings["blocksize"]), int(settings.get("nested_blocksize", 0))
            self._offset = np.float32(settings["nested_offset"] if self._nested_block else 0)
            sizes = {".absmax": -(-outputs * inputs // self._block), ".quant_map": 16}
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{state} is not a state of bitsandbytes ({error!r}); download it again") from None
        if self._nested_block:
            sizes |= {".nested_absmax": -(-sizes[".absmax"] // self._nested_block), ".nested_quant_map": 256}
        for suffix, size in sizes.items():
            if math.prod(shapes.get(self.name + suffix, (0,))) != size:
                raise InputError(f"{self.name}{suffix} is missing or does not have {size:,} values; download it again")
        self.shape, self.parts = (outputs, inputs), [state, *(self.name + suffix for suffix in sizes)]

    def as_nf4(self) -> PackedNF4 | None:
        """Its own bytes, if they are in the form of `lora.quantize=nf4`."""
        if (self._block, self._nested_block) != (BLOCK, NESTED_BLOCK):
            return None
        tables = ((self._part("quant_map"), NF4_LEVELS), (self._part("nested_quant_map"), SCALE_LEVELS))
        if not all(np.allclose(theirs, ours, atol=0) for theirs, ours in tables):
            return None
        return PackedNF4(self._packed(), self._part("absmax"), self._part("nested_absmax"), self._offset)

    def dequantized(self) -> np.ndarray:
        """[outputs, inputs], in float32."""
        scales, levels, size = self._part("absmax"), self._part("quant_map").astype(np.float32), math.prod(self.shape)
        if self._nested_block:
            ranges = self._part("nested_absmax").repeat(self._nested_block)[: len(scales)]
            scales = self._part("nested_quant_map")[scales] * ranges + self._offset
        values = np.stack([levels.repeat(16), np.tile(levels, 16)], -1)[self._packed()].ravel()[:size]
        values *= scales.repeat(self._block)[:size]
        return values.reshape(self.shape)

    def _part(self, name: str) -> np.ndarray:
        return self._read(f"{self.name}.{name}").ravel()

    def _packed(self) -> np.ndarray:
        """For FSDP, a file may hold these bytes as floats."""
        packed, size = self._read(self.name).ravel().view(np.uint8), math.ceil(math.prod(self.shape) / 2)
        if not 0 <= len(packed) - size < 4:
            raise InputError(f"{self.name} has {len(packed):,} bytes, not the {size:,} of its shape {self.shape}")
        return packed[:size]
