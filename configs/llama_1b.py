"""TinyLlama's shape and recipe: 1.1B parameters on 3 trillion tokens.

It starts on demo data. Give it your own with --data.train, and its tokenizer with --data.tokenizer.

What `jaxlm plan --search` chooses, each with the default mesh:
    h100-1   --train.micro_batch_size 8 --train.remat matmuls
    h100-8   --train.micro_batch_size 4 --train.remat matmuls
    v5e-8    --train.micro_batch_size 2 --train.remat matmuls
    v5p-128  --train.micro_batch_size 2 --train.remat matmuls
    v6e-256  --train.micro_batch_size 2 --train.remat matmuls
"""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/llama_1b",
    model=ModelConfig(layers=22, width=2048, heads=32, kv_heads=4, mlp_width=5632, vocab_size=32_000),
    data=DataConfig(train="builtin", seq_len=2048, documents="joined"),
    train=TrainConfig(tokens=3_000_000_000_000, batch_size=512, micro_batch_size=4, remat="matmuls"),
    optim=OptimConfig(lr=4e-4, min_lr=4e-5, warmup_steps=2000, beta1=0.9, beta2=0.95, weight_decay=0.1, clip_norm=1.0),
    eval=EvalConfig(every=1000, batches=2),
)
