"""The family records, without `transformers`. test_parity.py compares each family with it."""

import dataclasses

import numpy as np
import pytest

from jaxlm import ModelConfig
from jaxlm.config.presets import PRESETS
from jaxlm.errors import InputError
from jaxlm.formats.families import FAMILIES, GPT_NEOX, LLAMA, TensorRule, family_for, read_config, write_config
from jaxlm.formats.safetensors_files import tensor_groups
from tests.formats.support import NEOX, SMALL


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
