"""`tiny` as a mixture of experts: 39M parameters, of which a token uses 7M. Each MLP is 2 of 32 half-width experts."""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/tiny_moe",
    model=ModelConfig(
        layers=4, width=256, heads=4, kv_heads=2, vocab_size=8192, experts=32, experts_per_token=2, expert_width=344
    ),
    data=DataConfig(train="builtin", seq_len=256),
    train=TrainConfig(steps=150, batch_size=8),
    optim=OptimConfig(lr=2e-3, warmup_steps=20),
    eval=EvalConfig(every=50, batches=2, prompt="def read_file(path):"),
)
