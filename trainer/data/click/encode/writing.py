"""The last two stages of preparation: from pieces to tables, and then by records.py to rows."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.trainer.data.click import hiding
from shardwright.trainer.data.click.encode import fitting, ordering, unknown, vocabulary
from shardwright.trainer.data.click.encode.comparing import check_same_meanings, describe_growth
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.encode.records import RecordWriter
from shardwright.trainer.data.click.encode.statistics import row_statistics
from shardwright.trainer.data.click.prepared import (
    FORMAT_VERSION,
    HELD_BLOCKS,
    Encoding,
    read_encoding,
)
from shardwright.trainer.data.click.recipe import IdTable, Recipe
from shardwright.trainer.data.click.rows import ClickShape, IdFeature, Label
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.prepare.arrays import SavedArrays, save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue
from shardwright.trainer.data.sampler import BLOCK_ROWS

_ROOM_TO_GROW = 1.25  # of a dynamic table without a given capacity, over the keys that were seen


class Written(NamedTuple):
    encoding: Encoding
    label_means: dict[str, float]  # by label, of those that the rows have
    distinct: dict[str, int]  # ids, by table
    growth: list[str]  # a line for each table of a run that continues another
    unknown: unknown.Shares


class Writer:
    """Learns vocabularies, buckets and scaling from the pieces, and then writes the records.

    With `reuse`, all three are an earlier run's, though its tables may be growing.
    """

    def __init__(
        self,
        recipe: Recipe,
        spans: Sequence[PieceSpan],
        queue: FileTaskQueue,
        reuse: Reuse | None,
    ) -> None:
        self._recipe = recipe
        self._spans = spans
        self._queue = queue
        self._reuse = reuse
        self._assets = reuse.assets if reuse else None
        self._growing = reuse is not None and reuse.growing
        self._held_keys = reuse.held_keys if reuse else {}
        self._earlier = read_encoding(reuse.assets) if reuse else None
        features = self._earlier.shape.features if self._earlier else ()
        self._reused_rows = {feature.table_name: feature.rows for feature in features}
        # The new data's `Encoding.earlier_rows`. Unless the tables grow it passes on unchanged, so
        # that a run's data is marked alike when it is prepared again from its checkpoint.
        self._earlier_rows = self._earlier.earlier_rows if self._earlier else {}
        if self._growing:
            self._earlier_rows = self._reused_rows
        self._table_numbers = {table: number for number, table in enumerate(recipe.tables)}
        if self._earlier:
            check_same_meanings(self._earlier, recipe)

    def write(self) -> Written:
        queue = self._queue
        table_tasks = {f"table_{number}": table for table, number in self._table_numbers.items()}
        fits = {task: partial(self._fit_table, table) for task, table in table_tasks.items()}
        statistics = partial(row_statistics, self._spans, self._recipe, self._earlier)
        queue.share("counting ids", {"rows": statistics, **fits})
        tables = {table.name: queue.result(task) for task, table in table_tasks.items()}
        queue.once("encoding", partial(self._write_encoding, queue.result("rows"), tables))
        queue.once("seen", self._write_seen)
        encoding = read_encoding(queue.output)
        records = RecordWriter(
            self._recipe,
            encoding,
            queue,
            reuses_vocabularies=bool(self._assets) and not self._growing,
        )
        writes = {f"{span.task}_written": partial(records.write, span) for span in self._spans}
        queue.share("writing", writes)
        if self._recipe.time:
            queue.once("merging", partial(ordering.merge, self._spans, encoding, queue))
        growth = []
        if self._reuse and self._growing:
            rows = {name: metadata["rows"] for name, metadata in tables.items()}
            growth = describe_growth(self._recipe, rows, self._reuse, queue.output)
        counts = list(map(queue.result, writes))
        return Written(
            encoding,
            label_means=queue.result("rows")["found"],
            distinct={name: metadata["distinct"] for name, metadata in tables.items()},
            growth=growth,
            unknown=unknown.Shares(
                training=unknown.shares([piece["training"] for piece in counts]),
                evaluation=unknown.shares([piece["evaluation"] for piece in counts]),
            ),
        )

    def _readers(self, table: IdTable) -> dict[int, bool]:
        """Whether each feature that reads the table is multi-valued, by its index."""
        return {
            index: bool(feature.separator)
            for index, feature in enumerate(self._recipe.features)
            if feature.table == table
        }

    def _write_seen(self) -> None:
        """Sample the training keys of the tables that have ids and no vocabulary."""
        earlier = unknown.read_seen(self._assets) if self._assets else {}
        spans = [span for span in self._spans if span.train_rows]
        seen = {
            table.name: unknown.training_keys(
                spans, self._readers(table), earlier.get(table.name, unknown.NOTHING_SEEN)
            )
            for table in self._recipe.tables
            if table.ids not in ("vocabulary", "buckets")
            and (table.name in earlier or not self._assets)
        }
        if seen:
            unknown.write_seen(self._queue.writes(self._queue.output / unknown.SEEN_FILE), seen)

    def _fit_table(self, table: IdTable) -> dict[str, Any]:
        """The table's numbers of rows and of distinct ids, and its edges if it has buckets."""
        readers = self._readers(table)
        if table.ids == "buckets":
            edges: Any = self._earlier.edges.get(table.name) if self._earlier else table.buckets
            if isinstance(edges, int):
                edges = fitting.bucket_edges(self._spans, next(iter(readers)), edges)
            return {"rows": len(edges) + 2, "distinct": len(edges) + 1, "edges": sorted(edges)}
        distinct = fitting.distinct(self._spans, list(readers))
        return {"rows": self._rows_of(table, readers, distinct), "distinct": distinct}

    def _rows_of(self, table: IdTable, readers: dict[int, bool], distinct: int) -> int:
        """An earlier run's tables keep their rows unless they are growing, or are dynamic."""
        earlier = self._reused_rows.get(table.name, 0)
        if table.ids == "vocabulary":
            return self._write_vocabulary(table, readers) + 1
        if table.ids == "dynamic" and table.max_rows:
            return table.max_rows
        if earlier and not self._growing:
            return earlier
        if table.max_rows:
            return max(earlier, table.max_rows)
        if table.ids == "identity":
            pieces = (SavedArrays(span.path) for span in self._spans)
            ids = (piece[f"ids_{index}"] for piece in pieces for index in readers)
            return max(earlier, 1 + max(int(each.max(initial=0)) for each in ids))
        keys = self._held_keys.get(table.name, earlier) + distinct
        return max(earlier, int(keys * _ROOM_TO_GROW) + 64)

    def _vocabulary_of(self, table: IdTable, readers: dict[int, bool]) -> pa.Array:
        """The id of each row from 1 on. It writes them, and the tally of rare ones."""
        number = self._table_numbers[table]
        queue = self._queue
        file = queue.writes(queue.output / vocabulary.vocabulary_file(number))
        ids = pa.array([], pa.large_string())
        rare = vocabulary.NO_RARE_IDS
        if self._assets:
            if not (self._assets / file.name).exists():
                raise ShardwrightError(
                    f"data.ids: the earlier run has no vocabulary for '{table.name}'"
                )
            ids = vocabulary.read_vocabulary(self._assets, number)
            rare = vocabulary.read_rare_ids(self._assets, number)
        if self._assets and not self._growing:
            shutil.copyfile(self._assets / file.name, file)
        else:
            known = np.sort(vocabulary.scrambled_keys(ids, self._recipe.rules))
            new, rare = vocabulary.new_ids(self._spans, readers, table, known, rare)
            ids = pa.concat_arrays([ids.cast(new.type), new]) if len(ids) else new
            vocabulary.write_vocabulary(file, ids)
        if len(rare.keys):
            vocabulary.write_rare_ids(
                queue.writes(queue.output / vocabulary.tally_file(number)), rare
            )
        return ids

    def _write_vocabulary(self, table: IdTable, readers: dict[int, bool]) -> int:
        """Write the vocabulary, and a scratch index from keys to rows. Returns how many ids."""
        number = self._table_numbers[table]
        queue = self._queue
        ids = self._vocabulary_of(table, readers)
        keys = vocabulary.scrambled_keys(ids, self._recipe.rules)
        keys = np.append(keys, np.uint64(2**64 - 1))  # which ends every search
        order = np.argsort(keys)
        index = {"keys": keys[order], "rows": (order + 1) % len(keys)}
        if self._recipe.rules.hides_ids:
            training = [span for span in self._spans if span.train_rows]
            counts = fitting.row_counts(training, readers, index)
            counts[1 : self._earlier_rows.get(table.name, 0)] = hiding.RAREST_MARK
            index["counts"] = counts.clip(max=hiding.RAREST_MARK).astype(np.int16)
        save_arrays(index, queue.writes(queue.scratch / f"index_{number}"))
        return len(ids)

    def _id_features(
        self, ids_per_sample: list[float], tables: dict[str, Any]
    ) -> tuple[IdFeature, ...]:
        features = []
        for column, mean_length in zip(self._recipe.features, ids_per_sample, strict=True):
            table = column.table
            dynamic = None
            if table.ids == "dynamic":
                dynamic = Dynamic(table.min_count, table.eviction, table.expire_after)
            features.append(
                IdFeature(
                    name=column.name,
                    rows=tables[table.name]["rows"],
                    ids_per_sample=mean_length,
                    table=table.name if table.name != column.name else None,
                    dynamic=dynamic,
                    weighted=column.weighted,
                )
            )
        return tuple(features)

    def _write_encoding(self, statistics: dict[str, Any], tables: dict[str, Any]) -> None:
        """Write meta.json, from the results of `row_statistics` and of each `_fit_table`."""
        recipe = self._recipe
        scaling = statistics["scaling"]
        ids_per_sample = statistics["ids_per_sample"]
        rows = sum(span.rows for span in self._spans)
        train_rows = sum(span.train_rows for span in self._spans)
        shape = ClickShape(
            features=self._id_features(ids_per_sample, tables),
            numeric=len(recipe.number_columns) + len(scaling["flagged"]),
            train_rows=train_rows,
            eval_rows=rows - train_rows,
            labels=tuple(Label(**label) for label in statistics["labels"]),
            grouped=bool(recipe.group),
            resident_bytes=0,  # set below, once the size of a record is known
        )
        edges = {
            name: metadata["edges"] for name, metadata in tables.items() if "edges" in metadata
        }
        encoding = Encoding(
            FORMAT_VERSION,
            shape,
            roles=recipe.roles,
            edges=edges,
            meanings=recipe.meanings,
            rules=recipe.rules.version,
            earlier_rows={
                table.name: self._earlier_rows[table.name]
                for table in recipe.tables
                if table.ids == "vocabulary" and table.name in self._earlier_rows
            },
            **scaling,
        )
        bag_ids_per_row = sum(
            mean_length
            for feature, mean_length in zip(recipe.features, ids_per_sample, strict=True)
            if feature.separator
        )
        row_bytes = encoding.record.itemsize + bag_ids_per_row * encoding.bag_item.itemsize
        shape = replace(shape, resident_bytes=int(min(rows, HELD_BLOCKS * BLOCK_ROWS) * row_bytes))
        meta = self._queue.writes(self._queue.output / "meta.json")
        meta.write_text(replace(encoding, shape=shape).to_json())
