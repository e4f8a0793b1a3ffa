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
from jaxlm.parallel.devices import default_precision
from jaxlm.parallel.sharding import row_shards

_COMPUTED_IN = {
    "float32": jnp.float32,
    "bf16-mixed": jnp.bfloat16,
    "bf16-true": jnp.bfloat16,
    "fp16-mixed": jnp.float16,
}
# Unrolled layers run faster, since nothing is copied into or out of a loop's stacks, but each adds to the compile time.
_MOST_UNROLLED_LAYERS = {"cpu": 6, "gpu": 48}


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
    def devices(self) -> str:
        mesh = " ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        return f"{self.mesh.size} x {self.device.device_kind}, mesh {mesh}"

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
    def fuses_matmuls(self) -> bool:
        """See `model/fusion.py`. It copies the weights, which only pays on a GPU, and would double a frozen base."""
        return self.device.platform == "gpu" and not self.config.lora.rank

    @property
    def sums_in_matmuls(self) -> bool:
        """Whether a matmul adds a weight's gradient to its float32 sum. A stack or a scatter would come between."""
        return not self.execution.scan_layers and self.mesh.shape["fsdp"] == 1

    @property
    def pipelines_layers(self) -> bool:
        """Whether the compiler is asked to gather a scanned layer's weights while the one before it runs."""
        return self.device.platform == "gpu" and self.execution.scan_layers and self.mesh.shape["fsdp"] > 1

    @property
    def execution(self) -> Execution:
        train, platform = self.config.train, self.device.platform
        unrolled_is_faster = self.config.model.layers <= _MOST_UNROLLED_LAYERS.get(platform, 0)
        return Execution(
            dtype=_COMPUTED_IN[self.precision],
            kernel=KERNELS[self.kernel or candidates(train.attention, platform)[0]],
            packed=self.has_conversations or self.config.data.documents == "isolated",
            remat="none" if train.remat == "auto" else train.remat,  # until `autofit` has chosen
            scan_layers=not unrolled_is_faster if train.scan_layers is None else train.scan_layers,
        )

    @property
    def workload(self) -> Workload:
        model, how = self.config.model, self.execution
        shape = (self.config.data.seq_len, model.heads // model.kv_heads, model.head_dim)
        kv_heads = model.kv_heads // self.mesh.shape["tensor"]
        return Workload(*shape, how.dtype, model.windows, how.packed, self.config.train.deterministic, kv_heads)

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.data.seq_len

    @property
    def micro_batch_size(self) -> int:
        """Rows on a device at once."""
        return self.rows_within(self.config.train.micro_batch_size)

    def rows_within(self, limit: int | None) -> int:
        """The most rows, up to `limit`, that divide a device's share of the batch evenly."""
        share = self.config.train.batch_size // row_shards(self.mesh)
        return next(rows for rows in range(min(limit or share, share), 0, -1) if share % rows == 0)

    @property
    def rows_at_once(self) -> int:
        """Rows in a micro-batch, over all devices."""
        return self.micro_batch_size * row_shards(self.mesh)

    @property
    def micro_batches(self) -> int:
        return self.config.train.batch_size // self.rows_at_once


def precision_on(config: Config, device: Any, before: str | None = None) -> str:
    """A run that was in float32 `before` is not moved to float16, which would need a loss scale in its state."""
    if config.train.precision != "auto":
        return config.train.precision
    default = default_precision(device)
    return "float32" if (before, default) == ("float32", "fp16-mixed") else default
