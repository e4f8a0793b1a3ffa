"""LitGPT's model in a bare PyTorch loop, as the peer in `mfu.py`. Runs in an environment of its own.

Takes the shape as JSON, and prints its result as JSON. Its batches are random and already in memory,
and it logs and saves nothing, which can only favour it.
"""

import json
import resource
import sys
import time

import torch
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy


def main(job: dict) -> dict:
    shape, rows, length = job["model"], job["batch_size"], job["seq_len"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = GPT(
        Config(
            block_size=length,
            vocab_size=shape["vocab_size"],
            padded_vocab_size=shape["vocab_size"],
            n_layer=shape["layers"],
            n_embd=shape["width"],
            n_head=shape["heads"],
            n_query_groups=shape["kv_heads"],
            intermediate_size=shape["mlp_width"],
            rotary_percentage=1.0,
            parallel_residual=False,
            bias=False,
            norm_class_name="RMSNorm",
            mlp_class_name="LLaMAMLP",
        )
    ).to(device)
    if shape["tie_embeddings"]:
        model.lm_head.weight = model.transformer.wte.weight
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if job["compile"] else model
    batches = torch.randint(shape["vocab_size"], (job["warmup"] + job["steps"], rows, length + 1), device=device)

    def train(batches: torch.Tensor) -> float:
        started = time.perf_counter()
        for batch in batches:
            for part in batch.split(job["micro_batch_size"]):
                with torch.autocast(device, torch.bfloat16, enabled=job["precision"] != "float32"):
                    loss = chunked_cross_entropy(forward(part[:, :-1]), part[:, 1:])
                (loss * len(part) / rows).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - started

    train(batches[: job["warmup"]])
    seconds = train(batches[job["warmup"] :])
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "tokens_per_s": job["steps"] * rows * length / seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else on_host,
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
