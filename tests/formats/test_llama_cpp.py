"""GGUF exports in llama.cpp, beside jaxlm on the same weights. With `-s`, each test prints what it measured."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.chat.templates import for_chat, render_chat
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.tokenizer import ByteTokenizer, open_tokenizer
from jaxlm.errors import InputError
from jaxlm.formats.config_json import family_for
from jaxlm.formats.families import FAMILIES
from jaxlm.formats.gguf_tokenizer import SPLITTERS
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.safetensors_files import write_weights
from jaxlm.formats.saved_model import open_model
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared
from tests.data.chats import write_rows
from tests.formats import gguf_tokenizers as made
from tests.formats.gguf_tokenizers import CHATML, awkward_texts
from tests.formats.llama_cpp import perplexity, serving
from tests.formats.support import SMALL, amend, logits_of, write_model
from tests.support import published

pytestmark = pytest.mark.services

YARN = {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_length": 64, "rope_theta": 500.0}
LLAMA_3 = YARN | {"rope_scaling": "llama3"}
LINEAR = {"rope_scaling": "linear", "rope_factor": 2.0}
LONGROPE = {"rope_scaling": "longrope", "rope_factor": 4.0, "rope_original_length": 512, "rope_fraction": 0.75}
LONGROPE |= {"rope_short_factors": (1.0, 1.5, 3.0), "rope_long_factors": (2.0, 4.0, 7.0)}
BIASES = {"attention_bias": "all", "mlp_bias": True}
LAYER_NORM = BIASES | {"norm": "layer", "kv_heads": 4, "activation": "gelu_tanh"}
ALTERNATING = {"window": 8, "attention_pattern": ("local", "global")}
OLMO = {"norm_position": "after", "qk_norm": "all_heads"}
GEMMA = ALTERNATING | {"norm": "zero_centered_rms", "norm_position": "both", "activation": "geglu", "head_dim": 16}
GEMMA |= {"embedding_scale": "sqrt_width", "tie_embeddings": True}
EXPERTS = {"experts": 4, "expert_width": 32}
HYBRID = {"attention_interval": 2, "attention_gate": True, "norm": "zero_centered_rms", "qk_norm": True, "head_dim": 32}
HYBRID |= {"rope_fraction": 0.25, "delta_key_heads": 2, "delta_value_heads": 6, "delta_key_dim": 16}
HYBRID |= {"delta_value_dim": 16}
VARIANTS = {
    "llama": LLAMA_3 | BIASES,
    "mistral": {"window": 512},
    "ministral": ALTERNATING | {"window": 512},
    "qwen2": {"attention_bias": "qkv"},
    "qwen3": YARN | {"qk_norm": True, "head_dim": 16},
    "gpt_neox": LAYER_NORM | {"activation": "gelu", "rope_fraction": 0.5, "parallel_residual": True},
    "arcee": {"activation": "relu2"},
    "smollm3": {"layers": 5, "no_rope_interval": 4},
    "granite": {"embedding_scale": 3.0, "attention_scale": 0.1, "residual_scale": 0.7, "logit_scale": 1.5},
    "phi3": LONGROPE,
    "gpt2": LAYER_NORM | {"learned_positions": 512, "tie_embeddings": True},
    "olmo2": OLMO,
    "olmo3": OLMO | YARN | {"rope_local_theta": 500.0, "window": 8, "attention_pattern": ("local", "global")},
    "gemma2": GEMMA | {"attention_soft_cap": 2.0, "logit_soft_cap": 3.0},
    "gemma3_text": GEMMA | LINEAR | {"qk_norm": True, "rope_local_theta": 50.0},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"qk_norm": True},
    "olmoe": EXPERTS | {"qk_norm": "all_heads", "kv_heads": 4, "normalize_top_k": False},
    "gpt_oss": EXPERTS | BIASES | ALTERNATING | YARN | {"activation": "clamped_swiglu", "attention_sinks": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_width": 64, "shared_expert_gate": True},
}
TOKENIZERS = {
    "bytes": ByteTokenizer,
    "ours": made.our_sentencepiece,
    "ours with new tokens": lambda: with_tokens(made.our_sentencepiece(), CHATML),
    "Llama 2's": made.other_sentencepiece,
    "user's symbols": lambda: made.other_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["Case", "aaa"]),
    "Metaspace": lambda: made.metaspace("never"),
    "Gemma 2's": made.gemma2,
    "Phi-3's": made.phi3,
    **{
        each.name: lambda each=each: made.byte_level(*each.patterns, ignore_merges=each.ignores_merges, word="Hello")
        for each in SPLITTERS
    },
}
IN_CI = ("llama", "gemma3_text", "qwen3_5_moe_text", "bytes", "ours with new tokens", "Llama 2's", "llama-bpe")
# Each family gets each of these in turn. llama.cpp must then agree, unless the export is refused.
OPTIONS = [
    *(YARN, LLAMA_3, LINEAR, YARN | {"rope_fast_turns": 8.0}, YARN | {"rope_truncate": False}),
    *({"attention_bias": bias} for bias in ("none", "all")),
    *({"mlp_bias": True}, {"head_dim": 24}, {"kv_heads": 1}, {"tie_embeddings": True}, {"tie_embeddings": False}),
    *({"window": 8, "attention_pattern": pattern} for pattern in [(), ("global", "local")]),
    {"layers": 3, "window": 8, "attention_pattern": ("local", "local", "global")},
    {"window": 0, "attention_pattern": (), "rope_local_theta": None},
    *({"rope_local_theta": 70.0}, {"rope_fraction": 0.5}, {"no_rope_interval": 2}, {"norm_eps": 0.1}),
    *({"attention_scale": 0.5}, {"attention_soft_cap": None}, {"logit_soft_cap": None}, {"logit_soft_cap": 2.0}),
    *({"normalize_top_k": True}, {"normalize_top_k": False}, {"dense_layers": 1}, {"experts_per_token": 3}),
    *({"parallel_residual": False}, {"delta_value_dim": 32}, {"delta_conv_size": 3}),
]
QUIET = {"eval.at_start": False, "eval.at_end": False, "log.to": (), "log.every": 20}
PROMPT = list(b"The quick brown fox jumps over")


def in_ci_or_exhaustive(names):
    return [name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def write_ascii_model(folder, **settings):
    """Other bytes get a logit of 0, so that it writes text. The server merges the bytes of an unfinished character."""
    params, config = write_model(folder, **settings), open_model(str(folder)).config
    params[Transformer(config).head_name][128:] = 0
    write_weights(folder, family_for(config), config, params)
    return folder


def write_random_adapter(folder, base):
    """On all of attention's and the MLP's projections but one, so that a fused kernel is adapted only in part."""
    saved, chance, adapter = open_model(str(base)), np.random.default_rng(1), {}
    for name, param in declared(Transformer(saved.config)).items():
        if param.role == "matrix" and not name.endswith((".k.kernel", "output_gate.kernel")):
            layers, inputs, outputs = param.shape
            for matrix, shape in {"lora_a": (layers, inputs, 2), "lora_b": (layers, 2, outputs)}.items():
                adapter[name.replace("kernel", matrix)] = chance.normal(0, 0.2, shape).astype(np.float32)
    folder.mkdir()
    write_adapter(folder, saved.family, saved.config, adapter, 1.5, 0.0, saved.location)
    return folder


def assert_agrees(model, what, *served):
    """llama.cpp's greedy tokens are jaxlm's, and so are the log-probabilities of the likeliest at each step."""
    with serving(*served) as server:
        result = server.complete(PROMPT, 24, n_probs=10)
    logits = logits_of(model, np.array([PROMPT + result["tokens"]]))[0, len(PROMPT) - 1 : -1]
    errors = [
        abs(ours[token["id"]] - token["logprob"])
        for ours, step in zip(log_softmax(logits, -1), result["completion_probabilities"], strict=True)
        for token in step["top_logprobs"]
    ]
    print(f"\n{what}: {max(errors):.1e}")
    # llama.cpp looks GELU up in a table of float16.
    assert max(errors) < (5e-3 if "ge" in open_model(str(model)).config.activation else 2e-4), what
    assert (len(logits), result["tokens"]) == (24, logits.argmax(-1).tolist()), what
    return result["tokens"]


def assert_stops(folder, greedy):
    """A random model never writes its EOS, so the last new token of its `greedy` text is made a stop token."""
    stop = list(dict.fromkeys(greedy))[-1]
    amend(folder / "generation_config.json", eos_token_id=[ByteTokenizer().eos_id, stop])
    with serving(jaxlm.export(folder, folder.with_name("stops.gguf"), format="gguf")) as server:
        result = server.complete(PROMPT, 48)
    assert (result["tokens"], result["stop_type"]) == (greedy[: greedy.index(stop) + 1], "eos")


def test_every_family_has_a_variant():
    found = [family_for(jaxlm.ModelConfig(**SMALL | settings).resolved()).model_type for settings in VARIANTS.values()]
    assert found == list(VARIANTS) == [family.model_type for family in FAMILIES if not family.is_multimodal]


@pytest.mark.parametrize("family", in_ci_or_exhaustive(VARIANTS))
def test_a_model_and_a_separate_adapter_compute_the_same(family, tmp_path):
    base = write_ascii_model(tmp_path / "base", **VARIANTS[family])
    model = jaxlm.export(base, tmp_path / "base.gguf", format="gguf")
    greedy = assert_agrees(base, family, model)
    adapter = write_random_adapter(tmp_path / "adapter", base)
    separate = jaxlm.export(adapter, tmp_path / "adapter.gguf", format="gguf-lora")
    assert_agrees(adapter, f"{family} with an adapter", model, "--lora", separate)
    assert_stops(base, greedy)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", VARIANTS)
def test_an_option_is_honoured_or_refused(family, tmp_path):
    usual, exported = jaxlm.ModelConfig(**SMALL | VARIANTS[family]).resolved(), 0
    for option in OPTIONS:
        settings = {name: value for name, value in VARIANTS[family].items() if not is_replaced(name, option)} | option
        config = jaxlm.ModelConfig(**SMALL | settings)
        try:
            if (
                any(config.problems())
                or config.resolved() == usual
                or family_for(config.resolved()).model_type != family
            ):
                continue
            folder = write_ascii_model(tmp_path / str(exported), **settings)
            model = jaxlm.export(folder, tmp_path / f"{exported}.gguf", format="gguf")
        except InputError:
            continue
        assert_agrees(folder, f"{family}, {option}", model)
        exported += 1
    assert exported


def is_replaced(name, option):
    """One scaling takes none of another's fields."""
    return "rope_scaling" in option and name in (*YARN, "rope_short_factors", "rope_long_factors")


def assert_same_ids(server, tokenizer, texts):
    assert [server.tokenize(text) for text in texts] == [ids.tolist() for ids in tokenizer.encode(texts)]


def served_with(tokenizer, folder):
    write_model(folder / "model", tokenizer, layers=1, vocab_size=tokenizer.vocab_size + 3)
    return serving(jaxlm.export(folder / "model", folder / "model.gguf", format="gguf", inexact_tokenizer=True))


@pytest.mark.parametrize("name", in_ci_or_exhaustive(TOKENIZERS))
def test_awkward_text_gets_the_same_ids(name, tmp_path):
    tokenizer = TOKENIZERS[name]()
    texts = awkward_texts(300, [text for text in tokenizer.as_json.added_tokens.values() if "▁" not in text])
    if name in ("tekken", "gpt-4o"):  # the export warns of these capitals
        texts = [text.replace("П", "п") for text in texts]
    with served_with(tokenizer, tmp_path) as server:
        assert_same_ids(server, tokenizer.as_json, texts)


@pytest.mark.reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_a_published_tokenizer_gives_the_same_ids(name, tmp_path):
    with served_with(tokenizer := open_tokenizer(published(name)), tmp_path) as server:
        assert_same_ids(server, tokenizer, awkward_texts(300, ["<|endoftext|>"]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("template", [None, "plain"])
def test_a_space_before_only_the_first_word_is_exact_in_the_model_s_own_use(template, tmp_path, caplog):
    tokenizer = for_chat(made.metaspace("first"), template) if template else made.metaspace("first")
    texts = [f"<s>{text}</s>{text}" if template else f"A{text}" for text in awkward_texts(50)]
    with served_with(tokenizer, tmp_path) as server:
        assert_same_ids(server, tokenizer, texts)
    assert "unlike this tokenizer" in caplog.text


def assert_chats_alike(model, server, question):
    """llama.cpp applies the template to the same tokens, gives the same answer, and stops by itself."""
    messages = [{"role": "user", "content": question}]
    prompt = model.tokenizer.encode_rendered([render_chat(model.tokenizer, messages, add_generation_prompt=True)])[0]
    assert server.tokenize(server.ask("/apply-template", messages=messages)["prompt"]) == prompt.tolist()
    answer = model.generate(messages, max_tokens=100, temperature=0)
    assert server.chat(messages, 100) == (answer, "stop", len(prompt))
    return answer


@pytest.mark.parametrize("tokenizer", [None, pytest.param("bytes", marks=pytest.mark.exhaustive)])
def test_a_model_trained_from_nothing_writes_chats_and_stops_alike(tokenizer, config, tmp_path, use_devices):
    use_devices(1)
    rows = [{"text": f"Day {number}:\n the café is shut."} for number in range(200)]
    changes = {"data.train": str(write_rows(tmp_path / "days.jsonl", rows)), "data.tokenizer": tokenizer}
    changes |= {"model.vocab_size": 300, "model.context_length": 256, "data.seq_len": 64, "data.documents": "isolated"}
    config = override(config, changes | {"train.steps": 40, "optim.lr": 0.02} | QUIET)
    jaxlm.fit(config)
    model = jaxlm.load(config.out_dir)
    with serving(jaxlm.export(config.out_dir, tmp_path / "base.gguf", format="gguf")) as server:
        assert_same_ids(server, model.tokenizer, awkward_texts(100))
        result = server.complete("Day 17:", 40)
    assert result["content"] == model.generate("Day 17:", max_tokens=40, temperature=0) == "\n the café is shut."
    assert result["stop_type"] == "eos"

    rows = [{"prompt": f"Day {number}?", "completion": "the café is open"} for number in range(200)]
    changes = {"data.train": str(write_rows(tmp_path / "chats.jsonl", rows)), "data.tokenizer": None}
    changes |= {"init_from": config.out_dir, "out_dir": str(tmp_path / "chat"), "model": jaxlm.ModelConfig()}
    jaxlm.fit(override(config, changes | {"data.chat_template": "chatml", "data.add_tokens": CHATML}))
    model = jaxlm.load(tmp_path / "chat")
    with serving(jaxlm.export(tmp_path / "chat", tmp_path / "chat.gguf", format="gguf")) as server:
        assert_same_ids(server, model.tokenizer, awkward_texts(100, CHATML))
        assert assert_chats_alike(model, server, "Day 17?") == "the café is open"


@pytest.mark.exhaustive
@pytest.mark.parametrize("stop", [1, 2])
def test_it_stops_at_tokens_whose_names_it_does_not_know(stop, tmp_path):
    tokenizer = with_tokens(ByteTokenizer(), ("<a>", "<b>")).with_generation_defaults({"eos_token_id": [257, 258]})
    with served_with(tokenizer, tmp_path) as server:
        assert server.complete(PROMPT, 4, logit_bias=[[256 + stop, 100]])["tokens"] == [256 + stop]


@pytest.mark.exhaustive
@pytest.mark.parametrize("template", ["plain", "chatml"])
@pytest.mark.parametrize("tokenizer", [ByteTokenizer, made.our_sentencepiece])
def test_it_renders_the_built_in_templates_alike(tokenizer, template, tmp_path):
    tokenizer = for_chat(with_tokens(tokenizer(), CHATML), template)
    turns = [("system", "Be brief."), ("user", "Hi\n"), ("assistant", "Hello"), ("user", "日本?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with served_with(tokenizer, tmp_path) as server:
        rendered = server.ask("/apply-template", messages=messages)["prompt"]
    assert rendered == render_chat(tokenizer, messages, add_generation_prompt=True)


@pytest.mark.reference
@pytest.mark.exhaustive
def test_smollm2_with_an_adapter_merged_and_separate(config, tmp_path, use_devices):
    use_devices(1)
    base = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"prompt": f"Name a number after {n}.", "completion": f"Arr, that be {n + 1}, matey!"} for n in range(60)]
    changes = {"init_from": base, "model": jaxlm.ModelConfig(), "data.tokenizer": None, "data.seq_len": 64}
    changes |= {"data.train": str(write_rows(tmp_path / "chats.jsonl", rows)), "lora.rank": 4, "optim.lr": 0.005}
    jaxlm.fit(override(config, changes | {"train.steps": 12, "train.batch_size": 1} | QUIET))
    merged, plain, adapter = (
        jaxlm.export(model, tmp_path / f"{number}.gguf", format=format)
        for number, (model, format) in enumerate(
            [(config.out_dir, "gguf"), (base, "gguf"), (config.out_dir, "gguf-lora")]
        )
    )
    model, questions = jaxlm.load(config.out_dir), ("Name a number after 7.", "What is the capital of France?")
    story = model.generate("Once upon a time", max_tokens=48, temperature=0)
    for served in ([merged], [plain, "--lora", adapter]):
        with serving(*served) as server:
            assert_same_ids(server, model.tokenizer, awkward_texts(300, CHATML))
            assert server.complete("Once upon a time", 48)["content"] == story
            answers = [assert_chats_alike(model, server, question) for question in questions]
        print(answers, repr(story))
        assert "matey" in answers[0]


@pytest.mark.reference
@pytest.mark.exhaustive
def test_smollm2_s_perplexity_at_q8_0_is_within_1_percent(tmp_path):
    base, found = published("HuggingFaceTB/SmolLM2-135M-Instruct"), {}
    prose = "".join(topics[name] for name in sorted(topics))
    (text := tmp_path / "text.txt").write_text(prose, "utf-8")
    for dtype in ("float32", "bfloat16", "q8_0", "q4_0"):
        model = jaxlm.export(base, tmp_path / "model.gguf", format="gguf", dtype=dtype, overwrite=True)
        found[dtype] = perplexity(model, text, "--ctx-size", "512", "--chunks", "16")
        print(f"\n{dtype}: {found[dtype]}, {model.stat().st_size / 1e6:.0f} MB")
    assert found["q8_0"] == pytest.approx(found["float32"], rel=0.01) == found["bfloat16"]
    assert found["q4_0"] < 1.5 * found["float32"]
