"""Under the remat policies that keep attention, no kernel's forward pass is in the gradient twice."""

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from jaxlm.kernels.attention_cudnn import cudnn_attention
from jaxlm.kernels.attention_pallas import splash_attention
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.model.transformer import Execution
from jaxlm.training.state import abstract_frozen, abstract_state
from tests.support import differentiator, random_batch, small_program

pytestmark = pytest.mark.smoke


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize(
    ("kernel", "is_forward"),
    [
        (xla_attention, lambda equation: equation.primitive.name == "reduce_max"),
        (cudnn_attention, lambda equation: "attention_fwd" in equation.primitive.name),
        (splash_attention, lambda equation: "splash_mha_fwd" in str(equation.params.get("name"))),
    ],
    ids=["xla", "cudnn", "splash"],
)
def test_the_forward_kernel_runs_again_only_under_full_remat(monkeypatch, kernel, is_forward):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    program = small_program()
    tokens = jnp.zeros((8, 32), jnp.int32)

    def forward_passes(remat):
        how = Execution(jnp.bfloat16, kernel, packed=False, remat=remat)
        with jax.set_mesh(program.mesh):
            gradient = jax.make_jaxpr(jax.grad(lambda model: model(tokens, tokens, tokens, how)[0].sum()))(
                program.model
            )
        return sum(map(is_forward, equations(gradient.jaxpr)))

    kept = 2 if kernel is splash_attention and jax.__version_info__ < (0, 12) else 1  # a limit that the manual states
    assert [forward_passes(remat) for remat in ("matmuls", "qkv", "attention", "full")] == [kept, kept, kept, 2]


@pytest.mark.parametrize("changes", [{"train.quantize": "int8"}, {"lora.rank": 2, "lora.quantize": "nf4"}], ids=str)
def test_remat_keeps_the_outputs_of_quantized_matmuls(changes):
    def dots(remat):
        program = small_program(changes | {"train.remat": remat, "model.layers": 1, "lora.also_train": ("embeddings",)})
        traced = differentiator(program).trace(
            abstract_state(program).params, abstract_frozen(program), random_batch(0)
        )
        return sum(equation.primitive.name == "dot_general" for equation in equations(traced.jaxpr.jaxpr))

    assert dots("matmuls") == dots("none")


@pytest.mark.parametrize("scan_layers", [True, False])
def test_each_policy_repeats_only_the_projections_that_it_names(scan_layers):
    program, tokens = small_program({"model.layers": 1}), jnp.zeros((8, 32), jnp.int32)

    def names(remat):
        how = Execution(jnp.float32, xla_attention, packed=False, remat=remat, scan_layers=scan_layers)
        with jax.set_mesh(program.mesh):
            gradient = jax.make_jaxpr(jax.grad(lambda model: model(tokens, tokens, tokens, how)[0].sum()))(
                program.model
            )
        return [equation.primitive.name for equation in equations(gradient.jaxpr)]

    none, *others = map(names, ("none", "matmuls", "qkv", "attention"))
    assert none.count("rsqrt") == 3  # a layer's two norms and the last, each once
    assert [each.count("dot_general") - none.count("dot_general") for each in others] == [0, 2, 6]
