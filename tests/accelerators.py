"""Steps compiled for devices that are not here, and what must hold of them."""

import json
import math
import re

import numpy as np

from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.model.weights import count_parameters
from jaxlm.plan.hlo import collectives, instructions
from jaxlm.plan.planner import estimated_plan, make_candidate, resolve_config
from jaxlm.plan.targets import named_target
from jaxlm.training.autofit import fastest_that_fits, step_candidates


def h100s(count):
    return named_target(f"h100-{count}").devices()


def v5e_8():
    return named_target("v5e-8").devices()


def candidate_of(name, target, flags="", preset=None):
    """Of a shipped config, with the settings that a run tries first. `preset` stands in for its `init_from`."""
    config = load_config(name, flags.split())
    if preset:
        config = override(config, {"model.preset": preset, "init_from": None})
    options = step_candidates(make_candidate(resolve_config(config), named_target(target)))
    return fastest_that_fits(options, lambda option: estimated_plan(option, "")).candidate


def faults(plan, text, argument_bytes):
    """What a step that trains every weight with AdamW holds or exchanges, and should not. `plan` is its `Candidate`."""
    model, length, (data, fsdp, tensor) = plan.config.model, plan.config.data.seq_len, plan.mesh.shape.values()
    share = count_parameters(plan.model) / (fsdp * tensor)
    # Float32 weights and two moments. Norms' scales are whole everywhere, and a TPU pads narrow shards.
    if argument_bytes > 1.1 * 12 * share + 20 * plan.micro_batches * plan.tokens_at_once:
        yield "state that is not sharded"

    shapes = [[int(size) for size in sizes.split(",")] for sizes in set(re.findall(r"f(?:16|32)\[([\d,]+)\]", text))]
    vocab, scores = model.vocab_size // tensor, plan.micro_batch_size * model.heads // tensor * length**2
    assert plan.tokens_at_once > model.width, "the head would pass for logits"
    if any(
        {vocab, model.vocab_size} & {*shape} and math.prod(shape) >= plan.tokens_at_once * vocab for shape in shapes
    ):
        yield "full logits"
    if any(shape.count(length) >= 2 and math.prod(shape) >= scores for shape in shapes):
        yield "a score matrix"

    # The head's gradient, one layer, a micro-batch's activations, or the gradients that replicas sum.
    numbers = (vocab * model.width, plan.sizes.in_a_layer / tensor, plan.tokens_at_once * model.width)
    for kind, found in collectives(text).items():
        if found.largest_bytes > 1.1 * 4 * max(*numbers, share if data > 1 and kind == "all-reduce" else 0):
            yield f"a large {kind}"


def between_nodes(text, node):
    """A program's collectives that join its two nodes of `node` devices each."""
    return [each for each in instructions(text) if "replica_groups=" in each.line and _crosses(each.line, node)]


def _crosses(line, node):
    """XLA has three ways to write a collective's groups."""
    groups = re.search(r"replica_groups=(.*?), \w+=", line)[1]
    if mesh := re.fullmatch(r"mesh\[(.*?)\] \{(.*)\}", groups):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        along = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", mesh[2])]
        return np.ptp(np.arange(2 * node).reshape(*sizes.values()) // node, axis=tuple(along)).any()
    if iota := re.fullmatch(r"(\[.*\])<=(\[.*\])(?:T\((.*)\))?", groups):
        ids = np.arange(2 * node).reshape(json.loads(iota[2]))
        ids = (ids.transpose(json.loads(f"[{iota[3]}]")) if iota[3] else ids).reshape(json.loads(iota[1]))
    else:
        ids = np.array(json.loads(groups.replace("{", "[").replace("}", "]")))
    return np.ptp(ids // node, axis=1).any()
