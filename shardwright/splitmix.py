"""The one hash of 64-bit integers. Stored data depends on it, so it never changes."""

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
LAST_SHIFT = 31


def splitmix_(bits: Bits) -> Bits:
    """SplitMix64's finaliser, in place. No two values give the same result."""
    for shift, factor in ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(LAST_SHIFT)
    return bits


def splitmix(keys: NDArray[np.integer]) -> Bits:
    """The hash of each key, in a new array of the same shape."""
    return splitmix_(keys.astype(np.uint64))
