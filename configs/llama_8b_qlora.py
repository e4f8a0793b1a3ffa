"""QLoRA on Llama 3.1 8B Instruct, for one 24 GB GPU. Give it conversations with --data.train."""

from jaxlm import CheckpointConfig, Config, DataConfig, EvalConfig, LoraConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/llama_8b_qlora",
    init_from="meta-llama/Llama-3.1-8B-Instruct",
    data=DataConfig(train="conversations.jsonl", seq_len=2048),
    lora=LoraConfig(rank=16, quantize="nf4"),
    train=TrainConfig(epochs=1, batch_size=8),
    optim=OptimConfig(lr=2e-4, warmup_steps=20, weight_decay=0.0),
    eval=EvalConfig(every=100, batches=8),
    checkpoint=CheckpointConfig(every=100),
)
