"""Orders the rows of all pieces by data.time, in bounded memory.

Each piece is in order already, so the earliest rows of all are a first part of every piece. The
training rows are found that way, and the records are merged that way, a range of times at once.
Rows of one time keep the order of the files.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.prepared import Encoding
from shardwright.trainer.data.click.reader import RecordReader
from shardwright.trainer.data.prepare.arrays import SavedArrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue
from shardwright.trainer.data.sampler import ranges
from shardwright.trainer.randomness import Integers

BYTES_AT_ONCE = 2**25  # of records and their bags, when they are merged

_CUTS_AT_ONCE = 256
_BYTES_TO_SORT_A_ROW = 40


def earliest(pieces: Sequence[Path], counts: Integers) -> Integers:
    """[pieces, counts]: how many of each piece's rows are among the earliest `counts` of all."""

    def rows_up_to(limits: Integers) -> Integers:
        return np.stack(
            [SavedArrays(path)["time"].searchsorted(limits, "right") for path in pieces]
        )

    # Bisect for the time of each count's last row. Halves are added, since a sum may overflow.
    ends = np.array([SavedArrays(path)["time"][[0, -1]] for path in pieces])
    low = np.full(len(counts), ends.min())
    high = np.full(len(counts), ends.max())
    while (low < high).any():
        middle = low // 2 + high // 2 + (low & high & 1)
        is_enough = rows_up_to(middle).sum(0) >= counts
        high = np.where(is_enough, middle, high)
        low = np.where(is_enough, low, middle + 1)
    before = rows_up_to(low - 1)
    tied = rows_up_to(low) - before
    ties_wanted = counts - before.sum(0)
    taken: Integers = before + (ties_wanted - (tied.cumsum(0) - tied)).clip(0, tied)
    return taken


def merge(spans: Sequence[PieceSpan], encoding: Encoding, queue: FileTaskQueue) -> None:
    """Write rows.bin and bags.bin in order, from those in the scratch folder, which go by piece."""
    rows = sum(span.rows for span in spans)
    file_bytes = sum((queue.scratch / name).stat().st_size for name in ("rows.bin", "bags.bin"))
    rows_at_once = max(1, BYTES_AT_ONCE // (file_bytes // rows + _BYTES_TO_SORT_A_ROW))
    reader = RecordReader(
        queue.scratch, encoding.record, encoding.bag_item, rows=rows, block_rows=rows, held_blocks=0
    )
    rows_done = ids_done = 0
    with (
        queue.writes(queue.output / "rows.bin").open("wb") as rows_file,
        queue.writes(queue.output / "bags.bin").open("wb") as bags_file,
    ):
        for numbers, order in _in_order(spans, rows_at_once):
            queue.report("ordering", rows_done / rows)
            records, bags = reader.read(numbers)
            records = records[order]
            if records["lengths"].shape[1]:
                sizes = records["lengths"].sum(1)
                bags_file.write(bags[ranges(records["bag_start"], sizes)].view(np.uint8).data)
                records["bag_start"] = ids_done + np.cumsum(sizes) - sizes
                ids_done += int(sizes.sum())
            rows_file.write(records.view(np.uint8).data)
            rows_done += len(records)


def _in_order(spans: Sequence[PieceSpan], rows_at_once: int) -> Iterator[tuple[Integers, Integers]]:
    """All rows, a part at a time: their ascending numbers, and the indices that order those.

    The rows of data.eval_path have no times. They come last, in the order of their files.
    """
    timed = [span for span in spans if span.timed]
    timed_rows = sum(span.rows for span in timed)
    counts = np.append(np.arange(rows_at_once, timed_rows, rows_at_once), timed_rows)
    first_rows = np.array([span.start for span in timed])
    starts = np.zeros(len(timed), np.int64)  # how many rows of each piece are done
    for first in range(0, len(counts), _CUTS_AT_ONCE):
        cuts = earliest([span.path for span in timed], counts[first : first + _CUTS_AT_ONCE])
        for stops in cuts.T:
            times = [
                SavedArrays(timed[piece].path)["time"][starts[piece] : stops[piece]].copy()
                for piece in np.flatnonzero(stops > starts)
            ]
            order = np.argsort(np.concatenate(times), kind="stable")
            yield ranges(first_rows + starts, stops - starts), order
            starts = stops
    for span in spans[len(timed) :]:
        yield span.start + np.arange(span.rows), np.arange(span.rows)
