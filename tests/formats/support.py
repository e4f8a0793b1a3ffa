"""Small models with large random weights, on which any wrong permutation or scale shows."""

import json

import jax
import numpy as np

from jaxlm import MeshConfig, ModelConfig
from jaxlm.cli import main
from jaxlm.data.tokenizer import ByteTokenizer
from jaxlm.formats.config_json import family_for
from jaxlm.formats.export import write_config_files
from jaxlm.formats.safetensors_files import SHARD_BYTES, write_weights
from jaxlm.formats.saved_model import open_model
from jaxlm.kernels.attention import reference
from jaxlm.kernels.ops import soft_capped
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.model.weights import abstract_params, bind, declared
from jaxlm.parallel.sharding import build_mesh, jit_on

SMALL = {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "mlp_width": 48, "vocab_size": 264, "context_length": 512}
NEOX = {"preset": "pythia-70m", "kv_heads": 4}


def write_model(folder, tokenizer=None, shard_bytes=SHARD_BYTES, **settings):
    """A Hugging Face folder, by default on bytes. Returns its weights."""
    config, random = ModelConfig(**SMALL | settings).resolved(), np.random.default_rng(0)
    params = {
        name: random.normal(param.initial[0], 0.3, param.shape).astype(np.float32)
        for name, param in declared(Transformer(config)).items()
    }
    folder.mkdir(exist_ok=True)
    family = family_for(config)
    write_config_files(folder, family, config, tokenizer or ByteTokenizer(), "float32")
    write_weights(folder, family, config, dict(params), shard_bytes)
    return params


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(capsys, *arguments):
    """What a command says as it exits with code 2."""
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def logits_of(model, tokens, kernel=reference):
    """[batch, seq, vocab] in float32, from the full forward pass of any MODEL."""
    saved, mesh = open_model(str(model)), build_mesh(MeshConfig(), jax.devices()[:1])
    transformer = saved.transformer()

    def forward(params, tokens):
        bound, positions = bind(transformer, params), np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        hidden, _ = bound(tokens, None, positions, Execution(np.float32, kernel, packed=False))
        return soft_capped(hidden @ bound.output_head.T, saved.config.logit_soft_cap)

    params = saved.load(abstract_params(transformer, mesh, np.float32))
    return np.asarray(jit_on(mesh, forward)(params, np.asarray(tokens).astype(np.int32)))
