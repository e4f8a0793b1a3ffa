"""A LoRA run, from a base model to the commands that take its checkpoint."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from tests.formats.support import amend, logits_of, write_model
from tests.support import assert_trees_equal, config_file, lora_config, published, read_jsonl, saved_arrays, snapshot

TOKENS = np.arange(24).reshape(2, 12)


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    """The config of a finished run."""
    folder = tmp_path_factory.mktemp("lora")
    write_model(folder / "base")
    config = lora_config(folder, text_file, {"lora.dropout": 0.1, "lora.also_train": ("norms",)})
    jaxlm.fit(config)
    return config


def test_it_starts_at_the_base_learns_and_saves_only_what_trains(trained):
    rows = read_jsonl(f"{trained.out_dir}/metrics.jsonl")
    assert rows[-1]["val_loss"] < rows[0]["val_loss"] - 0.3
    for tree in ("params", "optimizer"):
        names = saved_arrays(Path(trained.out_dir, "checkpoints/6"), tree)
        assert all("lora_" in name or "norm" in name or "count" in name for name in names)


def test_a_sample_is_the_checkpoints_text_and_copies_no_frozen_weight(trained, tmp_path, monkeypatch):
    monkeypatch.delattr("jaxlm.training.validation.by_layer")
    config = override(trained, {"out_dir": str(tmp_path), "eval.prompt": "the", "eval.at_start": False})
    jaxlm.fit(config)
    *_, sample = (event for event in read_jsonl(tmp_path / "events.jsonl") if event["event"] == "sample")
    assert sample["text"] == "the" + jaxlm.load(tmp_path).generate("the", max_tokens=64, temperature=0.7)


def test_it_resumes_exactly_with_its_base_moved_and_refuses_another(trained, tmp_path):
    config = override(trained, {"out_dir": tmp_path / "run"})
    jaxlm.fit(override(config, {"train.stop_at": 3}))
    moved = shutil.copytree(trained.init_from, tmp_path / "moved")
    jaxlm.fit(override(config, {"init_from": moved}))
    for tree in ("params", "optimizer"):
        assert_trees_equal(*(saved_arrays(Path(run.out_dir, "checkpoints/6"), tree) for run in (config, trained)))

    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    before = snapshot(config.out_dir)
    with pytest.raises(InputError, match="base model fingerprint: was"):
        jaxlm.fit(override(config, {"init_from": moved, "allow_changes": True}))
    with pytest.raises(InputError, match=r"not those that .* was trained on"):
        jaxlm.load(config.out_dir)
    assert snapshot(config.out_dir) == before
    assert jaxlm.load(config.out_dir, base=trained.init_from).config.layers == 2
    shutil.rmtree(moved)
    with pytest.raises(InputError, match="cannot open the base model"):
        jaxlm.load(config.out_dir)


@pytest.mark.exhaustive
def test_an_adapter_stays_on_the_checkpoint_that_it_started_on(config, tmp_path, text_file):
    jaxlm.fit(override(config, {"out_dir": tmp_path / "base", "train.stop_at": 1}))
    adapting = lora_config(tmp_path, text_file, {"eval.at_start": False, "eval.at_end": False})
    jaxlm.fit(override(adapting, {"train.stop_at": 1}))
    jaxlm.fit(override(config, {"out_dir": tmp_path / "base"}))
    assert jaxlm.fit(adapting)["step"] == 6


def test_checkpoint_adapter_and_merge_are_one_model(trained, tmp_path):
    assert main(["export", trained.out_dir, str(tmp_path / "peft"), "--format", "peft"]) == 0
    assert main(["export", trained.out_dir, str(tmp_path / "hf")]) == 0
    expected = logits_of(trained.out_dir, TOKENS)
    assert np.abs(expected - logits_of(trained.init_from, TOKENS)).max() > 0.1
    for export in ("peft", "hf"):
        np.testing.assert_allclose(logits_of(tmp_path / export, TOKENS), expected, atol=1e-4)
    adapted, merged = jaxlm.load(trained.out_dir), jaxlm.load(tmp_path / "hf")
    assert adapted.generate("the cat", max_tokens=8, temperature=0) == merged.generate(
        "the cat", max_tokens=8, temperature=0
    )
    assert adapted.score("the cat sat").loss == pytest.approx(merged.score("the cat sat").loss, abs=1e-4)


def test_a_bfloat16_merge_says_how_much_it_loses(trained, tmp_path, capsys):
    for dtype in ("float32", "bfloat16"):
        assert main(["export", trained.out_dir, str(tmp_path / dtype), "--dtype", dtype]) == 0
    base, exact, rounded = (
        np.concatenate(
            [
                x.ravel()
                for name, x in sorted(safetensors.numpy.load_file(Path(folder, "model.safetensors")).items())
                if "proj" in name
            ]
        )
        for folder in (trained.init_from, tmp_path / "float32", tmp_path / "bfloat16")
    )
    assert (rounded == exact.astype(ml_dtypes.bfloat16)).all()
    kept = rounded.astype(np.float32) - base.astype(ml_dtypes.bfloat16).astype(np.float32)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("warning"))
    assert f"loses {np.linalg.norm(kept - (exact - base)) / np.linalg.norm(exact - base):.1%} of the adapter" in warning
    assert "--dtype float32" in warning
    assert "--format peft" in warning


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora.targets q query", "one of q, k, v, o, gate, up, down), not ('q', 'query')"),
        ("--lora.also_train bias", "one of norms, embeddings, head"),
        ("--init_from none", "LoRA needs a model to adapt"),
        ("--lora.rank 8 --allow_changes", "lora.rank: was 4, now 8"),
        ("--lora.rank 0 --lora.dropout 0 --lora.also_train [] --allow_changes", "lora.rank: was 4, now 0"),
    ],
)
def test_bad_settings_are_refused_at_the_start(trained, tmp_path, capsys, flags, cause):
    assert main(["train", "--config", str(config_file(trained, tmp_path / "c.py")), *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_adapters_that_cannot_be_honoured_are_refused(trained, tmp_path, capsys):
    def refusal(*arguments):
        assert main(["export", *map(str, arguments)]) == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    out, adapter = tmp_path / "out", tmp_path / "adapter"
    assert "has no LoRA adapter" in refusal(trained.init_from, out, "--format", "peft")
    assert "weights that this export reads" in refusal(trained.out_dir, trained.init_from, "--overwrite")
    assert "model.rope_theta" in refusal(trained.out_dir, out, "--format", "peft", "--model.rope_theta", "5")
    main(["export", trained.out_dir, str(adapter), "--format", "peft"])
    write_model(tmp_path / "wider", mlp_width=64)
    assert "does not fit its base" in refusal(adapter, out, "--base", tmp_path / "wider")
    amend(adapter / "adapter_config.json", use_dora=True, init_lora_weights="pissa")
    assert "use_dora=True" in (said := refusal(adapter, out))
    assert "init_lora_weights=pissa" in said


@pytest.mark.reference
@pytest.mark.parametrize(
    ("base", "changes", "warns"),
    [
        ("SmolLM2-135M", {"data.chat_template": "chatml"}, True),
        pytest.param("SmolLM2-135M-Instruct", {}, False, marks=pytest.mark.exhaustive),
    ],
)
def test_chat_tokens_that_a_base_model_never_learned_are_named(tmp_path, use_devices, capsys, base, changes, warns):
    use_devices(1)
    rows = [{"prompt": f"What is {n} + 1?", "completion": f"It is {n + 1}."} for n in range(8)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    brief = {"data.seq_len": 64, "train.batch_size": 1, "train.stop_at": 1, "eval.at_start": False}
    brief["init_from"] = published(f"HuggingFaceTB/{base}")
    jaxlm.fit(lora_config(tmp_path, tmp_path / "sums.jsonl", brief | changes))
    said = capsys.readouterr().err
    assert bool(re.search(r"never to have learned .*<\|im_end\|>.*--lora.also_train", said)) == warns, said
