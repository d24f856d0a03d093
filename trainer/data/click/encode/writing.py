"""The last two stages of preparation: from pieces to tables, and to the records of prepared.py."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.splitmix import splitmix
from shardwright.trainer.data.click.encode import fitting, values
from shardwright.trainer.data.click.encode.fitting import Part
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.prepared import (
    FORMAT_VERSION,
    HELD_BLOCKS,
    Encoding,
    read_encoding,
)
from shardwright.trainer.data.click.recipe import IdTable, Recipe, Roles
from shardwright.trainer.data.click.rows import ClickShape, IdFeature
from shardwright.trainer.data.prepare.arrays import SavedArrays, save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue
from shardwright.trainer.data.sampler import BLOCK_ROWS

_ROOM_TO_GROW = 1.25  # of a dynamic table without a given capacity, over the keys that were seen


def read_vocabulary(folder: Path, table: int) -> pa.Array:
    with pa.ipc.open_file(folder / f"vocabulary_{table}.arrow") as file:
        return file.read_all()["id"].combine_chunks()


def _check_same_meanings(earlier: Encoding, recipe: Recipe) -> None:
    shape = [f.name for f in earlier.shape.features], len(earlier.mean)
    reordered = earlier.meanings and list(earlier.meanings) != list(recipe.meanings)
    if reordered or shape != ([f.name for f in recipe.features], len(recipe.numeric)):
        raise ShardwrightError("the data keys name other columns than the earlier run's")
    for name, meaning in recipe.meanings.items():
        if earlier.meanings and earlier.meanings[name] != meaning:
            raise ShardwrightError(
                f"'{name}' is {meaning}, and in the earlier run {earlier.meanings[name]}"
            )


class Writer:
    """With `assets`, nothing is learnt: vocabularies, buckets and scaling are that run's."""

    def __init__(
        self,
        recipe: Recipe,
        roles: Roles,
        parts: Sequence[Part],
        queue: FileTaskQueue,
        assets: Path | None,
    ) -> None:
        self._recipe, self._roles, self._parts, self._queue = recipe, roles, parts, queue
        self._assets, self._earlier = assets, read_encoding(assets) if assets else None
        self._numbers = {table: number for number, table in enumerate(recipe.tables)}
        if self._earlier:
            _check_same_meanings(self._earlier, recipe)

    def write(self) -> tuple[Encoding, dict[str, int]]:
        """Returns the encoding, and the number of distinct ids of each table."""
        queue = self._queue
        tasks = {f"table_{n}": partial(self._table, table) for table, n in self._numbers.items()}
        queue.share("counting ids", {"rows": self._rows, **tasks})
        tables = {table.name: queue.result(f"table_{n}") for table, n in self._numbers.items()}
        queue.once("encoding", partial(self._describe, queue.result("rows"), tables))
        encoding = read_encoding(queue.output)
        queue.share(
            "writing", {f"{p.task}_written": partial(self._write, p, encoding) for p in self._parts}
        )
        return encoding, {name: facts["distinct"] for name, facts in tables.items()}

    def _table(self, table: IdTable) -> dict[str, Any]:
        parts, features = self._parts, enumerate(self._recipe.features)
        readers = {index: bool(f.separator) for index, f in features if f.table == table}
        if table.ids == "buckets":
            edges: Any = self._earlier.edges.get(table.name) if self._earlier else table.buckets
            if isinstance(edges, int):
                edges = fitting.bucket_edges(parts, next(iter(readers)), edges)
            return {"rows": len(edges) + 2, "distinct": len(edges) + 1, "edges": sorted(edges)}
        distinct, rows = fitting.distinct(parts, list(readers)), table.max_rows
        if table.ids == "vocabulary":
            rows = self._vocabulary(table, readers) + 1
        elif table.ids == "identity" and rows is None:
            pieces = (SavedArrays(part.path) for part in parts)
            rows = 1 + max(int(p[f"ids_{f}"].max(initial=0)) for p in pieces for f in readers)
        return {"rows": rows or int(distinct * _ROOM_TO_GROW) + 64, "distinct": distinct}

    def _vocabulary(self, table: IdTable, readers: dict[int, bool]) -> int:
        number, queue = self._numbers[table], self._queue
        file = queue.output / f"vocabulary_{number}.arrow"
        if self._assets:
            if not (self._assets / file.name).exists():
                raise ShardwrightError(
                    f"data.ids: the earlier run has no vocabulary for '{table.name}'"
                )
            shutil.copyfile(self._assets / file.name, file)
            words = read_vocabulary(self._assets, number)
        else:
            words = fitting.vocabulary(self._parts, readers, table)
            with pa.ipc.new_file(str(file), pa.schema({"id": words.type})) as writer:
                writer.write_table(pa.table({"id": words}))
        keys = np.full(len(words) + 1, 2**64 - 1, np.uint64)  # the last ends every search
        for start in range(0, len(words), 2**18):
            own = keys_of(values.canonical(words[start : start + 2**18]))[0]
            keys[start : start + len(own)] = splitmix(own)
        order = np.argsort(keys)
        index = {"keys": keys[order], "rows": (order + 1) % len(keys)}
        save_arrays(index, queue.scratch / f"index_{number}")
        return len(words)

    def _rows(self) -> dict[str, Any]:
        """Sums over the training rows, or over all if they are only to be scored."""
        recipe, parts = self._recipe, self._parts
        if not parts[0].train_rows:
            parts = [replace(part, train_rows=part.rows) for part in parts]
        weight = positive = 0.0
        ids = np.zeros(len(recipe.features))
        for part in parts:
            piece, own = SavedArrays(part.path), slice(part.train_rows)
            weights = piece["weight"][own] if recipe.weight else np.ones(part.train_rows)
            weight += weights.sum(dtype=np.float64)
            positive += weights[piece["label"][own] == 1].sum(dtype=np.float64)
            for index, feature in enumerate(recipe.features):
                ids[index] += fitting.train_ids(part, piece, index, bool(feature.separator))
        if not weight:
            raise ShardwrightError(f"data.weight: '{recipe.weight}' is 0 in every training row")
        rows = sum(part.train_rows for part in parts)
        if self._earlier:
            scaling = {key: getattr(self._earlier, key) for key in ("mean", "deviation", "flagged")}
        else:
            scaling = fitting.scaling(parts, len(recipe.numeric))
        return {
            "scaling": scaling | {"mean_weight": weight / rows if recipe.weight else None},
            "positive_rate": positive / weight,
            "ids_per_sample": (ids / rows).tolist(),
        }

    def _describe(self, sums: dict[str, Any], tables: dict[str, Any]) -> None:
        recipe, scaling = self._recipe, sums["scaling"]
        rows_of = {name: facts["rows"] for name, facts in tables.items()}
        if self._earlier:
            resized = {t.name for t in recipe.tables if t.ids == "dynamic" and t.max_rows}
            earlier = self._earlier.shape.features
            rows_of |= {f.table_name: f.rows for f in earlier if f.table_name not in resized}
        features = tuple(
            IdFeature(
                f.name,
                rows_of[f.table.name],
                ids_per_sample,
                f.table.name if f.table.name != f.name else None,
                Dynamic(f.table.min_count, f.table.eviction) if f.table.ids == "dynamic" else None,
            )
            for f, ids_per_sample in zip(recipe.features, sums["ids_per_sample"], strict=True)
        )
        rows, train_rows = (
            sum(getattr(p, key) for p in self._parts) for key in ("rows", "train_rows")
        )
        numeric = len(recipe.numeric) + len(scaling["flagged"])
        shape = ClickShape(
            features, numeric, train_rows, rows - train_rows, sums["positive_rate"], 0
        )
        edges = {name: facts["edges"] for name, facts in tables.items() if "edges" in facts}
        encoding = Encoding(
            FORMAT_VERSION,
            shape,
            roles=self._roles,
            edges=edges,
            meanings=recipe.meanings,
            **scaling,
        )
        listed = sum(
            n for f, n in zip(recipe.features, sums["ids_per_sample"], strict=True) if f.separator
        )
        row_bytes = encoding.record.itemsize + listed * np.dtype(encoding.id_type).itemsize
        shape = replace(shape, resident_bytes=int(min(rows, HELD_BLOCKS * BLOCK_ROWS) * row_bytes))
        (self._queue.output / "meta.json").write_text(replace(encoding, shape=shape).to_json())

    def _write(self, part: Part, encoding: Encoding) -> None:
        piece, records = SavedArrays(part.path), np.zeros(part.rows, encoding.record)
        records["label"] = piece["label"]
        records["numeric"] = piece["numeric"].reshape(part.rows, len(encoding.mean))
        if self._recipe.weight:
            records["weight"] = piece["weight"]
        ids = [self._ids(piece, index, encoding) for index in range(len(self._recipe.features))]
        singles = records["ids"].shape[1]
        if singles:
            records["ids"] = np.stack(ids[:singles], dtype=encoding.id_type, casting="unsafe").T
        bags = np.empty(sum(map(len, ids[singles:])), encoding.id_type)
        if ids[singles:]:
            lengths = np.stack([piece[f"lengths_{index}"] for index in range(singles, len(ids))], 1)
            starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
            records["lengths"], records["bag_start"] = lengths, starts[:, 0] + part.bag_start
            for own, sizes, at in zip(ids[singles:], lengths.T, starts.T, strict=True):
                bags[np.repeat(at - (np.cumsum(sizes) - sizes), sizes) + np.arange(len(own))] = own
        for name, array, start in (("rows", records, part.start), ("bags", bags, part.bag_start)):
            descriptor = os.open(self._queue.output / f"{name}.bin", os.O_RDWR | os.O_CREAT, 0o666)
            with open(descriptor, "r+b") as file:
                file.seek(start * array.itemsize)
                file.write(array.view(np.uint8).data)

    def _ids(self, piece: SavedArrays, index: int, encoding: Encoding) -> NDArray[Any]:
        table, ids = self._recipe.features[index].table, piece[f"ids_{index}"]
        if table.ids == "buckets":  # row 0 is for a missing number
            edges = np.array(encoding.edges[table.name], np.float64)
            return np.where(np.isnan(ids), 0, edges.searchsorted(ids, "right") + 1)
        if table.ids != "vocabulary":
            return np.asarray(ids)
        lookup = SavedArrays(self._queue.scratch / f"index_{self._numbers[table]}")
        known, rows = lookup["keys"], lookup["rows"]
        keys = piece[f"keys_{index}"]
        places, row_of_word = known.searchsorted(keys), np.empty(len(keys), encoding.id_type)
        row_of_word[piece[f"order_{index}"]] = np.where(known[places] == keys, rows[places], 0)
        return np.asarray(row_of_word.take(ids))
