"""Tokens per second and MFU, over the steps between two log rows."""

from jax.sharding import Mesh

from jaxlm.model.flops import FlopsPerToken
from jaxlm.monitor.records import Row
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.devices import peak_flops

_COUNTED = ("step", "data", "protection", "other")  # all but validating, saving and compiling


class Throughput:
    def __init__(self, flops: FlopsPerToken, mesh: Mesh, timers: Timers) -> None:
        peak = peak_flops(mesh.devices.flat[0])
        self._flops, self._peak, self._timers = flops, peak and peak * mesh.size, timers
        self.tokens, self.seconds = 0, 0.0  # over all laps
        self.start_lap()

    def start_lap(self) -> None:
        self._lap_tokens, self._lap_start = 0, self._clock()

    def count(self, tokens: int) -> None:
        self._lap_tokens += tokens

    def lap(self) -> Row:
        """Call once the device has finished every counted step. Starts the next lap."""
        tokens, seconds = self._lap_tokens, self._clock() - self._lap_start
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        self.start_lap()
        rate = tokens / seconds
        return {
            "tokens_per_s": rate,
            "mfu": self._peak and rate * self._flops.masked / self._peak,
            "mfu_palm": self._peak and rate * self._flops.palm / self._peak,
        }

    def _clock(self) -> float:
        seconds = self._timers.seconds()
        return sum(seconds[phase] for phase in _COUNTED)
