import jax
import numpy as np

from jaxlm.inference.generation import Generator, Sampling, by_layer
from jaxlm.model.weights import abstract_params, bind
from jaxlm.parallel.sharding import jit_on


def forward(program, params, tokens):
    """The logits and the blocks' aux, from the full forward pass over rows that are one document each."""

    def run(params, tokens):
        model, positions = bind(program.model, params), np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        hidden, aux = model(tokens, np.ones_like(positions), positions, program.execution)
        return hidden @ model.output_head.T, aux

    return jax.device_get(jit_on(program.mesh, run)(params, tokens))


def assert_cached_decoding_equals_the_full_pass(program, params):
    layout = {name: like.sharding for name, like in abstract_params(program.model, program.mesh, np.float32).items()}
    weights = by_layer(program.model, jax.device_put(params, layout), np.float32)
    prompts, sampling = np.random.default_rng(0).integers(0, 256, (2, 11)), Sampling(max_tokens=9, temperature=1.0)
    steps = Generator(program.model, np.float32, program.mesh).steps(weights, list(prompts), sampling, 257)
    tokens, cached = (np.stack(each, axis=1) for each in zip(*steps, strict=True))
    full, _ = forward(program, params, np.concatenate([prompts, tokens], axis=1).astype(np.int32))
    np.testing.assert_allclose(cached, full[:, 10:-1], rtol=0, atol=1e-4)
