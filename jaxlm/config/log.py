"""The section of the config that says what a run reports, and where."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxlm.config.fields import Count, Section


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    """Metrics, trackers and the profiler."""

    every: Count = 10
    """Steps between rows of metrics. The host waits for the device at each."""
    per_layer: bool = False
    """Also log each layer's gradient, parameter and update norms."""
    noise_scale: bool = False
    """Log the gradient noise scale, in tokens. It needs a step of two or more micro-batches."""
    to: tuple[Literal["tensorboard", "csv", "wandb", "mlflow"], ...] | None = ("tensorboard",)
    """Trackers that get the metrics, beside `metrics.jsonl`."""
    project: str = "jaxlm"
    """The W&B project, or the MLflow experiment."""
    name: str | None = None
    """The run's name in W&B and MLflow. By default, its folder's."""
    group: str | None = None
    """The W&B group, or the MLflow tag `group`."""
    entity: str | None = None
    """The W&B user or team. By default, the key's own."""
    host: str | None = None
    """The W&B server or the MLflow tracking URI, without credentials. By default, the client's own setting."""
    every_host: bool = False
    """Give each process a W&B run of its own, all in one group, to see every host's system metrics."""
    profile: tuple[Count, ...] | None = None
    """The first and last step of a JAX profiler trace, which goes to `tensorboard/` in the run folder."""

    def problems(self) -> Iterator[str]:
        to = set(self.to or ())
        # The config is stored with every checkpoint, and sent to the trackers. The message must not repeat the URL.
        if self.host and not self.host.startswith("sqlite:") and ("@" in self.host or "?" in self.host):
            yield (
                "log.host is saved with the run, so it must hold no user, password or query; "
                "give such a URL in MLFLOW_TRACKING_URI or WANDB_BASE_URL"
            )
        if self.host and to >= {"wandb", "mlflow"}:
            yield "log.host cannot serve both wandb and mlflow; set WANDB_BASE_URL and MLFLOW_TRACKING_URI instead"
        if self.every_host and "wandb" not in to:
            yield "log.every_host needs wandb in log.to"
        if self.profile and (len(self.profile) > 2 or self.profile[0] > self.profile[-1]):
            yield f"log.profile must be a first and a last step, such as 10 15, not {' '.join(map(str, self.profile))}"
