"""Ids as 64-bit keys. `tasks/click/standalone/` does the same in plain Python."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.splitmix import GOLDEN, splitmix_
from shardwright.trainer.data.click.encode.canonical import holds
from shardwright.trainer.randomness import Integers

# The largest magnitude of a negative key, and of any other, in 20 digits to compare as text.
_LARGEST = pa.array([f"0{2**63}", f"{2**64 - 1}"])


def keys_of(texts: pa.Array) -> tuple[Integers, NDArray[np.bool_]]:
    """For [n] ids as text: each one's key [n], and whether that key is the id itself [n].

    A whole number of 64 bits, written plainly, is its own key. Other text is hashed.
    """
    keys = _hashes(texts)
    is_integer = np.zeros(len(texts), bool)
    signless = pc.ascii_ltrim(texts, "-") if holds(texts, b"-") else texts
    candidates = np.flatnonzero(pc.ascii_is_decimal(signless))
    if not len(candidates):
        return keys, is_integer
    numbers = texts.take(candidates)
    negative = pc.starts_with(numbers, "-")
    digits = pc.ascii_ltrim(numbers, "-")
    fits = pc.and_(
        pc.match_substring_regex(numbers, r"^(0|-?[1-9]\d{0,19})$"),
        pc.less_equal(pc.ascii_lpad(digits, 20, "0"), pc.if_else(negative, *_LARGEST)),
    )
    integers = candidates[np.flatnonzero(fits)]
    magnitudes = digits.filter(fits).cast(pa.uint64()).to_numpy().view(np.int64)
    keys[integers] = np.where(negative.filter(fits), -magnitudes, magnitudes)
    is_integer[integers] = True
    return keys, is_integer


def _hashes(texts: pa.Array) -> Integers:
    """[n] hashes: the sum of a text's 8-byte groups, each mixed with its index, and its length."""
    if not len(texts):
        return np.empty(0, np.int64)
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    lengths = np.diff(edges)
    padded = np.concatenate([np.frombuffer(data or b"", np.uint8), np.zeros(8, np.uint8)])
    at_each_byte: NDArray[np.uint64] = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    masks = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
    if lengths.max() <= 8:  # the same as below, and much quicker
        sums = splitmix_((at_each_byte[edges[:-1]] & masks.take(lengths)) + GOLDEN)
        return splitmix_(sums + lengths.view(np.uint64)).view(np.int64)
    group_counts = np.maximum(1, (lengths + 7) // 8)
    first_groups = np.cumsum(group_counts) - group_counts
    group_indices = np.arange(group_counts.sum()) - np.repeat(first_groups, group_counts)
    groups = at_each_byte[np.repeat(edges[:-1], group_counts) + 8 * group_indices]
    groups &= masks[np.minimum(8, np.repeat(lengths, group_counts) - 8 * group_indices)]
    groups += (group_indices + 1).astype(np.uint64) * GOLDEN
    sums = np.add.reduceat(splitmix_(groups), first_groups) + lengths.astype(np.uint64)
    return splitmix_(sums).view(np.int64)
