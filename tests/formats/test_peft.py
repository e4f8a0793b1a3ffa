"""Adapters against stock `peft`, in both directions."""

import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.cli import main
from tests.formats.support import NEOX, logits_of, write_model
from tests.support import lora_config

pytestmark = pytest.mark.reference

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 24))
EVERYTHING = {"lora.also_train": ("norms", "embeddings", "head")}


def torch_logits(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)).logits.numpy()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param({}, {"lora.alpha": 3.0}, marks=pytest.mark.exhaustive),
        ({"tie_embeddings": True, "qk_norm": True, "head_dim": 16}, EVERYTHING),
        pytest.param(
            {"attention_bias": "qkv", "window": 8},
            {"lora.targets": ("k", "down"), "lora.also_train": ("head",)},
            marks=pytest.mark.exhaustive,
        ),
        (NEOX, EVERYTHING | {"lora.targets": ("q", "v", "up")}),
    ],
    ids=["llama", "qwen3 tied", "qwen2", "neox"],
)
def test_peft_and_transformers_load_what_jaxlm_trained(tmp_path, text_file, use_devices, family, changes):
    import peft
    import transformers

    use_devices(1)
    write_model(tmp_path / "base", **family)
    jaxlm.fit(lora_config(tmp_path, text_file, changes | {"eval.at_start": False, "eval.at_end": False}))
    for kind in ("peft", "hf"):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / kind), "--format", kind]) == 0
    expected = logits_of(tmp_path / "run", TOKENS)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert np.abs(torch_logits(base) - expected).max() > 0.1

    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "peft")
    saved = safetensors.numpy.load_file(tmp_path / "peft/adapter_model.safetensors")
    assert saved.keys() == peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    np.testing.assert_allclose(torch_logits(adapted), expected, atol=1e-4)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    np.testing.assert_allclose(torch_logits(merged), expected, atol=1e-4)
    np.testing.assert_allclose(logits_of(tmp_path / "peft", TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ({}, {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ({}, {"layers_to_transform": [1], "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 20}}),
        (NEOX, {}),
        (
            {"tie_embeddings": True},
            {"target_modules": ".*_proj", "exclude_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}
            | {"ensure_weight_tying": True},
        ),
    ],
)
def test_jaxlm_loads_what_peft_saved(tmp_path, family, options):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    write_model(tmp_path / "base", **family)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(logits_of(tmp_path / "adapter", TOKENS), torch_logits(model), atol=1e-4)
