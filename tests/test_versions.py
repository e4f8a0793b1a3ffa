"""An install whose releases do not match is refused, with the fix, before anything imports them."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import jaxlm
from jaxlm._compat import SUPPORTED, check_versions
from jaxlm.cli import COMMANDS, main
from tests.support import ROOT

NEWEST = {name: newest for name, (_, newest) in SUPPORTED.items()}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Call it to put the records of the newest supported releases, with changes, ahead of the real ones."""

    def write(changes, requires=None):
        for name, version in (NEWEST | changes).items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            needs = "".join(f"Requires-Dist: {line}\n" for line in (requires or {}).get(name, ()))
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_the_ranges_are_those_that_pip_installs_and_end_at_the_locked_releases():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    capped = {Requirement(line) for line in dependencies if "<" in str(Requirement(line).specifier)}
    assert capped == {Requirement(f"{name}>={oldest},<={newest}") for name, (oldest, newest) in SUPPORTED.items()}
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert NEWEST.items() <= {(package["name"], package["version"]) for package in locked}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {name: oldest for name, (oldest, _) in SUPPORTED.items()},
        {"jax": "0.11.2.dev20261101+abc123", "jaxlib": "0.12.1+cuda13"},
    ],
    ids=["newest", "oldest", "own builds"],
)
def test_supported_releases_pass(install, changes):
    install(changes, {"jax": ['jaxlib==0.1; extra == "ci"', "absent>=1"]})
    assert main(["models"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jax": "99.0"}, "jax 99.0 is installed, and jaxlm works with 0.10.2 to "),
        ({"orbax-checkpoint": "0.11.9"}, "orbax-checkpoint 0.11.9 is installed, and jaxlm works with 0.12 to "),
        ({"jaxlib": "0.10.2"}, r"jaxlib 0.10.2 is installed, and jax \S+ needs jaxlib>=0.12"),
        ({"jax": "0.10.2"}, r"jax 0.10.2 is installed, and flax \S+ needs jax>=0.11.1"),
        ({"flax": "0.12.9"}, r"flax 0.12.9 is installed, and jax \S+ needs flax>=0.12.10"),
    ],
)
def test_a_mismatch_is_named(install, changes, message):
    install(changes, {"jax": ["jaxlib>=0.12"], "flax": ["jax>=0.11.1"]})
    with pytest.raises(jaxlm.JaxlmError, match=message):
        check_versions()


def test_the_fix_is_for_this_python_and_brings_the_accelerators_plugin_along(install):
    install({"jax": "99.0", "jax-cuda13-plugin": "99.0"})
    with pytest.raises(jaxlm.JaxlmError) as refusal:
        check_versions()
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[:6] == [sys.executable, "-m", "pip", "install", "--upgrade", f"jax[cuda13]<={NEWEST['jax']}"]
    assert f"flax<={NEWEST['flax']}" in command


def test_every_way_in_refuses(install, capsys):
    install({"jax": "99.0"})
    for command in COMMANDS:
        assert main([command]) == 2
        assert capsys.readouterr().err.startswith("error: jax 99.0 is installed")
    for call in (lambda: jaxlm.fit(jaxlm.Config()), lambda: jaxlm.load("nowhere")):
        with pytest.raises(jaxlm.JaxlmError, match=r"jax 99\.0 is installed") as refusal:
            call()
        assert refusal.value.exit_code == 2


def test_the_refusal_comes_before_the_import_that_would_fail(install, tmp_path):
    install({"jax": "99.0"})
    (tmp_path / "jax.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "jaxlm.train", "--config", "tiny"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 2), result.stderr
