"""One step of plain SGD in jaxlm and in TRL, from the same weights on the same rows. `-s` prints the errors."""

import numpy as np
import pytest

from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.formats.export import load_on_host
from jaxlm.formats.saved_model import open_model
from jaxlm.training.starting_point import starting_point
from tests.data.chats import write_rows
from tests.training.post_training import (
    CALLS,
    REWARDS,
    pair_rows,
    post_config,
    prompt_rows,
    recorded,
    vowels,
    write_base,
)
from tests.training.runs import fit

pytestmark = pytest.mark.reference

LR = 8.0  # so large that the change in the weights shows the gradient exactly
ONE_STEP = {"train.steps": 1, "data.holdout": 0.0, "eval.at_start": False, "eval.at_end": False}
ONE_STEP |= {"optim.name": "sgd", "optim.beta1": 0.0, "optim.lr": LR, "optim.schedule": "constant"}
ONE_STEP |= {"optim.warmup_steps": 0, "optim.clip_norm": 0.0, "optim.weight_decay": 0.0, "train.micro_batch_size": 2}


@pytest.fixture(autouse=True)
def two_devices(use_devices):
    use_devices(2)


def stock(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def trainer_parts(config, rows, batch_size):
    """The settings for TRL's config, and the arguments of its trainer."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(config.init_from)
    tokenizer.pad_token = tokenizer.eos_token
    settings = {"output_dir": f"{config.out_dir}-trl", "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"per_device_train_batch_size": batch_size, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    data = datasets.Dataset.from_list(rows)
    return settings, {"model": stock(config.init_from), "processing_class": tokenizer, "train_dataset": data}


def dataset_for(config):
    config, _, tokenizer = starting_point(config)
    return open_dataset(config, find_sources(config), tokenizer)


def assert_same_step(config, row, model, theirs):
    """`theirs` has TRL's value for some of the columns of our `row`, and `model` its weights after the step."""
    model.save_pretrained(folder := f"{config.out_dir}-saved")
    before, ours, expected = (
        load_on_host(open_model(name), "float32") for name in (config.init_from, config.out_dir, folder)
    )
    errors = [np.abs(ours[name] - x).max() / np.abs(before[name] - x).max() for name, x in expected.items()]
    print(f"loss {abs(row['loss'] - theirs['loss']) / max(abs(row['loss']), 1):.1e}, gradients {max(errors):.1e}")
    assert {name: row[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("loss", "ce_weight", "form"),
    [
        pytest.param("sigmoid", 0, "text", marks=pytest.mark.exhaustive),
        ("sigmoid", 0.7, "implicit"),
        ("ipo", 0, "messages"),
        ("simpo", 0, "text"),
    ],
)
def test_dpo(tmp_path, loss, ce_weight, form):
    import trl
    from trl.experimental import cpo

    rows, settings = pair_rows(23), {"objective.loss": loss, "objective.beta": 0.3, "objective.ce_weight": ce_weight}
    if form == "implicit":
        rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    if form == "messages":
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows = [{name: [{"role": roles[name], "content": text}] for name, text in row.items()} for row in rows]
        # TRL also trains on what a template writes after the stop token, so this one writes nothing there.
        template = "{% for m in messages %}{{ m.content }}{{ '>' if m.role == 'user' else eos_token }}{% endfor %}"
        (tmp_path / "chat.jinja").write_text(template)
        settings["init_from"] = write_base(tmp_path / "chat", template=str(tmp_path / "chat.jinja"))
    if loss != "simpo":
        settings["objective.reference"] = write_base(tmp_path / "reference", layers=3)
    config = post_config("dpo", tmp_path, ONE_STEP | settings | {"data.seq_len": 64})
    # Every pair once, in as many rows as the devices divide.
    while write_rows(tmp_path / "dpo.jsonl", rows) and dataset_for(config).rows_per_epoch % 4:
        rows.pop()
    row = fit(config, {"train.batch_size": dataset_for(config).rows_per_epoch})

    settings, parts = trainer_parts(config, rows, len(rows))
    if loss == "simpo":
        trainer = cpo.CPOTrainer(args=cpo.CPOConfig(**settings, beta=0.3, loss_type=loss, cpo_alpha=0), **parts)
    else:
        losses = {"loss_type": [loss, "sft"], "loss_weights": [1, ce_weight]} if ce_weight else {"loss_type": [loss]}
        reference = stock(config.objective.reference)
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings, beta=0.3, **losses), ref_model=reference, **parts)
    trainer.train()
    logged = trainer.state.log_history[0]
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    names |= {"reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected"}
    assert_same_step(config, row, trainer.model, {ours: logged[theirs] for ours, theirs in names.items()})


@pytest.mark.parametrize(
    ("loss", "beta", "temperature"), [("dapo", 0, 1), ("dapo", 0.2, 0.7), ("grpo", 0.2, 1), ("dr_grpo", 0, 1)]
)
def test_grpo_on_the_same_completions(tmp_path, loss, beta, temperature):
    import trl

    settings = {"objective.loss": loss, "objective.beta": beta, "objective.temperature": temperature}
    settings |= {
        "objective.rewards": (f"{REWARDS}.recorded", f"{REWARDS}.vowels"),
        "objective.reward_weights": (1, 0.3),
    }
    settings |= {"objective.reference": write_base(tmp_path / "reference", layers=3, vocab_size=257)} if beta else {}
    # No padding in the table, which jaxlm would leave out of the entropy.
    settings["init_from"] = write_base(tmp_path / "own", stops=range(200, 240), vocab_size=257)
    config = post_config("grpo", tmp_path, ONE_STEP | settings | {"train.batch_size": 16})
    CALLS.clear()
    row, ours = fit(config), CALLS[0]
    assert len(set(map(len, ours["completion_ids"]))) > 2

    rows = [next(row for row in prompt_rows() if row["prompt"] == prompt) for prompt in ours["prompts"][::4]]
    settings, parts = trainer_parts(config, rows, 16)
    settings |= {"loss_type": loss, "beta": beta, "temperature": temperature, "reward_weights": [1, 0.3]}
    settings |= {"num_generations": 4, "max_completion_length": 8, "shuffle_dataset": False}
    trainer = trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=[recorded, vowels], **parts)
    trainer._generate_single_turn = lambda *_: (ours["completion_ids"], None, None)
    if beta:
        from trl.trainer.grpo_trainer import add_fused_lm_head

        trainer.ref_model = stock(config.objective.reference)
        add_fused_lm_head(trainer.ref_model, temperature=temperature)
    trainer.train()
    assert all(CALLS[1][name] == ours[name] for name in ("prompts", "completion_ids", "scale"))
    logged = trainer.state.log_history[0]
    names = {"loss": "loss", "reward": "reward", "reward/vowels": "rewards/vowels/mean", "entropy": "entropy"}
    names |= {"completion_length": "completions/mean_length"} | ({"kl": "kl"} if beta and loss == "dapo" else {})
    assert_same_step(config, row, trainer.model, {ours: logged[theirs] for ours, theirs in names.items()})


@pytest.mark.parametrize(
    ("loss", "temperature", "ce_weight"),
    [("forward_kl", 2, 0.5), pytest.param("reverse_kl", 0.8, 0, marks=pytest.mark.exhaustive)],
)
def test_distillation(tmp_path, loss, temperature, ce_weight):
    import torch
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    settings = {"objective.loss": loss, "objective.temperature": temperature, "objective.ce_weight": ce_weight}
    config = post_config("distill", tmp_path, ONE_STEP | settings | {"data.documents": "joined_no_eod_loss"})
    row = fit(config)

    tokens, targets, _, _, weights = map(torch.tensor, dataset_for(config).batch(1))
    student, teacher = stock(config.init_from), stock(config.objective.teacher).requires_grad_(False)
    hidden = [model.model(tokens.long()).last_hidden_state for model in (student, teacher)]
    heads, is_reverse = (student.lm_head.weight, teacher.lm_head.weight), float(loss == "reverse_kl")
    kl = _chunked_divergence_loss(*hidden, *heads, weights.long(), is_reverse, temperature=temperature)[0]
    cross_entropy = torch.nn.functional.cross_entropy(
        student.lm_head(hidden[0])[weights > 0], targets[weights > 0].long()
    )
    (total := kl + ce_weight * cross_entropy).backward()
    torch.optim.SGD(student.parameters(), LR).step()
    assert_same_step(
        config, row, student, {"loss": total.item(), "kl": kl.item(), "cross_entropy": cross_entropy.item()}
    )
