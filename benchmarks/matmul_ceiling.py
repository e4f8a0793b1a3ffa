"""Prints the best FLOP/s that one device reaches in a large matrix product of the given dtype."""

import sys
import timeit

import jax
import jax.numpy as jnp


def best_rate(size: int, dtype: str) -> float:
    x, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
    return 2 * size**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=12))


if __name__ == "__main__":
    sizes = (512, 1024, 2048) if jax.default_backend() == "cpu" else (4096, 8192, 16384)
    print(max(best_rate(size, sys.argv[1]) for size in sizes))
