"""The 1.1B model of `llama_1b` on FineWeb-Edu's sample of 10 billion tokens, straight from the Hub.

Run `jaxlm prepare --config llama_1b_fineweb` first, so that no accelerator waits while the text is tokenized.
"""

from jaxlm import config_from

config = config_from(
    "llama_1b",
    out_dir="runs/llama_1b_fineweb",
    **{
        "data.train": "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT",
        "data.holdout": 0.001,
        "train.tokens": 10_000_000_000,
        "optim.warmup_steps": 500,
        "eval.every": 500,
    },
)
