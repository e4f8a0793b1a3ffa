"""docs/walkthrough.md, run as it is written, gives a model that answers in jaxlm and in llama.cpp."""

import math
import subprocess
import sys
import time

import pytest

from tests.formats.llama_cpp import serving
from tests.support import ROOT, read_jsonl
from tests.test_docs import shell_lines, words_of


@pytest.mark.services
@pytest.mark.exhaustive
def test_it_ends_with_a_model_that_answers_and_stops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    programs = {"python": [sys.executable], "jaxlm": [sys.executable, "-m", "jaxlm"]}
    question, printed = "What does math.sqrt do?", {}
    for program, *arguments in map(words_of, shell_lines(ROOT / "docs/walkthrough.md")):
        if program != "llama-cli":  # its server is asked below
            began = time.monotonic()
            done = subprocess.run([*programs[program], *arguments], input=question, text=True, capture_output=True)
            print(f"{time.monotonic() - began:.0f} s: {program} {' '.join(arguments)}\n{done.stderr}{done.stdout}")
            assert done.returncode == 0
            printed[arguments[0]] = done.stdout

    assert read_jsonl("runs/dpo/metrics.jsonl")[-1]["val_reward_accuracy"] > 0.7
    assert printed["chat"].strip() == math.sqrt.__doc__
    with serving("chat.gguf") as server:
        assert server.chat([{"role": "user", "content": question}], 50)[:2] == (math.sqrt.__doc__, "stop")
