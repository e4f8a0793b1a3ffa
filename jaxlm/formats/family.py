"""What a model family's record says. The records are in `families.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jaxlm.config.model import ModelConfig
from jaxlm.config.presets import FAMILY_PRESETS, Presets

Json = dict[str, Any]
Layout = Literal["transposed", "plain", "conv"]
"""How a file stores a kernel: as [outputs, inputs], as jaxlm does, or as PyTorch's [channels, 1, taps]."""


class TensorRule:
    """A module of `transformers` and the jaxlm modules whose weights it holds, or else one tensor and its weights.

    In the name, `{}` is the layer's number, and a second `{}` is the expert's. Several modules are concatenated along
    their outputs. `interleaved_by` names a `ModelConfig` field: each module is then cut into that many pieces, and the
    pieces alternate. A rule for `blocks` also serves the other groups of layers, unless they have their own.
    """

    def __init__(
        self, module: str, *holds: str, interleaved_by: str | None = None, layout: Layout | None = None
    ) -> None:
        self.module, self.holds, self.interleaved_by, self.layout = module, holds, interleaved_by, layout


class Conversion(NamedTuple):
    """For keys of `config.json` that are not copied as they are. `read` raises `InputError` for what jaxlm lacks."""

    read: Callable[[Json], Json]  # from the file to fields of `ModelConfig`
    write: Callable[[ModelConfig], Json]


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that jaxlm knows about one `model_type`."""

    model_type: str
    architecture: str  # the model's class in `transformers`
    is_multimodal: bool = False  # jaxlm reads its `text_config`, and exports it as the family of that

    keys: dict[str, str]  # `ModelConfig` fields that are copied as they are, each with its key in `config.json`
    conversions: tuple[Conversion, ...] = ()
    defaults: Json  # what `transformers` assumes for a key that the file leaves out
    required: Json = field(default_factory=dict)  # defaults that a file must not change
    ignored: tuple[str, ...] = ()  # keys that other families refuse
    fixed: Json = field(default_factory=dict)  # `ModelConfig` fields that no key states
    activations: dict[str, str]  # each name of an activation, with its `model.activation`. The first synonym is written
    activation_key: str = "hidden_act"
    has_attention_bias: bool = False  # one boolean for the biases of all four attention projections
    # Which layers have the `sliding_window`. Qwen's start at `max_window_layers`.
    window: Literal["all", "layer_types", "qwen"] | None = None
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    rope_theta_key: str = "rope_theta"
    rope_fraction_key: str | None = None  # if RoPE can rotate only a part of each head
    heads_must_divide_width: bool = False  # whether `transformers` insists on this even when `head_dim` is given

    tensors: tuple[TensorRule, ...]  # of two rules for one module, the later one counts
    fused_experts: tuple[TensorRule, ...] = ()  # further rules for files that have the first one's tensor
    renames: dict[str, str] = field(default_factory=dict)  # regular expressions for other names that files use
    unused_tensors: tuple[str, ...] = ()  # how their names start
    reads_mxfp4: bool = False
    peft_targets: tuple[str, ...] = ("q_proj", "v_proj")  # what PEFT adapts if `target_modules` is not given
    replaces_tokenizer: bool = False  # whether `transformers` 5 ignores the tokenizer class that the folder names

    @property
    def presets(self) -> Presets:
        """Its published models."""
        return FAMILY_PRESETS.get(self.model_type, {})

    @property
    def has_conv1d(self) -> bool:
        """Whether its projections are GPT-2's `Conv1D`, which stores a kernel as [inputs, outputs]."""
        return self.rule_for("blocks.attention.q").layout == "plain"

    def rule_for(self, module: str) -> TensorRule:
        """The rule that holds a jaxlm module, such as `blocks.attention.q`."""
        return {held: rule for rule in self.tensors for held in rule.holds}[module]
