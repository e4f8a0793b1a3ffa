"""Describes the devices in a line of JSON, with the best FLOP/s that they reach in a large matrix product.

Its argument is a value of `train.precision`.
"""

import json
import sys
import timeit

import jax
import jax.numpy as jnp

from jaxlm import Config, TrainConfig
from jaxlm.kernels.quantized_matmul import QUANTIZED_MATMULS, is_faster
from jaxlm.parallel.cpu import cpu_options
from jaxlm.parallel.devices import peak_flops
from jaxlm.training.state import precision_on


def best_rate(size: int, dtype: str) -> float:
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    libraries = (None, cpu_options(x.dtype, deterministic=False)) if jax.default_backend() == "cpu" else (None,)
    products = [jax.jit(jnp.matmul, compiler_options=options) for options in libraries]
    times = (timeit.repeat(lambda run=run: run(x, x).block_until_ready(), number=1, repeat=8) for run in products)
    return 2 * size**3 / min(map(min, times))


if __name__ == "__main__":
    device = jax.devices()[0]
    precision = precision_on(Config(train=TrainConfig(precision=sys.argv[1])), device)
    sizes, count = ((512, 1024), 1) if device.platform == "cpu" else ((4096, 8192, 16384), jax.device_count())
    dtype = {"float32": "float32", "fp16-mixed": "float16"}.get(precision, "bfloat16")
    rate = max(best_rate(size, dtype) for size in sizes)
    facts = {"device": device.device_kind, "platform": device.platform, "devices": count, "precision": precision}
    facts["quantize"] = next(
        (kind for kind in QUANTIZED_MATMULS if device.platform == "cpu" or is_faster(kind, device)), None
    )
    peak = peak_flops(device)
    print(json.dumps(facts | {"ceiling_flops": count * rate, "peak_flops": peak and count * peak}))
