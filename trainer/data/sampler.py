"""Which rows make up each step, whatever the world size."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from shardwright.trainer.randomness import Integers, permute

BLOCK_ROWS, WINDOW_BLOCKS = 512, 256

_STRETCH = 2**15  # positions shuffled at a time, to spread the fixed cost over many steps


@dataclass(frozen=True)
class Sampler:
    """Every epoch visits each row once. Its last batch may be short."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    by_blocks: bool = False  # see `shuffled_by_blocks`

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def batch(self, step: int) -> tuple[int, Integers]:
        """The epoch of a step, both counted from 0, and its rows over all ranks."""
        epoch, within = divmod(step, self.steps_per_epoch)
        span = max(1, _STRETCH // self.batch_size) * self.batch_size
        start = within * self.batch_size
        stretch = _stretch(self, epoch, start - start % span, span)
        return epoch, stretch[start % span :][: self.batch_size]


@functools.lru_cache(maxsize=1)
def _stretch(sampler: Sampler, epoch: int, start: int, length: int) -> Integers:
    positions = np.arange(start, min(start + length, sampler.rows))
    shuffled = shuffled_by_blocks if sampler.by_blocks else permute
    return shuffled(positions, sampler.rows, sampler.seed, epoch) if sampler.shuffle else positions


def shuffled_by_blocks(positions: Integers, size: int, *keys: int) -> Integers:
    """As `permute`, for rows on disk: each window of positions mixes a few blocks from all over."""
    window, whole_blocks = BLOCK_ROWS * WINDOW_BLOCKS, size // BLOCK_ROWS
    if size <= window:
        return permute(positions, size, *keys)
    numbers, rows = positions // window, positions.copy()
    for number in np.unique(numbers).tolist():
        own, start = numbers == number, number * window
        rows[own] = start + permute(rows[own] - start, min(window, size - start), *keys, number)
    own = rows < whole_blocks * BLOCK_ROWS
    blocks, within = np.divmod(rows[own], BLOCK_ROWS)
    distinct, places = np.unique(blocks, return_inverse=True)
    rows[own] = permute(distinct, whole_blocks, *keys)[places] * BLOCK_ROWS + within
    return rows


def part(rows: Integers, index: int, parts: int) -> Integers:
    """One of `parts` runs of nearly equal length."""
    return rows[len(rows) * index // parts : len(rows) * (index + 1) // parts]
