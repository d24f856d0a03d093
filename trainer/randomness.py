"""Randomness as a function of position, so that any rank can compute any part of it."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from shardwright.splitmix import GOLDEN, ROUNDS, Bits, splitmix_

Integers = NDArray[np.int64]


def mix(values: NDArray[np.integer], *keys: int) -> Bits:
    """64 well-mixed bits for each value, different for each key. Shaped like `values`."""
    bits = values.astype(np.uint64)
    bits *= GOLDEN
    bits += np.uint64(_salt(keys))
    return splitmix_(bits)


def mix_one(*keys: int) -> int:
    """What `mix` makes of 0, without the cost of arrays."""
    bits = _salt(keys)
    for shift, factor in ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor % 2**64
    return bits ^ (bits >> 31)


def _salt(keys: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest())


def uniform(values: NDArray[np.integer], *keys: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each value. Shaped like `values`."""
    top_53_bits = mix(values, *keys) >> np.uint64(11)
    return top_53_bits.view(np.int64).astype(np.float64) * 2.0**-53


def permute(positions: Integers, size: int, *keys: int) -> Integers:
    """Where a random permutation of [0, size) takes `positions` [n], without building it.

    A Feistel network permutes the next power of two; a value that lands outside goes round again.
    """
    width = max((size - 1).bit_length(), 2)
    result = positions.astype(np.int64)
    pending = np.arange(len(result))
    while len(pending):
        values = result[pending]
        low_bits = width // 2
        for round_ in range(4):
            high_bits = width - low_bits
            right = values & (2**low_bits - 1)
            noise = mix(right, *keys, round_).view(np.int64) & (2**high_bits - 1)
            left = (values >> low_bits) ^ noise
            values = (right << high_bits) | left
            low_bits = high_bits
        result[pending] = values
        pending = pending[values >= size]
    return result
