"""Steps compiled for devices that are not here, and what must hold of them."""

import math
import re

from jaxlm.config.fields import override
from jaxlm.config.loading import load_config, shipped_configs
from jaxlm.model.weights import count_parameters
from jaxlm.training.planner.collectives import collectives
from jaxlm.training.planner.sketch import resolved, sketch
from jaxlm.training.planner.targets import named_target


def h100s(count):
    return named_target(f"h100-{count}").devices()


def v5e_8():
    return named_target("v5e-8").devices()


def shipped_settings():
    """(config, target, flags), from the tables in the shipped configs' docstrings."""
    texts = {name: path.read_text() for name, path in shipped_configs().items()}
    return [(name, *row) for name, text in texts.items() for row in re.findall(r"^ +(\w+-\d+) +(--.*)$", text, re.M)]


def sketch_of(name, target, flags="", preset=None):
    """Of a shipped config. `preset` stands in for the architecture of its `init_from`."""
    config = load_config(name, flags.split())
    if preset:
        config = override(config, {"model.preset": preset, "init_from": None})
    return sketch(resolved(config), named_target(target))


def faults(plan, text, argument_bytes):
    """What a step that trains every weight with AdamW holds or exchanges, and should not. `plan` is its sketch."""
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
