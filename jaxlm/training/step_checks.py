"""Refuses settings and user code that a step cannot run, before the step is compiled."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.config import MeshConfig, OptimConfig
from jaxlm.config.user_code import reporting_errors
from jaxlm.data.rows import Batch
from jaxlm.errors import InputError, refuse
from jaxlm.kernels.quantized_matmul import check_support
from jaxlm.model.lora import model_to_train, trained_names
from jaxlm.model.weights import Params, declared
from jaxlm.parallel.sharding import build_mesh, jit_on, mesh_axes, model_division_problems, row_shards
from jaxlm.training import balancing
from jaxlm.training.batches import abstract_batch, sample_rows, with_extra_arrays
from jaxlm.training.diagnostics import check_metric_names
from jaxlm.training.objectives import BoundModel, Objective, objective_class
from jaxlm.training.optimizers import imported_optimizer
from jaxlm.training.rewards import Rewards
from jaxlm.training.state import Program


def check_step(program: Program) -> None:
    """It only traces, and may run before the data is read. A custom `loss` is traced once the vocabulary is known."""
    config = program.config
    check_support(config.train.quantize, program.device)
    _ = program.kernels  # refuses one that the device or the model rules out
    if config.optim.is_imported:
        _check_imported_optimizer(config.optim)
    if config.model.block:  # building the model checks the block, and any vocabulary size serves for that
        model = dataclasses.replace(config.model, vocab_size=config.model.vocab_size or 256)
        trained_names(model_to_train(model, config.lora), config.lora)
    if config.optim.name == "muon" and config.model.block and config.model.vocab_size:
        refuse(
            f"optim.name=muon needs every matrix of a block to have two axes, but {name} has {len(weight.shape) - 1}; "
            "a stack of experts takes the role 'expert'"
            for name, weight in declared(program.model).items()
            if weight.role == "matrix" and len(weight.shape) != 3 and name in program.trained
        )
    refuse(
        f"optim.{name} needs model.experts"
        for name in ("balance_loss", "router_z_loss")
        if getattr(config.optim, name) and not config.model.experts
    )
    if config.objective.is_imported:
        _check_custom_objective(program)
    if config.objective.rewards:
        Rewards(config.objective)  # imports them
    refuse(reference_problems(program))
    if config.optim.embedding_lr and config.lora.rank and not {"embeddings", "head"} & set(config.lora.also_train):
        raise InputError(
            "optim.embedding_lr has nothing to train, because LoRA freezes the embeddings and the head; "
            "add embeddings or head to lora.also_train"
        )
    has_head = not config.model.tie_embeddings and (not config.lora.rank or "head" in config.lora.also_train)
    refuse(
        f"optim.{name} needs an output head that trains and is not tied to the embeddings; give --optim.{name} {off}"
        for name, off in (("head_lr", "none"), ("muon_head", "false"))
        if getattr(config.optim, name) and not has_head
    )
    rows, least = program.micro_batch_size, program.group_size
    autofit_will_split = not config.train.micro_batch_size and rows > least
    if config.log.noise_scale and program.micro_batches == 1 and not autofit_will_split:
        fix = f"give --train.micro_batch_size {rows // 2}" if rows > least else "raise train.batch_size"
        raise InputError(f"log.noise_scale needs two or more micro-batches, and this step has only one; {fix}")


def group_problems(program: Program, size: int) -> Iterator[str]:
    """A message for each setting that would separate a group of `size` rows."""
    train, shards = program.config.train, row_shards(program.mesh)
    reason = f"{program.config.objective.name} takes rows in groups of {size}"
    if train.batch_size % (size * shards) and size > 1:
        axes = " x ".join(f"mesh.{name}" for name in mesh_axes("batch", program.mesh))
        devices = f" on each of {axes} ({shards}) devices" if shards > 1 else ""
        yield f"train.batch_size ({train.batch_size}) must be a multiple of {size * shards}: {reason}{devices}"
    if train.micro_batch_size and train.micro_batch_size < size:
        yield f"train.micro_batch_size ({train.micro_batch_size}) must be at least {size}: {reason}"


def reference_problems(program: Program) -> Iterator[str]:
    """A message for each size of a named reference or teacher that the mesh does not divide."""
    if program.other and program.reference:
        for problem in model_division_problems(program.other.config, program.mesh):
            yield f"{program.config.objective.reference_setting}: its {problem}"


def check_objective_sums(program: Program) -> None:
    """Refuses a custom loss or metric that is a mean. It would be divided twice, and depend on the micro-batch size."""
    if not program.config.objective.is_imported:
        return
    path, vocab = program.config.objective.name, program.config.model.vocab_size

    def results(batch: Batch, copies: int) -> dict[str, Any]:
        rows = jax.tree.map(lambda x: jnp.concatenate([x] * copies), batch)
        total, metrics = program.objective.loss(_stand_in(jax.random.normal(jax.random.key(0), (vocab, 8)), rows), rows)
        return {"the loss": total} | {f"the metric {name!r}": value for name, value in metrics.items()}

    try:
        batch = with_extra_arrays(program.objective, sample_rows(2 * program.group_size, 8, vocab))
        with jax.set_mesh(build_mesh(MeshConfig(), jax.local_devices()[:1])):
            once, twice = jax.device_get(jax.jit(lambda: (results(batch, 1), results(batch, 2)))())
    except Exception:  # it needs the real shapes, with which `check_step` has traced it
        return
    refuse(
        f"objective.name: {path}.loss must return {name} as a sum over the rows, but twice the rows give the same "
        "value, as a mean does. Use .sum() and do not divide: jaxlm divides by the whole batch's normalizer"
        for name, value in once.items()
        if value and math.isclose(value, twice[name], rel_tol=1e-3)
    )


def _check_imported_optimizer(config: OptimConfig) -> None:
    def init_and_update(params: Params) -> Any:
        optimizer = imported_optimizer(config, stacked=())
        state = optimizer.init(params)
        return jax.tree.map(lambda old, new: old, state, optimizer.update(params, state, params)[1])

    name = f"optim.name: {config.name}"
    arguments = f" with optim.args {config.args}" if config.args else ""
    module = config.name.replace(":", ".").rpartition(".")[0]
    with reporting_errors(f"{name}{arguments} cannot make an update", module):
        state = jax.eval_shape(init_and_update, {"kernel": jax.ShapeDtypeStruct((256, 256), jnp.float32)})
    if optax.tree.get_all_with_path(state, "ScheduleFreeState"):
        raise InputError(f"{name} is schedule-free, and jaxlm's learning rate schedule would corrupt its average")
    refuse(
        f"{name} has {leaf.dtype} values in its state, and a checkpoint holds only real numbers"
        for leaf in jax.tree.leaves(state)
        if not any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.floating, jnp.integer))
    )


def _check_custom_objective(program: Program) -> None:
    config, path = program.config, program.config.objective.name
    name = f"objective.name: {path}"
    if config.optim.z_loss:
        raise InputError(f"optim.z_loss works only with objective.name=lm; set it to 0, and add the term to {path}")
    found = objective_class(path)
    if config.log.noise_scale and found.normalizer is not Objective.normalizer:
        raise InputError(f"log.noise_scale needs a loss that is a mean over tokens, but {path} overrides normalizer")
    if config.model.vocab_size:
        with reporting_errors(f"{name} failed", found.__module__):
            if not (isinstance(program.group_size, int) and program.group_size > 0):
                raise InputError(f"{name}.group_size must be a positive integer, not {program.group_size!r}")
            refuse(group_problems(program, program.group_size))
            jit_on(program.mesh, lambda batch: _trace_objective(program, batch, name)).trace(abstract_batch(program))
    elif isinstance(found.group_size, int) and found.group_size > 1:  # known before the data is tokenized
        refuse(group_problems(program, found.group_size))


def _trace_objective(program: Program, batch: Batch, name: str) -> None:
    """Differentiates the objective on one micro-batch, with a stand-in for the model, and checks what it returns."""
    objective, model = program.objective, program.config.model
    if not _is_scalar(normalizer := objective.normalizer(batch)):
        raise InputError(f"{name}.normalizer must return a scalar, not {_describe(normalizer)}")
    batch = jax.tree.map(lambda x: x[: program.global_micro_batch_size], batch)

    def loss(table: jax.Array) -> jax.Array:
        result: Any = objective.loss(_stand_in(table, batch, program.execution.dtype), batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(f"{name}.loss must return (sum, dict of metrics), not {_describe(result)}")
        total, metrics = result
        if not (isinstance(total, jax.Array) and (total.shape, total.dtype) == ((), jnp.float32)):
            raise InputError(f"{name}.loss must return the summed loss as a float32 scalar, not {_describe(total)}")
        refuse(
            f"{name}.loss must return the metric {key!r} as a scalar sum, not {_describe(value)}"
            for key, value in metrics.items()
            if not _is_scalar(value)
        )
        check_metric_names(metrics, also_taken={"aux_loss", *(balancing.METRICS if model.experts else ())})
        return total

    jax.grad(loss)(jnp.zeros((model.vocab_size, model.width)))


def _stand_in(table: jax.Array, batch: Batch, dtype: Any = jnp.float32) -> BoundModel:
    """A model that is only an embedding table. It is quick, and cannot be what fails."""
    return BoundModel(lambda tokens, *_: (table[tokens].astype(dtype), {}), table, batch)


def _is_scalar(value: Any) -> bool:
    return jnp.isscalar(value) and not isinstance(value, str | bytes) and jnp.isrealobj(value)


def _describe(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, jax.Array) else type(value).__name__
