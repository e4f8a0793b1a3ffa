"""Llama 3 8B's shape, with sequences of 8,192 tokens and batches of 4 million tokens.

It starts on demo data. Give it your own with --data.train, and its tokenizer with --data.tokenizer.
"""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/llama_8b",
    model=ModelConfig(preset="llama3-8b"),
    data=DataConfig(train="builtin", seq_len=8192, documents="isolated"),
    train=TrainConfig(tokens=1_000_000_000_000, batch_size=512),
    optim=OptimConfig(lr=3e-4, min_lr=3e-5, warmup_steps=2000, beta1=0.9, beta2=0.95, weight_decay=0.1, clip_norm=1.0),
    eval=EvalConfig(every=1000, batches=1),
)
