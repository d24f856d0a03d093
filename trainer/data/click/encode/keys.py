"""Ids as 64-bit keys. `shipping/standalone.py` does the same in plain Python."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.splitmix import GOLDEN, splitmix_
from shardwright.trainer.data.click.encode.values import holds
from shardwright.trainer.randomness import Integers

_LARGEST = pa.array([f"0{2**63}", f"{2**64 - 1}"])  # if negative, and if not


def keys_of(words: pa.Array) -> tuple[Integers, NDArray[np.bool_]]:
    """Each word's key, and whether that is the word itself.

    A whole number of 64 bits, written plainly, is its own key. Other text is hashed.
    """
    keys, plain = _hashes(words), np.zeros(len(words), bool)
    signless = pc.ascii_ltrim(words, "-") if holds(words, b"-") else words
    if not len(candidates := np.flatnonzero(pc.ascii_is_decimal(signless))):
        return keys, plain
    numbers = words.take(candidates)
    negative = pc.starts_with(numbers, "-")
    digits = pc.ascii_ltrim(numbers, "-")
    fit = pc.and_(
        pc.match_substring_regex(numbers, r"^(0|-?[1-9]\d{0,19})$"),
        pc.less_equal(pc.ascii_lpad(digits, 20, "0"), pc.if_else(negative, *_LARGEST)),
    )
    own = candidates[np.flatnonzero(fit)]
    sizes = digits.filter(fit).cast(pa.uint64()).to_numpy().view(np.int64)
    keys[own], plain[own] = np.where(negative.filter(fit), -sizes, sizes), True
    return keys, plain


def _hashes(words: pa.Array) -> Integers:
    """The sum of a word's 8-byte groups, each scrambled with its place, and of its length."""
    if not len(words):
        return np.empty(0, np.int64)
    words = words.cast(pa.large_string())
    _, offsets, text = words.buffers()
    edges = np.frombuffer(offsets, np.int64)[words.offset :][: len(words) + 1]
    lengths = np.diff(edges)
    padded = np.concatenate([np.frombuffer(text or b"", np.uint8), np.zeros(8, np.uint8)])
    at_each_byte: NDArray[np.uint64] = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    masks = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
    if lengths.max() <= 8:  # the same as below, and much quicker
        sums = splitmix_((at_each_byte[edges[:-1]] & masks.take(lengths)) + GOLDEN)
        return splitmix_(sums + lengths.view(np.uint64)).view(np.int64)
    counts = np.maximum(1, (lengths + 7) // 8)
    firsts = np.cumsum(counts) - counts
    places = np.arange(counts.sum()) - np.repeat(firsts, counts)
    groups = at_each_byte[np.repeat(edges[:-1], counts) + 8 * places]
    groups &= masks[np.minimum(8, np.repeat(lengths, counts) - 8 * places)]
    groups += (places + 1).astype(np.uint64) * GOLDEN
    sums = np.add.reduceat(splitmix_(groups), firsts) + lengths.astype(np.uint64)
    return splitmix_(sums).view(np.int64)
