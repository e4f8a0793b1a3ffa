"""`tiny` with the recipe that learns most from each token, which `benchmarks/optimizers.py` compares with AdamW."""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/tiny_best",
    model=ModelConfig(
        layers=4, width=256, heads=4, kv_heads=2, mlp_width=688, vocab_size=8192, qk_norm=True, init_scale=0.25
    ),
    data=DataConfig(train="builtin", seq_len=256),
    train=TrainConfig(steps=150, batch_size=8),
    optim=OptimConfig(
        name="muon",
        muon_head=True,
        lr=0.02,
        embedding_lr=0.125,
        head_lr=0.032,
        beta1=0.7,
        warmup_steps=0,
        schedule="wsd",
        decay_share=0.7,
    ),
    eval=EvalConfig(every=50, batches=2, prompt="def read_file(path):"),
)
