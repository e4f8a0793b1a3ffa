"""An import path that was read from a run or a checkpoint is imported only if the user names it again."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm import ModelConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from tests.support import config_file, read_jsonl, small_config, snapshot

BLOCK, LOSS = ["--model.block", "marked_block.Scaled"], ["--objective.name", "marked_loss.Loss"]
MARK = "import pathlib\npathlib.Path(__file__).with_suffix('.imported').touch()\n"
MODULES = {
    "marked_block": """
from jaxlm.extend import Block

class Scaled(Block):
    def __call__(self, x, rotate, attend):
        y, aux = super().__call__(x, rotate, attend)
        return 0.5 * y, aux
""",
    "marked_loss": """
from jaxlm.extend import Objective

class Loss(Objective):
    def loss(self, model, batch):
        return -(model.token_logprobs(batch) * batch.weights).sum(), {}
""",
}


def forget_imports():
    """The user's modules that were imported since the last call. Using one again imports it again."""
    markers = sorted(Path().rglob("*.imported"))
    for marker in markers:
        marker.unlink()
    for name in MODULES:
        sys.modules.pop(name, None)
    return [str(marker.with_suffix("")) for marker in markers]


def enter(folder, patch):
    """Works in `folder` on one device, as a new `jaxlm` process would."""
    devices = jax.devices()[:1]
    patch.setattr(jax, "devices", lambda *backend: devices)
    patch.setattr(sys, "path", [entry for entry in sys.path if entry])
    patch.setattr("jaxlm.config.user_code.user_folders", [])
    patch.chdir(folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    """A folder with the two modules, and `run`, which uses both and has paused at step 2 of 3."""
    folder = tmp_path_factory.mktemp("own code")
    for name, source in MODULES.items():
        (folder / f"{name}.py").write_text(MARK + source)
    changes = {"out_dir": "run", "data.train": str(text_file), "train.steps": 3, "train.stop_at": 2, "model.layers": 1}
    config = small_config(changes | {"eval.at_start": False, "eval.at_end": False})
    config_file(config, folder / "plain.py")
    with pytest.MonkeyPatch.context() as patch:
        enter(folder, patch)
        jaxlm.fit(override(config, {"model.block": BLOCK[1], "objective.name": LOSS[1]}))
        assert forget_imports() == ["marked_block", "marked_loss"]
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    enter(shutil.copytree(trained, tmp_path / "copy"), monkeypatch)
    yield
    forget_imports()


@pytest.fixture
def refusal(capsys):
    """Runs a command that must exit with code 2, import nothing and change nothing. Returns its message."""

    def run(*arguments):
        before = snapshot(".")
        assert main(list(map(str, arguments))) == 2
        assert (forget_imports(), snapshot(".")) == ([], before)
        return capsys.readouterr().err

    return run


def suggested_flags(message):
    assert "Importing it runs it" in message
    return shlex.split(message.split("add:\n")[1].splitlines()[0])


@pytest.mark.parametrize("command", ["eval run --data {} --limit 2", "generate run --prompt the --max_tokens 2"])
def test_eval_and_generate_need_the_block_named_and_never_import_the_objective(command, text_file, refusal):
    arguments = [word.format(text_file) for word in command.split()]
    assert suggested_flags(refusal(*arguments)) == BLOCK
    assert "trained with marked_block.Scaled" in refusal(*arguments, "--model.block", "marked_loss.Loss")
    assert main([*arguments, *BLOCK]) == 0
    assert forget_imports() == ["marked_block"]


def test_load_needs_the_block_named():
    with pytest.raises(InputError, match=r"block='marked_block.Scaled' to jaxlm.load"):
        jaxlm.load("run/checkpoints/2")
    assert forget_imports() == []
    assert jaxlm.load("run", block=BLOCK[1]).score("the cat")[1] > 0
    assert forget_imports() == ["marked_block"]


@pytest.mark.parametrize("command", ["train", "inspect", "prepare", "plan", "launch local --"])
@pytest.mark.parametrize("resume", ["run", "run/checkpoints/2"])
def test_resume_alone_needs_both_paths_named(command, resume, refusal):
    arguments = [*command.split(), "--resume", resume]
    assert suggested_flags(refusal(*arguments)) == BLOCK + LOSS
    assert suggested_flags(refusal(*arguments, *BLOCK)) == LOSS
    assert suggested_flags(refusal(*arguments, *LOSS)) == BLOCK


@pytest.mark.parametrize("flags", [["--resume", "run", *BLOCK, *LOSS], ["--config", "run/config.json"]], ids=str)
def test_a_run_resumes_with_its_paths_named_or_its_config_chosen(flags):
    for name in MODULES:  # the working folder's modules come before any in the run folder
        Path(f"run/{name}.py").write_text(MARK)
    assert main(["train", *flags]) == 0
    assert (read_jsonl("run/metrics.jsonl")[-1]["step"], forget_imports()) == (3, ["marked_block", "marked_loss"])


def test_resume_alone_imports_nothing_from_the_run_folder(capsys):
    saved = json.loads(Path("run/config.json").read_text())
    saved["optim"]["name"] = "stowaway.make"
    Path("run/config.json").write_text(json.dumps(saved))
    Path("run/stowaway.py").write_text(MARK)
    assert main(["train", "--resume", "run", "--allow_changes", *BLOCK, *LOSS]) == 2
    assert "cannot import stowaway.make" in capsys.readouterr().err
    assert "run/stowaway" not in forget_imports()


def test_a_config_without_the_code_does_not_take_it_from_the_run(refusal):
    assert "model.block" in refusal("train", "--config", "plain.py")


def test_looking_at_a_run_imports_nothing():
    assert main(["report", "run"]) == 0
    assert main(["inspect", "--resume", "run", *BLOCK, *LOSS]) == 0
    assert main(["export", "run", "exported"]) == 2
    assert jaxlm.config_from("run/config.json").model.block == BLOCK[1]
    assert forget_imports() == []


def test_fine_tuning_needs_the_block_named_and_so_does_the_adapter(refusal):
    train = ["train", "--config", "plain.py", "--init_from", "run", "--out_dir", "lora", "--train.stop_at", "1"]
    assert suggested_flags(refusal(*train)) == BLOCK
    assert suggested_flags(refusal(*train, "--lora.rank", 2)) == BLOCK
    assert main([*train, "--lora.rank", "2", *BLOCK]) == 0
    assert forget_imports() == ["marked_block"]

    generate = ["generate", "lora", "--prompt", "the", "--max_tokens", "2"]
    assert suggested_flags(refusal(*generate)) == suggested_flags(refusal("train", "--resume", "lora")) == BLOCK
    for arguments in (generate, ["train", "--resume", "lora"]):
        assert main([*arguments, *BLOCK]) == 0
        assert forget_imports() == ["marked_block"]

    # A saved config that names no block does not take the one of its base.
    saved = json.loads(Path("lora/config.json").read_text())
    saved["model"]["block"] = None
    Path("lora/config.json").write_text(json.dumps(saved))
    assert "model.block" in refusal("train", "--resume", "lora")


def test_the_suggested_flag_is_safe_to_paste():
    stored = "a.b; touch 'x' $(id)"
    with pytest.raises(InputError) as error:
        ModelConfig().over(ModelConfig(block=stored).resolved())
    assert suggested_flags(str(error.value)) == ["--model.block", stored]
