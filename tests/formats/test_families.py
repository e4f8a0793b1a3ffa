"""The family records, without `transformers`. test_parity.py compares each family with it."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import MeshConfig, ModelConfig
from jaxlm.config.fields import override
from jaxlm.config.presets import PRESETS
from jaxlm.errors import InputError
from jaxlm.formats.config_json import family_for, read_config, write_config
from jaxlm.formats.families import FAMILIES, GEMMA3, GEMMA3_TEXT, GPT_NEOX, GRANITE, LLAMA
from jaxlm.formats.family import TensorRule
from jaxlm.formats.saved_model import open_model
from jaxlm.formats.tensor_groups import tensor_groups
from jaxlm.model.weights import abstract_params
from jaxlm.monitor.console import messages_shown
from jaxlm.parallel.sharding import build_mesh
from jaxlm.training.setup import prepare_run
from jaxlm.training.starting_point import starting_point
from tests.formats.support import NEOX, SMALL, write_model


def test_every_preset_belongs_to_one_family():
    assert [name for family in FAMILIES for name in family.presets] == list(PRESETS)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_every_preset_survives_config_json_in_its_own_family_and_in_that_of_its_export(family):
    for name in family.presets:
        model = ModelConfig(preset=name).resolved()
        for chosen in (family, family_for(model)):
            assert read_config(chosen, write_config(chosen, model)) == model


def test_rope_is_written_as_version_4_reads_it_and_read_in_both_forms():
    model = ModelConfig(preset="llama3.1-8b").resolved()
    file = write_config(LLAMA, model)
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    assert (file.pop("rope_theta"), file.pop("rope_scaling")) == (5e5, scaling)
    assert read_config(LLAMA, file | {"rope_parameters": scaling | {"rope_theta": 5e5}}) == model
    assert read_config(LLAMA, file | {"rope_scaling": {"type": "linear", "factor": 2}}).rope_scaling == "linear"


def test_a_mix_that_transformers_lacks_is_refused_by_name():
    with pytest.raises(InputError, match=r"lacks model\.parallel_residual=True"):
        family_for(ModelConfig(**SMALL, parallel_residual=True).resolved())


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"activation": "relu2"}, "arcee"),
        ({"logit_scale": 0.3}, "granite"),
        ({"experts": 4, "expert_width": 16}, "mixtral"),
        ({"preset": "gpt2-124m", "kv_heads": 4}, "gpt2"),
        ({"preset": "olmo2-7b", "window": 8}, "olmo3"),
        ({"preset": "gemma3-1b", "window": 0, "attention_pattern": ()}, "gemma3_text"),
    ],
)
def test_an_export_finds_the_family_whatever_has_no_effect(settings, family):
    assert family_for(ModelConfig(**SMALL | settings).resolved()).model_type == family


def test_a_run_that_no_family_can_export_says_so_before_its_first_step(config, capsys, use_devices):
    use_devices(1)
    with messages_shown(True):
        prepare_run(override(config, {"model.parallel_residual": True}))
    assert re.search(
        "`jaxlm export` will refuse this model: .* lacks model.parallel_residual", "".join(capsys.readouterr())
    )


def test_experts_are_read_into_their_own_devices_shards(tmp_path):
    written, saved = write_model(tmp_path, experts=4), open_model(str(tmp_path))
    by_expert = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "all"), jax.P(None, "all"))
    abstract = abstract_params(saved.transformer(), build_mesh(MeshConfig(), jax.devices()[:4]), np.float32)
    abstract |= {name: like.update(sharding=by_expert) for name, like in abstract.items() if like.ndim == 4}
    np.testing.assert_equal(jax.device_get(saved.load(abstract)), written)


def test_the_family_names_the_tensors_whatever_the_norm():
    model = ModelConfig(**SMALL | NEOX).resolved()
    llamas, own = ({name for g in tensor_groups(family, model) for name in g.tensors} for family in (LLAMA, GPT_NEOX))
    assert "model.layers.1.input_layernorm.bias" in llamas - own
    assert "gpt_neox.layers.1.input_layernorm.bias" in own - llamas


@pytest.mark.parametrize("interleaved_by", [None, "kv_heads"])
def test_a_rule_fuses_kernels_of_unequal_sizes(interleaved_by):
    modules = [f"blocks.attention.{name}" for name in "qkv"]
    rules = [rule for rule in LLAMA.tensors if rule.holds[0] not in modules]
    rules.append(TensorRule("layers.{}.qkv", *modules, interleaved_by=interleaved_by))
    groups = tensor_groups(dataclasses.replace(LLAMA, tensors=tuple(rules)), ModelConfig(**SMALL).resolved())
    (group,) = (group for group in groups if group.tensors == ["layers.0.qkv.weight", "layers.1.qkv.weight"])

    q, k, v = (np.random.default_rng(seed).normal(size=(32, outputs)) for seed, outputs in enumerate([32, 16, 16]))
    columns = [q[:, :16], k[:, :8], v[:, :8], q[:, 16:], k[:, 8:], v[:, 8:]] if interleaved_by else [q, k, v]
    assert group.shape == (64, 32)
    np.testing.assert_equal(group.join([q, k, v]), np.hstack(columns).T)
    np.testing.assert_equal(group.split(np.hstack(columns).T), [q, k, v])


def test_granite_opens_with_the_dropout_that_it_is_published_with():
    model = ModelConfig(preset="granite3.3-2b").resolved()
    file = write_config(GRANITE, model) | {"attention_dropout": 0.1}
    assert read_config(GRANITE, file) == model
    with pytest.raises(InputError, match="attention_dropout is not supported"):
        read_config(LLAMA, file)


def test_a_soft_cap_that_transformers_ignores_in_a_multimodal_gemma_is_refused():
    text = {"final_logit_softcapping": 30.0}
    assert read_config(GEMMA3_TEXT, text).logit_soft_cap == 30
    with pytest.raises(InputError, match=r"final_logit_softcapping=30\.0 is not supported"):
        read_config(GEMMA3, {"text_config": text})


LONGROPE = {"rope_scaling": "longrope", "rope_factor": 4.0, "rope_original_length": 24}
LONGROPE |= {"rope_short_factors": (1.0,) * 4, "rope_long_factors": (2.0,) * 4}


@pytest.mark.parametrize(
    "settings", [{"preset": "gpt2-124m", "kv_heads": 4, "learned_positions": 24}, LONGROPE], ids=["gpt2", "longrope"]
)
def test_nothing_runs_beyond_the_last_position_that_a_model_has(settings, config, tmp_path):
    base = tmp_path / "base"
    write_model(base, context_length=24, **settings)
    with pytest.raises(InputError, match=r"data\.seq_len \(32\) exceeds the model's context of 24 tokens; lower it$"):
        starting_point(override(config, {"init_from": str(base), "model": ModelConfig()}))
    with pytest.raises(InputError, match=r"model\.context_length must not exceed .*24"):
        jaxlm.load(base, context_length=25)
    model = jaxlm.load(base)
    with pytest.raises(InputError, match="context of 24 tokens, not 25"):
        model.score("text", seq_len=25)
    with pytest.raises(InputError, match=r"no room in the model's context of 24; shorten it$"):
        model.generate("x" * 24)
    with pytest.raises(InputError, match=r"shorten it, or raise --model\.context_length, up to 24$"):
        jaxlm.load(base, context_length=16).generate("x" * 16)
