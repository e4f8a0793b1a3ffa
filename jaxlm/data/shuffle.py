"""A permutation that is computed, not stored: any place in any epoch costs the same.

The order of the data is part of a run, so it is defined here and not by a library that may change it.
"""

import functools
import hashlib

_ROUNDS = 6
_WORD = 2**64 - 1


def shuffled(index: int, size: int, *seed: int) -> int:
    """Element `index` of a permutation of `range(size)`. Each `seed` gives an unrelated one."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask, keys = (1 << half) - 1, _round_keys(seed)
    # A Feistel network permutes a power of four; walking on until the value is in range permutes `size`.
    while True:
        left, right = index >> half, index & mask
        for key in keys:
            x = right + key  # through SplitMix64's finalizer
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
            x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
            left, right = right, left ^ (x ^ x >> 31) & mask
        index = left << half | right
        if index < size:
            return index


@functools.lru_cache(maxsize=1024)
def _round_keys(seed: tuple[int, ...]) -> list[int]:
    stream = hashlib.shake_128(" ".join(map(str, seed)).encode()).digest(8 * _ROUNDS)
    return [int.from_bytes(stream[start : start + 8]) for start in range(0, len(stream), 8)]
