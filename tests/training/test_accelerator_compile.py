"""The shipped configs' real steps through the real compilers. Compiled only: nothing here runs."""

import json
import math
import re

import jax
import numpy as np
import pytest

from jaxlm.checkpoint.format import _checksums_in_turns
from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.inference.generation import Generator, by_layer, cache_shapes
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import sharding
from jaxlm.plan.hlo import COST_OPTIONS, array_bytes, collectives, instructions, seconds_outside_matmuls
from jaxlm.plan.planner import make_plan
from jaxlm.plan.targets import named_target
from jaxlm.training.autofit import compile_step, fit_sampling, peak_bytes, sampling_peak
from jaxlm.training.estimates import estimate_memory, host_bytes
from tests.accelerators import between_nodes, candidate_of, faults, h100s
from tests.support import run_jaxlm

PACKED = "--model.layers 2 --data.documents isolated --model.window 512 --mesh.data 2 --mesh.tensor 2"
ESTIMATE_ERROR = 0.25
SHIPPED = {
    "llama_1b": ("h100-1", "h100-8", "v5e-8", "v5p-128", "v6e-256"),
    "llama_8b": ("h100-8", "v5p-128", "v6e-256"),
}


def case(name, target, flags, *marks):
    compiler = pytest.mark.gpu_compiler if target.startswith("h100") else pytest.mark.tpu_compiler
    return pytest.param(name, target, flags, marks=[compiler, *marks], id=f"{name} on {target}")


def assert_fits(candidate, step):
    peak, expected = peak_bytes(step), estimate_memory(candidate).peak
    print(f"peak: {peak / 2**30:.1f} GiB, and {expected / 2**30:.1f} estimated")
    assert peak < candidate.target.limit
    assert expected == pytest.approx(peak, rel=ESTIMATE_ERROR)


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        case("llama_1b", "v5e-8", PACKED),
        case("llama_1b", "h100-8", PACKED),
        *(case(name, target, "", pytest.mark.full_size) for name in SHIPPED for target in SHIPPED[name]),
    ],
)
def test_a_step_fits_and_holds_nothing_whole(name, target, flags):
    candidate = candidate_of(name, target, flags)
    step = compile_step(candidate.on_devices())
    text = step.as_text()
    assert_fits(candidate, step)
    assert list(faults(candidate, text, step.memory_analysis().argument_size_in_bytes)) == []
    if target.startswith("h100"):
        assert {"Backward" in line for line in text.splitlines() if "__cudnn$fmha" in line} == {False, True}
    else:
        kernels = [line for line in text.splitlines() if "tpu_custom_call" in line]
        assert all(any(f"splash_mha_{phase}" in line for line in kernels) for phase in ("fwd", "dkv"))


@pytest.mark.gpu_compiler
def test_llama_1b_on_one_h100_spends_little_outside_matmuls():
    candidate = candidate_of("llama_1b", "h100-1")
    step = compile_step(candidate.on_devices(), COST_OPTIONS)
    text, rate = step.as_text(), candidate.target.chip.memory_rate
    microseconds = 1e6 * sum(seconds_outside_matmuls(text, rate).values()) / candidate.tokens_per_step
    print(f"{microseconds:.2f} µs a token, by XLA's cost model")
    # The norms alone read and write each token's width twice in a layer, so less would mean that the reading failed.
    assert 1e6 * 22 * 4 * 2 * 2048 / rate < microseconds <= 2.0
    assert_fits(candidate, step)
    assert " conditional(" not in text
    assert all("known_trip_count" in line for line in text.splitlines() if " while(" in line)  # or the host waits
    # Four matmuls a layer: forward, backward, and into the float32 sums.
    matmuls = [each for each in instructions(text) if "__cublas" in each.line]
    assert len(matmuls) == 3 * 4 * 22
    assert sum(each.shape.startswith("(f32") and '"beta":1' in each.line for each in matmuls) == 4 * 22


def overlapped_gathers(text):
    """For each all-gather in a loop: its runs, and whether a matmul or a kernel with a larger result runs beside it."""
    results, started = [], {}
    for each in instructions(text):
        size = sum(array_bytes(each.shape))
        if each.opcode == "all-gather-start":
            started[each.line.split("%")[1].split()[0]] = len(results)
        elif each.opcode in ("all-gather", "all-gather-done") and each.runs > 1:
            start = started.get(re.search(r"\(%([\w.-]+)", each.line)[1], len(results))
            yield each.runs, max(results[start:], default=0) > size
        elif each.opcode in ("fusion", "custom-call"):
            results.append(np.inf if "__cublas" in each.line + each.body else size)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "flags",
    ["--model.layers 3 --train.micro_batch_size 8", pytest.param("", marks=pytest.mark.full_size, id="as shipped")],
)
def test_16_h100s_overlap_their_gathers_and_reduce_between_nodes_once(flags):
    candidate = candidate_of("llama_1b", "h100-16", flags)
    text = compile_step(candidate.on_devices()).as_text()
    assert candidate.micro_batches > 1
    between = between_nodes(text, 8)
    assert {(each.opcode.removesuffix("-start"), each.runs) for each in between} == {("all-reduce", 1)}
    # A start's shape names its input and its output.
    sent = sum(sum(array_bytes(each.shape)) / (2 if each.opcode.endswith("-start") else 1) for each in between)
    assert sent == pytest.approx(4 * candidate.sizes.trained, rel=0.01)
    assert np.mean([overlaps for _, overlaps in overlapped_gathers(text)]) > 0.8


@pytest.mark.gpu_compiler
@pytest.mark.full_size
def test_scanned_layers_are_gathered_ahead_when_a_step_accumulates():
    candidate = candidate_of(
        "llama_1b", "h100-8", "--train.scan_layers true --train.remat matmuls --train.micro_batch_size 4"
    )
    step = compile_step(candidate.on_devices())
    assert_fits(candidate, step)  # which it would not, with the activations of two micro-batches
    text = step.as_text()
    assert all("known_trip_count" in line for line in text.splitlines() if " while(" in line)
    in_layer_loops = [overlaps for runs, overlaps in overlapped_gathers(text) if runs == 16 * 21]
    assert in_layer_loops[:3] == [True] * 3  # the forward pass's
    assert sum(in_layer_loops[3:]) >= 2  # of the backward pass's three
    assert not any(each.opcode == "reduce-scatter" and each.runs == 16 * 21 for each in instructions(text))  # blocking


@pytest.mark.gpu_compiler
@pytest.mark.full_size
def test_mistral_7b_lora_fits_one_h100():
    candidate = candidate_of("mistral_7b_lora", "h100-1", preset="mistral-7b-v0.3")
    step = compile_step(candidate.on_devices())
    assert "__cudnn$fmha" in step.as_text()
    assert_fits(candidate, step)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("depth", ["--model.layers 2", pytest.param("", marks=pytest.mark.full_size, id="whole")])
@pytest.mark.parametrize("name", [pytest.param("dpo", marks=pytest.mark.exhaustive), "grpo"])
def test_post_training_an_8b_model_with_lora_fits_one_h100(name, depth):
    sizes = {
        "dpo": "--data.seq_len 4096 --train.batch_size 8",
        "grpo": "--data.seq_len 2048 --train.batch_size 64 --objective.max_tokens 1024 --objective.beta 0.04",
    }
    candidate = candidate_of(f"smollm2_{name}", "h100-1", f"{sizes[name]} {depth}", preset="llama3.1-8b")
    step = compile_step(program := candidate.on_devices())
    assert "__cudnn$fmha" in step.as_text()
    print(candidate.step_settings)
    assert_fits(candidate, step)
    if name == "grpo":
        sampler = fit_sampling(candidate, {})
        compiled, estimated = decoding_bytes(program, sampler.sampling_shape), sampling_peak(sampler)
        peak = compiled + sampler.sizes.weight_bytes + sampler.sizes.optimizer_bytes
        print(f"decoding {sampler.sampling_shape}: {peak / 2**30:.1f} GiB, and {estimated / 2**30:.1f} estimated")
        assert peak < candidate.target.limit
        assert estimated == pytest.approx(peak, rel=ESTIMATE_ERROR)


def depths(small):
    return pytest.mark.parametrize("depth", [small, pytest.param("", marks=pytest.mark.full_size, id="whole")])


@pytest.mark.gpu_compiler
@depths("--model.layers 4")
def test_qlora_on_llama_3_8b_peaks_under_10_gib(depth, monkeypatch):
    """With the settings that a run would choose for that much memory."""
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.485")
    config = load_config("llama_8b_qlora", f"--data.documents isolated {depth}".split())
    plan = make_plan(override(config, {"model.preset": "llama3-8b", "init_from": None}), named_target("rtx4090-1"))
    print(plan.candidate.step_settings, f"{plan.memory.peak / 2**30:.2f} GiB")
    assert (plan.not_compiled, plan.memory.peak < 10 * 2**30) == (None, True)
    assert estimate_memory(plan.candidate).peak == pytest.approx(plan.memory.peak, rel=ESTIMATE_ERROR)


@pytest.mark.gpu_compiler
@depths("--model.layers 2 --train.remat qkv --train.micro_batch_size 1 --mesh.fsdp 2")
def test_131_072_tokens_fit_32_h100s_and_only_keys_and_values_are_whole(depth, capfd):
    candidate = candidate_of("llama_8b_128k", "h100-32", depth, preset="llama3-8b")
    step = compile_step(candidate.on_devices())
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
    print(candidate.settings)
    assert_fits(candidate, step)
    text, length = step.as_text(), 131_072
    shapes = [[int(size) for size in sizes.split(",")] for sizes in set(re.findall(r"\w\[([\d,]+)\]", text))]
    assert max(math.prod(shape) for shape in shapes if length in shape) == length * 8 * 128
    # Nor is one there in another shape. The largest arrays left are stacks of layers, and the embedding and the head.
    sizes = {32, 128_256, candidate.config.model.layers}
    assert max(math.prod(shape) for shape in shapes if not sizes & {shape[0]}) < length * 4096
    assert {"Backward" in line for line in text.splitlines() if "__cudnn$fmha" in line} == {False, True}


@pytest.mark.gpu_compiler
@pytest.mark.full_size
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("h100-1", "--train.micro_batch_size 8 --train.remat none --train.scan_layers false"),
        ("h100-1", "--train.micro_batch_size 1 --train.remat full --train.batch_size 1"),
        ("h100-8", "--train.micro_batch_size 1 --train.remat full"),
    ],
)
def test_offloading_the_optimizer_frees_its_moments(target, flags):
    plain, offloaded = (candidate_of("llama_1b", target, flags + more) for more in ("", " --train.offload optimizer"))
    before, step = (compile_step(each.on_devices()) for each in (plain, offloaded))
    share = (peak_bytes(before) - peak_bytes(step)) / plain.sizes.optimizer_bytes
    print(f"{peak_bytes(before) / 2**30:.2f} GiB before, and {share:.1%} of the moments less")
    assert share >= 0.9
    assert_fits(offloaded, step)


@pytest.mark.gpu_compiler
def test_the_checksums_of_offloaded_shards_fetch_few_at_a_time():
    """As with a real shard, their types say that they are on the device, and only their shardings tell otherwise."""
    mesh = jax.sharding.Mesh(h100s(1), ("device",))
    layouts = [
        jax.NamedSharding(mesh, jax.P()),
        *[jax.NamedSharding(mesh.abstract_mesh, jax.P(), memory_kind="pinned_host")] * 12,
    ]
    checksums = jax.jit(_checksums_in_turns.__wrapped__, in_shardings=(layouts,))
    sizes = checksums.lower([jax.ShapeDtypeStruct((4096, 4096), np.float32)] * 13).compile().memory_analysis()
    assert sizes.temp_size_in_bytes < sizes.host_argument_size_in_bytes / 3


@pytest.mark.gpu_compiler
def test_what_is_offloaded_is_in_host_memory_as_estimated():
    flags = "--model.layers 6 --train.micro_batch_size 4 --train.remat qkv --train.offload optimizer activations"
    candidate = candidate_of("llama_1b", "h100-1", flags)
    step = compile_step(candidate.on_devices())
    sizes = step.memory_analysis()
    assert sizes.host_argument_size_in_bytes == sizes.host_alias_size_in_bytes == 8 * candidate.sizes.trained
    assert sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes == pytest.approx(
        host_bytes(candidate), 0.01
    )
    assert_fits(candidate, step)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("target", "flags", "layers"),
    [
        ("h100-1", "--model.layers 1 --train.micro_batch_size 8", 1),
        pytest.param("h100-1", "", 22, marks=pytest.mark.full_size),
        pytest.param("h100-8", "--train.scan_layers true --mesh.tensor 2", 22, marks=pytest.mark.full_size),
        pytest.param("l4-1", "--model.layers 1 --train.precision fp16-mixed", 1, marks=pytest.mark.full_size),
    ],
)
def test_every_projection_is_an_fp8_matmul(target, flags, layers):
    """XLA would fall back on 16 bits without a word."""
    candidate = candidate_of("llama_1b", target, f"--train.quantize fp8 {flags}")
    step = compile_step(candidate.on_devices(), COST_OPTIONS if target == "h100-1" else None)
    text, vocab = step.as_text(), str(32_000 // candidate.mesh.shape["tensor"])
    matmuls = [each for each in instructions(text) if re.search(r"__cublas| dot\(", each.line + each.body)]
    in_fp8 = [each for each in matmuls if "__cublas$lt$matmul$f8" in each.line + each.body]
    # q, k and v are one, and so are gate and up. Each has a forward pass and two gradients.
    assert sum(each.runs for each in in_fp8) == 4 * 3 * layers * candidate.micro_batches
    assert [vocab in each.line + each.body for each in matmuls if each not in in_fp8] == [True] * 3  # the head's
    seconds = sum(seconds_outside_matmuls(text, candidate.target.chip.memory_rate).values())
    print(candidate.settings, f"{1e6 * seconds / candidate.tokens_per_step:.2f} µs a token outside matmuls")
    assert_fits(candidate, step)


@pytest.mark.gpu_compiler
@pytest.mark.full_size
def test_every_projection_is_an_int8_matmul_on_a100s():
    candidate = candidate_of("llama_1b", "a100-2", "--model.layers 1 --train.quantize int8")
    matmuls = [each for each in instructions(compile_step(candidate.on_devices()).as_text()) if "__cublas" in each.line]
    assert [each.shape[:4] for each in matmuls] == ["(s32"] * 4 * 3  # which cuBLAS makes only from int8


def decoding_bytes(program, shape):
    """Of one token's step: its copy of the weights, the KV cache and its scratch."""
    model, dtype, whole = program.model, program.execution.dtype, sharding(program.mesh)
    weights = jax.eval_shape(lambda params: by_layer(model, params, dtype), abstract_params(model, program.mesh, dtype))
    arrays = weights, cache_shapes(model, shape.rows, shape.slots, dtype)
    arrays, starts = jax.tree.map(lambda like: like.update(sharding=whole), arrays), np.zeros(shape.rows, np.int32)
    lowered = Generator(model, dtype, program.mesh)._forward.lower(*arrays, starts[:, None], np.int32(0), starts)
    tables = sum(x.size * x.dtype.itemsize for x in weights.values() if not isinstance(x, list))  # not copied
    return peak_bytes(lowered.compile()) - tables


@pytest.mark.gpu_compiler
@pytest.mark.full_size
@pytest.mark.parametrize("flags", ["", "--mesh.expert 2"], ids=["as shipped", "expert parallel"])
def test_qwen3_30b_a3b_fits_16_h100s_with_the_grouped_kernels(flags):
    candidate = candidate_of("qwen3_30b_a3b", "h100-16", flags)
    step = compile_step(candidate.on_devices())
    print(candidate.settings, collectives(text := step.as_text()))
    assert text.count('custom_call_target="mosaic_gpu') >= 9  # three products for each of three projections
    assert_fits(candidate, step)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "preset",
    [
        pytest.param("gemma3-1b --model.layers 6 --model.attention_pattern local global", marks=pytest.mark.exhaustive),
        *(pytest.param(name, marks=pytest.mark.full_size) for name in ("gemma3-1b", "qwen3.5-0.8b")),
    ],
)
def test_a_family_with_heads_of_256_is_planned_with_cudnn_and_its_memory_is_estimated(preset, caplog):
    flags = f"--model.preset {preset} --train.micro_batch_size 4 --train.remat none --train.scan_layers true"
    plan = make_plan(load_config("llama_1b", flags.split()), named_target("h100-1"))
    assert (plan.fits, plan.not_compiled) == (True, None)
    assert "XLA's attention" not in caplog.text
    assert estimate_memory(plan.candidate).peak == pytest.approx(plan.memory.peak, rel=ESTIMATE_ERROR)


@pytest.mark.gpu_compiler
def test_the_command_searches_with_the_compiler():
    result = run_jaxlm("plan", "--config", "tiny", "--target", "h100-2", "--search", "--json", "--train.deterministic")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert (plan["fits"], plan["compiled"]) == (True, True)
    assert plan["collectives"]
    assert plan["estimate_outside_matmuls"]["microseconds_per_token"] > 0
    assert "train.deterministic needs cuBLAS" in result.stderr


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("name", "chips"), [("v5e-1", 1), ("v5e-256", 256), ("v6e-4", 4), ("v6e-128", 128), ("v5p-8", 4), ("v5p-1024", 512)]
)
def test_libtpu_knows_the_targets(name, chips):
    target = named_target(name)
    assert [device.device_kind for device in target.devices()] == [target.chip.device_kind] * chips
    assert target.count == chips
