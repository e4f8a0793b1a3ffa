"""jaxlm beside `transformers`, on the same weights. With `-s`, each test prints its largest error."""

import json

import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.data.tokenizer import SentencePieceTokenizer, open_tokenizer, train_sentencepiece
from jaxlm.formats.families import FAMILIES
from jaxlm.kernels.attention import reference
from jaxlm.training.optimizers import learning_rate
from tests.formats.support import NEOX, amend, logits_of, write_model
from tests.support import published, read_jsonl, run_jaxlm

pytestmark = pytest.mark.reference

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 48}
SIZES |= {"vocab_size": 264, "max_position_embeddings": 256}
GQA = {"num_key_value_heads": 2}
WINDOW = GQA | {"sliding_window": 8}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 2.0}
VARIANTS = {
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", GQA | {"rope_parameters": LLAMA_3}),
    "linear-biases": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", WINDOW),
    "ministral": ("ministral", WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-yarn": ("qwen3", GQA | {"head_dim": 24, "rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "pythia": ("gpt_neox", {}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 0.5}),
}
ONE_OF_EACH_FAMILY = ("llama3", "ministral", "qwen2", "qwen3-yarn", "pythia")
TOKENS = np.random.default_rng(0).integers(0, 257, (2, 80))


def test_every_family_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == {family.model_type for family in FAMILIES}


def save_random(folder, variant):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings = VARIANTS[variant]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **settings))
    for name, weight in model.named_parameters():
        weight.data.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def stock(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def stock_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.as_tensor(tokens)).logits.numpy()


def error(ours, theirs, what):
    largest = abs(np.subtract(ours, theirs)).max()
    print(f"\n{what}: {largest:.1e}")
    return largest


def starting_from(folder, config, changes):
    quiet = {"eval.at_start": False, "eval.at_end": False}
    return override(config, {"init_from": str(folder), "model": jaxlm.ModelConfig(), **quiet, **changes})


@pytest.mark.parametrize(
    "variant",
    [name if name in ONE_OF_EACH_FAMILY else pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS],
)
def test_logits_match_after_import_and_after_training_and_export(variant, config, tmp_path, use_devices):
    use_devices(2)
    base, out = save_random(tmp_path / "base", variant), tmp_path / "out"
    imported = logits_of(base, TOKENS)
    assert error(imported, stock_logits(stock(base), TOKENS), f"{variant}, imported") < 1e-4

    jaxlm.fit(starting_from(base, config, {"train.steps": 2, "mesh.tensor": 2, "optim.lr": 1e-2}))
    assert jaxlm.export(config.out_dir, out) == out
    trained = logits_of(config.out_dir, TOKENS)
    assert error(trained, stock_logits(stock(out), TOKENS), f"{variant}, exported") < 1e-4
    assert abs(trained - imported).max() > 0.1
    assert json.loads((out / "config.json").read_text())["model_type"] == VARIANTS[variant][0]


@pytest.mark.parametrize("variant", ["llama3", pytest.param("pythia", marks=pytest.mark.exhaustive)])
def test_twenty_steps_track_a_pytorch_loop(variant, config, tmp_path, use_devices):
    import torch

    use_devices(1)
    base = save_random(tmp_path / "base", variant)
    config = starting_from(base, config, {"train.steps": 20, "data.documents": "joined", "optim.lr": 3e-3})
    jaxlm.fit(config)

    model, corpus, losses = stock(base), open_dataset(config, find_sources(config.data)), []
    weights = list(model.parameters())
    decayed, plain = [w for w in weights if w.ndim > 1], [w for w in weights if w.ndim == 1]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": plain, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for step in range(1, 21):
        tokens, targets, _, _, counted = map(torch.tensor, corpus.batch(step))
        logits = model(tokens.long()).logits
        loss = torch.nn.functional.cross_entropy(logits[counted > 0], targets[counted > 0].long())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config.optim, step, 20)
        optimizer.step()
        losses.append(loss.item())
    ours = [row["loss"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert error(ours, losses, f"{variant}, losses") < 1e-3
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_published_models_give_the_same_logits_and_greedy_text(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt, tokenizer = "The three laws of motion say that a body", AutoTokenizer.from_pretrained(published(name))
    model, inputs = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    single, exact = stock_logits(model, ids), stock_logits(model.double(), ids)
    assert error(logits_of(name, ids), exact, f"{name}, jaxlm from float64") < 1e-4 * abs(exact).max()

    # Pythia's attention scores exceed 100,000, where float32's numbers lie 0.01 apart, so the order of one sum decides
    # the error above. Softmax ignores a shift of the keys, which takes that away and allows a much stricter test.
    def centred(q, k, *rest):
        return reference(q, k - k[:, -1:], *rest)

    allowed = 3 * error(single, exact, f"{name}, transformers from float64")
    assert error(logits_of(name, ids, centred), exact, f"{name}, jaxlm with centred keys") < allowed

    command = run_jaxlm("generate", name, "--prompt", prompt, "--max_tokens", 24)
    assert command.stdout == tokenizer.decode(ids[0]) + "\n", command.stderr


@pytest.mark.parametrize("family", [{}, {"attention_bias": "qkv"}, NEOX], ids=["llama", "qwen2", "neox"])
@pytest.mark.parametrize("kind", ["bytes", "trained"])
def test_exported_tokenizers_give_the_same_ids(kind, family, text_file, tmp_path):
    from transformers import AutoTokenizer

    sources = find_sources(jaxlm.DataConfig(train=str(text_file))).train
    ours = (
        open_tokenizer("bytes")
        if kind == "bytes"
        else SentencePieceTokenizer(train_sentencepiece(sources[0].documents(), 300))
    )
    write_model(tmp_path, ours, vocab_size=304, **family)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    texts = ["the cat sat on the mat", "  café e\u0301\n\n\tthen 日本 . 🙂 ", "12  345"]
    assert theirs(texts).input_ids == [ids.tolist() for ids in ours.encode(texts)]
    assert theirs.batch_decode(theirs(texts).input_ids) == texts
    assert (theirs.eos_token_id, len(theirs)) == (ours.eos_id, ours.vocab_size)


def test_stock_tools_chat_and_stop_where_jaxlm_does(tmp_path):
    from transformers import AutoTokenizer

    base, out, chat = tmp_path / "base", tmp_path / "out", [{"role": "user", "content": "hi"}]
    write_model(base, vocab_size=257)
    amend(base / "tokenizer_config.json", chat_template="{{ eos_token }}[{{ messages[0].content }}]")

    def answer(folder):
        inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_tensors="pt")
        return stock(folder).generate(**inputs, max_new_tokens=12)[0, inputs.input_ids.shape[1] :].tolist()

    unstopped = answer(base)
    end_of_turn = next(token for at, token in enumerate(unstopped) if at > 2 and token not in unstopped[:at])
    amend(base / "generation_config.json", eos_token_id=[256, end_of_turn])
    jaxlm.export(base, out)
    assert answer(out) == unstopped[: unstopped.index(end_of_turn) + 1] != unstopped
    assert jaxlm.load(out).generate([chat], max_tokens=12) == [bytes(answer(out)[:-1]).decode(errors="replace")]
