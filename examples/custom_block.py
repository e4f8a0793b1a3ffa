"""A custom block: attention's output passes through a learned gate, and LayerScale scales the MLP's.

jaxlm train --config tiny --model.block examples.custom_block.GatedBlock --out_dir runs/gated
"""

import jax

from jaxlm.extend import Block, Linear, weight


class GatedBlock(Block):
    def __init__(self, config):
        super().__init__(config)  # declares attention, mlp and their two norms
        # An axis is a logical name, which decides how it is sharded, and a size. None is not sharded.
        self.attention_gate = Linear(("width", config.width), (None, config.width), std=0.02)
        self.mlp_scale = weight((None, config.width), role="norm", mean=0.1)

    def __call__(self, x, rotate, attend):
        normed = self.attention_norm(x)
        gate = jax.nn.sigmoid(self.attention_gate(normed))
        x = x + gate * self.attention(normed, rotate, attend)
        x = x + self.mlp_scale[...].astype(x.dtype) * self.mlp(self.mlp_norm(x))
        return x, {"attention_gate": gate.mean(-1)}  # logged as a metric
