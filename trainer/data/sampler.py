"""Which rows make up each step, whatever the world size."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from shardwright.trainer.randomness import Integers, permute

BLOCK_ROWS = 512  # consecutive rows that are read from disk together
WINDOW_BLOCKS = 256  # blocks whose rows are shuffled among each other

_CHUNK_ROWS = 2**15  # positions shuffled at a time, to spread the fixed cost over many steps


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
        """The epoch of a step, both counted from 0, and its rows [batch] over all ranks."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        chunk_rows = max(1, _CHUNK_ROWS // self.batch_size) * self.batch_size
        start = step_in_epoch * self.batch_size
        offset = start % chunk_rows
        chunk = _epoch_chunk(self, epoch, start - offset, chunk_rows)
        return epoch, chunk[offset : offset + self.batch_size]


@functools.lru_cache(maxsize=1)
def _epoch_chunk(sampler: Sampler, epoch: int, start: int, length: int) -> Integers:
    """The rows that an epoch visits at up to `length` positions from `start` on."""
    positions = np.arange(start, min(start + length, sampler.rows))
    if not sampler.shuffle:
        return positions
    shuffle = shuffled_by_blocks if sampler.by_blocks else permute
    return shuffle(positions, sampler.rows, sampler.seed, epoch)


def shuffled_by_blocks(positions: Integers, size: int, *keys: int) -> Integers:
    """As `permute`, for rows on disk: each window of positions mixes a few blocks from all over."""
    window_rows = BLOCK_ROWS * WINDOW_BLOCKS
    if size <= window_rows:
        return permute(positions, size, *keys)

    # Shuffle the rows within each window.
    windows = positions // window_rows
    rows = positions.copy()
    for window in np.unique(windows).tolist():
        in_window = windows == window
        start = window * window_rows
        length = min(window_rows, size - start)
        rows[in_window] = start + permute(rows[in_window] - start, length, *keys, window)

    # Shuffle the whole blocks. A short last block stays where it is.
    whole_blocks = size // BLOCK_ROWS
    in_whole_block = rows < whole_blocks * BLOCK_ROWS
    blocks, offsets = np.divmod(rows[in_whole_block], BLOCK_ROWS)
    distinct, inverse = np.unique(blocks, return_inverse=True)
    rows[in_whole_block] = permute(distinct, whole_blocks, *keys)[inverse] * BLOCK_ROWS + offsets
    return rows


def part(rows: Integers, index: int, parts: int) -> Integers:
    """Slice number `index` of `rows`, when they are cut into `parts` of nearly equal length."""
    return rows[len(rows) * index // parts : len(rows) * (index + 1) // parts]
