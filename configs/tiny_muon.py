"""`tiny` with Muon and a high learning rate for the embeddings and head, as tuned by `benchmarks/optimizers.py`."""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/tiny_muon",
    model=ModelConfig(layers=4, width=256, heads=4, kv_heads=2, mlp_width=688, vocab_size=8192),
    data=DataConfig(train="builtin", seq_len=256),
    train=TrainConfig(steps=150, batch_size=8),
    optim=OptimConfig(name="muon", lr=8e-3, embedding_lr=0.064, warmup_steps=20),
    eval=EvalConfig(every=50, batches=2, prompt="def read_file(path):"),
)
