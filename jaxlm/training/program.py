"""A config laid over a mesh: everything about a run that is fixed before any array exists."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm.config import Config
from jaxlm.kernels.selection import KERNELS, Workload, candidates
from jaxlm.model.lora import model_to_train, trained_names
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.parallel.devices import multiplies_in_bfloat16
from jaxlm.parallel.mesh import row_shards

_COMPUTED_IN = {
    "float32": jnp.float32,
    "bf16-mixed": jnp.bfloat16,
    "bf16-true": jnp.bfloat16,
    "fp16-mixed": jnp.float16,
}
_MOST_UNROLLED_LAYERS = 6  # on a CPU, where unrolled layers run faster but each adds to the compile time


@dataclass(frozen=True)
class Program:
    config: Config  # with its model resolved
    mesh: Mesh  # whose devices need not exist, for compiling alone
    kernel: str | None = None  # the attention kernel that passed its check; by default the first to try
    has_conversations: bool = False  # which are isolated, whatever `data.documents` says

    @functools.cached_property
    def model(self) -> Transformer:
        return model_to_train(self.config.model, self.config.lora)

    @functools.cached_property
    def trained(self) -> list[str]:
        """The names of the weights that train."""
        return trained_names(self.model, self.config.lora)

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    @property
    def precision(self) -> str:
        return precision_on(self.config, self.device)

    @property
    def weight_dtype(self) -> Any:
        """Of the trained weights and their moments. An adapter is too small to be worth rounding."""
        return jnp.bfloat16 if self.precision == "bf16-true" and not self.config.lora.rank else jnp.float32

    @property
    def scales_loss(self) -> bool:
        return self.precision == "fp16-mixed"

    @property
    def execution(self) -> Execution:
        train, platform = self.config.train, self.device.platform
        unrolled_is_faster = platform == "cpu" and self.config.model.layers <= _MOST_UNROLLED_LAYERS
        return Execution(
            dtype=_COMPUTED_IN[self.precision],
            kernel=KERNELS[self.kernel or candidates(train.attention, platform)[0]],
            packed=self.has_conversations or self.config.data.documents == "isolated",
            remat=train.remat,
            scan_layers=not unrolled_is_faster if train.scan_layers is None else train.scan_layers,
        )

    @property
    def workload(self) -> Workload:
        model, how = self.config.model, self.execution
        group = model.heads // model.kv_heads
        return Workload(self.config.data.seq_len, group, model.head_dim, how.dtype, model.windows, how.packed)

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.data.seq_len

    @property
    def micro_batch_size(self) -> int:
        """Rows on a device at once: the most, within the config's limit, that divide its share evenly."""
        share = self.config.train.batch_size // row_shards(self.mesh)
        limit = min(self.config.train.micro_batch_size or share, share)
        return next(rows for rows in range(limit, 0, -1) if share % rows == 0)

    @property
    def rows_at_once(self) -> int:
        """Rows in a micro-batch, over all devices."""
        return self.micro_batch_size * row_shards(self.mesh)

    @property
    def micro_batches(self) -> int:
        return self.config.train.batch_size // self.rows_at_once


def precision_on(config: Config, device: Any) -> str:
    if config.train.precision != "auto":
        return config.train.precision
    return "bf16-mixed" if multiplies_in_bfloat16(device) else "float32"
