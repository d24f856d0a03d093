"""Which rows make up each step, whatever the world size.

Rows that cost the same wherever they lie, and files of up to one window, are fully permuted. A
larger file is read by blocks, in one of two orders. Runs store the number of theirs, so neither
order may change, and nor may the constants that define it.

1. Windows: an epoch mixes the rows of `WINDOW_BLOCKS` blocks at a time. Every rank reads them all.
2. Streams: an epoch shuffles the blocks, and the rows inside each, and cuts the result into
   `STREAMS` equal stretches. The streams give a row each in turn, and a batch lists its rows stream
   by stream. So a rank's slice of every batch comes from the same streams, and it reads only those.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from shardwright.trainer.randomness import Integers, mix, permute

BLOCK_ROWS = 512  # consecutive rows that are read from disk together; a power of two
WINDOW_BLOCKS = 256  # blocks whose rows are shuffled among each other
STREAMS = 256  # each is in one block at a time, so together they mix as many as a window

WINDOW_ORDER = 1
STREAM_ORDER = 2
LATEST_ORDER = STREAM_ORDER

# The turn of each stream in a round, and also the stream of each turn: the number with its bits
# reversed. Any run of turns is then spread evenly over the streams, so that the streams in a rank's
# slice change little from batch to batch.
_BIT_REVERSED = np.array([int(f"{number:08b}"[::-1], 2) for number in range(STREAMS)])

_CHUNK_ROWS = 2**15  # positions shuffled at a time, to spread the fixed cost over many steps


@dataclass(frozen=True)
class Sampler:
    """Every epoch visits each row once. Its last batch may be short. Steps count from 0."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    by_blocks: bool = False  # rows are read from disk, a block at a time
    order: int = LATEST_ORDER

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def samples(self, step: int) -> int:
        """The size of a step's global batch."""
        return min(self.batch_size, self.rows - step % self.steps_per_epoch * self.batch_size)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> tuple[int, Integers]:
        """The epoch of a step, and the rank's `part` [rows] of its global batch."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        # A step costs a rank its own rows, or a look at each of the batch's streams.
        step_cost = max(self.batch_size // world_size, min(self.batch_size, STREAMS))
        chunk_steps = max(1, _CHUNK_ROWS // step_cost)
        offset = step_in_epoch % chunk_steps
        rows, edges = _chunk(self, epoch, step_in_epoch - offset, chunk_steps, rank, world_size)
        return epoch, rows[edges[offset] : edges[offset + 1]]


@functools.lru_cache(maxsize=2)  # a rank's own rows, and those of all ranks
def _chunk(
    sampler: Sampler, epoch: int, first_step: int, steps: int, rank: int, world_size: int
) -> tuple[Integers, list[int]]:
    """The rank's rows at up to `steps` steps of an epoch, and the edges between their batches."""
    size = sampler.rows
    stop_step = min(first_step + steps, sampler.steps_per_epoch)
    edges = np.minimum(np.arange(first_step, stop_step + 1) * sampler.batch_size, size)
    batch_sizes = np.diff(edges)
    low = batch_sizes * rank // world_size
    high = batch_sizes * (rank + 1) // world_size

    keys = sampler.seed, epoch
    positions = ranges(edges[:-1] + low, high - low)
    if not sampler.shuffle:
        rows = positions
    elif not sampler.by_blocks or size <= BLOCK_ROWS * WINDOW_BLOCKS:
        rows = permute(positions, size, *keys)
    elif sampler.order == WINDOW_ORDER:
        rows = shuffled_by_blocks(positions, size, *keys)
    else:
        rows = _shuffled_blockwise(_stream_positions(edges, low, high, size), size, *keys)
    return rows, [0, *np.cumsum(high - low).tolist()]


def _stream_positions(edges: Integers, low: Integers, high: Integers, size: int) -> Integers:
    """Where slices of batches lie in [0, size), which holds the streams one after another.

    `edges` [batches + 1] counts the rows that the epoch has drawn before each batch, and after the
    last. The slices run from `low` to `high` [batches], and are returned end to end.
    """
    lengths = (size - _BIT_REVERSED + STREAMS - 1) // STREAMS  # [streams]
    stream_starts = np.cumsum(lengths) - lengths

    # The rest are [batches, streams in a batch]. A short last batch draws nothing from some.
    begin = edges[:-1, None]
    turns = begin + np.arange(min(edges[1] - edges[0], STREAMS))
    streams = np.sort(_BIT_REVERSED[turns & (STREAMS - 1)], axis=1)
    first_turns = begin + ((_BIT_REVERSED[streams] - begin) & (STREAMS - 1))
    counts = (edges[1:, None] - first_turns + STREAMS - 1) // STREAMS
    positions = stream_starts[streams] + first_turns // STREAMS

    # Cut each stream's rows down to those that stand between `low` and `high` in the batch.
    stops = np.cumsum(counts, axis=1)
    starts = stops - counts
    slice_starts = np.maximum(starts, low[:, None])
    slice_counts = np.maximum(np.minimum(stops, high[:, None]) - slice_starts, 0)
    return ranges((positions + slice_starts - starts).ravel(), slice_counts.ravel())


def _shuffled_blockwise(positions: Integers, size: int, *keys: int) -> Integers:
    """As `permute`, but the rows of a block stay together. A short last block stays last."""
    whole_blocks, last_rows = divmod(size, BLOCK_ROWS)
    in_whole_block = positions < size - last_rows
    whole = positions[in_whole_block]
    offsets = whole & (BLOCK_ROWS - 1)
    distinct, inverse = np.unique(whole // BLOCK_ROWS, return_inverse=True)

    # One permutation of the offsets serves all blocks, between two masks that differ by block.
    shuffled_offsets = mix(np.arange(BLOCK_ROWS), *keys, 0).argsort()
    before, after = (mix(distinct, *keys, key).view(np.int64) % BLOCK_ROWS for key in (1, 2))
    offsets = shuffled_offsets[offsets ^ before[inverse]] ^ after[inverse]

    rows = np.empty_like(positions)
    rows[in_whole_block] = permute(distinct, whole_blocks, *keys, 3)[inverse] * BLOCK_ROWS + offsets
    last_offsets = positions[~in_whole_block] % BLOCK_ROWS
    rows[~in_whole_block] = size - last_rows + permute(last_offsets, last_rows, *keys, 4)
    return rows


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


def ranges(starts: Integers, counts: Integers) -> Integers:
    """`counts[i]` consecutive numbers from each `starts[i]` on, end to end."""
    numbers = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
