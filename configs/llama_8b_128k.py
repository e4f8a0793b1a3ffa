"""Extends a `llama_8b` run from 8,192 tokens to 131,072, with Llama 3.1's RoPE scaling, on 32 or more H100s.

It needs that run in runs/llama_8b, or another model with --init_from. It starts on demo data; give it long documents
with --data.train.
"""

from jaxlm import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    MeshConfig,
    ModelConfig,
    OptimConfig,
    TrainConfig,
)

config = Config(
    out_dir="runs/llama_8b_128k",
    init_from="runs/llama_8b",
    model=ModelConfig(context_length=131_072, rope_scaling="llama3", rope_factor=8.0, rope_original_length=8192),
    data=DataConfig(train="builtin", seq_len=131_072, documents="isolated"),
    mesh=MeshConfig(context=8),
    train=TrainConfig(tokens=20_000_000_000, batch_size=32),
    optim=OptimConfig(lr=2e-5, min_lr=2e-6, warmup_steps=200, beta1=0.9, beta2=0.95, weight_decay=0.1, clip_norm=1.0),
    eval=EvalConfig(every=250, batches=1),
    checkpoint=CheckpointConfig(every=100),
)
