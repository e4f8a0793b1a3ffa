import dataclasses
import json
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.config.fields import LIMITS, describe, override, settings
from jaxlm.config.loading import config_from_json, config_to_json, load_config, read_config_file, shipped_configs
from jaxlm.config.sections import checked
from jaxlm.errors import InputError
from jaxlm.storage import read_bytes, write_bytes
from tests.support import ROOT, config_file


def problems(*flags, name="tiny"):
    with pytest.raises(InputError) as refusal:
        load_config(str(name), flags)
    return refusal.value.args


def test_flags_take_their_fields_types():
    flags = "--optim.lr 3e-4 --train.batch-size=16 --out_dir 123 --eval.at_end false --model.tie_embeddings"
    config = load_config("tiny", [*flags.split(), "--data.train", "a b.txt", "1e3", "--optim.min_lr", "None"])
    assert (config.optim.lr, config.train.batch_size, config.out_dir) == (3e-4, 16, "123")
    assert (config.eval.at_end, config.model.tie_embeddings, config.optim.min_lr) == (False, True, None)
    assert config.data.train == ("a b.txt", "1e3")


def test_a_budget_flag_replaces_the_files():
    train = load_config("tiny", ["--train.tokens", "3e12"]).train
    assert (train.steps, train.tokens, type(train.tokens)) == (None, 3_000_000_000_000, int)
    assert "train.tokens and train.epochs" in problems("--train.tokens", "5", "--train.epochs", "1")[0]


def test_all_problems_are_reported_together():
    flags = "--train.stpes 3 --optim.lr fast --model.heads 7 --train.remat some --log.every 0 --seed"
    assert problems(*flags.split()) == (
        "unknown flag --train.stpes; did you mean --train.steps?",
        "--seed needs a value: an integer of at least 0",
        "train.remat must be one of auto, none, matmuls, qkv, attention, full, not 'some'",
        "optim.lr must be a number above 0, not 'fast'",
        "log.every must be an integer of at least 1, not 0",
        "model.heads (7) must divide model.width (256)",
        "model.kv_heads (2) must divide model.heads (7)",
    )


def test_a_flag_without_its_section_is_pointed_to_it():
    assert problems("--lr", "1") == ("unknown flag --lr; did you mean --optim.lr?",)


@pytest.mark.parametrize("value", ["1.5", "true", "nan", "1e999", "-1", ""])
def test_a_count_must_be_a_whole_positive_number(value):
    assert problems("--train.batch_size", value)[0].startswith("train.batch_size must be an integer")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import jaxlm\njaxlm.ModelConfig(layres=2)",
            "c.py:2: ModelConfig has no field 'layres'; did you mean layers?",
        ),
        ("\n\nconfig = Config()", "c.py:3: NameError"),
        ("config = (", "SyntaxError"),
        ("config = {}", "must define `config"),
        ("import jaxlm\nconfig = jaxlm.Config(train={'steps': 1})", "train must be a TrainConfig"),
        ("import jaxlm\nconfig = jaxlm.Config()", "give exactly one of"),
    ],
)
def test_a_bad_file_is_located(tmp_path, source, message):
    (tmp_path / "c.py").write_text(source)
    assert message in problems("--train.batch_size", "4", name=tmp_path / "c.py")[0]


def test_a_file_saved_on_windows_loads(tmp_path):
    source = "# café\r\nfrom jaxlm import *\r\nconfig = Config(train=TrainConfig(steps=7))"
    (tmp_path / "my config.py").write_bytes(source.encode("utf-8-sig"))
    assert load_config(str(tmp_path / "my config.py")).train.steps == 7


def test_a_missing_file_suggests_a_shipped_one():
    assert problems(name="configs/tiyn.py") == ("no config file configs/tiyn.py; did you mean tiny?",)


def test_python_values_are_conformed():
    config = jaxlm.Config(
        out_dir=Path("x"), data=jaxlm.DataConfig(train=[Path("a")]), train=jaxlm.TrainConfig(steps=1e3)
    )
    config = checked(config)
    assert (config.out_dir, config.data.train, repr(config.train.steps)) == ("x", ("a",), "1000")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_survive_json(name):
    config = load_config(name, ["--data.valid", "a", "b"])
    config = dataclasses.replace(config, model=config.model.resolved())
    assert config_from_json(json.loads(json.dumps(config_to_json(config)))) == config


def test_help_explains_every_field(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    for setting in settings(jaxlm.Config()):
        assert f"--{setting.name}:" in shown
        assert " ".join(setting.help.split()[:2]) in shown


@pytest.mark.parametrize("value", ["1e31", "inf", "nan", "9" * 400, "0x" + "f" * 5000], ids=lambda value: value[:6])
def test_no_number_is_without_a_limit(value):
    names = [each.name for each in settings(jaxlm.Config()) if re.search("number|integer", describe(each.field.type))]
    assert len(names) > 50
    for name in set(names) - {"seed"}:
        assert problems(f"--{name}", value)[0].startswith(f"{name} must be")


@pytest.mark.parametrize("command", ["train", "plan", "inspect", "prepare"])
@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--train.batch_size 1000000000", "1,048,576"),
        ("--data.seq_len 1000000000000", "1,048,576"),
        ("--train.steps 1000000000000000", "1,000,000,000,000"),
        ("--train.tokens 1e20", "1,000,000,000,000 steps"),
        ("--train.batch_size 1e6 --data.seq_len 1e6", "1,073,741,824 tokens"),
    ],
)
def test_every_command_states_the_limit(capsys, command, flags, limit):
    assert main([command, "--config", "tiny", *flags.split()]) == 2
    assert f"must be at most {limit}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"train.steps": 10**13},
        {"train.steps": None, "train.tokens": 10**18},
        {"train.steps": None, "train.epochs": 1e10},
        {"optim.clip_norm": 1e99},
    ],
)
def test_a_run_that_began_beyond_a_limit_may_keep_its_value(config, changes):
    config = override(checked(config), changes)
    with pytest.raises(InputError, match="must be at most"):
        checked(config)
    write_bytes(f"{config.out_dir}/config.json", json.dumps(config_to_json(config)).encode())
    assert checked(config) == config
    with pytest.raises(InputError, match="must be at most"):
        checked(override(config, {name: value and 2 * value for name, value in changes.items()}))


def test_the_limits_are_in_the_manual_and_allow_the_largest_runs():
    rows = (ROOT / "docs/training.md").read_text().splitlines()
    for name, most in LIMITS.items():
        assert any(f"`{name}`" in row and row.endswith(f"| {most:,} |") for row in rows), name
    model = "--model.layers 126 --model.width 16384 --model.heads 128 --model.mlp_width 53248 --model.vocab_size 262144"
    model += f" --model.window {2**31 - 1}"
    for shape in ("--train.batch_size 32768 --data.seq_len 8192", "--train.batch_size 512 --data.seq_len 1048576"):
        assert load_config("tiny", f"{model} {shape} --train.tokens 1e14 --seed {2**128 - 1}".split())


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--model.attention_pattern", "[[['local'], 10000000000000]]", "describes 10000000000000 layers"),
        ("--model.attention_pattern", "[[None, 4], [1.5, 4]]", "in place of [kinds, count]"),
        ("--model.attention_pattern", "[[1.5, 4]]", "in place of [kinds, count]"),
        ("--optim.lr", "+" * 100_000 + "1", "must be a number"),
        ("--optim.lr", "1" + "+1" * 100_000, "must be a number"),
        ("--optim.lr", "9" * 400 + "+1j", "must be a number"),
        ("--optim.args", "b1=1e38", "must be at most"),
        ("--out_dir", r"'a\0b'", "NUL"),
    ],
    ids=lambda text: text[:30],
)
def test_odd_values_get_a_short_message(flag, value, message):
    (problem,) = problems(flag, value)
    assert message in problem
    assert len(problem) < 300


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.yaml", "train:\n  steps: 5", "is YAML, and a config is Python or JSON"),
        ("c.TOML", "[train]\nsteps = 5", "is TOML"),
        ("c.json", '{"train": {"steps": 5,}}', "not valid JSON"),
        ("c.json", "[" * 100_000, "not valid JSON"),
        ("c.json", "[]", "must hold an object"),
        ("c.json", '{"train": {"stpes": 5}}', "unknown setting train.stpes; did you mean train.steps?"),
        ("c.json", '{"train": {"steps": "many"}}', "train.steps must be an integer"),
        ("config.json", '{"model_type": "llama"}', "--init_from"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_not_a_config_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in problems(name=tmp_path / name)[0]


def test_json_may_give_only_some_fields(tmp_path):
    (tmp_path / "c.json").write_text('{"train": {"steps": 5}, "optim": {"name": "optax.lion", "args": {"b1": 0.5}}}')
    config = load_config(str(tmp_path / "c.json"), ["--model.width", "64"])
    assert (config.train.steps, config.optim.args, config.model.resolved().head_dim) == (5, {"b1": 0.5}, 16)


@pytest.mark.slow
def test_a_runs_config_json_resumes_it_where_it_now_is(config, tmp_path, use_devices):
    use_devices(1)
    jaxlm.fit(dataclasses.replace(config, allow_changes=True, train=dataclasses.replace(config.train, stop_at=2)))
    moved = shutil.move(config.out_dir, tmp_path / "moved")
    assert f"did you mean {moved}/config.json?" in problems(name=moved)[0]
    assert main(["train", "--config", f"{moved}/config.json", "--optim.lr", "0.5"]) == 2
    assert main(["train", "--resume", str(moved)]) == 0
    assert (moved / "checkpoints/6").is_dir()
    assert jaxlm.fit(moved / "config.json")["step"] == 6


def test_a_runs_config_json_goes_back_only_until_the_run_has_saved(tmp_path):
    run = f"{tmp_path}/moved"
    saved = {"out_dir": "first place", "resume": "other/checkpoints/2", "fingerprints": {}}
    write_bytes(f"{run}/config.json", json.dumps(saved).encode())
    write_bytes(f"{run}/events.jsonl", b"")
    assert read_config_file(f"{run}/config.json") == jaxlm.Config(out_dir=run, resume=saved["resume"])
    write_bytes(f"{run}/checkpoints/4/about/manifest.json", b"")
    assert read_config_file(f"{run}/config.json") == jaxlm.Config(out_dir=run)


@pytest.mark.parametrize("inside", ["checkpoints", "checkpoints/4/", "checkpoints/set-aside/4-1"])
def test_resume_alone_takes_a_checkpoint_in_its_run(tmp_path, monkeypatch, inside):
    run = f"{tmp_path}/checkpoints/1"  # a run's folder may look like a checkpoint's
    write_bytes(f"{run}/config.json", b'{"train": {"steps": 5}, "fingerprints": {}}')
    monkeypatch.setattr("jaxlm.fit", (given := []).append)
    for flags in ([run], [f"{run}/{inside}"], [f"{run}/{inside}", "--out_dir", "new"]):
        assert main(["train", "--resume", *flags]) == 0
    places = [(config.out_dir, config.resume) for config in given]
    assert places == [(run, "must"), (run, f"{run}/{inside}"), ("new", f"{run}/{inside}")]


@pytest.mark.parametrize("left", ["about/manifest.json", "config.json"])
def test_resume_alone_names_the_fix_where_there_is_no_sound_config(tmp_path, capsys, left):
    write_bytes(f"{tmp_path}/{left}", b'{"model": {"lay')
    assert main(["train", "--resume", str(tmp_path)]) == 2
    assert "give --config" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "reads"), [(5, 1), (10**13, 2)], ids=["within the limits", "beyond them"])
def test_resume_alone_reads_the_config_again_only_to_excuse_a_limit(tmp_path, monkeypatch, steps, reads):
    saved = {"train": {"steps": steps}, "optim": {"clip_norm": 1e20 * steps}, "fingerprints": {}}
    write_bytes(f"{tmp_path}/config.json", json.dumps(saved).encode())
    write_bytes(f"{tmp_path}/events.jsonl", b"")
    read = Mock(wraps=read_bytes)
    for module in ("loading", "sections"):
        monkeypatch.setattr(f"jaxlm.config.{module}.read_bytes", read)
    monkeypatch.setattr("jaxlm.fit", (given := []).append)
    assert main(["train", "--resume", str(tmp_path)]) == 0
    assert (given[0].train.steps, read.call_count) == (steps, reads)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny", {"optim.lr": 3e-4, "seed": 7, "eval.prompt": None}),
        ("tiny", {"train.tokens": 1e6}),
        ("tiny", {"init_from": "some/model", "model.context_length": 4096}),
        ("smollm2_lora", {"model.preset": "pythia-70m", "lora.rank": 0}),
        ("smollm2_lora", {"lora.targets": "q_proj"}),
    ],
    ids=str,
)
def test_config_from_follows_the_rules_of_flags(name, changes):
    flags = [word for field, value in changes.items() for word in (f"--{field}", str(value))]
    assert jaxlm.config_from(name, **changes) == load_config(name, flags) != load_config(name)


def test_config_from_takes_files_and_replaces_the_budget_and_the_model(tmp_path):
    tiny = jaxlm.config_from("tiny")
    (tmp_path / "c.json").write_text(json.dumps(config_to_json(tiny)))
    for path in (config_file(tiny, tmp_path / "c.py"), tmp_path / "c.json"):
        assert jaxlm.config_from(path) == jaxlm.config_from(str(path)) == tiny
        changed = jaxlm.config_from(path, init_from=Path("base"), **{"train.epochs": 2})
        assert (changed.init_from, changed.model) == ("base", jaxlm.ModelConfig())
        assert (changed.train.steps, changed.train.epochs) == (None, 2)


def test_config_from_names_every_mistake():
    with pytest.raises(jaxlm.JaxlmError) as refusal:
        jaxlm.config_from("tiny", lr=1, **{"train.stpes": 3, "seed.x": 1, "optim.lr": "3e-4", "eval.at_end": 1})
    assert refusal.value.args == (
        "unknown setting lr; did you mean optim.lr?",
        "unknown setting train.stpes; did you mean train.steps?",
        "unknown setting seed.x; did you mean seed?",
        "optim.lr must be a number above 0, not '3e-4'",
        "eval.at_end must be a boolean (true or false), not 1",
    )
    with pytest.raises(InputError, match="unknown setting optim"):
        jaxlm.config_from("tiny", optim={"lr": 1})
    with pytest.raises(InputError, match="did you mean tiny"):
        jaxlm.config_from("tiyn")
    with pytest.raises(InputError, match="a config file or a shipped name, not a Config"):
        jaxlm.config_from(jaxlm.Config())


def test_a_config_imports_its_neighbours_and_leaves_the_import_path_as_it_set_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = sys.path.copy()
    (tmp_path / "neighbour.py").write_text("STEPS = 7")
    source = "import neighbour\nfrom jaxlm import *\nconfig = Config(train=TrainConfig(steps=neighbour.STEPS))\n"
    (tmp_path / "c.py").write_text(source)
    (tmp_path / "c.json").write_text('{"train": {"steps": 7}}')
    for name in ("c.py", "c.json"):
        assert (jaxlm.config_from(tmp_path / name).train.steps, sys.path) == (7, before)
    (tmp_path / "c.py").write_text(f"{source}import sys\nsys.path.insert(0, {str(tmp_path)!r})")
    jaxlm.config_from(tmp_path / "c.py")
    assert sys.path == [str(tmp_path), *before]
    del sys.modules["neighbour"]


def test_fit_takes_a_shipped_name(monkeypatch):
    monkeypatch.setattr("jaxlm.training.loop.fit", lambda config, callbacks: config)
    assert jaxlm.fit("tiny") == load_config("tiny")
    with pytest.raises(InputError, match="not a dict"):
        jaxlm.fit({"train": {"steps": 1}})


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        ("q_proj", "q"),
        ("v_proj,gate_proj self_attn.o_proj up", "v gate o up"),
        ("query_key_value dense dense_h_to_4h dense_4h_to_h", "q k v o up down"),
        ("c_attn c_proj c_fc", "q k v o down up"),
        ("attn.c_proj", "o"),
        ("h.mlp.c_proj", "down"),
        ("in_proj_qkv linear_attn.out_proj", "q k v o"),
        ("all-linear", ""),
    ],
)
def test_lora_takes_pefts_names(words, targets):
    assert load_config("smollm2_lora", ["--lora.targets", *words.split()]).lora.targets == tuple(targets.split())
    assert "one of q, k, v" in problems("--lora.targets", *words.split(), "lm_head", name="smollm2_lora")[0]


@pytest.mark.parametrize(("layers", "windows"), [(4, (512,)), (12, (*[512] * 5, 0)), (7, (*[512] * 5, 0, 512))])
def test_a_preset_that_lists_every_layer_can_have_fewer(layers, windows):
    config = load_config("tiny", ["--model.preset", "gemma3-1b", "--model.layers", str(layers)])
    assert config.model.resolved().windows == windows


@pytest.mark.parametrize(
    ("preset", "name", "off"),
    [("gemma3-1b", "window", 0), ("qwen3-30b-a3b", "experts", 0), ("qwen3.5-0.8b", "attention_interval", 1)],
)
def test_switching_off_a_part_of_a_preset_drops_the_fields_of_that_part(preset, name, off):
    model = load_config("tiny", ["--model.preset", preset, f"--model.{name}", str(off)]).model.resolved()
    assert (getattr(model, name), list(model.problems())) == (off, [])
