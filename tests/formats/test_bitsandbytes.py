"""QLoRA against bitsandbytes, `transformers` and `peft`, on a CPU. `-s` prints the errors."""

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm import MeshConfig
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import open_model
from jaxlm.model.quantization import NF4, NF4_LEVELS, SCALE_LEVELS, pack_nf4
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from jaxlm.training.starting_point import starting_point
from tests.formats.support import NEOX, logits_of, write_model
from tests.support import assert_trees_close, lora_config, published, saved_arrays
from tests.training.runs import fit, history
from tests.training.test_trl_parity import ONE_STEP, dataset_for

pytestmark = pytest.mark.reference

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 24))
WIDE = {"width": 128, "mlp_width": 208}  # several nested blocks, and blocks that run over the end of a row
STANDARD = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def in_4_bits(folder, **settings):
    """In training mode. For inference, some CPUs get kernels that round to bfloat16."""
    import torch
    import transformers

    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings)
    options = {"quantization_config": quantization, "dtype": torch.float32, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).train()


def as_nf4(name):
    saved, mesh = open_model(str(name)), build_mesh(MeshConfig(), jax.devices()[:2])
    return jax.device_get(saved.load(abstract_params(saved.transformer(), mesh, np.float32, "nf4")))


def assert_same_bytes(weight):
    """Returns how many scales differ. They can only where PyTorch's float32 mean of them is off in its last bits."""
    import bitsandbytes.functional as bnb
    import torch

    ours, tensor = pack_nf4(weight), torch.tensor(np.float32(weight))
    packed, state = bnb.quantize_4bit(tensor, quant_type="nf4", compress_statistics=True)
    np.testing.assert_array_equal(ours.packed, packed.numpy().ravel())
    np.testing.assert_array_equal(NF4_LEVELS, state.code.numpy())
    np.testing.assert_allclose(SCALE_LEVELS, state.state2.code.numpy(), rtol=3e-7)
    error = abs(ours.offset - state.offset.item())
    assert error < 3e-7 * ours.offset
    np.testing.assert_allclose(ours.nested_absmax, state.state2.absmax.numpy(), rtol=0, atol=4 * error)
    np.testing.assert_allclose(np.int32(ours.absmax), state.absmax.numpy(), rtol=0, atol=int(error > 0))
    return (ours.absmax != state.absmax.numpy()).sum()


@pytest.mark.parametrize("shape", [(512, 1024), (50, 688), (3, 50)])
def test_nf4_s_bytes_are_bitsandbytes(shape):
    weight = np.random.default_rng(0).standard_normal(shape).astype(jax.numpy.bfloat16)
    weight[0] = 0
    assert assert_same_bytes(weight) == 0


@pytest.mark.exhaustive
def test_smollm2_s_bytes_are_bitsandbytes():
    files = open_model(published("HuggingFaceTB/SmolLM2-135M"))._files
    names = [name for name in files.shapes if name.endswith("_proj.weight")]
    differing, scales = sum(assert_same_bytes(files.read(name)) for name in names), 106_168_320 // 64
    print(f"{differing} of {scales:,} scales differ, in {len(names)} tensors")
    assert (len(names), differing < scales / 10_000) == (210, True)


@pytest.mark.parametrize(
    ("family", "settings", "kept"),
    [
        (NEOX, STANDARD, "nf4"),
        ({}, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}, "none"),
        ({}, STANDARD | {"llm_int8_skip_modules": ["model.layers.1.mlp"]}, "none"),
        pytest.param(
            {"preset": "gpt2-124m", "kv_heads": 4, "learned_positions": 512},
            STANDARD,
            "nf4",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({"preset": "phi3-mini-4k"}, STANDARD, "nf4", marks=pytest.mark.exhaustive),
    ],
    ids=["neox", "fp4 as floats", "some layers and the head", "gpt2", "phi3"],
)
def test_a_base_that_is_stored_in_4_bits(tmp_path, text_file, caplog, family, settings, kept):
    import torch

    write_model(tmp_path / "original", **WIDE | family)
    (model := in_4_bits(tmp_path / "original", **settings)).save_pretrained(base := tmp_path / "base")
    for module in model.modules():
        module.train(not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__)
    expected = model(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(logits_of(base, TOKENS), expected, atol=1e-3)
    assert np.abs(logits_of(tmp_path / "original", TOKENS) - expected).max() > 0.1
    assert open_model(str(base)).quantize == kept
    assert ("takes 4 times the memory" in caplog.text) == (kept == "none")
    if kept == "nf4":  # it is not rounded a second time, and the original gives the same, fused tensors too
        stored, fresh = as_nf4(base), as_nf4(tmp_path / "original")
        assert_trees_close(stored, fresh, 1e-6)
        assert isinstance(stored["blocks.attention.k.kernel"], NF4)
        config = lora_config(tmp_path, text_file, {"data.tokenizer": "bytes"})
        assert starting_point(config).config.lora.quantize == "nf4"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(f"{name}.nested_absmax"), "nested_absmax is missing"),
        (lambda tensors, name: tensors.update({name: tensors[name][:-8]}), "bytes, not the"),
        (lambda tensors, name: tensors[f"{name}.quant_state.bitsandbytes__nf4"].fill(0), "is not a state of"),
    ],
)
def test_a_damaged_4_bit_file_is_refused(tmp_path, damage, message):
    write_model(tmp_path / "original")
    in_4_bits(tmp_path / "original", **STANDARD).save_pretrained(tmp_path / "base")
    tensors = safetensors.numpy.load_file(file := tmp_path / "base/model.safetensors")
    damage(tensors, "model.layers.1.mlp.up_proj.weight")
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(InputError, match=message):
        as_nf4(tmp_path / "base")


def test_an_adapter_that_names_a_4_bit_base_runs_on_it_and_says_how_to_keep_it(tmp_path, text_file):
    import peft
    import torch

    write_model(tmp_path / "original", **WIDE)
    in_4_bits(tmp_path / "original", **STANDARD).save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    (model := peft.get_peft_model(in_4_bits(tmp_path / "base", **STANDARD), settings)).save_pretrained(
        tmp_path / "ours"
    )
    expected = model(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(logits_of(tmp_path / "ours", TOKENS), expected, atol=1e-3)
    with pytest.raises(InputError, match="--quantize none --base ORIGINAL"):
        starting_point(lora_config(tmp_path, text_file, {"init_from": str(tmp_path / "ours"), "lora.quantize": "nf4"}))


def test_a_step_is_peft_s(tmp_path, text_file, use_devices):
    """The second step of plain SGD, by which both of each adapter's matrices have gradients."""
    import peft
    import torch

    use_devices(2)
    write_model(tmp_path / "base", **WIDE)
    changes = {"lora.quantize": "nf4", "data.documents": "joined", "train.steps": 2, "optim.lr": 0.1}
    config = lora_config(tmp_path, text_file, ONE_STEP | changes | {"checkpoint.every": 1})
    fit(config)
    before, after = (f"{config.out_dir}/checkpoints/{step}" for step in (1, 2))
    adapter = jaxlm.export(before, tmp_path / "adapter", format="peft")
    model = peft.PeftModel.from_pretrained(in_4_bits(config.init_from, **STANDARD), adapter, is_trainable=True)
    batch = dataset_for(config).batch(2)
    logits = model(torch.tensor(batch.tokens)).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).long().ravel())
    loss.backward()

    errors, momenta = [], saved_arrays(after, "optimizer")  # which, with no decay, are the gradients
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            *_, layer, module, projection, matrix, _, _ = name.split(".")
            ours = f"blocks.{module.replace('self_attn', 'attention')}.{projection[:-5]}.{matrix.lower()}"
            gradient, expected = momenta[f"0.trace.{ours}"][int(layer)].T, weight.grad.numpy()
            errors.append(np.abs(gradient - expected).max() / np.abs(expected).max())
    error = abs(history(config.out_dir)[-1]["loss"] - loss.item())
    print(f"loss {error:.1e}, gradients {max(errors):.1e}")
    assert len(errors) == 2 * 7 * 2
    assert max(error, *errors) < 1e-3
