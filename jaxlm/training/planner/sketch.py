"""A config laid over a target, with no data, no weights and no devices: all that arithmetic needs."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jaxlm.config import Config, MeshConfig
from jaxlm.config.fields import override
from jaxlm.data.prepare import TRAINED_VOCAB_SIZE
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import refuse
from jaxlm.kernels.attention_hopper import refuse_unsupported
from jaxlm.kernels.selection import candidates
from jaxlm.model.flops import FlopsPerToken, flops_per_token
from jaxlm.model.weights import declared
from jaxlm.parallel.sharding import abstract_mesh, build_mesh, division_problems
from jaxlm.training.base import starting_point
from jaxlm.training.memory import shard_bytes
from jaxlm.training.planner.targets import Target
from jaxlm.training.program import Program
from jaxlm.training.state import abstract_frozen, abstract_state


class Sizes(NamedTuple):
    """What no micro-batch or remat policy changes."""

    weight_bytes: int  # on one device, as are the next three
    optimizer_bytes: int
    trained: int  # numbers
    trained_in_layers: int
    in_a_layer: int  # numbers, over all devices
    flops: FlopsPerToken


@dataclass(frozen=True)
class Sketch(Program):
    """A `Program` on an abstract mesh."""

    target: Target = field(kw_only=True)

    @classmethod
    def of(cls, program: Program, target: Target) -> Self:
        return cls(program.config, program.mesh, program.kernel, program.has_conversations, target=target)

    @property
    def device(self) -> Any:
        return self.target.present[0] if self.target.present else self.target.chip

    @property
    def settings(self) -> dict[str, Any]:
        """Those that a search chooses."""
        mesh = {f"mesh.{axis}": size for axis, size in self.mesh.shape.items()}
        return mesh | self.step_settings

    @property
    def step_settings(self) -> dict[str, Any]:
        """Those that a run chooses for itself. Only on a GPU is it worth weighing memory against unrolled layers."""
        how = self.execution
        layers = {"train.scan_layers": how.scan_layers} if self.device.platform == "gpu" else {}
        return {"train.micro_batch_size": self.micro_batch_size, "train.remat": how.remat, **layers}

    @property
    def flags(self) -> str:
        return as_flags(self.settings)

    @property
    def tokens_at_once(self) -> int:
        """On one device."""
        return self.micro_batch_size * self.config.data.seq_len

    @property
    def number_bytes(self) -> int:
        """Of one number of an activation."""
        return jnp.dtype(self.execution.dtype).itemsize

    @functools.cached_property
    def sizes(self) -> Sizes:
        state = abstract_state(self)
        shards = {name: math.prod(like.sharding.shard_shape(like.shape)) for name, like in state.params.items()}
        in_layers = [param for name, param in declared(self.model).items() if name.startswith("blocks.")]
        return Sizes(
            weight_bytes=shard_bytes((state.params, abstract_frozen(self))),
            optimizer_bytes=shard_bytes((state.optimizer, state.counters)),
            trained=sum(shards.values()),
            trained_in_layers=sum(size for name, size in shards.items() if name.startswith("blocks.")),
            in_a_layer=sum(math.prod(param.shape[1:]) for param in in_layers),
            flops=flops_per_token(self.model, self.config.data.seq_len, self.trained),
        )

    def with_step(self, micro_batch_size: int, remat: Any, scan_layers: bool | None) -> "Sketch":
        """It shares this one's `sizes`, which are slow to work out."""
        train = replace(self.config.train, micro_batch_size=micro_batch_size, remat=remat, scan_layers=scan_layers)
        config = replace(self.config, train=train)
        other = replace(self, config=config)
        vars(other)["sizes"] = self.sizes
        return other

    def on_devices(self) -> Program:
        """The program to compile, which needs the target's compiler."""
        return Program(self.config, build_mesh(self.config.mesh, self.target.devices()))


def as_flags(settings: dict[str, Any]) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in settings.items())


def resolved(config: Config) -> Config:
    """With its model spelt out. This reads the config and tokenizer of `init_from`, but no weights and no data."""
    config = starting_point(config).config
    if config.model.vocab_size:
        return config
    data = config.data
    vocab_size = open_tokenizer(data.tokenizer, data.version).vocab_size if data.tokenizer else TRAINED_VOCAB_SIZE
    return override(config, {"model.vocab_size": vocab_size})


def sketch(config: Config, target: Target) -> Sketch:
    """Refuses what a run of this resolved config would refuse on the target."""
    mesh = abstract_mesh(config.mesh, target.count, target.slices)
    refuse(division_problems(config, mesh))
    if "pallas-hopper" in candidates(config.train.attention, target.chip.platform):
        refuse_unsupported(config.model.head_dim, jnp.bfloat16, target.present[0] if target.present else target.chip)
    return Sketch(override(config, {"mesh": MeshConfig(**mesh.shape)}), mesh, target=target)
