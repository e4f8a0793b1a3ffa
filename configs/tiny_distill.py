"""Distils the run of `tiny` into a student of half its depth and width. The student takes the teacher's tokenizer."""

from jaxlm import Config, DataConfig, EvalConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/tiny_distill",
    model=ModelConfig(layers=2, width=128, heads=4, kv_heads=2),
    data=DataConfig(train="builtin", seq_len=256),
    objective=ObjectiveConfig(name="distill", teacher="runs/tiny", ce_weight=0.5),
    train=TrainConfig(steps=150, batch_size=8),
    optim=OptimConfig(lr=3e-3, warmup_steps=20),
    eval=EvalConfig(every=50, batches=2),
)
