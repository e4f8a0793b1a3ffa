"""The planner's arithmetic against hand counts and the CPU's compiler, and its command."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.cli import main
from jaxlm.config import MeshConfig
from jaxlm.config.loading import load_config
from jaxlm.errors import InputError
from jaxlm.extend import Objective
from jaxlm.parallel.sharding import build_mesh, sharding
from jaxlm.plan import planner
from jaxlm.plan.hlo import collectives, seconds_outside_matmuls
from jaxlm.plan.planner import Plan
from jaxlm.plan.targets import OfflineTarget, named_target
from jaxlm.training.estimates import StepMemory, estimate_memory, estimate_time
from tests.accelerators import candidate_of, faults
from tests.support import config_file, small_config

LLAMA_1B, LLAMA_8B = 1_100_048_384, 8_030_261_248  # as TinyLlama's and Llama 3's own weights count


@pytest.fixture
def plan(capsys, monkeypatch):
    """The command's output, with no compiler for any named target."""
    monkeypatch.setattr(OfflineTarget, "missing_extra", "tpu")

    def run(arguments, code=0):
        assert main(["plan", *arguments.split()]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in arguments else out

    return run


def test_without_a_compiler_or_any_data_it_counts_and_says_so(plan):
    arguments = "--config llama_8b --target v5p-128 --data.train nowhere.jsonl"
    found = plan(f"{arguments} --json")
    assert (found["fits"], found["compiled"], found["devices"], found["collectives"]) == (True, False, 64, None)
    assert found["weights_bytes"] == pytest.approx(4 * LLAMA_8B / 64, rel=0.003)
    assert found["optimizer_bytes"] == pytest.approx(8 * LLAMA_8B / 64, rel=0.003)
    assert found["peak_bytes"] == found["weights_bytes"] + found["optimizer_bytes"] + found["activations_bytes"]
    text = plan(arguments)
    assert "estimated, not compiled: the compiler is not installed; install the extra [tpu]" in text
    assert "Not measured" in text


def test_expert_parallelism_gathers_fewer_weights_and_exchanges_tokens(plan):
    arguments = "--config qwen3_30b_a3b --target v5p-128 --json --train.micro_batch_size 1 --train.remat full"
    fsdp, expert = plan(arguments), plan(f"{arguments} --mesh.expert 4")
    assert expert["flags"].startswith("--mesh.data 1 --mesh.fsdp 16 --mesh.expert 4 --mesh.tensor 1")
    assert fsdp["weights_bytes"] == expert["weights_bytes"] == pytest.approx(4 * 30_532_122_624 / 64, rel=0.003)
    before, after = (each["estimate"]["seconds_of"] for each in (fsdp, expert))
    assert after["fsdp"] < before["fsdp"] / 2
    assert after["expert"] > before["expert"] == 0


def test_the_search_splits_rows_that_no_other_mesh_fits(plan):
    long = "--config llama_8b --model.context_length 131072 --data.seq_len 131072 --train.batch_size 2"
    found = plan(f"{long} --target h100-32 --search --json")
    assert (found["fits"], found["settings"]["mesh.context"] > 1) == (True, True)
    assert found["estimate"]["seconds_of"]["context"] > 0


def test_the_search_s_flags_undo_an_axis_that_it_drops(plan):
    assert "--mesh.context 1 " in plan("--config tiny --mesh.context 2 --target v5e-4 --search --json")["flags"]


def test_offload_moves_the_moments_to_the_host_and_costs_their_way_there_and_back(plan):
    arguments = "--config llama_1b --target rtx4090-1"
    assert "estimated to fit with: --train.offload optimizer\n" in plan(arguments)
    found = plan(f"{arguments} --train.offload optimizer --json")
    assert (found["fits"], found["would_fit_with"], found["host_bytes"]) == (True, None, 8 * LLAMA_1B)
    assert found["optimizer_bytes"] < 100
    assert found["estimate"]["seconds_of"]["offload"] == pytest.approx(2 * 8 * LLAMA_1B / (0.8 * 32e9))


def test_fp8_halves_the_time_of_the_projections_alone():
    flags = "--train.remat none --train.micro_batch_size 8 --train.quantize"
    plain, fp8 = (estimate_time(candidate_of("llama_1b", "h100-1", f"{flags} {kind}")) for kind in ("none", "fp8"))
    projections = 6 * (LLAMA_1B - 2 * 32_000 * 2048) * 512 * 2048 / (0.6 * 989e12)
    assert plain.products - fp8.products == pytest.approx(projections / 2, rel=0.001)
    assert fp8.memory > plain.memory


@pytest.mark.parametrize("flags", ["", "--search"])
def test_a_model_that_is_too_large_does_not_fit(plan, flags):
    found = plan(f"--config llama_8b --target v5e-4 --json {flags}")
    assert not found["fits"]
    assert found["peak_bytes"] > 12 * LLAMA_8B / 4 > found["limit_bytes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target v9-8", "unknown target 'v9-8'"),
        ("--target h100-0", "unknown target"),
        ("--target v5e-12", "the sizes of v5e are 1, 4, 8"),
        ("--target h100-12", "or a multiple of that"),
        ("--target v5e-8 --mesh.tensor 8", "model.kv_heads (4) must be a multiple of mesh.tensor (8)"),
        ("--target h100-16 --mesh.data 1 --mesh.tensor 16", "must fit within each of the 2 slices or nodes"),
        ("--target v5e-8 --train.attention cudnn --search", "does not run on a TPU"),
        ("--target a100-8 --train.quantize fp8", "A100-SXM4-80GB has no faster fp8 matmul; use train.quantize=int8"),
        ("--target a100-8 --train.attention pallas", "Hopper"),
        ("--target v5e-8 --objective.name jaxlm.extend.Objective", "define loss(self, model, batch)"),
        ("--target v5e-8 --model.block jaxlm.extend.Linear --search", "must be a subclass of jaxlm.extend.Block"),
        ("--target v6e-256 --train.batch_size 6 --search", "no mesh of 256 devices"),
    ],
)
def test_bad_input_is_refused(plan, flags, message):
    assert message in plan(f"--config llama_1b {flags}", code=2)


def test_the_local_devices_are_compiled_for(plan, tmp_path):
    found = plan(f"--config {config_file(small_config(), tmp_path / 'config.py')} --json")
    assert (found["fits"], found["compiled"], found["devices"], found["estimate"]) == (True, True, 8, None)
    matrices, scales = 2 * 257 * 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48), 5 * 32
    assert found["weights_bytes"] == 4 * (matrices // 8 + scales)
    assert found["collectives"]["all-gather"]["largest_bytes"] >= 4 * 257 * 32


def test_a_custom_block_is_estimated_from_its_declared_weights():
    flags = "--train.micro_batch_size 1 --train.remat matmuls --train.scan_layers true"
    plain = candidate_of("llama_1b", "h100-1", flags)
    gated = candidate_of("llama_1b", "h100-1", f"{flags} --model.block examples.custom_block.GatedBlock")
    gates, scales, tokens = 22 * 2048 * 2048, 22 * 2048, 2048
    extra = StepMemory(*np.subtract(estimate_memory(gated), estimate_memory(plain)))
    assert (extra.weights, extra.optimizer) == (4 * (gates + scales), 8 * (gates + scales))
    # A bfloat16 copy, its gradient and a float32 accumulator; and the gate's output in each layer.
    assert extra.activations == pytest.approx(8 * (gates + scales) + 22 * tokens * 2048 * 2, rel=0.05)
    seconds = estimate_time(gated).products - estimate_time(plain).products
    assert seconds == pytest.approx(1.03 * 6 * gates * 512 * tokens / (0.6 * 989e12))


class WithScratch(Objective):
    """Needs 16 MiB that no estimate knows about."""

    def loss(self, model, batch):
        logprobs = model.token_logprobs(batch)
        return -logprobs.sum(), {"median": jnp.sort(jnp.sin(logprobs[0, 0] * jnp.arange(2**22)))[2**21]}


@pytest.mark.slow
def test_a_custom_block_and_objective_are_compiled(plan, tmp_path):
    arguments = f"--config {config_file(small_config(), tmp_path / 'config.py')} --json"
    arguments += " --model.block examples.custom_block.GatedBlock --objective.name tests.plan.test_planner.WithScratch"
    found = plan(arguments)
    assert found["compiled"]
    assert found["peak_bytes"] > 2**24 > found["arithmetic_peak_bytes"]
    assert plan(f"{arguments} --target v5e-8 --search")["fits"]


def test_the_gpu_limit_is_the_share_that_jax_takes(monkeypatch):
    assert named_target("h100-8").limit / 2**30 == pytest.approx(59.3, abs=0.1)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    assert named_target("h100-8").limit / 2**30 == pytest.approx(71.2, abs=0.1)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "most")
    with pytest.raises(InputError, match="must be a number"):
        named_target("h100-8")


def test_the_estimate_against_a_hand_count():
    seconds = estimate_time(candidate_of("llama_1b", "h100-16", "--train.remat none --train.micro_batch_size 8"))
    multiplied = LLAMA_1B - 32_000 * 2048  # the embedding is looked up
    per_token = 6 * multiplied + 12 * 22 * 2048 * 1024
    assert seconds.products == pytest.approx(per_token * 512 * 2048 / (16 * 0.6 * 989e12), rel=0.01)
    # Four micro-batches. A node gathers twice and scatters once; the nodes sum a float32 eighth on each GPU.
    assert seconds.fsdp == pytest.approx(4 * 3 * 2 * multiplied * 7 / 8 / (0.8 * 450e9), rel=0.03)
    assert seconds.data == pytest.approx(4 * LLAMA_1B / 8 / (0.8 * 50e9), rel=0.01)
    assert seconds.tensor == 0


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ("llama_1b --target h100-1", [8, "none", False]),
        ("llama_1b --target h100-1 --train.micro_batch_size 2 --train.scan_layers true", [2, "matmuls", True]),
        ("llama_8b --target h100-8", [1, "matmuls", True]),  # unrolled, it would hold every layer's gathered weights
        ("llama_8b --target v6e-256", [2, "qkv"]),
    ],
)
def test_a_plan_has_the_settings_that_a_run_would_choose(plan, arguments, settings):
    found = plan(f"--config {arguments} --json")
    assert found["fits"]
    assert [value for name, value in found["settings"].items() if name.startswith("train.")] == settings


def test_the_search_goes_on_when_the_compiler_needs_more_than_arithmetic(monkeypatch):
    tried = []

    def three_times_as_much(candidate):
        memory = estimate_memory(candidate)._replace(activations=3 * estimate_memory(candidate).activations)
        tried.append(Plan(candidate, memory, memory.peak <= candidate.target.limit))
        return tried[-1]

    monkeypatch.setattr(planner, "_compiled_plan", three_times_as_much)
    target = dataclasses.replace(named_target("h100-8"), limit=20 * 2**30)
    best = planner.make_plan(load_config("llama_1b"), target, search=True)
    assert [each.fits for each in tried] == [False, True]
    assert best == tried[-1]


def test_collectives_are_read_from_a_real_program():
    mesh = build_mesh(MeshConfig(), jax.devices())

    def exchange(x):
        return jax.lax.all_gather(x, "fsdp", tiled=True), jax.lax.psum(x, "fsdp")

    x = jax.ShapeDtypeStruct((16, 10), jnp.float32, sharding=sharding(mesh, (16, 10), ("width", None)))
    program = jax.shard_map(exchange, mesh=mesh, in_specs=jax.P("fsdp"), out_specs=jax.P(), check_vma=False)
    found = collectives(jax.jit(program).lower(x).compile().as_text())
    assert found == {"all-gather": (1, 16 * 10 * 4), "all-reduce": (1, 2 * 10 * 4)}


def test_the_time_outside_matmuls_by_hand():
    def estimate(microseconds):
        return f'backend_config={{"reification_cost":[{{"exec_time_us":{microseconds},"name":""}}]}}'

    text = f"""
%sum (a: f32[8]) -> f32[] {{
  ROOT %reduce.1 = f32[] reduce(%a)
}}

%cublas (a: f32[8]) -> f32[8] {{
  ROOT %call.1 = f32[8]{{0}} custom-call(%a)
}}

%layer (a: f32[8]) -> f32[8] {{
  %input_reduce_fusion.7 = f32[] fusion(%a), calls=%sum, {estimate(3)}
  %dynamic_slice_fusion = f32[8]{{0}} fusion(%a), calls=%cublas, {estimate(900)}
  ROOT %copy.2 = bf16[1000,2]{{1,0}} copy(%b)
}}

ENTRY %main (a: f32[8]) -> f32[8] {{
  %while.1 = (f32[8]) while(%t), body=%layer, backend_config={{"known_trip_count":{{"n":"5"}}}}
  ROOT %input_reduce_fusion = f32[] fusion(%a), calls=%sum, {estimate(2)}
}}
"""
    assert seconds_outside_matmuls(text, 1e9) == pytest.approx({"copy": 5 * 8e-6, "input_reduce_fusion": 17e-6})


def test_each_fault_of_a_compiled_step_is_seen():
    text = """
      %logits = f32[4,2048,32000]{2,1,0} dot(%a, %b)
      %scores = bf16[4,4,8,2048,2048]{4,3,2,1,0} dot(%q, %k)
      %every_layer = bf16[22,2048,5632]{2,1,0} all-gather-done(%start)
    """
    found = list(
        faults(candidate_of("llama_1b", "h100-8", "--train.micro_batch_size 4"), text, argument_bytes=12 * LLAMA_1B / 4)
    )
    assert found == ["state that is not sharded", "full logits", "a score matrix", "a large all-gather"]
