"""`transformers` with `peft` in a bare float32 loop, as the peer in `fine_tune.py`. Takes a JSON file, prints JSON."""

import json
import resource
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

CONVERSATIONS_PER_STEP = 8


def main(job: dict) -> dict:
    lora, examples = job["lora"], job["examples"]
    settings = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=[f"{name}_proj" for name in lora["targets"]],
        task_type="CAUSAL_LM",
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    model = peft.get_peft_model(base, settings).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    def step(examples: list[dict]) -> None:
        for first in range(0, len(examples), job["batch_size"]):
            batch = examples[first : first + job["batch_size"]]
            # Padding is on the right, so it needs no mask, and attention takes its fastest path.
            ids, labels = padded([x["input_ids"] for x in batch], 0), padded([x["labels"] for x in batch], -100)
            model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(examples[:1])
    started = time.perf_counter()
    for first in range(0, len(examples), CONVERSATIONS_PER_STEP):
        step(examples[first : first + CONVERSATIONS_PER_STEP])
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
