"""jaxlm beside `transformers`, on the same weights. With `-s`, each test prints its largest error."""

import copy
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.data.tokenizer import SentencePieceTokenizer, open_tokenizer, train_sentencepiece
from jaxlm.formats.export import load_on_host
from jaxlm.formats.families import FAMILIES
from jaxlm.formats.saved_model import open_model
from jaxlm.inference.generation import Generator, Sampling, by_layer
from jaxlm.inference.scoring import Passage
from jaxlm.kernels.attention import reference
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from jaxlm.training.optimizers import learning_rate
from tests.formats.support import NEOX, amend, logits_of, write_model
from tests.support import published, read_jsonl, run_jaxlm

pytestmark = pytest.mark.reference

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 48}
SIZES |= {"vocab_size": 264, "max_position_embeddings": 256, "pad_token_id": None}
GQA = {"num_key_value_heads": 2}
WINDOW = GQA | {"sliding_window": 8}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.5, 2.0, 2.5, 3.0], "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.7,
}
GEMMA = WINDOW | {"head_dim": 24, "query_pre_attn_scalar": 10}
GEMMA_3 = GEMMA | {
    "num_hidden_layers": 5,
    "sliding_window_pattern": 2,
    "rope_scaling": LINEAR,
    "rope_local_base_freq": 50.0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GPT_OSS = WINDOW | {"head_dim": 24, "intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 500.0, "truncate": False, **ORIGINAL}
HYBRID = GQA | {"head_dim": 32, "full_attention_interval": 2, "linear_conv_kernel_dim": 3}
HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
UNEVEN = {"num_hidden_layers": 4, "full_attention_interval": 3, "linear_key_head_dim": 24}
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
    "arcee": ("arcee", GQA | {"mlp_bias": True}),
    "smollm3": ("smollm3", GQA | {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "granite": ("granite", GQA | MULTIPLIERS),
    "phi3": ("phi3", WINDOW),
    "phi4-longrope": ("phi3", GQA | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 96}),
    "gpt2": ("gpt2", {"n_inner": 48, "layer_norm_epsilon": 1e-2}),
    "olmo2": ("olmo2", GQA | {"attention_bias": True}),
    "olmo3": ("olmo3", WINDOW | {"num_hidden_layers": 5, "rope_scaling": {"rope_type": "yarn", **ORIGINAL}}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma3-multimodal": ("gemma3", GEMMA_3),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        GQA | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0], "norm_topk_prob": True},
    ),
    "olmoe": ("olmoe", GQA | {"num_experts": 6, "num_experts_per_tok": 3}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "qwen3.5": ("qwen3_5_text", HYBRID | UNEVEN | {"attention_bias": True}),
    "qwen3.5-multimodal": ("qwen3_5", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 40}),
    "qwen3.5-moe-multimodal": ("qwen3_5_moe", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 40}),
}
VISION = {
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8},
    **{
        name: {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}
IN_CI = ("llama3", "qwen3-yarn", "pythia", "qwen3.5-moe")
EVERY_VARIANT = [name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS]
TOKENS = np.random.default_rng(0).integers(0, 257, (2, 80))


def test_every_family_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == {family.model_type for family in FAMILIES}


def save_random(folder, variant, std=None, changes=None, **saving):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    family, settings = VARIANTS[variant]
    settings, maker = copy.deepcopy(SIZES | settings | (changes or {})), AutoModelForCausalLM
    if family in VISION:
        settings, maker = {"text_config": settings, "vision_config": VISION[family]}, AutoModelForImageTextToText
    # With 0.2, rounding alone moves a hybrid's logits by about 1e-4. A test below compares that case with float64.
    std = std or (0.1 if family.startswith("qwen3_5") else 0.2)
    torch.manual_seed(0)
    model = maker.from_config(AutoConfig.for_model(family, **settings))
    for name, weight in model.named_parameters():
        # Norms keep their means, of 0 or 1. Of gpt-oss's activations, some must reach the clamp.
        mean = weight.data.mean().item() if weight.ndim == 1 else 0
        weight.data.normal_(mean, 4 if name.endswith("gate_up_proj_bias") else std)
    model.save_pretrained(folder, max_shard_size="100KB", **saving)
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


def stock_loss(model, ids):
    logits = stock_logits(model, ids[None, :-1])[0].astype(np.float64)
    return (np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]).mean()


def error(ours, theirs, what):
    largest = abs(np.subtract(ours, theirs)).max()
    print(f"\n{what}: {largest:.1e}")
    return largest


def starting_from(folder, config, changes):
    quiet = {"eval.at_start": False, "eval.at_end": False}
    return override(config, {"init_from": str(folder), "model": jaxlm.ModelConfig(), **quiet, **changes})


@pytest.mark.parametrize("variant", EVERY_VARIANT)
def test_import_training_export_packing_and_decoding(variant, config, tmp_path, use_devices):
    from transformers import AutoTokenizer

    use_devices(2)
    # Without LongRoPE, a Phi-3 with a window computes what a Mistral does.
    family = "mistral" if variant == "phi3" else VARIANTS[variant][0].removesuffix("_text")
    base, out = save_random(tmp_path / "base", variant), tmp_path / "out"
    imported = logits_of(base, TOKENS)
    assert error(imported, stock_logits(stock(base), TOKENS), f"{variant}, imported") < 1e-4

    jaxlm.fit(starting_from(base, config, {"train.steps": 2, "mesh.tensor": 2, "optim.lr": 1e-2}))
    assert jaxlm.export(config.out_dir, out) == out
    trained = logits_of(config.out_dir, TOKENS)
    assert error(trained, stock_logits(stock(out), TOKENS), f"{variant}, exported") < 1e-4
    assert abs(trained - imported).max() > 0.1
    assert json.loads((out / "config.json").read_text())["model_type"].removesuffix("_text") == family
    assert AutoTokenizer.from_pretrained(out)(" a  12 é").input_ids == list(" a  12 é".encode())

    # Packed documents score as each does alone in `transformers`.
    documents = [TOKENS[0, :23], TOKENS[1, :19], TOKENS[1, 30:43]]
    packed = [score.loss for score in jaxlm.load(out).score_ids(list(map(Passage, documents)), 64)]
    assert error(packed, [stock_loss(stock(out), ids) for ids in documents], f"{variant}, packed") < 1e-4

    # Cached decoding, of prompts with unequal padding, gives the logits of the full pass.
    saved, mesh = open_model(str(out)), build_mesh(jaxlm.MeshConfig(tensor=2), jax.devices()[:2])
    model = saved.transformer()
    weights = by_layer(model, saved.load(abstract_params(model, mesh, np.float32)), np.float32)
    steps = Generator(model, np.float32, mesh).steps(weights, documents[:2], Sampling(max_tokens=12, top_k=200), 257)
    tokens, cached = (np.stack(each, axis=1) for each in zip(*steps, strict=True))
    full = [stock_logits(stock(out), np.append(documents[row], tokens[row])[None])[0, -13:-1] for row in range(2)]
    assert error(cached, full, f"{variant}, cached") < 1e-4


@pytest.mark.parametrize(
    ("variant", "std", "changes"),
    [("qwen3.5", 0.1, {"num_hidden_layers": 7, "linear_key_head_dim": 8}), ("qwen3.5-moe", 0.2, {})],
    ids=["seven layers", "large weights"],
)
def test_where_a_hybrid_amplifies_rounding_jaxlm_errs_about_as_much_as_transformers(variant, std, changes, tmp_path):
    base = save_random(tmp_path, variant, std, changes)
    ours, theirs = logits_of(base, TOKENS), stock_logits(model := stock(base), TOKENS)
    model.set_experts_implementation("eager")  # the default has no float64
    exact = stock_logits(model.double(), TOKENS)
    error(ours, theirs, f"{variant}, jaxlm from transformers")
    allowed = max(error(theirs, exact, f"{variant}, transformers from float64"), 1e-4)
    assert error(ours, exact, f"{variant}, jaxlm from float64") < 2 * allowed


@pytest.mark.parametrize(
    "variant",
    [name if name == "phi3" else pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS],
)
def test_stock_peft_loads_the_adapter_and_jaxlm_reads_it_back(variant, config, tmp_path, use_devices):
    import peft

    use_devices(1)
    base, out = save_random(tmp_path / "base", variant), tmp_path / "out"
    lora = {"lora.rank": 2, "lora.also_train": ("norms",), "train.steps": 2, "optim.lr": 3e-2}
    jaxlm.fit(starting_from(base, config, lora))
    jaxlm.export(config.out_dir, out, format="peft")
    trained, model = logits_of(config.out_dir, TOKENS), stock(base)
    assert abs(trained - stock_logits(model, TOKENS)).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(model, out)
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    assert safetensors.numpy.load_file(out / "adapter_model.safetensors").keys() == expected.keys()
    assert error(trained, stock_logits(adapted, TOKENS), f"{variant}, adapted") < 1e-4
    assert error(trained, logits_of(out, TOKENS), f"{variant}, adapter read back") < 1e-4


@pytest.mark.parametrize("variant", ["mixtral", "qwen3.5-moe-multimodal", "gemma3-multimodal"])
def test_files_with_the_names_that_modules_have_in_memory_give_the_same_weights(variant, tmp_path):
    usual, fused = (
        save_random(tmp_path / "usual", variant),
        save_random(tmp_path / "fused", variant, save_original_format=False),
    )
    names = [
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
        for folder in (usual, fused)
    ]
    assert names[0] != names[1]
    np.testing.assert_equal(
        *(jax.device_get(load_on_host(open_model(str(each)), "float32")) for each in (usual, fused))
    )


def test_mxfp4_experts_are_read_as_transformers_dequantizes_them(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    base, packed, random = save_random(tmp_path / "base", "gpt-oss"), tmp_path / "packed", np.random.default_rng(0)
    model, tensors = stock(base), {}
    for name, weight in model.named_parameters():
        if not name.endswith("_proj"):
            tensors[name] = weight.detach().numpy()
            continue
        experts, inputs, outputs = weight.shape
        blocks = tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = tensors[f"{name}_scales"] = random.integers(120, 124, blocks.shape[:-1], np.uint8)
        weight.data = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    model.config.save_pretrained(packed)
    amend(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    safetensors.numpy.save_file(tensors, packed / "model.safetensors")
    assert error(logits_of(packed, TOKENS), stock_logits(model, TOKENS), "gpt-oss, from MXFP4") < 1e-4


@pytest.mark.parametrize(
    "variant",
    ["llama3", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("pythia", "gemma2", "granite"))],
)
def test_twenty_steps_track_a_pytorch_loop(variant, config, tmp_path, use_devices):
    import torch

    use_devices(1)
    base = save_random(tmp_path / "base", variant)
    config = starting_from(base, config, {"train.steps": 20, "data.documents": "joined", "optim.lr": 3e-3})
    jaxlm.fit(config)

    model, corpus, losses = stock(base), open_dataset(config, find_sources(config)), []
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


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.exhaustive)]
)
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


@pytest.mark.exhaustive
def test_the_published_gpt2_gives_the_same_loss_and_greedy_text(use_devices):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    use_devices(1)
    name, prompt = published("openai-community/gpt2"), "The three laws of motion say that a body"
    tokenizer, model, ours = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
        jaxlm.load(name),
    )
    text = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24)[0])
    assert prompt + ours.generate(prompt, max_tokens=24) == text
    ids = np.array([*tokenizer(text).input_ids, tokenizer.eos_token_id])
    assert error(ours.score(text).loss, stock_loss(model, ids), "gpt2, loss") < 1e-4


@pytest.mark.parametrize("family", [{}, {"attention_bias": "qkv"}, NEOX], ids=["llama", "qwen2", "neox"])
@pytest.mark.parametrize("kind", ["bytes", "trained"])
def test_exported_tokenizers_give_the_same_ids(kind, family, text_file, tmp_path):
    from transformers import AutoTokenizer

    sources = find_sources(jaxlm.Config(data=jaxlm.DataConfig(train=str(text_file)))).train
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
