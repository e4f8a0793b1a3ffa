"""QLoRA: a step, a run, and the commands that take its checkpoint."""

import functools
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import LoraConfig, MeshConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.extend import Block
from jaxlm.formats.export import load_on_host
from jaxlm.formats.saved_model import open_model
from jaxlm.model.quantization import Quantized
from jaxlm.model.weights import abstract_params, bind
from jaxlm.parallel.sharding import jit_on
from jaxlm.plan.planner import resolve_config
from jaxlm.training.reference import other_model
from jaxlm.training.starting_point import open_reference
from jaxlm.training.state import Program, abstract_frozen, abstract_reference, abstract_state
from tests.formats.support import NEOX, logits_of, refusal, write_model
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    config_file,
    differentiator,
    lora_config,
    random_batch,
    random_state,
    small_program,
)
from tests.training.post_training import post_config
from tests.training.runs import assert_same_run, events, fit, history
from tests.training.test_processes import train_on_two

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
QLORA = {"lora.rank": 2, "lora.quantize": "nf4", "init_from": "base"}
EXPERTS = {"experts": 4, "expert_width": 16}
TEXT = "the cat sat on the mat"


def dequantized(params):
    return jax.jit(lambda params: {name: x.astype(np.float32) for name, x in params.items()})(params)


def program_and_base(folder, model, changes, devices=1):
    write_model(folder, **model)
    program = small_program({"model": open_model(str(folder)).config} | QLORA | changes, devices)
    return program, open_model(str(folder)).load(abstract_frozen(program))


@pytest.mark.parametrize(
    ("model", "changes", "devices"),
    [
        pytest.param({}, {"mesh.tensor": 2, "train.scan_layers": True, "train.remat": "matmuls"}, 4, marks=slow),
        pytest.param(EXPERTS, {"mesh.expert": 2, "lora.quantize": "int8"}, 4, marks=exhaustive),
        pytest.param(EXPERTS, {"mesh.tensor": 2, "train.remat": "full"}, 4, marks=exhaustive),
        pytest.param(NEOX, {"mesh.data": 2, "mesh.context": 2, "train.micro_batch_size": 1}, 8, marks=exhaustive),
        pytest.param(
            {"window": 4, "attention_pattern": ("local", "global"), "attention_bias": "qkv", "layers": 4},
            {"train.scan_layers": True, "train.remat": "qkv"},
            1,
            marks=exhaustive,
        ),
    ],
    ids=str,
)
def test_a_sharded_step_is_lora_s_on_the_dequantized_base(tmp_path, model, changes, devices):
    program, frozen = program_and_base(tmp_path, model, changes, devices)
    alone, whole = program_and_base(tmp_path, model, changes | {"mesh": MeshConfig()})
    assert all(isinstance(x, Quantized) == ("kernel" in name and "router" not in name) for name, x in frozen.items())
    assert_trees_equal(frozen, jax.device_get(whole))
    params, batch = random_state(program).params, random_batch(0)
    expected = differentiator(alone)(params, dequantized(whole), batch)
    assert_trees_close(*jax.device_get((differentiator(program)(params, frozen, batch), expected)), 1e-5)


@pytest.mark.parametrize("model", [{}, {"model.experts": 4, "model.expert_width": 16}], ids=["dense", "experts"])
def test_the_backward_pass_saves_no_dequantized_weight(model):
    def saved_bytes(quantize):
        """Of floats, with one token, so that activations count for little."""
        sizes = {"model.width": 512, "model.mlp_width": 512, "train.scan_layers": True}
        program = small_program(QLORA | model | sizes | {"lora.quantize": quantize})
        token = np.zeros((1, 1), np.int32)

        def saved(params, frozen):
            return jax.vjp(
                lambda x: bind(program.model, frozen | x)(token, token, token, program.execution)[0], params
            )[1]

        inputs = abstract_state(program).params, abstract_frozen(program)
        arrays = jax.tree.leaves(jit_on(program.mesh, saved).eval_shape(*inputs))
        return sum(4 * x.size for x in arrays if x.dtype == np.float32)

    assert saved_bytes("nf4") < 0.08 * saved_bytes("none")


class ReadsAKernel(Block):
    def __call__(self, x, rotate, attend):
        return x @ self.attention.o.kernel[...], {}


def test_a_custom_block_reads_a_quantized_kernel_as_an_array():
    program = small_program(QLORA | {"model.block": f"{__name__}.ReadsAKernel"})
    loss, _ = differentiator(program).eval_shape(
        abstract_state(program).params, abstract_frozen(program), random_batch(0)
    )
    assert loss.dtype == np.float32


def test_a_named_reference_is_quantized_as_the_base_is_and_a_teacher_is_not(tmp_path):
    for name, changes, expected in [
        ("dpo", {"objective.reference": str(tmp_path / "base")}, True),
        ("distill", {}, False),
    ]:
        config = resolve_config(post_config(name, tmp_path, {"lora.rank": 2, "lora.quantize": "nf4"} | changes))
        program = Program(config, small_program().mesh, other=other_model(config, open_reference(config)))
        assert isinstance(abstract_reference(program)["blocks.mlp.up.kernel"], Quantized) == expected


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    """The config of a finished run. Its MLPs have no adapters."""
    folder = tmp_path_factory.mktemp("qlora")
    write_model(folder / "base")
    changes = {"lora.quantize": "nf4", "lora.targets": ("q", "v", "o"), "eval.prompt": "the", "eval.at_start": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", functools.partial(lambda devices, *_: devices, jax.devices()[:1]))
        jaxlm.fit(config := lora_config(folder, text_file, changes))
    return config


@slow
def test_generate_eval_and_both_exports_use_the_base_that_it_trained_on(trained, tmp_path, use_devices, capsys):
    use_devices(1)
    run, model = trained.out_dir, jaxlm.load(trained.out_dir)
    assert events(run, "sample")[-1]["text"] == "the" + model.generate("the", max_tokens=64, temperature=0.7)
    for name, flags in {"merged": [], "original": ["--quantize", "none"], "adapter": ["--format", "peft"]}.items():
        assert main(["export", run, str(tmp_path / name), *flags]) == 0
    said = capsys.readouterr().err
    assert f"into {trained.init_from}, dequantized from nf4" in said
    assert f"into {trained.init_from}, as it is stored" in said
    assert 'bnb_4bit_quant_type="nf4"' in said

    def loss(name, **options):
        return jaxlm.load(name, **options).score(TEXT).loss

    quantized, plain = model.score(TEXT).loss, loss(run, quantize="none")
    assert abs(quantized - plain) > 0.003
    assert [loss(tmp_path / name) for name in ("merged", "adapter", "original")] == pytest.approx(
        [quantized, quantized, plain], abs=1e-5
    )


@slow
def test_it_resumes_exactly_and_keeps_its_quantization(trained, tmp_path, use_devices):
    use_devices(1)
    config = override(trained, {"out_dir": str(tmp_path)})
    fit(config, {"train.stop_at": 3})
    with pytest.raises(InputError, match=r"lora\.quantize: was nf4, now int8"):
        fit(config, {"lora.quantize": "int8", "allow_changes": True})
    fit(config)
    assert_same_run(tmp_path, trained.out_dir, 6)


@slow
def test_what_cannot_be_quantized_is_refused(trained, tmp_path, capsys):
    with pytest.raises(InputError, match=r"is a LoRA adapter.*--quantize none"):
        fit(trained, {"out_dir": str(tmp_path), "init_from": trained.out_dir})
    with pytest.raises(InputError, match=r"without lora\.rank.*lora\.quantize would do nothing"):
        fit(trained, {"lora": LoraConfig(quantize="nf4")})
    with pytest.raises(InputError, match="quantize must be one of none, nf4, int8, not 'fp4'"):
        jaxlm.load(trained.init_from, quantize="fp4")
    assert "merges none" in refusal(capsys, "export", trained.out_dir, tmp_path, "--quantize=none", "--format=peft")
    assert "has no adapter" in refusal(capsys, "export", trained.init_from, tmp_path / "out", "--quantize", "nf4")


@slow
def test_a_checkpoint_as_the_base_gives_the_bytes_of_its_export(tmp_path):
    run = shutil.copytree("tests/fixtures/format-1/run", tmp_path / "run")
    jaxlm.export(run, tmp_path / "export")
    saved, exported = (open_model(str(tmp_path / name)) for name in ("run", "export"))
    mesh = small_program({"mesh.fsdp": 2}, 2).mesh
    abstract = abstract_params(saved.transformer(), mesh, jax.numpy.bfloat16, "nf4")
    assert_trees_equal(saved.load(abstract), jax.device_get(exported.load(abstract)))


@exhaustive
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_post_training_shares_the_quantized_base_with_its_reference(tmp_path, use_devices, name):
    use_devices(2)
    config = post_config(name, tmp_path, {"lora.rank": 2, "lora.quantize": "nf4", "objective.beta": 0.1})
    fit(config)
    first, last = history(config.out_dir)[1], history(config.out_dir)[-1]
    assert (
        abs(first["reward_margin" if name == "dpo" else "kl"]) < 1e-6 < last["reward_margin" if name == "dpo" else "kl"]
    )


@exhaustive
def test_a_lora_run_on_top_of_it_exports_an_adapter_that_loads(trained, tmp_path, use_devices):
    use_devices(1)
    fit(trained, {"out_dir": (run := str(tmp_path / "run")), "init_from": trained.out_dir, "lora.quantize": "none"})
    adapter = jaxlm.export(run, tmp_path / "adapter", format="peft")
    assert jaxlm.load(adapter).score(TEXT).loss == pytest.approx(jaxlm.load(run).score(TEXT).loss, abs=1e-5)


@exhaustive
def test_two_processes_quantize_a_checkpoint_as_one_does(tmp_path, text_file, use_devices):
    use_devices(1)
    shutil.copytree("tests/fixtures/format-1/run", tmp_path / "base")
    fit(config := lora_config(tmp_path, text_file, {"lora.quantize": "nf4", "data.seq_len": 16}))
    train_on_two(config_file(config, tmp_path / "config.py"), f"--out_dir {tmp_path}/two")
    assert [row.get("loss") for row in history(tmp_path / "two")] == pytest.approx(
        [row.get("loss") for row in history(config.out_dir)], abs=1e-5
    )


@exhaustive
def test_experts_generate_and_merge_from_their_quantized_weights(tmp_path, text_file, use_devices):
    use_devices(1)
    original = write_model(tmp_path / "base", **EXPERTS)
    jaxlm.fit(config := lora_config(tmp_path, text_file, {"lora.quantize": "nf4", "train.quantize": "fp8"}))
    merged = jaxlm.export(config.out_dir, tmp_path / "merged")
    assert jaxlm.load(config.out_dir).generate("the", max_tokens=8) == jaxlm.load(merged).generate("the", max_tokens=8)
    np.testing.assert_allclose(*(logits_of(name, [[1, 2, 3]]) for name in (config.out_dir, merged)), atol=1e-4)
    kernel, before = (
        each["blocks.mlp.up.kernel"] for each in (load_on_host(open_model(str(merged)), "float32"), original)
    )
    assert 0.07 < np.linalg.norm(kernel - before) / np.linalg.norm(before) < 0.11
