"""Which tensor of `transformers` holds which of jaxlm's weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared

# By module. `{}` is a layer's number.
_LLAMA = {
    "embedding": "model.embed_tokens",
    "blocks.attention_norm": "model.layers.{}.input_layernorm",
    **{f"blocks.attention.{name}": f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkvo"},
    **{f"blocks.attention.{name}_norm": f"model.layers.{{}}.self_attn.{name}_norm" for name in "qk"},
    "blocks.mlp_norm": "model.layers.{}.post_attention_layernorm",
    **{f"blocks.mlp.{name}": f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
    "norm": "model.norm",
    "head": "lm_head",
}
_NEOX = {
    "embedding": "gpt_neox.embed_in",
    "blocks.attention_norm": "gpt_neox.layers.{}.input_layernorm",
    **{f"blocks.attention.{name}": "gpt_neox.layers.{}.attention.query_key_value" for name in "qkv"},
    "blocks.attention.o": "gpt_neox.layers.{}.attention.dense",
    "blocks.mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
    "blocks.mlp.up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
    "blocks.mlp.down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
    "norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
}


def module_names(config: ModelConfig) -> dict[str, str]:
    return _NEOX if config.norm == "layer" else _LLAMA


class Group(NamedTuple):
    """A tensor in each layer, or one outside the layers, and the weights that it holds."""

    tensors: list[str]
    weights: list[str]  # one, or q, k and v, which GPT-NeoX interleaves head by head
    shape: tuple[int, ...]  # of each tensor
    heads: int

    @property
    def is_stacked(self) -> bool:
        return self.weights[0].startswith("blocks.")

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        """One layer of each of the weights."""
        parts = [tensor]
        if len(self.weights) > 1:
            by_head = tensor.reshape(self.heads, 3, -1, *self.shape[1:])
            parts = [by_head[:, part].reshape(-1, *self.shape[1:]) for part in range(3)]
        return [part.T if self.is_stacked else part for part in parts]  # PyTorch's kernels are [outputs, inputs]

    def join(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`. Always contiguous: safetensors would save a transposed view wrongly."""
        parts = [weight.T if self.is_stacked else weight for weight in weights]
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0])
        by_head = [part.reshape(self.heads, -1, *self.shape[1:]) for part in parts]
        return np.ascontiguousarray(np.stack(by_head, axis=1).reshape(self.shape))


def groups(config: ModelConfig) -> Iterator[Group]:
    params = declared(Transformer(config))
    holders: dict[str, list[str]] = {}
    for name in sorted(params, key=lambda name: (".q." not in name, name)):  # q, k, v
        module = module_names(config)[name.rpartition(".")[0] or name]
        holders.setdefault(f"{module}.{'bias' if name.endswith('.bias') else 'weight'}", []).append(name)
    for pattern, weights in holders.items():
        shape, tensors = params[weights[0]].shape, [pattern]
        if "{}" in pattern:
            shape, tensors = shape[:0:-1], [pattern.format(layer) for layer in range(config.layers)]
        yield Group(tensors, weights, (len(weights) * shape[0], *shape[1:]), config.heads)
