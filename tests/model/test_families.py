"""Architecture options on their own. tests/formats compares each family with `transformers`."""

import pytest

from jaxlm import ModelConfig
from jaxlm.config.loading import load_config
from jaxlm.config.presets import PRESETS
from jaxlm.errors import InputError
from jaxlm.model.flops import flops_per_token
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters
from jaxlm.training.step import lower_step
from tests.support import small_program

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


def test_flops_count_each_layers_own_window():
    def flops(**settings):
        return flops_per_token(Transformer(ModelConfig(vocab_size=64, **settings).resolved()), 64).masked

    assert flops(window=8, attention_pattern=("global", "local")) == (flops() + flops(window=8)) / 2 < flops()
