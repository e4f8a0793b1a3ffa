"""The section of the config that says what a run reports, and where."""

from dataclasses import dataclass

from jaxlm.config.fields import Count, Section


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    """Metrics."""

    every: Count = 10
    """Steps between rows of metrics. The host waits for the device at each."""
    per_layer: bool = False
    """Also log each layer's gradient, parameter and update norms."""
    noise_scale: bool = False
    """Log the gradient noise scale, in tokens. It needs a step of two or more micro-batches."""
