"""DPO with LoRA on SmolLM2-135M-Instruct, small enough for a CPU. Give it preference pairs with --data.train."""

from jaxlm import Config, DataConfig, EvalConfig, LoraConfig, ObjectiveConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/smollm2_dpo",
    init_from="HuggingFaceTB/SmolLM2-135M-Instruct",
    data=DataConfig(train="pairs.jsonl", seq_len=1024, holdout=0.05),
    objective=ObjectiveConfig(name="dpo"),
    lora=LoraConfig(rank=16),
    train=TrainConfig(epochs=1, batch_size=2),
    optim=OptimConfig(lr=1e-4, warmup_steps=4, weight_decay=0.0),
    eval=EvalConfig(every=100, batches=8),
)
