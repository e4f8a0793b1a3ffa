"""Load balancing for a mixture of experts: the router's two losses, and the counters of each expert's load.

The balancing loss is Switch Transformer's, `experts * sum(load * mean probability)`, over the global batch. Its load
has no gradient, and is known only once every micro-batch has run, so it is taken from the step before. The loss is
then a plain sum over tokens, which no mesh or micro-batch size changes. Padding counts for nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.config import Config, ModelConfig
from jaxlm.data.rows import Batch
from jaxlm.model.layers import Aux
from jaxlm.monitor.logger import DEAD_EXPERT_STEPS
from jaxlm.training.objectives import Metrics

METRICS = ("balance_loss", "router_z_loss", "expert_tokens", "expert_load_max", "dead_experts")
_BALANCE_LOSS, _ROUTER_Z_LOSS = 0.01, 0.001  # the weights of Switch Transformer and of ST-MoE


class Balance(NamedTuple):
    """What each micro-batch needs to know of the whole run."""

    load: jax.Array  # [layers, experts]: each expert's tokens in the step before, over the mean of its layer
    tokens: jax.Array  # in this step's global batch

    @classmethod
    def of(cls, counters: Mapping[str, jax.Array], batch: Batch) -> "Balance | None":
        if "expert_load" not in counters:
            return None
        return cls(counters["expert_load"], jnp.maximum((batch.segments > 0).sum(), 1))


def initial_counters(model: ModelConfig) -> dict[str, jax.Array]:
    if not model.experts:
        return {}
    shape = (model.layers - model.dense_layers, model.experts)
    return {"expert_load": jnp.ones(shape), "expert_idle_steps": jnp.zeros(shape, jnp.int32)}


def router_loss(config: Config, aux: Aux, batch: Batch, balance: Balance | None) -> tuple[jax.Array, Metrics]:
    """One micro-batch's part of the router's losses, and of their metrics. It takes the routing out of `aux`.

    The loss is always 0 and has only a gradient, so that the logged loss can be compared with a dense model's.
    """
    logits, choices, is_real = aux.pop("router_logits"), aux.pop("router_choices"), batch.segments > 0
    if balance is None:
        return jnp.zeros(()), {}

    def mean(x: jax.Array) -> jax.Array:  # over the layers and the tokens
        return jnp.where(is_real, x, 0).sum() / balance.tokens / len(x)

    unevenness = mean((jax.nn.softmax(logits) * balance.load[:, None, None]).sum(-1))
    z_loss = mean(jax.nn.logsumexp(logits, -1) ** 2)
    counts = ((choices[..., None] == jnp.arange(logits.shape[-1])) & is_real[..., None, None]).sum((1, 2, 3))

    # Under LoRA the router is frozen, and the losses would only pull the adapters away from their task.
    optim, trains_router = config.optim, not config.lora.rank
    loss = unevenness * (_BALANCE_LOSS * trains_router if optim.balance_loss is None else optim.balance_loss)
    loss += z_loss * (_ROUTER_Z_LOSS * trains_router if optim.router_z_loss is None else optim.router_z_loss)
    metrics = {"balance_loss": unevenness, "router_z_loss": z_loss, "expert_tokens": counts}
    return loss - jax.lax.stop_gradient(loss), metrics


def update_counters(
    counters: Mapping[str, jax.Array], metrics: Metrics, finite: jax.Array
) -> tuple[dict[str, jax.Array], Metrics]:
    """The next counters, and the step's `metrics` with the experts' counts summed up. A skipped step changes none."""
    metrics = dict(metrics)
    counts = metrics.pop("expert_tokens")
    load = counts / jnp.maximum(counts.mean(-1, keepdims=True), 1e-9)
    new = {"expert_load": load, "expert_idle_steps": jnp.where(counts > 0, 0, counters["expert_idle_steps"] + 1)}
    new = {name: jnp.where(finite, x, counters[name]) for name, x in new.items()}
    dead = (new["expert_idle_steps"] >= DEAD_EXPERT_STEPS).sum()
    return new, metrics | {"expert_load_max": load.max(), "dead_experts": dead}
