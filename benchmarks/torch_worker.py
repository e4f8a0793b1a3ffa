"""The PyTorch peers: LitGPT's model, or that of `transformers`, in a bare loop that trains in turns.

Its batches are random and already in memory, and it logs and saves nothing, which can only favour it.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Job = dict[str, Any]
Peer = tuple[torch.nn.Module, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
"""A model, and its mean loss from tokens and targets."""

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def litgpt_peer(job: Job) -> Peer:
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    shape = job["model"]
    model = GPT(
        Config(
            block_size=job["seq_len"],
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
    )
    if shape["tie_embeddings"]:
        model.lm_head.weight = model.transformer.wte.weight
    forward = torch.compile(model) if job["compile"] else model
    return model, lambda tokens, targets: chunked_cross_entropy(forward(tokens), targets)


def transformers_peer(job: Job) -> Peer:
    """Compiled a block at a time, and the head together with the loss, so that no float32 logits are kept."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**job["model"]), attn_implementation="sdpa")
    body, head = model.base_model, model.get_output_embeddings()
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or it would quietly run uncompiled
    for block in body.layers:
        block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def cross_entropy(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(head(hidden).flatten(0, 1).float(), targets.flatten())

    return model, lambda tokens, targets: cross_entropy(body(tokens, use_cache=False).last_hidden_state, targets)


def experts_peer(job: Job) -> Peer:
    """With one of the expert implementations of `transformers`, eager or compiled, and no balancing loss to pay for."""
    from transformers import AutoConfig, AutoModelForCausalLM

    kernels = {"attn_implementation": "sdpa", "experts_implementation": job["experts"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**job["model"]), **kernels)
    for block in model.base_model.layers if job["compile"] else ():
        block.compile(dynamic=False)

    def mean_loss(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(tokens, use_cache=False).logits.flatten(0, 1), targets.flatten())

    return model, mean_loss


PEERS = {"litgpt": litgpt_peer, "transformers": transformers_peer, "experts": experts_peer}


def main(job: Job) -> None:
    device, rows = job["device"], job["batch_size"]
    with torch.device(device):
        model, mean_loss = PEERS[job["peer"]](job)
    if (count := sum(weight.numel() for weight in model.parameters())) != job["parameters"]:
        sys.exit(f"the two models differ: this one has {count:,} parameters, and jaxlm's {job['parameters']:,}")
    if job["precision"] == "bf16-true":
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    half = torch.float16 if job["precision"] == "fp16-mixed" else torch.bfloat16  # with no loss scale to pay for
    autocast = torch.autocast(device, half, enabled=job["precision"] != "float32")

    for line in sys.stdin:
        batches = torch.randint(job["model"]["vocab_size"], (json.loads(line), rows, job["seq_len"] + 1), device=device)
        started = time.perf_counter()
        for batch in batches:
            for part in batch.split(job["micro_batch_size"]):
                with autocast, sdpa_kernel(FASTEST_FIRST, set_priority=True):
                    loss = mean_loss(part[:, :-1], part[:, 1:])
                (loss * len(part) / rows).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if not loss.isfinite().item():  # which also waits for the device
            sys.exit("the loss is not finite")
        seconds = time.perf_counter() - started
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else on_host
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
