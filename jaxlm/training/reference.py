"""The second, frozen model of a run: DPO's and GRPO's reference, or distillation's teacher.

Its weights lie among the step's frozen ones, under `state.REFERENCE`. No checkpoint holds them: each start loads them
again, and compares their fingerprint. Under LoRA the reference is by default the base itself, which takes no memory.
"""

import dataclasses
import functools
from typing import Any

import jax

from jaxlm.config import Config
from jaxlm.data.rows import Batch
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import SavedModel
from jaxlm.model.layers import with_quantized_matmuls
from jaxlm.model.weights import Params, bind, initial_params
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.objectives import BoundModel
from jaxlm.training.state import (
    REFERENCE,
    OtherModel,
    Program,
    abstract_reference,
    random_key,
    shardings_of,
    step_seed,
)


def bound_reference(program: Program, frozen: Params, batch: Batch) -> BoundModel | None:
    """The reference after its forward pass on `batch`, if the objective has one."""
    if not (reference := program.reference):
        return None
    own = {name.removeprefix(REFERENCE): x for name, x in frozen.items() if name.startswith(REFERENCE)}
    model = bind(with_quantized_matmuls(reference.model, program.reference_matmuls), frozen | own)
    # With no backward pass there is nothing to recompute, and unrolling would only add to the compile time.
    how = dataclasses.replace(reference.execution, remat="none", scan_layers=True, matrices_in_place=True)
    return BoundModel(functools.partial(model, how=how), model.output_head, batch, model.config.logit_soft_cap)


def load_reference(program: Program, saved: SavedModel | None, trainable: Params) -> Params:
    """Its own weights: the `saved` model's, or else copies of the first values of the `trainable` ones."""
    if not (wanted := abstract_reference(program)):
        return {}

    def copy(seed: jax.Array, given: Params) -> Params:
        params = initial_params(program.model, random_key(seed)) | given
        return {name: params[name].astype(like.dtype) for name, like in wanted.items()}

    copies = jit_on(program.mesh, copy, out_shardings=shardings_of(wanted))
    weights = saved.load(wanted) if saved else copies(step_seed(program, 0), trainable)
    return {REFERENCE + name: x for name, x in weights.items()}


def other_model(config: Config, saved: SavedModel | None) -> OtherModel | None:
    """The model that the config names, if it names one. Otherwise the reference has the run's own architecture."""
    if not (saved and (config.objective.teacher or config.objective.reference)):
        return None
    is_like_the_base = config.objective.reference and len(saved.sources) == 1  # an adapter is merged, in full
    return OtherModel(saved.config, quantize=saved.quantize_for(config.lora.quantize if is_like_the_base else "none"))


def check_vocabulary(config: Config, saved: SavedModel | None, tokenizer: Tokenizer) -> None:
    """Both models get the same ids, so each id must be the same token to both."""
    if not (saved and other_model(config, saved)) or saved.tokenizer.fingerprint == tokenizer.fingerprint:
        return
    theirs, ours = (
        {index: token for token, index in each.as_json.vocabulary.items()} for each in (saved.tokenizer, tokenizer)
    )
    if different := [index for index in sorted(theirs.keys() | ours.keys()) if theirs.get(index) != ours.get(index)]:
        first = different[0]
        raise InputError(
            f"{config.objective.reference_setting}: {saved.name} has another vocabulary, of {len(theirs):,} tokens "
            f"against this model's {len(ours):,}. Id {first:,} is {theirs.get(first)!r} there and {ours.get(first)!r} "
            "here. Use two models that share a tokenizer"
        )


def fingerprint(config: Config, saved: SavedModel | None) -> dict[str, str | None]:
    """It is None for a reference that is not loaded, so that leaving out `objective.reference` is a change too."""
    if saved:
        saved.check_weights()
    return (
        {"reference or teacher fingerprint": saved.identity() if saved else None}
        if config.objective.has_reference
        else {}
    )


def metadata(program: Program, saved: SavedModel | None) -> dict[str, Any]:
    """What a checkpoint records of the reference. The keys are part of the format."""
    kernels = {"reference_kernels": [program.other.kernel, program.other.backend]} if program.other else {}
    return {"reference": saved.location, **kernels} if saved else {}
