"""Sorting more rows than fit in memory, by a key whose bits are evenly spread."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.trainer.data.prepare.arrays import write_arrow

ROWS_AT_ONCE = 2**19


class SortedRuns:
    """Tables with a column `key` of uint64, each sorted in a scratch file of its own."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._paths: list[Path] = []
        self.rows = 0

    def add(self, table: pa.Table) -> None:
        if not len(table):
            return
        path = self._folder / str(len(self._paths))
        ordered = table.take(column(table, "key").argsort()).combine_chunks()
        write_arrow(path, ordered)
        self._paths.append(path)
        self.rows += len(table)

    def drain(self) -> Iterator[tuple[float, pa.Table]]:
        """All rows of one range of keys after another, each with the fraction that is done.

        A table has about `ROWS_AT_ONCE` rows, in no order. A column that a run lacks is null there.
        """
        ranges = -(-self.rows // ROWS_AT_ONCE)
        starts = [0] * len(self._paths)
        for number in range(1, ranges + 1):
            last_key = np.uint64(2**64 * number // ranges - 1)
            slices = []
            for index, path in enumerate(self._paths):
                with pa.memory_map(str(path)) as file:
                    run = pa.ipc.open_file(file).read_all()
                    stop = int(column(run, "key").searchsorted(last_key, "right"))
                    slices.append(run.take(np.arange(starts[index], stop)))  # a copy
                starts[index] = stop
            table = pa.concat_tables(slices, promote_options="default").combine_chunks()
            if len(table):
                yield number / ranges, table
        for path in self._paths:
            path.unlink()


def column(table: pa.Table, name: str) -> NDArray[Any]:
    values: NDArray[Any] = table[name].to_numpy()
    return values


def group_edges(keys: NDArray[Any]) -> NDArray[np.int64]:
    """[groups + 1]: where each run of equal `keys` starts, and then their number."""
    changes = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return np.concatenate([[0], changes, [len(keys)]]) if len(keys) else np.zeros(1, np.int64)


def append(path: Path, values: Any, dtype: str) -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values, dtype).tobytes())


def read_chunks(path: Path, dtype: str, width: int = 1) -> Iterator[NDArray[Any]]:
    """A flat array in parts, each of whole rows of `width` values."""
    with path.open("rb") as file:
        while len(values := np.fromfile(file, dtype, max(1, ROWS_AT_ONCE // width) * width)):
            yield values
