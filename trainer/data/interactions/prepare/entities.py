"""Numbers the users or the items, and writes their ids and features."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import ShardwrightError, counted
from shardwright.trainer.data.click.prepared import MAX_DEVIATIONS
from shardwright.trainer.data.interactions import files
from shardwright.trainer.data.interactions.prepare.runs import (
    SortedRuns,
    append,
    column,
    group_edges,
    read_chunks,
)

# Where a row about an entity comes from. The highest gives its features, and of those the latest.
FROM_OTHER_ROW, FROM_TRAINING_ROW, FROM_OWN_FILE = range(3)


def latest_of_each(rows: pa.Table) -> pa.Table:
    """One row for each key, in their order, with the sum of the key's `count`."""
    order = np.lexsort([column(rows, name) for name in ("position", "time", "source", "key")])
    edges = group_edges(column(rows, "key")[order])
    sums = np.concatenate([[0], column(rows, "count")[order].cumsum()])
    latest = rows.take(order[edges[1:] - 1]).drop_columns("count")
    return latest.append_column("count", pa.array(np.diff(sums[edges])))


class EntityWriter:
    """Collects rows of `key`, `id`, `source`, `time`, `position`, `count` and feature fields.

    A user is left out unless the log has it, which a `count` above 0 shows.
    """

    def __init__(
        self, side: str, fields: Mapping[str, str], numeric: Sequence[str], scratch: Path
    ) -> None:
        self.fields = list(fields.values())
        self.warnings: list[str] = []
        self._side = side
        self._scratch = scratch
        self._runs = SortedRuns(scratch / side)
        self._numeric = {name: field for name, field in fields.items() if name in numeric}
        self._ids = {name: field for name, field in fields.items() if name not in numeric}
        self._feature_keys = {field: SortedRuns(scratch / field) for field in self._ids.values()}
        self._id_counts = dict.fromkeys(self._ids.values(), 0)
        self._moments = np.zeros((3, len(self._numeric)))  # counts, sums and sums of squares

    def add(self, rows: pa.Table) -> None:
        self._runs.add(rows)

    def write(self, folder: Path, report: Callable[[float], None]) -> files.Side:
        side = self._side
        count = described = repeated = 0
        has_own_file = False
        for index in range(len(self._ids)):
            append(folder / f"{side}_{index}_edges.bin", [0], "<i8")
        schema = pa.schema({"id": pa.string()})
        with pa.ipc.new_file(str(folder / f"{side}_ids.arrow"), schema) as id_file:
            for done, rows in self._runs.drain():
                entities = latest_of_each(rows)
                own_rows = _count_from_own_file(rows)
                has_own_file |= bool(own_rows)
                repeated += own_rows - _count_from_own_file(entities)
                if side == "user":
                    entities = entities.filter(column(entities, "count") > 0)
                else:
                    append(folder / "item_counts.bin", column(entities, "count"), "<i8")
                count += len(entities)
                described += _count_from_own_file(entities)
                _check_count(count, f"{side}s")
                append(folder / f"{side}_keys.bin", column(entities, "key"), "<u8")
                id_file.write_table(entities.select(["id"]))
                self._collect_features(entities, folder)
                report(done)
        if repeated:
            self.warnings.append(
                f"data.{side}_path has {counted(repeated, 'row')} whose {side} comes again. The "
                "last row counts."
            )
        if has_own_file and described < count:
            self.warnings.append(
                f"data.{side}_path lacks {count - described:,} of the {count:,} {side}s, which "
                "then have no features"
            )
        self._write_numbers(folder)
        features = [
            self._write_ids(index, name, count, folder) for index, name in enumerate(self._ids)
        ]
        return files.Side(count, tuple(features), tuple(self._numeric))

    def _collect_features(self, entities: pa.Table, folder: Path) -> None:
        """Their keys and raw numbers wait in scratch files, until all have been seen."""
        for index, field in enumerate(self._ids.values()):
            lists = entities[field].combine_chunks()
            lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
            edges = self._id_counts[field] + lengths.cumsum()
            append(folder / f"{self._side}_{index}_edges.bin", edges, "<i8")
            keys = np.asarray(pc.list_flatten(lists))
            self._id_counts[field] += len(keys)
            append(self._scratch / f"{field}_keys", keys, "<u8")
            self._feature_keys[field].add(pa.table({"key": np.unique(keys)}))
        numbers = np.empty((len(entities), len(self._numeric)))
        for index, field in enumerate(self._numeric.values()):
            numbers[:, index] = column(entities, field)
        numbers = np.sign(numbers) * np.log1p(abs(numbers))
        self._moments += np.nansum([~np.isnan(numbers), numbers, numbers**2], 1)
        append(self._scratch / f"{self._side}_numbers", numbers, "<f8")

    def _write_numbers(self, folder: Path) -> None:
        path = folder / f"{self._side}_numbers.bin"
        path.touch()
        if not self._numeric:
            return
        counts, sums, squares = self._moments
        means = sums / np.maximum(counts, 1)
        deviations = np.sqrt(np.maximum(squares / np.maximum(counts, 1) - means**2, 1e-12))
        for numbers in read_chunks(self._scratch / f"{self._side}_numbers", "<f8", len(means)):
            scaled = np.nan_to_num((numbers.reshape(-1, len(means)) - means) / deviations)
            append(path, scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS), "<f4")

    def _write_ids(self, index: int, name: str, entities: int, folder: Path) -> files.EntityFeature:
        """A feature's table has a row for each of its keys, in their order."""
        field = self._ids[name]
        vocabulary_path = self._scratch / f"{field}_vocabulary"
        vocabulary_path.touch()
        for _, rows in self._feature_keys[field].drain():
            append(vocabulary_path, np.unique(column(rows, "key")), "<u8")
        vocabulary = files.mapped(vocabulary_path, "<u8")
        _check_count(len(vocabulary), f"ids in '{name}'")
        if not len(vocabulary):
            self.warnings.append(f"no {self._side} has a value in '{name}'")
        path = folder / f"{self._side}_{index}_rows.bin"
        path.touch()
        for keys in read_chunks(self._scratch / f"{field}_keys", "<u8"):
            append(path, files.find_keys(vocabulary, keys), "<i4")
        return files.EntityFeature(name, max(1, len(vocabulary)), self._id_counts[field] / entities)


def _count_from_own_file(rows: pa.Table) -> int:
    return int(np.count_nonzero(column(rows, "source") == FROM_OWN_FILE))


def _check_count(count: int, what: str) -> None:
    if count > files.MAX_ENTITIES:
        raise ShardwrightError(f"the data has more than the limit of {files.MAX_ENTITIES:,} {what}")
