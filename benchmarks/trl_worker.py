"""TRL's `DPOTrainer` or `GRPOTrainer`, as the peer in `post_training.py`. Takes a JSON file, prints JSON."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.step_ends.append(time.perf_counter())


def length_reward(completions: list, **_: object) -> list[float]:
    """The time does not depend on the rewards' values."""
    return [float(len(completion[0]["content"])) for completion in completions]


def main(job: dict, folder: str) -> dict:
    lora, objective = job["lora"], job["objective"]
    # jaxlm's steps hold varying numbers of pairs, and TRL's hold their mean.
    per_step = round(len(job["timed"]) / job["steps"])
    examples = [*(job["first"] * per_step)[:per_step], *(job["timed"] * 2)[: per_step * job["steps"]]]
    rows = per_step * (objective["samples"] or 1)
    at_once = job["train"]["micro_batch_size"]
    settings = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": rows // at_once,
        "max_steps": 1 + job["steps"],
        "learning_rate": job["optim"]["lr"],
        "beta": objective["beta"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    targets, clock = [f"{name}_proj" for name in lora["targets"]], Clock()
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(job["init_from"], dtype=torch.float32),
        "processing_class": transformers.AutoTokenizer.from_pretrained(job["init_from"]),
        "peft_config": peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=targets, task_type="CAUSAL_LM"
        ),
        "train_dataset": datasets.Dataset.from_list(examples),
        "callbacks": [clock],
    }
    if objective["name"] == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings, train_sampling_strategy="sequential"), **parts)
    else:
        sampling = {"num_generations": objective["samples"], "max_completion_length": objective["max_tokens"]}
        arguments = trl.GRPOConfig(**settings, **sampling, temperature=objective["temperature"], shuffle_dataset=False)
        trainer = trl.GRPOTrainer(args=arguments, reward_funcs=length_reward, **parts)
    trainer.train()
    per_example = (clock.step_ends[-1] - clock.step_ends[0]) / (per_step * job["steps"])
    return {"per_example": per_example, "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()), scratch)))
