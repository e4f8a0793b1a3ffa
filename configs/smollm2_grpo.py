"""GRPO with LoRA on SmolLM2-135M-Instruct, small enough for a CPU. Give it questions and answers with --data.train."""

from jaxlm import Config, DataConfig, EvalConfig, LogConfig, LoraConfig, ObjectiveConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/smollm2_grpo",
    init_from="HuggingFaceTB/SmolLM2-135M-Instruct",
    data=DataConfig(train="questions.jsonl", seq_len=320, holdout=0.05),
    objective=ObjectiveConfig(name="grpo", rewards=("exact_answer", "format"), max_tokens=128),
    lora=LoraConfig(rank=16),
    train=TrainConfig(steps=100, batch_size=16),
    optim=OptimConfig(lr=1e-4, warmup_steps=4, weight_decay=0.0),
    eval=EvalConfig(every=50, batches=2),
    log=LogConfig(every=1),
)
