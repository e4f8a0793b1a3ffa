"""`jaxlm chat`, and the prefix cache under it."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.cli import main
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.errors import InputError
from jaxlm.inference.chat import Chat
from jaxlm.inference.generation import Generator, Sampling
from jaxlm.inference.prefix_cache import PrefixCache
from tests.formats.support import amend, logits_of, refusal, write_model
from tests.inference.test_generation import HYBRID, WINDOWED
from tests.support import ROOT

SAMPLING = {"max_tokens": 12, "temperature": 1.0, "seed": 3}
# As Qwen3's does, it opens the reasoning for a new answer, and leaves it out of earlier ones.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>' if add_generation_prompt }}"
)


def write_chat_model(folder, **settings):
    write_model(folder, for_chat(with_tokens(ByteTokenizer(), ["<|im_start|>", "<|im_end|>"]), "chatml"), **settings)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def one_device(use_devices):
    use_devices(1)


@pytest.fixture
def ran(monkeypatch):
    """The slot of each token that goes through the model."""
    slots, run = [], Generator.run

    def recorded(self, weights, cache, ids, slot):
        slots.extend(range(slot, slot + len(ids)))
        return run(self, weights, cache, ids, slot)

    monkeypatch.setattr(Generator, "run", recorded)
    return slots


def script(monkeypatch, answers):
    """Makes the model write these bytes, with the end of a turn after each answer."""
    tokens = iter([token for answer in answers for token in [*answer, 258]])
    monkeypatch.setattr(Generator, "sampler", lambda *_: lambda *_: np.array([[next(tokens)]]))


@pytest.mark.parametrize(
    ("settings", "devices", "starts"),
    [
        pytest.param({}, 4, [0, 50, 45, 200, 100, 590, 1090, 5], marks=pytest.mark.exhaustive, id="full"),
        # The window's ring buffer has 512 slots. Once it has wrapped round, only a snapshot or the start will do.
        pytest.param(WINDOWED, 1, [0, 50, 45, 200, 100, 580, 1080, 0], marks=pytest.mark.exhaustive, id="window"),
        pytest.param(HYBRID, 1, [0, 50, 0, 200, 0, 580, 1080, 0], marks=pytest.mark.slow, id="hybrid"),
    ],
)
def test_the_cache_goes_back_and_grows_and_gives_the_full_pass_s_logits(
    tmp_path, use_devices, ran, settings, devices, starts
):
    use_devices(devices)
    write_model(tmp_path, context_length=2048, **settings)
    cache, random = PrefixCache(*jaxlm.load(tmp_path).decoder()), np.random.default_rng(0)
    shared_and_length = [(0, 50), (50, 90), (45, 200), (200, 333), (100, 600), (590, 1100), (1090, 1111), (5, 30)]
    ids, rows, found = [], np.zeros((8, 1111)), []
    for row, (shared, length), start in zip(rows, shared_and_length, starts, strict=True):
        other = [(ids[shared] + 1) % 256] if shared < len(ids) else [0]
        ids = [*ids[:shared], *other, *random.integers(0, 256, length - shared - 1).tolist()]
        row[:length], ran[:] = ids, []
        found.append(cache.prefill(ids, settled=max(length - 20, shared))[0])
        assert ran == list(range(start, length))
    for logits, full, (_, length) in zip(found, logits_of(tmp_path, rows), shared_and_length, strict=True):
        np.testing.assert_allclose(logits, full[length - 1], rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("settings", "template"),
    [({}, None), ({}, REWRITING), pytest.param(HYBRID, REWRITING, marks=pytest.mark.exhaustive)],
)
def test_each_answer_is_what_the_whole_conversation_gives_afresh(tmp_path, ran, settings, template):
    write_chat_model(tmp_path, **settings)
    if template:
        amend(tmp_path / "tokenizer_config.json", chat_template=template)
    model = jaxlm.load(tmp_path)
    chat, answers, asked = Chat(model, Sampling(**SAMPLING), "Be brief, and very kind."), [], 0
    for question in ("Hi", "Où ça?", "And then?"):
        messages, ran[:] = [*chat.messages, {"role": "user", "content": question}], []
        answers.append("".join(chat.answer(question)))
        assert ran[0] >= asked  # nothing up to the previous question runs again
        asked = len(model.encode(messages, add_generation_prompt=False))
    assert answers == model.generate([chat.messages[:end] for end in (2, 4, 6)], **SAMPLING)
    assert all(answers)
    assert [message["role"] for message in chat.messages] == ["system", *["user", "assistant"] * 3]


def test_each_token_runs_once_and_later_turns_compile_nothing(folder, monkeypatch, ran, caplog):
    script(monkeypatch, [b"one", b"two", b"three"])
    chat = Chat(jaxlm.load(folder), Sampling())
    assert "".join(chat.answer("x" * 70)) == "one"
    with jax.log_compiles():
        assert ["".join(chat.answer("y" * length)) for length in (3, 150)] == ["two", "three"]
    assert "Compiling" not in caplog.text
    turn = len("<user\n>\n<assistant\n>\n")  # with one character for each special token
    assert ran == list(range(3 * turn + 70 + 3 + 150 + len("onetwothree") - len(">\n")))
    assert chat.warning is None


@pytest.mark.parametrize("calls", [1, pytest.param(12, marks=pytest.mark.exhaustive)])
def test_an_interrupted_answer_leaves_a_conversation_that_goes_on(folder, monkeypatch, calls):
    model, run, count = jaxlm.load(folder), Generator.run, iter(range(1, 10**6))

    def interrupted(*arguments):
        result = run(*arguments)  # which has consumed the cache
        if next(count) == calls:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Generator, "run", interrupted)
    chat, shown, question = Chat(model, Sampling(**SAMPLING)), [], {"role": "user", "content": "Hi"}
    with pytest.raises(KeyboardInterrupt):
        shown.extend(chat.answer("Hi"))
    assert chat.messages == ([question, {"role": "assistant", "content": "".join(shown)}] if calls > 1 else [])
    _, expected = model.generate(["the first prompt", [*chat.messages, question]], **SAMPLING)
    assert "".join(chat.answer("Hi")) == expected


@pytest.mark.exhaustive
def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_prompt(folder, caplog):
    model = jaxlm.load(folder, context_length=256)
    chat, answers, prompts = Chat(model, Sampling(**SAMPLING), "Be kind."), [], []
    for number in range(7):
        answers.append("".join(chat.answer(f"Question {number}")))
        prompts.append(chat.messages[:-1])
    assert answers == model.generate(prompts, **SAMPLING)
    assert "the context of 256 tokens is full; forgetting the" in caplog.text
    contents = [message["content"] for message in chat.messages]
    assert contents[0] == "Be kind."
    assert "Question 0" not in contents
    assert "Question 5" in contents
    with pytest.raises(InputError, match="the message makes a prompt of 337 tokens"):
        list(chat.answer("x" * 300))
    assert [message["content"] for message in chat.messages] == contents
    list(chat.answer("x" * 215))
    assert chat.warning == "the answer was cut off after 4 tokens; the context is full"


def test_piped_lines_are_messages_and_output_cannot_drive_the_terminal(folder, monkeypatch, capsys):
    script(monkeypatch, ["\x1b[2J\r日本\x9b".encode(), b"long" * 9])
    asked, answer = [], Chat.answer
    monkeypatch.setattr(Chat, "answer", lambda self, text: asked.append(text) or answer(self, text))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café \r\n\r\ntwo".encode("utf-8-sig"))))
    assert main(["chat", str(folder), "--max_tokens", "16"]) == 0
    out, err = capsys.readouterr()
    assert asked == ["café ", "two"]
    assert out == "\\x1b[2J\\r日本\\x9b\nlonglonglonglong\n"
    assert err == "warning: the answer was cut off after 16 tokens; raise --max_tokens for more\n"


def test_what_cannot_work_is_refused(folder, tmp_path, monkeypatch, capsys):
    write_model(tmp_path)
    assert "has no chat template. Continue text with `jaxlm generate`" in refusal(capsys, "chat", tmp_path)
    assert "the system prompt makes a prompt of" in refusal(capsys, "chat", folder, "--system", "x" * 600)
    assert "top_p must be" in refusal(capsys, "chat", folder, "--top_p", "0")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café".encode("latin-1"))))
    assert "the message 'caf\\udce9' is not UTF-8" in refusal(capsys, "chat", folder)


@pytest.mark.exhaustive
def test_at_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_ends(tmp_path):
    write_chat_model(tmp_path, context_length=2**20)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] *= 0  # so that it writes token 0 for ever
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "jaxlm", "chat", tmp_path, "--max_tokens", "100000"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TERM": "dumb"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(is_done):
        text = b""
        while not is_done(text):
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 4096)
        return text

    try:
        read_until(lambda text: text.endswith(b"\n> "))
        for _ in range(2):
            os.write(ours, b"Hi\n")
            assert b"\\x00\\x00" in read_until(lambda text: len(text) > 60)
            process.send_signal(signal.SIGINT)
            assert b"Interrupted" in read_until(lambda text: text.endswith(b"\n> "))
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
