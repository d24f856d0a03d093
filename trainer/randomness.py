"""Randomness as a function of position, so that any rank can compute any part of it."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from shardwright.splitmix import GOLDEN, ROUNDS, Bits, splitmix_

Integers = NDArray[np.int64]


def mix(values: NDArray[np.integer], *keys: int) -> Bits:
    """64 well-mixed bits for each value, different for each key."""
    bits = values.astype(np.uint64)
    bits *= GOLDEN
    bits += np.uint64(_salt(keys))
    return splitmix_(bits)


def mix_one(*keys: int) -> int:
    """What `mix` makes of 0, without the cost of arrays."""
    bits = _salt(keys)
    for shift, factor in ROUNDS:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def _salt(keys: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest())


def uniform(values: NDArray[np.integer], *keys: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each value."""
    return (mix(values, *keys) >> np.uint64(11)).view(np.int64).astype(np.float64) * 2.0**-53


def permute(positions: Integers, size: int, *keys: int) -> Integers:
    """Where a random permutation of [0, size) takes `positions`, without building it.

    A Feistel network permutes the next power of two; a value that lands outside goes round again.
    """
    width = max((size - 1).bit_length(), 2)
    result = positions.astype(np.int64)
    pending = np.arange(len(result))
    while len(pending):
        values, low = result[pending], width // 2
        for round_ in range(4):
            high = width - low
            right = values & (2**low - 1)
            left = (values >> low) ^ (mix(right, *keys, round_).view(np.int64) & (2**high - 1))
            values, low = (right << high) | left, high
        result[pending] = values
        pending = pending[values >= size]
    return result
