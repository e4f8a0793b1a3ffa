"""Architecture options on their own. tests/formats compares each family with `transformers`."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import ModelConfig
from jaxlm.config.loading import load_config
from jaxlm.config.presets import PRESETS
from jaxlm.errors import InputError
from jaxlm.kernels.attention_pallas import hopper_attention
from jaxlm.kernels.selection import KERNELS, Workload, candidates, choose_kernel
from jaxlm.model.custom_block import attention_options
from jaxlm.model.flops import flops_per_token
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters
from jaxlm.training.step import lower_step
from tests.model.support import forward
from tests.support import random_batch, random_state, small_program

# As the publishers' model cards and weight files give them.
PUBLISHED = {
    "smollm2-135m": 134_515_008,
    "tinyllama-1.1b": 1_100_048_384,
    "llama2-7b": 6_738_415_616,
    "llama3.1-8b": 8_030_261_248,
    "llama3.2-1b": 1_235_814_400,
    "mistral-7b-v0.1": 7_241_732_096,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "pythia-70m": 70_426_624,
    "pythia-6.9b": 6_857_302_016,
    "smollm3-3b": 3_075_098_624,
    "granite3.3-2b": 2_533_539_840,
    "phi3-mini-4k": 3_821_079_552,
    "phi4-14b": 14_659_507_200,
    "gpt2-124m": 124_439_808,
    "olmo2-7b": 7_298_617_344,
    "olmo3-7b": 7_298_011_136,
    "gemma2-2b": 2_614_341_888,
    "gemma2-9b": 9_241_705_984,
    "gemma3-270m": 268_098_176,
    "gemma3-1b": 999_885_952,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "olmoe-1b-7b": 6_919_161_856,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    # The text part alone.
    "gemma3-4b": 3_880_263_168,
    "gemma3-27b": 27_009_346_304,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-35b-a3b": 34_660_610_688,
}


def test_presets_are_valid_and_have_the_published_sizes():
    assert [problem for name in PRESETS for problem in ModelConfig(preset=name).problems()] == []
    sizes = {name: count_parameters(Transformer(ModelConfig(preset=name).resolved())) for name in PUBLISHED}
    assert sizes == PUBLISHED


def test_a_preset_flag_replaces_the_files_model_and_other_flags_change_it():
    flags = ["--model.layers", "2", "--model.preset", "llama3.2-1b", "--model.rope_scaling", "none"]
    model = load_config("tiny", flags).model.resolved()
    assert (model.layers, model.width, model.vocab_size, model.rope_factor) == (2, 2048, 128_256, None)


@pytest.mark.parametrize(
    ("pattern", "windows"),
    [
        (["global", "local"], (0, 8)),
        (["local", "global", "local", "global"], (8, 0)),
        (['[[["global", "local"], 2]]'], (0, 8)),
        (['[[["global"], 1], [["local"], "all"]]'], (0, 8, 8, 8)),
        (["local"], (8,)),
    ],
)
def test_each_spelling_of_an_attention_pattern(pattern, windows):
    model = load_config("tiny", ["--model.window", "8", "--model.attention_pattern", *pattern]).model.resolved()
    assert model.windows == windows
    assert model == model.resolved()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.window 8 --model.attention_pattern global local local", "does not fit 4 layers"),
        ("--model.window 8 --model.attention_pattern [[['global','local'],6]]", "describes 12 layers"),
        ("--model.window 8 --model.attention_pattern [[['flash'],4]]", "takes `global` and `local`"),
        ("--model.window 8 --model.attention_pattern [['local',4]]", "in place of .kinds, count."),
        ("--model.attention_pattern global local", "need model.window"),
        ("--model.window 8 --model.attention_pattern global", "model.window has no effect"),
        ("--model.rope_factor 2", "takes no model.rope_factor"),
        ("--model.rope_scaling yarn --model.rope_factor 2", "needs model.rope_original_length"),
        ("--model.rope_scaling yarn --model.rope_theta 1", "rope_theta above 1"),
        ("--model.rope_local_theta 100", "needs model.window"),
        ("--model.preset gpt2-124m --model.rope_theta 5", "rope_theta has no effect"),
        ("--model.preset gpt2-124m --model.context_length 2048", "must not exceed model.learned_positions"),
        ("--model.rope_scaling longrope --model.rope_original_length 64 --model.context_length 65", "exceed 64"),
        ("--model.delta_key_dim 8", "needs a model.attention_interval"),
        ("--model.attention_interval 5", "must not exceed model.layers"),
        ("--model.attention_interval 2 --model.delta_value_heads 6", "must divide model.delta_value_heads"),
        ("--model.preset pythia-70", "did you mean pythia-70m"),
        ("--model.preset pythia-70m --init_from some/model", "drop model.preset"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", flags.split())


def test_trained_weights_take_a_new_context_but_no_new_shape_or_meaning():
    trained = ModelConfig(preset="smollm2-135m").resolved()
    longer = ModelConfig(layers=30, context_length=32_768, rope_scaling="yarn", rope_factor=4.0).over(trained)
    assert (longer.width, longer.context_length, longer.rope_original_length) == (576, 32_768, 8192)
    with pytest.raises(InputError, match=r"(?s)model.layers cannot be 2.*model.parallel_residual"):
        ModelConfig(layers=2, parallel_residual=True).over(trained)


def test_a_pattern_compiles_once_however_deep_the_model():
    def products(layers):
        pattern = {"model.window": 8, "model.attention_pattern": ("global", "local"), "train.remat": "full"}
        program = small_program({"model.layers": layers, "train.scan_layers": True, **pattern})
        return lower_step(program).as_text().count("dot_general")

    assert products(4) == products(12)


def test_a_scan_over_alternating_groups_with_layers_left_over_equals_the_loop():
    hybrid = {"model.layers": 7, "model.attention_interval": 3, "model.delta_key_dim": 8, "model.delta_value_dim": 8}
    scanned, unrolled = (small_program(hybrid | {"train.scan_layers": scan}) for scan in (True, False))
    params, tokens = random_state(scanned).params, random_batch(0).tokens[:1, :8]
    np.testing.assert_allclose(forward(scanned, params, tokens)[0], forward(unrolled, params, tokens)[0], atol=1e-4)


def test_kernels_are_chosen_for_the_built_in_models_options():
    def on_a_gpu(preset):
        return candidates("auto", "gpu", attention_options(ModelConfig(preset=preset).resolved()))

    assert on_a_gpu("gemma2-2b") == on_a_gpu("gpt-oss-20b") == ("xla",)
    assert on_a_gpu("gemma3-27b") == ("cudnn", "xla")


def test_a_kernel_that_lacks_a_head_size_says_so_and_the_next_is_taken(caplog):
    workload = Workload(128, 1, 256, jnp.bfloat16, [0], False)
    kernels = {"hopper": hopper_attention}  # by another name, to pass over the check for an H100
    with mock.patch.dict(KERNELS, kernels), mock.patch("jaxlm.kernels.attention_pallas.jax_is_at_least"):
        assert choose_kernel(["hopper", "xla"], workload, jax.devices()[0]) == "xla"
    assert "a head size of 64 or 128, not 256" in caplog.text


def test_flops_count_each_layers_own_window():
    def flops(**settings):
        return flops_per_token(Transformer(ModelConfig(vocab_size=64, **settings).resolved()), 64).masked

    assert flops(window=8, attention_pattern=("global", "local")) == (flops() + flops(window=8)) / 2 < flops()
