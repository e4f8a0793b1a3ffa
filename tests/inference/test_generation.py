import io
import json
import sys

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import MeshConfig
from jaxlm.cli import main
from jaxlm.cli.generate import read_prompts
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import open_model
from jaxlm.inference.generation import Continuation, Generator, Sampling, by_layer, sample
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from tests.data.chats import write_rows
from tests.formats.support import NEOX, amend, logits_of, write_model

WINDOWED = {"window": 8, "attention_pattern": ("local", "global"), "qk_norm": True, "tie_embeddings": True}
HYBRID = {"preset": "qwen3.5-0.8b", "attention_interval": 2, "head_dim": 8, "delta_key_dim": 8, "delta_value_dim": 8}
PROMPTS = ["the cat", "a", "and then the dog"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    amend(folder / "tokenizer_config.json", chat_template="[{{ messages[0].content }}]")
    return folder


@pytest.fixture
def model(folder, use_devices):
    use_devices(1)
    return jaxlm.load(folder)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("settings", "devices", "longest"), [(WINDOWED, 1, 300), (NEOX, 4, 20)], ids=["window", "neox"]
)
def test_cached_decoding_equals_the_full_forward_pass(tmp_path, settings, devices, longest):
    write_model(tmp_path, **settings)
    saved, mesh = open_model(str(tmp_path)), build_mesh(MeshConfig(tensor=min(devices, 2)), jax.devices()[:devices])
    model = Transformer(saved.config)
    weights = by_layer(model, saved.load(abstract_params(model, mesh, np.float32)), np.float32)
    prompts = [np.random.default_rng(size).integers(0, 256, size) for size in (1, 11, longest)]
    steps = Generator(model, np.float32, mesh).steps(weights, prompts, Sampling(max_tokens=20, temperature=1.0), 257)
    tokens, logits = (np.stack(each, axis=1) for each in zip(*steps, strict=True))

    whole = [np.concatenate([ids, new, np.zeros(longest - len(ids))]) for ids, new in zip(prompts, tokens, strict=True)]
    for ids, cached, full in zip(prompts, logits, logits_of(tmp_path, whole), strict=False):
        np.testing.assert_allclose(cached, full[len(ids) - 1 :][:20], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_hybrid_decodes_in_bfloat16_with_its_decay_rates_unrounded(tmp_path):
    written = write_model(tmp_path, **HYBRID)
    saved, mesh = open_model(str(tmp_path)), build_mesh(MeshConfig(), jax.devices()[:1])
    model, prompt, dtype = Transformer(saved.config), np.arange(11), jax.numpy.bfloat16
    weights = by_layer(model, saved.load(abstract_params(model, mesh, dtype)), dtype)
    for name in ("delta_blocks.attention.a_log", "delta_blocks.attention.dt_bias"):
        np.testing.assert_array_equal(weights[name], written[name])
    steps = Generator(model, dtype, mesh).steps(weights, [prompt], Sampling(max_tokens=8), 257)
    tokens, logits = (np.concatenate(each) for each in zip(*steps, strict=True))
    exact = logits_of(tmp_path, [[*prompt, *tokens]])[0, 10:-1]
    assert np.linalg.norm(logits - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("window", [17, 18])
def test_a_windowed_layers_cache_stays_small_and_forgets_nothing_that_it_needs(tmp_path, monkeypatch, window):
    monkeypatch.setattr("jaxlm.inference.generation.MAX_CHUNK", 16)
    write_model(tmp_path, window=window)
    saved, mesh = open_model(str(tmp_path)), build_mesh(MeshConfig(), jax.devices()[:1])
    model, prompt = Transformer(saved.config), np.arange(70)
    weights = by_layer(model, saved.load(abstract_params(model, mesh, np.float32)), np.float32)
    generator = Generator(model, np.float32, mesh)
    assert generator._empty_cache(1, 4096)[0][0].shape[2] == (32 if window <= 17 else 48)
    steps = generator.steps(weights, [prompt], Sampling(max_tokens=40, temperature=1.0), 257)
    tokens, logits = (np.concatenate(each) for each in zip(*steps, strict=True))
    np.testing.assert_allclose(logits, logits_of(tmp_path, [[*prompt, *tokens]])[0, 69:-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1 / 6, 5 / 18]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_each_rule_draws_from_its_distribution_and_never_from_padding(options, expected):
    logits = np.tile(np.log([0.1, 0.5, 0.15, 0.25, 9.0]), (4000, 1))
    drawn = jax.jit(sample, static_argnums=(0, 1))(Sampling(**options), 4, logits, np.uint32([1, 2]), 0, 0)
    shares = np.bincount(drawn[:, 0], minlength=4) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    np.testing.assert_array_equal(shares == 0, np.equal(expected, 0))


def test_text_follows_the_seed_and_not_the_batch(model):
    def generate(**options):
        return model.generate([*PROMPTS, "a"], max_tokens=12, temperature=1.0, **options)

    texts = generate(seed=1)
    assert texts == generate(seed=1, batch_size=1) != generate(seed=2)
    assert texts[1] != texts[3]


def test_lengths_within_a_bucket_compile_nothing_new(model, caplog):
    model.generate("a" * 17, max_tokens=3)
    with jax.log_compiles():
        model.generate("a" * 31, max_tokens=9)
        assert "Compiling" not in caplog.text
        model.generate("a" * 33, max_tokens=3)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "stop", "pieces"),
    [
        ("é!".encode(), (), ["", "é", "!"]),
        ([97, 256, 98], (), ["a", ""]),
        (b"a<b<>c", ("<>",), ["a", "", "<b", "", ""]),
        (b"a<", ("<>",), ["a", "<"]),
        (b">a", ("<>",), [">", "a"]),  # the prompt ends in `<`
    ],
)
def test_streamed_text_is_never_taken_back(tokens, stop, pieces):
    text, given = Continuation(ByteTokenizer(), np.array(list("日<".encode())), stop), []
    for count, token in enumerate(tokens, 1):
        piece, is_last = text.add(token, is_last=count == len(tokens))
        given.append(piece)
        if is_last:
            break
    assert given == pieces


def test_the_context_limits_prompts_and_answers(folder, caplog, use_devices):
    use_devices(1)
    model = jaxlm.load(folder, context_length=12)
    with pytest.raises(InputError, match="prompt 2 has 16 tokens, which leaves no room in the model's context of 12"):
        model.generate(PROMPTS[1:])
    assert model.generate("the cat", max_tokens=100) == model.generate("the cat", max_tokens=5)
    assert "filled the context after 5 new tokens" in caplog.text
    with pytest.raises(InputError, match="top_p must be"):
        model.generate("a", top_p=0)


def test_warnings_follow_a_whole_line_and_json_in_a_text_file_gets_one(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr", sys.stdout)
    (tmp_path / "in.json").write_text('{"prompt": "a"}')
    assert main(["generate", str(folder), "--prompts", str(tmp_path / "in.json"), "--model.context_length", "18"]) == 0
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.endswith("give JSON rows in a .jsonl file")
    assert last == "warning: prompt 1 filled the context after 3 new tokens"


def test_the_command_takes_flags_files_and_standard_input(folder, model, tmp_path, monkeypatch, capsys):
    def output(*arguments):
        assert main(["generate", str(folder), "--max-tokens", "6", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    texts = model.generate(PROMPTS, max_tokens=6)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(PROMPTS).encode())))
    assert output() == "---\n".join(f"{prompt}{text}\n" for prompt, text in zip(PROMPTS, texts, strict=True))
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    lines = output("--prompts", tmp_path / "in.jsonl", "--json").splitlines()
    assert [json.loads(line)["text"] for line in lines] == texts
    assert output("--prompt", "hi", "--chat") == model.generate("[hi]", max_tokens=6) + "\n"


def test_prompt_files_from_windows_and_bad_ones(tmp_path):
    (tmp_path / "in.txt").write_bytes("one \r\n\r\ncafé\r\n".encode("utf-8-sig"))
    assert read_prompts(tmp_path / "in.txt") == ["one ", "café"]
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}\n')
    with pytest.raises(InputError, match=r"in.jsonl:2: expected"):
        read_prompts(tmp_path / "in.jsonl")


def test_a_prompt_file_takes_message_lists_in_the_forms_that_training_does(tmp_path, use_devices, capsys):
    use_devices(1)
    write_model(tmp_path)
    template = (
        "{{ tools[0].name if tools }}{{ mode }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    )
    amend(tmp_path / "tokenizer_config.json", chat_template=template)
    asked = [{"role": "user", "content": "a"}]
    rendered = {
        "u:a;": asked,
        "u:a;a:b;u:a;": {"prompt": [*asked, {"role": "assistant", "content": "b"}, *asked], "label": False},
        "s:b;u:a;": {"conversations": [{"from": "human", "value": "a"}], "system": "b"},
        "f!u:a;": {"messages": asked, "tools": [{"name": "f"}], "chat_template_kwargs": {"mode": "!"}},
        "plain": {"prompt": "plain"},
    }
    file = write_rows(tmp_path / "in.jsonl", rendered.values())
    assert main(["generate", str(tmp_path), "--prompts", str(file), "--json", "--max_tokens", "6"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["text"] for row in rows] == jaxlm.load(tmp_path).generate(list(rendered), max_tokens=6)
    assert (rows[0]["prompt"], rows[-1]["prompt"]) == (asked, "plain")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "expected an object"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, ".*narrator"),
        (
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
            "the prompt ends with the assistant",
        ),
    ],
)
def test_a_bad_message_list_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"in.jsonl:2: {message}"):
        read_prompts(write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, row]))


def test_one_conversation_gives_one_answer(model):
    chat = [{"role": "user", "content": "a"}]
    assert model.generate(chat, max_tokens=4) == model.generate("[a]", max_tokens=4)
    for malformed in (chat[0], [{"content": "a"}], [*chat, "a"]):
        with pytest.raises(InputError, match="a list of messages, each with a role"):
            model.generate(malformed)


def test_the_models_stop_strings_and_a_special_token_as_stop_text_end_a_text(tmp_path):
    write_model(tmp_path)
    amend(tmp_path / "generation_config.json", stop_strings=["b"])
    amend(tmp_path / "tokenizer_config.json", additional_special_tokens=["<turn>"])
    tokenizer = open_model(str(tmp_path)).tokenizer
    for token in (ord("b"), 257):
        assert Continuation(tokenizer, np.array([97]), ["<turn>"]).add(token, False) == ("", True)
