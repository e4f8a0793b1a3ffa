"""Tokens per second and MFU, over the steps between two log rows."""

import time

from jax.sharding import Mesh

from jaxlm.model.flops import FlopsPerToken
from jaxlm.monitor.records import Row
from jaxlm.parallel.devices import peak_flops


class Throughput:
    def __init__(self, flops: FlopsPerToken, mesh: Mesh) -> None:
        peak = peak_flops(mesh.devices.flat[0])
        self._flops, self._peak = flops, peak and peak * mesh.size
        self.tokens, self.seconds = 0, 0.0  # over all laps
        self._lap_tokens, self._lap_start = 0, time.perf_counter()

    def start_lap(self) -> None:
        """Call after validating and saving, which are not timed, and before waiting for data, which is."""
        self._lap_start = time.perf_counter()

    def count(self, tokens: int) -> None:
        self._lap_tokens += tokens

    def lap(self) -> Row:
        """Call once the device has finished every counted step."""
        tokens, seconds = self._lap_tokens, time.perf_counter() - self._lap_start
        self.tokens, self.seconds, self._lap_tokens = self.tokens + tokens, self.seconds + seconds, 0
        rate = tokens / seconds
        return {
            "tokens_per_s": rate,
            "mfu": self._peak and rate * self._flops.masked / self._peak,
            "mfu_palm": self._peak and rate * self._flops.palm / self._peak,
        }
