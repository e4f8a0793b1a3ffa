"""The manual is true: its commands parse and run, its settings exist, and its links lead somewhere."""

import argparse
import importlib
import io
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from jaxlm import Config, MeshConfig
from jaxlm.cli import COMMANDS, main
from jaxlm.config.columns import renaming
from jaxlm.config.fields import flatten, parse_flags
from jaxlm.config.loading import load_config, shipped_configs
from jaxlm.config.sections import listed
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.sources import find_source
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.storage import remove
from tests.data.chats import write_rows
from tests.formats.support import write_model
from tests.support import ROOT, write_documents
from tests.training.post_training import pair_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|\s)(?:jaxlm|python3? -m jaxlm(?:\.(train))?) +(.*)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def shell_lines(page):
    for language, block in BLOCK.findall(page.read_text()):
        if language in ("", "sh", "bash", "shell"):
            yield from (line.strip() for line in block.replace("\\\n", " ").splitlines())


def words_of(text):
    """Up to any comment, pipe or redirection. What is [optional] is given, and a $VARIABLE is 1."""
    text = re.sub(r"\$(\w+|\{\w+\})", "1", re.sub(r"\[(--[^\]]*)\]", r"\1", text))
    words = [word for word in shlex.split(re.sub(r"\s# .*", "", text)) if word != "..."]
    is_operator = re.compile(r"(?!<\S+>)\d?[<>|&;]+\S*").fullmatch  # a token such as <|im_end|> is none
    return words[: next((at for at, word in enumerate(words) if is_operator(word)), None)]


def commands_in(page):
    """The arguments of each, and its whole line."""
    for line in shell_lines(page):
        if match := COMMAND.search(re.sub(r"(^|\s)# .*", "", line)):
            yield [*filter(None, [match[1]]), *words_of(match[2])], line


class Parsed(Exception):
    pass


def parsed(arguments):
    """A command's options and config, by its own parser, where it is stopped. The flags after `--` are `train`'s."""
    name, *rest = arguments
    assert name in COMMANDS
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*given):
        patch.undo()  # subcommands have parsers of their own
        raise Parsed(*parse(*given))

    with pytest.MonkeyPatch.context() as patch:
        module = importlib.import_module(f"jaxlm.cli.{name}")
        patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        with pytest.raises(Parsed) as stopped:
            module.main(rest)
    options, flags = stopped.value.args
    if getattr(options, "config", None):
        is_the_reader_s = options.config.endswith(".py") and not options.config.startswith("configs/")
        shipped = "tiny" if is_the_reader_s else Path(options.config).stem
        return options, load_config(str(shipped_configs()[shipped]), flags)
    values, problems = parse_flags(flags, Config)
    assert not problems
    assert "resume" in values or all(field.startswith("model.") and "model" in options for field in values)
    return options, parsed(["train", *rest[rest.index("--") + 1 :]])[1] if "--" in rest else None


@each_page
def test_commands_and_flags_parse(page):
    for arguments, line in commands_in(page):
        print(line)  # to show which one fails
        if "--help" not in arguments:
            parsed(arguments)
    for line in shell_lines(page):
        if re.match(r"--\w+\.", line):
            assert not parse_flags(words_of(line), Config)[1]


@pytest.mark.parametrize(
    "line",
    [
        "fit --config tiny",
        "train --config tiny --optim.rate 1",
        "train --config tiny --train.remat some",
        "train --config configs/huge.py",
        "generate runs/tiny --top 5",
        "export runs/tiny out --format onnx",
        "launch local --nodes 2 -- --config tiny",
        "launch local -- --config tiny --lr 1",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((Exception, SystemExit)):
        parsed(line.split())


@each_page
def test_settings_exist(page):
    text, fields = page.read_text(), flatten(Config())
    if page.name == "migrating.md":  # only the last column is about jaxlm
        text = re.sub(r"(?m)^\|.*\|(?=.*\|$)", "", text)
    text = text.replace("`model.output_head", "")  # an attribute of what an objective gets
    sections = "|".join({name.partition(".")[0] for name in fields if "." in name})
    named = re.findall(rf"(?:`|--)((?:{sections})\.\w+)(?![\w(*])", BLOCK.sub("", text))
    assert {name for name in named if not re.search(r"\.(py|md|json|jsonl|txt|safetensors)$", name)} <= fields.keys()


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text()))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_config_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_config.py"))
    is_current = generator["PAGE"].read_text("utf-8") == generator["page"]()
    assert is_current, "docs/config.md is stale: run `./run python docs/generate_config.py`"


# Every run gets one shape, so that few programs are compiled.
SMALL_RUN = "--train.steps 2 --train.stop_at none --train.batch_size 2 --train.micro_batch_size none --data.seq_len 64"
SMALL_RUN += " --train.remat none --eval.at_start false --eval.batches 1 --data.holdout 0.05"
SMALL_RUN += " --train.tokens none --train.epochs none"
SMALL_MODEL = "--model.layers 1 --model.width 16 --model.heads 2 --model.kv_heads 2 --model.mlp_width 16"
SMALL_MODEL += " --model.vocab_size 512"
NEEDS_MORE = re.compile(r"://|\$|^\w+=|--(push|tasks|help|target|resume)|my_block|sort_digits|\b(launch|srun|mpirun)\b")


def can_run_here(line, config):
    """Not what needs a network, a tracker, other machines or devices, or a run that is under way."""
    if NEEDS_MORE.search(line):
        return False
    return not config or ("://" not in repr(config) and (config.mesh, config.log) == (MeshConfig(), Config().log))


def provide_data(name, rename=()):
    """A file or a folder of the kind that its name suggests."""
    path = Path(name.replace("*", "1"))
    if name == "builtin" or path.exists():
        return
    path = path if path.suffix else path / "1.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    if "pairs" in name:
        write_rows(path, pair_rows())
    elif "questions" in name:
        write_rows(path, [{"question": f"{number} + 1?", "answer": number + 1} for number in range(40)])
    elif rename or re.search("chat|conversation", name):
        theirs = {ours: theirs for theirs, ours in renaming(rename).items()}
        asked, said = (theirs.get(field, field) for field in ("prompt", "completion"))
        write_rows(path, [{asked: f"{number} + 1?", said: str(number + 1)} for number in range(40)])
    elif path.suffix == ".txt":
        path.write_text("The cat sat on the mat.\n" * 500)
    else:
        write_documents(path)
    if path.suffix in (".zst", ".gz"):
        import pyarrow

        path.write_bytes(pyarrow.compress(path.read_bytes(), {".zst": "zstd", ".gz": "gzip"}[path.suffix], True))


def provide_model(name):
    """In the place of a run that no page has made, a copy of `tiny`'s; of a Hub id, a small chat model in a folder."""
    if name.endswith("/best"):  # its page has trained it
        return
    if name.startswith("runs/") and not Path(name).exists():
        shutil.copytree("runs/tiny", name)
    elif not Path(name).exists():
        Path(name).mkdir(parents=True)
        write_model(Path(name), for_chat(ByteTokenizer(), "plain"), layers=1, context_length=4096)


def provide(arguments, options, config):
    """Makes what a command reads, clears what it writes, and returns the flags that make it quick."""
    if not config:
        for model in [*getattr(options, "runs", ()), getattr(options, "model", None), getattr(options, "base", None)]:
            if model:
                provide_model(str(model))
        if arguments[0] == "export":
            remove(options.out)
        if arguments[0] == "eval":
            provide_data(options.data, options.rename)
        if getattr(options, "prompts", None):
            options.prompts.write_text(json.dumps({"prompt": "the"}) + "\n")
        quick = {"eval": ["--seq_len", "64", "--limit", "4"]} | {
            name: ["--max_tokens", "2"] for name in ("generate", "chat")
        }
        return quick.get(arguments[0], [])
    if options.config.endswith(".py") and not Path(options.config).exists():
        Path(options.config).parent.mkdir(exist_ok=True)
        shutil.copy(shipped_configs()["tiny"], options.config)
    for name in listed(config.data.train) + listed(config.data.valid):
        provide_data(name, config.data.rename)
    for model in filter(None, [config.init_from, config.objective.teacher]):
        provide_model(model)
    if arguments[0] == "train":
        shutil.rmtree(config.out_dir, ignore_errors=True)
    sampling = ["--objective.samples", "2", "--objective.max_tokens", "4"] if config.objective.rewards else []
    return SMALL_RUN.split() + sampling + ([] if config.init_from else SMALL_MODEL.split())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_commands_that_can_run_here_do(tmp_path, monkeypatch, use_devices):
    use_devices(1)
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, folder)
    monkeypatch.delattr("jaxlm.data.model_folder.ModelFolder._download")
    library = find_source("builtin").files[:5]
    monkeypatch.setattr("jaxlm.data.listing._standard_library", lambda: library)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    done, pages = [], [page for page in PAGES if page.name != "walkthrough.md"]  # which has a test of its own
    for arguments, line in (command for page in pages for command in commands_in(page)):
        if arguments in done or not can_run_here(line, None):
            continue
        options, config = parsed(arguments)
        if can_run_here(line, config):
            assert main(arguments + provide(arguments, options, config)) == 0, line
            done.append(arguments)
    assert {arguments[0] for arguments in done} >= {"train", "prepare", "inspect", "eval", "generate", "export"}
