"""Reads the records of prepared click data, and their bags: see prepared.py for the files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.prepare.array_file import ArrayFile
from shardwright.trainer.randomness import Integers


class RecordReader:
    """Rows in the file's order are read as they are asked for, and shuffled rows by blocks.

    Blocks are appended to a buffer of `held_blocks` slots as they are needed. When it is full, the
    older half is dropped, but for those in demand: the sampler finishes blocks as it began them.
    """

    def __init__(
        self,
        folder: Path,
        record: np.dtype[Any],
        bag_item: np.dtype[Any],
        *,
        rows: int,
        block_rows: int,
        held_blocks: int,
    ) -> None:
        self._rows_file = ArrayFile(folder / "rows.bin", record)
        self._bags_file = ArrayFile(folder / "bags.bin", bag_item)
        self._has_bags = "bag_start" in (record.names or ())
        self._rows = rows
        self._block_rows = block_rows
        block_count = (rows + block_rows - 1) // block_rows
        self._capacity = min(held_blocks, block_count)
        self._slots = np.full(block_count, -1, np.int32)  # by block; -1 if it is not held
        self._held: list[int] = []  # the block in each slot that is in use
        self._records = np.empty(0, record)
        self._bags = np.empty(0, bag_item)
        self._ids_held = 0

    def read(self, rows: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
        """The records [rows], and the ids that `bag_start` points into until the next call."""
        gaps = rows[1:] - rows[:-1]
        if len(rows) and (gaps > 0).all():
            return self._read_runs(rows, np.concatenate([[0], np.flatnonzero(gaps > 1) + 1]))
        blocks = rows // self._block_rows
        if (self._slots[blocks] < 0).any():
            self._load(blocks)
        places = rows + (self._slots[blocks] - blocks) * self._block_rows
        record = self._records.dtype
        as_bytes = self._records.view(np.uint8).reshape(-1, record.itemsize)  # faster to gather
        return as_bytes.take(places, 0).view(record)[:, 0], self._bags

    def _read_runs(self, rows: Integers, firsts: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
        """As `read`. `firsts` [runs] is where each run of consecutive rows begins in `rows`."""
        counts = np.concatenate([firsts[1:], [len(rows)]]) - firsts
        records = self._rows_file.read(rows[firsts], counts)
        if not self._has_bags:
            return records, self._bags
        return records, self._bags_file.read(*_relocate_bags(records, firsts, 0))

    def _load(self, blocks: Integers) -> None:
        """Make sure that all of these blocks are held."""
        missing = np.unique(blocks[self._slots[blocks] < 0])
        if (len(self._held) + len(missing)) * self._block_rows > len(self._records):
            self._make_room(np.unique(blocks))
            missing = np.unique(blocks[self._slots[blocks] < 0])
        first_rows = missing * self._block_rows
        counts = np.minimum(self._block_rows, self._rows - first_rows)  # the last may be short
        free = self._records[len(self._held) * self._block_rows :]
        records = self._rows_file.read(first_rows, counts, free[: counts.sum()])
        if self._has_bags:
            self._load_bags(records, np.cumsum(counts) - counts)
        self._slots[missing] = len(self._held) + np.arange(len(missing))
        self._held += missing.tolist()

    def _load_bags(self, records: NDArray[Any], firsts: Integers) -> None:
        """Append the ids of blocks that begin at `firsts` in `records`."""
        starts, counts = _relocate_bags(records, firsts, self._ids_held)
        stop = self._ids_held + int(counts.sum())
        if stop > len(self._bags):  # pages are not taken until they are written
            expected = self._capacity * stop // (len(self._held) + len(firsts))
            larger = np.empty(2 * expected, self._bags.dtype)
            larger[: self._ids_held] = self._bags[: self._ids_held]
            self._bags = larger
        self._bags_file.read(starts, counts, self._bags[self._ids_held : stop])
        self._ids_held = stop

    def _make_room(self, blocks: Integers) -> None:
        """Leave a free slot for each of these distinct blocks that is not held."""
        self._capacity = max(self._capacity, len(blocks))
        if len(self._records) < self._capacity * self._block_rows:
            self._keep(np.empty(0, np.int64))
            self._records = np.empty(self._capacity * self._block_rows, self._records.dtype)
        slots = self._slots[blocks]
        room = self._capacity - (slots < 0).sum()
        if len(self._held) > room:
            needed = np.sort(slots[slots >= 0]).astype(np.int64)
            with_newest = np.union1d(needed, np.arange(len(self._held))[-self._capacity // 2 :])
            self._keep(with_newest if len(with_newest) <= room else needed)

    def _keep(self, slots: Integers) -> None:
        """Move the blocks in these sorted slots to the front of the buffers, and drop the rest."""
        held = self._held
        self._slots[held] = -1
        self._held = [held[slot] for slot in slots.tolist()]
        self._slots[self._held] = np.arange(len(slots))
        self._ids_held = 0
        blocks = self._records.reshape(-1, self._block_rows)  # [slots, rows]
        as_bytes = blocks.view(np.uint8)  # faster to copy
        for new_slot, slot in enumerate(slots.tolist()):
            as_bytes[new_slot] = as_bytes[slot]
            if self._has_bags:
                self._move_bags(blocks[new_slot, : self._rows - held[slot] * self._block_rows])

    def _move_bags(self, records: NDArray[Any]) -> None:
        """Move the ids of a block's records forward, to follow those that are held."""
        bag_starts = records["bag_start"]
        start = int(bag_starts[0])
        ids = self._bags[start : bag_starts[-1] + records["lengths"][-1].sum()]
        self._bags[self._ids_held : self._ids_held + len(ids)] = ids
        bag_starts += self._ids_held - start
        self._ids_held += len(ids)


def _relocate_bags(records: NDArray[Any], firsts: Integers, to: int) -> tuple[Integers, Integers]:
    """Point each `bag_start` to where the ids will be once they are read, end to end from `to` on.

    `firsts` [runs] is where each run of consecutive rows begins in `records`. Returns the start
    and the count of each run's ids in bags.bin.
    """
    bag_starts = records["bag_start"]
    stops = np.concatenate([firsts[1:], [len(records)]])
    starts = bag_starts[firsts]
    counts = bag_starts[stops - 1] + records["lengths"][stops - 1].sum(1) - starts
    bag_starts += np.repeat(to + np.cumsum(counts) - counts - starts, stops - firsts)
    return starts, counts
