"""Whole runs of DPO, GRPO and distillation. `test_trl_parity.py` checks their losses."""

import io
import json
import math
import runpy
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import ModelConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.config.user_code import collect_user_code
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import open_model
from jaxlm.inference.generation import Generator
from jaxlm.monitor.report import render_report
from jaxlm.training import autofit
from jaxlm.training.run_folder import write_config
from tests.data.chats import write_rows, write_tokenizer
from tests.formats.support import logits_of, write_model
from tests.support import ROOT, assert_trees_close, config_file, published, saved_arrays, small_program
from tests.training.post_training import CALLS, REWARDS, post_config, prompt_rows, write_base
from tests.training.runs import assert_same_run, events, fit, history, wrap_step

slow, exhaustive = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]
LORA = {"lora.rank": 2, "lora.dropout": 0.1, "optim.lr": 0.01}
NO_VALIDATION = {"eval.at_start": False, "eval.at_end": False}


@pytest.fixture(autouse=True)
def one_device(use_devices):
    use_devices(1)
    CALLS.clear()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("dpo", {}, marks=slow),
        pytest.param("grpo", LORA | {"objective.beta": 0.1}, marks=slow),
        pytest.param("distill", LORA, marks=slow),
        pytest.param("dpo", LORA | {"lora.also_train": ("norms", "head")}, marks=exhaustive),
        pytest.param("grpo", {"objective.beta": 0.1, "init_from": None, "data.tokenizer": "bytes"}, marks=exhaustive),
        pytest.param("distill", {"train.precision": "fp16-mixed"}, marks=exhaustive),
    ],
)
def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path, name, changes):
    model = {"model": ModelConfig(layers=1, width=32, heads=2)} if "init_from" in changes else {}
    config = post_config(name, tmp_path, {"eval.every": 3} | changes | model)
    fit(config, {"out_dir": str(tmp_path / "unbroken")})
    fit(config, {"train.stop_at": 3})
    fit(config)
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)

    start, first, *_, last = history(config.out_dir)
    if name == "dpo":  # the reference is the model at step 0, and stays so
        assert (start["val_loss"], first["loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-5)
        assert last["val_reward_margin"] > 0.01
        assert last["val_reward_accuracy"] > 0.8
    if name == "grpo":
        assert (first["kl"] < 1e-9, last["kl"] > 1e-6, "val_reward" in last) == (True, True, True)
        assert "[reward " in events(config.out_dir, "sample")[-1]["text"]
    if name == "distill":
        assert last["val_kl"] < start["val_kl"]
    assert {"dpo": "Reward margin", "grpo": "entropy", "distill": "KL divergence"}[name] in render_report(
        [config.out_dir]
    )


@pytest.mark.parametrize("name", [pytest.param(name, marks=exhaustive) for name in ("dpo", "distill")])
def test_the_mesh_and_the_micro_batch_size_change_only_rounding(tmp_path, use_devices, name):
    loss = {"objective.loss": "reverse_kl", "objective.temperature": 2.0} if name == "distill" else {}
    changes = {"objective.ce_weight": 0.5, "optim.name": "sgd", "optim.lr": 0.03, "data.holdout": 0.2}
    config = post_config(name, tmp_path, changes | loss | {"eval.at_start": False})
    if name == "distill":  # a table that `mesh.tensor` does not divide, and that is smaller than the student's
        write_base(tmp_path / "teacher", layers=1, width=48, vocab_size=259)
    fit(config)
    expected = history(config.out_dir)
    for devices, settings in [
        (1, {"train.micro_batch_size": 2}),
        (8, {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}),
    ]:
        use_devices(devices)
        fit(config, {"out_dir": (folder := str(tmp_path / str(devices))), "train.micro_batch_size": 1} | settings)
        print(max(abs(row["loss"] - other["loss"]) for row, other in zip(history(folder), expected, strict=True)))
        assert history(folder) == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in expected]
        assert_trees_close(*(saved_arrays(f"{run}/checkpoints/6") for run in (folder, config.out_dir)), 1e-5)


@slow
def test_lora_s_reference_is_its_base_and_takes_no_memory(tmp_path, monkeypatch):
    config, sizes = post_config("dpo", tmp_path, LORA | NO_VALIDATION), []
    peak = autofit.peak_bytes
    monkeypatch.setattr(autofit, "peak_bytes", lambda step: sizes.append(step.memory_analysis()) or peak(step))
    fit(config)
    fit(config, {"out_dir": str(tmp_path / "named"), "objective.reference": config.init_from})
    assert history(config.out_dir) == [pytest.approx(row, abs=1e-5) for row in history(tmp_path / "named")]
    with pytest.raises(InputError, match="reference or teacher fingerprint: was"):
        fit(config, {"out_dir": str(tmp_path / "named")})
    weights = 4 * sum(x.size for x in write_model(tmp_path / "other").values())
    assert sizes[1].argument_size_in_bytes - sizes[0].argument_size_in_bytes == weights


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_reference_that_trains_on_is_pinned_and_one_that_changed_is_refused(tmp_path):
    sft = post_config("distill", tmp_path, NO_VALIDATION | {"out_dir": str(tmp_path / "sft")})
    fit(sft, {"train.stop_at": 2})
    config = post_config("dpo", tmp_path, NO_VALIDATION | {"init_from": sft.out_dir})
    fit(config, {"out_dir": str(tmp_path / "unbroken")})
    fit(config, {"train.stop_at": 3})
    fit(sft)
    fit(config)
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)

    shutil.move(tmp_path / "sft/checkpoints/2", tmp_path / "moved")
    with pytest.raises(InputError, match=r"started with .*checkpoints/2.*give a copy of it in objective\.reference"):
        fit(config)
    assert fit(config, {"objective.reference": str(tmp_path / "moved")})["step"] == 6

    write_base(tmp_path / "teacher", layers=2)
    with pytest.raises(InputError, match="reference or teacher fingerprint: was"):
        fit(sft)
    with pytest.raises(InputError, match="its first weights are no reference"):
        fit(config, {"out_dir": sft.out_dir, "init_from": sft.init_from, "allow_changes": True})


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    config = post_config("distill", tmp_path)
    write_model(tmp_path / "teacher", vocab_size=300)
    write_tokenizer(tmp_path / "teacher")
    with pytest.raises(InputError, match=r"objective\.teacher: .* another vocabulary.* Id 257 is '<s>' there and None"):
        fit(config)
    shutil.rmtree(tmp_path / "teacher")
    with pytest.raises(InputError, match=r"^objective\.teacher: "):
        fit(config)
    assert not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
    ("devices", "settings", "model"),
    [
        (1, {}, {}),
        pytest.param(
            8, {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.batch_size": 12}, {}, marks=exhaustive
        ),
        pytest.param(1, {}, {"window": 4, "experts": 4, "experts_per_token": 2, "expert_width": 8}, marks=exhaustive),
    ],
)
def test_completions_are_the_training_weights_own_and_end_at_their_stop(
    tmp_path, use_devices, devices, settings, model
):
    """Near temperature 0, sampling with a shared prefill must give what the full forward pass finds likeliest."""
    use_devices(devices)
    changes = {"objective.temperature": 1e-5, "train.steps": 1, "data.seq_len": 48} | NO_VALIDATION | settings
    changes |= {"optim.balance_loss": 0.0, "optim.router_z_loss": 0.0} if model else {}
    config = post_config("grpo", tmp_path, changes)
    config = override(config, {"init_from": write_base(tmp_path / "own", stops=range(200, 240), **model)})
    row, (call,) = fit(config), CALLS
    ids = np.zeros((config.train.batch_size, 48), int)
    wholes = [[*prompt.encode(), *own] for prompt, own in zip(call["prompts"], call["completion_ids"], strict=True)]
    for number, whole in enumerate(wholes):
        ids[number, : len(whole)] = whole
    likeliest = np.asarray(logits_of(config.init_from, ids))[..., :257].argmax(-1)
    for prompt, own, best in zip(call["prompts"], call["completion_ids"], likeliest, strict=True):
        assert own == best[len(prompt) - 1 :][: len(own)].tolist()
        stops = [token in (*range(200, 240), 256) for token in own]
        assert not any(stops[:-1])
        assert stops[-1] or len(own) == 8
    assert len(set(call["prompts"])) == config.train.batch_size // 4
    assert call["scale"] == [100 + int(prompt.split()[0]) for prompt in call["prompts"]]
    assert row["completion_length"] == np.mean(list(map(len, call["completion_ids"])))
    assert row["grad_norm"] == 0  # no completion is better than its group


def test_a_prompt_is_read_once_and_sampling_ends_when_all_have_stopped(tmp_path, monkeypatch):
    shapes, start = [], Generator.__init__

    def counting(self, *arguments):
        start(self, *arguments)
        forward = self._forward
        self._forward = lambda *given: shapes.append(given[2].shape) or forward(*given)

    monkeypatch.setattr(Generator, "__init__", counting)
    config = post_config("grpo", tmp_path, {"train.steps": 1, "data.seq_len": 48} | NO_VALIDATION)
    write_rows(tmp_path / "grpo.jsonl", [row | {"prompt": row["prompt"][:9]} for row in prompt_rows()])
    row = fit(config, {"init_from": write_base(tmp_path / "own", stops=range(256))})
    assert shapes == [(2, 16), (8, 1)]  # one token is decoded ahead
    assert (row["completion_length"], row["completions_truncated"], set(CALLS[0]["completions"])) == (1, 0, {""})


@slow
def test_prompts_that_do_not_fit_together_are_sampled_in_turns(tmp_path):
    config = post_config("grpo", tmp_path, {"train.steps": 2, "train.batch_size": 16} | NO_VALIDATION)
    fit(config, {"out_dir": str(tmp_path / "together")})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autofit, "sampling_peak", lambda each: 0 if each.prompts_at_once < 3 else math.inf)
        fit(config, {"train.stop_at": 1})
    fit(config)
    assert open_model(config.out_dir).checkpoint.metadata["prompts_at_once"] == 2
    assert [call["completion_ids"] for call in CALLS[:2]] == [call["completion_ids"] for call in CALLS[2:]]


def fails_at_step_3(prompts, trainer_state):
    return [math.nan if trainer_state.global_step == 2 and at == 5 else 0 for at, _ in enumerate(prompts)]


def test_a_reward_that_fails_names_its_row_and_loses_no_step(tmp_path):
    path = f"{__name__}.fails_at_step_3"
    config = post_config("grpo", tmp_path, {"objective.rewards": (f"{REWARDS}.recorded", path)} | NO_VALIDATION)
    with pytest.raises(InputError) as error:
        fit(config)
    line = CALLS[2]["scale"][5] - 100 + 1
    assert f"{path} returned nan, which is not a finite number\nThe row is {config.data.train}:{line}," in str(
        error.value
    )
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["2"]


@slow
def test_the_spike_guard_ignores_a_policy_loss_s_value(tmp_path, monkeypatch):
    def jumping(step):
        losses = iter([0.0] * 20 + [50.0] * 8 + [math.nan] * 5 + [0.0] * 50)

        def call(*arguments):
            state, measures = step(*arguments)
            return state, measures | {"loss": np.float32(next(losses))}

        return call

    wrap_step(monkeypatch, jumping)
    config = post_config("grpo", tmp_path, {"train.steps": 36, "recovery.snapshot_every": 1} | NO_VALIDATION)
    assert fit(config)["step"] == 36
    assert [event["skipped"] for event in events(config.out_dir, "rolled_back")] == [[28, 33]]


@pytest.mark.parametrize("name", ["dpo", "grpo", "distill"])
def test_inspect_prepare_and_plan(tmp_path, capsys, name):
    path = str(config_file(post_config(name, tmp_path), tmp_path / "config.py"))
    assert main(["inspect", "--config", path]) == main(["prepare", "--config", path, "--check"]) == 0
    assert main(["prepare", "--config", path]) == 0
    shown = {
        "dpo": ["segment 2 (rejected)", " 120 "],
        "grpo": ["rows 4 to 7", "[scale] 1", " 40 "],
        "distill": ["row 7"],
    }
    out = capsys.readouterr().out
    assert [text for text in shown[name] if text not in out] == []

    def plan(*flags):  # too large to compile, so it is an estimate
        assert main(["plan", "--config", path, "--target", "v5e-4", "--mesh.data", "4", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    planned, second = plan(), {"dpo": "base", "distill": "teacher"}.get(name)
    size = sum(x.size for x in write_model(tmp_path / "own").values())
    teacher = sum(x.size for x in write_model(tmp_path / "other", layers=1, width=48, tie_embeddings=True).values())
    assert planned["weights_bytes"] == 4 * size + 2 * {"base": size, "teacher": teacher, None: 0}[second]
    assert (
        bool(planned["estimate_of_sampling"]) == ("sampling" in planned["estimate"]["seconds_of"]) == (name == "grpo")
    )


def test_a_reward_s_module_is_sent_to_workers_and_needs_permission_to_resume(tmp_path, capsys):
    (tmp_path / "my_rewards.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    config = post_config("grpo", tmp_path, {"objective.rewards": ("format", "my_rewards.one")})
    path = str(config_file(config, tmp_path / "config.py"))
    assert list(collect_user_code(lambda: jaxlm.config_from(path))[1].modules) == ["my_rewards"]
    write_config(config, {})
    assert main(["inspect", "--resume", config.out_dir]) == 2
    assert "--objective.rewards format my_rewards.one" in capsys.readouterr().err


def test_inspect_spells_out_what_the_locale_lacks(tmp_path, monkeypatch):
    path = config_file(post_config("distill", tmp_path), tmp_path / "config.py")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", "--config", str(path)]) == 0
    assert rb"caf\xe9" in out.buffer.getvalue()


def test_mfu_counts_the_reference_and_only_the_completions_head():
    def flops(**settings):
        return small_program({f"objective.{name}": value for name, value in settings.items()}).flops.masked

    assert flops(name="dpo") == pytest.approx(flops() * 4 / 3)
    assert flops() - flops(name="grpo", max_tokens=8) == 6 * 257 * 32 * 3 / 4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "precision"), [("dpo", "bf16-mixed"), ("grpo", "fp16-mixed")])
def test_half_precision_starts_near_its_reference(tmp_path, name, precision):
    config = post_config(name, tmp_path, {"train.precision": precision, "objective.beta": 0.1} | NO_VALIDATION)
    last, first = fit(config), history(config.out_dir)[0]
    assert abs(first["reward_margin" if name == "dpo" else "kl"]) < 0.02
    assert last["update_norm"] > 0


def test_pairs_under_lm_name_dpo(tmp_path):
    config = post_config("dpo", tmp_path, {"objective.name": "lm"})
    with pytest.raises(InputError, match=r"--objective\.name dpo"):
        fit(config)


# They learn. `-s` prints how well.


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=exhaustive) for seed in range(3)])
def test_grpo_learns_to_sort_digits(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(example := str(ROOT / "examples/sort_digits.py"), run_name="__main__")
    last = jaxlm.fit(jaxlm.config_from(example, seed=seed, **{"eval.every": 0}))
    print(first := history("runs/sort_digits")[0]["val_reward"], last["val_reward"])
    assert first < 0.12 < 0.8 < last["val_reward"]


@pytest.mark.reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
def test_dpo_teaches_smollm2_a_preference(tmp_path, seed):
    # Each sum is asked once, and the held-out ones are new. The right answer is preferred with its working shown.
    sums = np.random.default_rng(seed).permutation([(a, b) for a in range(10, 30) for b in range(10, 30)])[:100]
    rows = [
        {"question": f"What is {a} + {b}?", "chosen": f"{a} + {b} = {a + b}", "rejected": f"It is {a + b}."}
        for a, b in sums
    ]
    changes = {"data.train": write_rows(tmp_path / "pairs.jsonl", rows), "data.holdout": 0.2, "data.seq_len": 256}
    changes |= {"train.steps": 8, "train.batch_size": 1, "eval.batches": 0, "eval.at_start": False}
    published("HuggingFaceTB/SmolLM2-135M-Instruct")
    last = jaxlm.fit(jaxlm.config_from("smollm2_dpo", out_dir=tmp_path / "run", seed=seed, **changes))
    print(last["val_reward_accuracy"], last["val_reward_margin"])
    assert last["val_reward_accuracy"] > 0.8


@pytest.fixture(scope="module")
def text_and_teacher(tmp_path_factory):
    """Python's standard library, as bytes."""
    folder = tmp_path_factory.mktemp("teacher")
    changes = {"model": ModelConfig(layers=2, width=96, heads=4), "data.tokenizer": "bytes", "data.seq_len": 64}
    changes |= {"train.steps": 800, "train.batch_size": 16, "optim.lr": 4e-3, "eval.prompt": None, "eval.batches": 20}
    config = override(
        jaxlm.config_from("tiny", out_dir=folder), changes | NO_VALIDATION | {"eval.every": 0, "eval.at_end": True}
    )
    with pytest.MonkeyPatch.context() as patch:
        first = jax.devices()[:1]
        patch.setattr(jax, "devices", lambda *_: first)
        jaxlm.fit(config)
    return config


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
def test_a_distilled_student_beats_the_same_student_alone(tmp_path, text_and_teacher, seed):
    changes = {
        "model": ModelConfig(layers=2, width=48, heads=2),
        "train.steps": 400,
        "train.batch_size": 4,
        "seed": seed,
    }
    student = override(text_and_teacher, changes)
    alone = fit(student, {"out_dir": str(tmp_path / "alone")})
    teacher = {"objective.name": "distill", "objective.teacher": text_and_teacher.out_dir}
    distilled = fit(student, {"out_dir": str(tmp_path / "distilled")} | teacher)
    print(distilled["val_loss"], alone["val_loss"])
    assert distilled["val_loss"] < alone["val_loss"]
