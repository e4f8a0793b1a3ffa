"""Qwen3-30B-A3B's shape: 128 experts, 8 for each token. Sequences of 4,096 tokens, and batches of 4 million tokens.

It starts on demo data. Give it your own with --data.train, and its tokenizer with --data.tokenizer.
"""

from jaxlm import Config, DataConfig, EvalConfig, MeshConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/qwen3_30b_a3b",
    model=ModelConfig(
        layers=48,
        width=2048,
        heads=32,
        kv_heads=4,
        head_dim=128,
        qk_norm=True,
        experts=128,
        experts_per_token=8,
        expert_width=768,
        vocab_size=151_936,
        rope_theta=1e6,
        norm_eps=1e-6,
    ),
    data=DataConfig(train="builtin", seq_len=4096, documents="isolated"),
    train=TrainConfig(tokens=1_000_000_000_000, batch_size=1024),
    optim=OptimConfig(lr=3e-4, min_lr=3e-5, warmup_steps=2000),
    mesh=MeshConfig(data=1),  # one node of 8 H100s cannot hold a replica
    eval=EvalConfig(every=1000, batches=1),
)
