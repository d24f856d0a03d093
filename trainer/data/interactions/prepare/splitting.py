"""Puts each user's rows in order, and divides them among training, validation and evaluation.

Which rows go where depends on users and times. Items count only in telling repeated rows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.splitmix import splitmix
from shardwright.trainer.data.interactions.files import HELD_OUT, PARTS, TRAINING, VALIDATION
from shardwright.trainer.data.interactions.prepare.runs import column, group_edges, read_chunks
from shardwright.trainer.randomness import Integers

_FEWEST_TO_VALIDATE = 3  # items of a user, so that training keeps a pair
_DIGIT_BITS = 16


class Cutoff(NamedTuple):
    """Rows from this one on, in the order of their times and then their positions, are held out."""

    time: int
    position: int


class OrderedRows(NamedTuple):
    """Rows in the order of their users, their parts and their times."""

    rows: pa.Table
    parts: Integers  # [rows]
    counts: Integers  # [users, parts]


@dataclass
class Splitter:
    """Splits one range of users after another. Rows marked as `given` are always held out."""

    last_item: bool = False
    cutoff: Cutoff | None = None
    validation_users: int = 0  # that may still be chosen
    ordered: bool = False  # validation takes a user's last item, and otherwise a random one
    duplicates: int = 0  # rows that were dropped, since they repeat a user, an item and a time
    seen_again: int = 0  # held-out rows that were dropped, since the user has had that item

    def split(self, rows: pa.Table) -> OrderedRows:
        """`rows` are all those of some users."""
        rows, is_repeat = self._in_order(rows)
        edges = group_edges(column(rows, "key"))
        sizes = np.diff(edges)
        users = np.repeat(np.arange(len(sizes)), sizes)
        parts = np.where(column(rows, "given"), HELD_OUT, TRAINING)
        if self.last_item:
            parts[edges[1:][sizes > 1] - 1] = HELD_OUT
        if self.cutoff:
            time, position = column(rows, "time"), column(rows, "position")
            at_cutoff = (time == self.cutoff.time) & (position >= self.cutoff.position)
            parts[(time > self.cutoff.time) | at_cutoff] = HELD_OUT

        remaining = np.bincount(users[parts == TRAINING], minlength=len(sizes))
        eligible = np.flatnonzero(remaining >= _FEWEST_TO_VALIDATE)
        places = remaining[eligible] - 1
        if not self.ordered:
            draws = splitmix(column(rows, "key")[edges[eligible]] + np.uint64(1)) >> np.uint64(1)
            places = draws.astype(np.int64) % remaining[eligible]
        candidates = edges[eligible] + places
        chosen = candidates[~is_repeat[candidates]][: self.validation_users]
        self.validation_users -= len(chosen)
        parts[chosen] = VALIDATION

        kept = np.flatnonzero(~(is_repeat & (parts == HELD_OUT)))
        self.seen_again += len(rows) - len(kept)
        groups = users[kept] * len(PARTS) + parts[kept]
        kept = kept[groups.argsort(kind="stable")]
        counts = np.bincount(groups, minlength=len(sizes) * len(PARTS))
        return OrderedRows(rows.take(kept), parts[kept], counts.reshape(-1, len(PARTS)))

    def _in_order(self, rows: pa.Table) -> tuple[pa.Table, NDArray[np.bool_]]:
        """The rows without duplicates, and whether each one's user has had its item before."""
        names = "position", "time", "given", "key"
        order = np.lexsort([column(rows, name) for name in names])
        users, items, times = (column(rows, name)[order] for name in ("key", "item_key", "time"))
        by_pair = np.lexsort([items, users])
        earlier, later = by_pair[:-1], by_pair[1:]
        is_repeat = np.zeros(len(rows), bool)
        is_repeat[later] = (users[later] == users[earlier]) & (items[later] == items[earlier])
        is_duplicate = is_repeat & ~column(rows, "given")[order]
        is_duplicate[later] &= times[later] == times[earlier]
        self.duplicates += int(is_duplicate.sum())
        return rows.take(order[~is_duplicate]), is_repeat[~is_duplicate]


def find_cutoff(times_file: Path, earlier_rows: int) -> Cutoff:
    """The row that has so many before it. The file has each position's time, as int64.

    The time is found digit by digit, so that the file is never in memory whole.
    """
    prefix = 0
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = np.zeros(2**_DIGIT_BITS, np.int64)
        for times in read_chunks(times_file, "<u8"):
            leading = (times ^ np.uint64(2**63)) >> np.uint64(shift)  # in the order of signed times
            digits = leading[leading >> np.uint64(_DIGIT_BITS) == prefix] % 2**_DIGIT_BITS
            counts += np.bincount(digits.astype(np.int64), minlength=len(counts))
        digit = int(counts.cumsum().searchsorted(earlier_rows, "right"))
        earlier_rows -= int(counts[:digit].sum())
        prefix = (prefix << _DIGIT_BITS) + digit
    time = prefix - 2**63
    start = 0
    for times in read_chunks(times_file, "<i8"):
        ties = np.flatnonzero(times == time)
        if earlier_rows < len(ties):
            return Cutoff(time, start + int(ties[earlier_rows]))
        earlier_rows -= len(ties)
        start += len(times)
    raise AssertionError("the file has too few rows")
