"""Every field, shipped config, command, flag and public name of a release still exists, and means the same."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.config.interface import interface
from tests.support import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/interface-0.1.0.json").read_text())
# Changed on purpose since: a run now chooses the fastest micro-batch size and remat policy that fit in memory.
RELEASED["fields"]["train.remat"]["default"] = "auto"
for values in RELEASED["shipped"].values():
    values.pop("train.remat", None)
    values.pop("train.micro_batch_size", None)


@pytest.fixture(scope="module")
def today():
    return interface()


@pytest.mark.parametrize("part", ["fields", "flags"])
def test_each_keeps_its_default_and_takes_what_it_took(today, part):
    for name, released in RELEASED[part].items():
        assert name in today[part]
        takes = set(map(repr, today[part][name]["takes"]))  # since True == 1
        assert takes >= set(map(repr, released["takes"])), name
        assert today[part][name] | {"takes": None} == released | {"takes": None}, name


def test_no_new_flag_of_a_released_command_is_required(today):
    commands = {name.partition(" --")[0].partition(" argument")[0] for name in RELEASED["flags"]}
    for name in today["flags"].keys() - RELEASED["flags"].keys():
        if name.partition(" --")[0].partition(" argument")[0] in commands:
            assert not today["flags"][name]["required"], name


def test_shipped_configs_have_the_same_values(today):
    assert {name: today["shipped"][name] for name in RELEASED["shipped"]} == RELEASED["shipped"]


def test_a_call_that_worked_still_does(today):
    for name, released in RELEASED["signatures"].items():
        parameters = today["signatures"][name]
        assert [parameter for parameter in parameters if parameter in released] == released, name
        positional = [parameter for parameter in released if not parameter.startswith("*")]
        assert parameters[: len(positional)] == positional, name
        assert all("=" in new or new.startswith("**") for new in set(parameters) - set(released)), name


def test_version_is_the_projects_and_needs_neither_jax_nor_an_installed_jaxlm():
    code = (
        "import importlib.metadata, runpy, sys\n"
        "importlib.metadata.Distribution.discover = lambda **_: iter(())\n"
        "sys.modules['jax'] = None\n"
        "runpy.run_module('jaxlm', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", code, "--version"], cwd=ROOT, capture_output=True, text=True)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (result.returncode, result.stdout) == (0, f"jaxlm {version}\n"), result.stderr
