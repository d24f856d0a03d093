"""The last stage of preparation: from pieces to the records of prepared.py."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.click import hiding
from shardwright.trainer.data.click.encode import fitting, unknown
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.prepared import Encoding
from shardwright.trainer.data.click.recipe import IdTable, Recipe
from shardwright.trainer.data.prepare.arrays import SavedArrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue
from shardwright.trainer.data.sampler import ranges


class RecordWriter:
    """Needs the files that `Writer` has made of the tables: their indexes, and seen.arrow."""

    def __init__(
        self, recipe: Recipe, encoding: Encoding, queue: FileTaskQueue, *, reuses_vocabularies: bool
    ) -> None:
        self._recipe = recipe
        self._encoding = encoding
        self._queue = queue
        self._reuses_vocabularies = reuses_vocabularies
        self._seen = unknown.read_seen(queue.output)
        self._table_numbers = {table: number for number, table in enumerate(recipe.tables)}

    def write(self, span: PieceSpan) -> dict[str, Any]:
        """Write one piece's rows at their offsets in rows.bin and bags.bin.

        Under data.time those are scratch files, for `ordering.merge`.
        Returns the counts of `_count_unknown`.
        """
        encoding = self._encoding
        piece = SavedArrays(span.path)
        records = np.zeros(span.rows, encoding.record)
        records["labels"] = piece["labels"].reshape(span.rows, -1)
        records["numeric"] = piece["numeric"].reshape(span.rows, len(encoding.mean))
        if self._recipe.weight:
            records["weight"] = piece["weight"]
        if self._recipe.group:
            records["group"] = piece["group"]
        ids = [self._ids(piece, index) for index in range(len(self._recipe.features))]
        unknown_counts = self._count_unknown(span, piece, ids)
        if self._recipe.rules.hides_ids:
            self._mark_(span, piece, ids)
        singles = records["ids"].shape[1]
        if singles:
            records["ids"] = np.stack(ids[:singles], dtype=encoding.id_type, casting="unsafe").T
        bag_ids = ids[singles:]
        bags = np.empty(sum(map(len, bag_ids)), encoding.bag_item)
        if bag_ids:
            # Both are [rows, multi-valued features]. Bags are stored row after row.
            lengths = np.stack([piece[f"lengths_{index}"] for index in range(singles, len(ids))], 1)
            starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
            records["lengths"] = lengths
            records["bag_start"] = starts[:, 0] + span.bag_start
            for index, (sizes, targets) in enumerate(
                zip(lengths.T, starts.T, strict=True), singles
            ):
                places = ranges(targets, sizes)
                if bags.dtype.names:
                    is_weighted = self._recipe.features[index].weighted
                    bags["id"][places] = ids[index]
                    bags["weight"][places] = piece[f"weights_{index}"] if is_weighted else 1
                else:
                    bags[places] = ids[index]
        folder = self._queue.scratch if self._recipe.time else self._queue.output
        _write_at(self._queue.writes(folder / "rows.bin"), records, span.start)
        _write_at(self._queue.writes(folder / "bags.bin"), bags, span.bag_start)
        return unknown_counts

    def _mark_(self, span: PieceSpan, piece: SavedArrays, ids: list[NDArray[Any]]) -> None:
        """Mark the occurrences that training will sometimes read as unknown, in each of `ids`."""
        for index, feature in enumerate(self._recipe.features):
            if feature.table.ids == "vocabulary":
                multi_valued = bool(feature.separator)
                training = ids[index][: fitting.train_ids(span, piece, index, multi_valued)]
                first = (index << 44) + (span.bag_start if multi_valued else span.start)
                training[:] = hiding.marked(training, self._index(feature.table)["counts"], first)

    def _index(self, table: IdTable) -> SavedArrays:
        return SavedArrays(self._queue.scratch / f"index_{self._table_numbers[table]}")

    def _count_unknown(
        self, span: PieceSpan, piece: SavedArrays, ids: list[NDArray[Any]]
    ) -> dict[str, Any]:
        """For a piece's training rows and its others: by column, its unknown ids and all its ids.

        Training rows can have unknown ids only in the vocabulary of an earlier run.
        """
        training = {}
        evaluation = {}
        for index, feature in enumerate(self._recipe.features):
            split = fitting.train_ids(span, piece, index, bool(feature.separator))
            if feature.table.ids == "vocabulary":
                evaluation[feature.column] = unknown.count_in_vocabulary(ids[index][split:])
                if self._reuses_vocabularies:
                    training[feature.column] = unknown.count_in_vocabulary(ids[index][:split])
            elif feature.table.name in self._seen and span.train_rows < span.rows:
                evaluation[feature.column] = unknown.count_in_sample(
                    piece[f"keys_{index}"],
                    piece[f"places_{index}"][split:],
                    self._seen[feature.table.name],
                )
        return {"training": training, "evaluation": evaluation}

    def _ids(self, piece: SavedArrays, index: int) -> NDArray[Any]:
        """[ids] of feature number `index` as they are stored: rows, or keys of a dynamic table."""
        table = self._recipe.features[index].table
        ids = piece[f"ids_{index}"]
        if table.ids == "buckets":  # row 0 is for a missing number
            edges = np.array(self._encoding.edges[table.name], np.float64)
            return np.where(np.isnan(ids), 0, edges.searchsorted(ids, "right") + 1)
        if table.ids != "vocabulary":
            return np.asarray(ids)
        lookup = self._index(table)
        rows = fitting.rows_of(piece[f"keys_{index}"], lookup["keys"], lookup["rows"])
        row_of_code = np.empty(len(rows), self._encoding.id_type)
        row_of_code[piece[f"order_{index}"]] = rows
        return np.asarray(row_of_code.take(ids))


def _write_at(path: Path, array: NDArray[Any], start: int) -> None:
    """Write `array` from element `start` on, without truncating what other workers have written."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with open(descriptor, "r+b") as file:
        file.seek(start * array.itemsize)
        file.write(array.view(np.uint8).data)
