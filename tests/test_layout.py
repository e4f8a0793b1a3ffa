"""The package's shape: imports point one way, and the command starts without JAX."""

import ast
import re
import subprocess
import sys

from tests.support import ROOT

LAYERS = [
    *("errors", "storage", "_compat", "config", "data", "parallel", "kernels", "model"),
    *("checkpoint", "formats", "monitor", "recovery", "inference", "training", "plan", "launch", "cli"),
]


def test_imports_point_only_to_earlier_layers():
    for rank, layer in enumerate(LAYERS):
        files = [*ROOT.glob(f"jaxlm/{layer}.py"), *ROOT.glob(f"jaxlm/{layer}/**/*.py")]
        assert files, layer
        for file in files:
            modules = [
                node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in modules if module.startswith("jaxlm.")}
            assert used <= set(LAYERS[: rank + 1]), file


def test_the_contributor_s_guide_names_files_that_exist_and_eight_that_are_short():
    guide = (ROOT / "docs/contributing.md").read_text()
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", guide):
        assert (ROOT / "jaxlm" / name).exists() or (ROOT / name).exists(), name
    tour = re.findall(r"(?m)^\| `(\w+/\w+\.py)` \|", guide)
    assert len(tour) == 8
    assert sum(len((ROOT / "jaxlm" / name).read_text().splitlines()) for name in tour) < 1500


def test_help_and_data_need_no_jax():
    code = (
        "import sys, contextlib, jaxlm.cli, jaxlm.data.dataset\n"
        "for command in jaxlm.cli.COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): jaxlm.cli.main([command, '--help'])\n"
        "    assert 'jax' not in sys.modules, command"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
