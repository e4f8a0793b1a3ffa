"""`transformers` with `peft` in a bare float32 loop, as the peer in `fine_tune.py`. Takes a JSON file, prints JSON."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def adapted_model(name: str, lora: dict) -> torch.nn.Module:
    """In training mode, which also keeps bitsandbytes from the bfloat16 kernels that some CPUs get for inference."""
    settings = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=[f"{name}_proj" for name in lora["targets"]],
        task_type="CAUSAL_LM",
    )
    options = {}
    if bits := {"none": None, "nf4": NF4, "int8": {"load_in_8bit": True}}[lora["quantize"]]:
        options = {"quantization_config": transformers.BitsAndBytesConfig(**bits), "device_map": "cpu"}
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return peft.get_peft_model(base, settings).train()


def main(job: dict) -> dict:
    torch.manual_seed(job["seed"])
    model, optim = adapted_model(job["model"], job["lora"]), job["optim"]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adam = {"betas": (optim["beta1"], optim["beta2"]), "eps": optim["eps"], "weight_decay": optim["weight_decay"]}
    optimizer = torch.optim.AdamW(trained, **adam, fused=True)

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    def losses(examples: list[dict]) -> Iterator[torch.Tensor]:
        """Each batch's share of the mean over all their tokens."""
        count = sum(label >= 0 for example in examples for label in example["labels"])
        for first in range(0, len(examples), job["batch_size"]):
            batch = examples[first : first + job["batch_size"]]
            # Padding is on the right, so it needs no mask, and attention takes its fastest path.
            ids, labels = padded([x["input_ids"] for x in batch], 0), padded([x["labels"] for x in batch], -100)
            yield model(input_ids=ids, labels=labels, use_cache=False, num_items_in_batch=count).loss

    next(losses(job["steps"][0][:1])).backward()  # a warm-up, which changes no weight
    started = time.perf_counter()
    for examples, lr in zip(job["steps"], job["learning_rates"], strict=True):
        optimizer.zero_grad()
        for loss in losses(examples):
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, optim["clip_norm"] or float("inf"))
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with torch.no_grad():
        return {"seconds": seconds, "peak_bytes": peak, "val_loss": float(sum(losses(job["held_out"])))}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
