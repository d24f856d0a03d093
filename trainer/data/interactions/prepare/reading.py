"""Reads the columns of a log, or of a file of features, a block at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.conf.data_schema import InteractionData
from shardwright.errors import ShardwrightError, counted
from shardwright.splitmix import splitmix
from shardwright.trainer.data.click.encode import times, values
from shardwright.trainer.data.click.encode.canonical import EMPTY, computable
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.encode.lists import has_nested_items, is_list
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.detect import open_source
from shardwright.trainer.data.formats.folders import partition_of
from shardwright.trainer.data.formats.source import ColumnBatch, find_columns, reading


class Column(NamedTuple):
    """How a column of the files becomes fields of a table."""

    key: str  # of the config, that names it
    convert: Callable[[pa.Array, bool], dict[str, Any]]  # told whether numbers have decimal commas
    takes_lists: bool = False


def feature_fields(config: InteractionData, side: str) -> dict[str, str]:
    """The field that holds each feature of the users or the items, by its column."""
    names = config.user_features if side == "user" else config.item_features
    return {name: f"{side}_{index}" for index, name in enumerate(names)}


class LogReader:
    """Notes the rows that it skips, and gives each row that it keeps a `position`.

    `advice` follows the error for a bad row.
    """

    def __init__(
        self,
        config: InteractionData,
        rules: Rules,
        report: Callable[[float], None],
        *,
        advice: str = "",
    ) -> None:
        self._config = config
        self._rules = rules
        self._report = report
        self._advice = advice
        self._position = 0
        self._time_kinds: set[str] = set()
        self._skipped = 0
        self._first_skipped = ""

    @property
    def warnings(self) -> list[str]:
        if not self._skipped:
            return []
        return [f"skipped {counted(self._skipped, 'bad row')}. The first: {self._first_skipped}"]

    def entity(self, side: str, key_field: str, id_field: str) -> dict[str, Column]:
        """The column of the users or the items, as their keys and their ids."""

        def convert(cells: pa.Array, _: bool) -> dict[str, Any]:
            ids = values.as_ids(cells, self._rules)
            ids.refuse(pc.equal(ids.dictionary, EMPTY), f"and each row needs its {side}")
            return {key_field: _keys(ids), id_field: ids.dictionary.take(ids.codes)}

        return {getattr(self._config, side): Column(f"data.{side}", convert)}

    def time(self) -> dict[str, Column]:
        def convert(cells: pa.Array, decimal_comma: bool) -> dict[str, Any]:
            keys, kind = times.as_times(cells, decimal_comma=decimal_comma)
            self._time_kinds.add(kind)
            if len(self._time_kinds) > 1:
                raise ShardwrightError(f"data.time: '{self._config.time}' mixes dates and numbers")
            return {"time": keys}

        return {self._config.time: Column("data.time", convert)} if self._config.time else {}

    def features(self, side: str) -> dict[str, Column]:
        return {
            name: self._feature(f"data.{side}_features", field, name in self._config.numeric)
            for name, field in feature_fields(self._config, side).items()
        }

    def _feature(self, key: str, field: str, is_numeric: bool) -> Column:
        def numbers(cells: pa.Array, decimal_comma: bool) -> dict[str, Any]:
            return {field: values.as_numbers(cells, decimal_comma=decimal_comma)}

        def lists_of_keys(cells: pa.Array, _: bool) -> dict[str, Any]:
            ids = values.as_ids(cells, self._rules, self._config.value_separator)
            assert ids.lengths is not None
            edges = np.concatenate([[0], ids.lengths.cumsum()])
            return {field: pa.LargeListArray.from_arrays(edges, _keys(ids))}

        return Column(key, numbers) if is_numeric else Column(key, lists_of_keys, takes_lists=True)

    def read(
        self, key: str, paths: Sequence[Path], columns: Mapping[str, Column]
    ) -> Iterator[pa.Table]:
        """The blocks of the files that the config's `key` names. `time` is 0 unless it is read."""
        config = self._config
        if key in ("data.user_path", "data.item_path"):  # these settings describe the log
            config = replace(config, columns=(), separator=None)
        first_position = self._position
        for number, path in enumerate(paths):
            source = open_source(path, config, list(columns), partition_of(path), vectors=False)
            if not source.header:
                continue
            positions = find_columns(path, source, {name: c.key for name, c in columns.items()})
            with reading(path):
                for block in source.blocks(positions):
                    if table := self._convert(path, block.parse(), columns):
                        yield table
                    self._report((number + block.progress) / len(paths))
        if self._position == first_position:
            raise ShardwrightError(f"{key}: {paths[-1]} holds no rows")

    def _convert(
        self, path: Path, batch: ColumnBatch, columns: Mapping[str, Column]
    ) -> pa.Table | None:
        if batch.malformed:
            self._skip(batch.malformed, f"{path}, {batch.first_malformed}")
        cells = {
            name: computable(array, self._rules)
            for name, array in zip(columns, batch.columns, strict=True)
        }
        for name, array in cells.items():
            if has_nested_items(array) or (is_list(array) and not columns[name].takes_lists):
                raise ShardwrightError(
                    f"{columns[name].key}: in {path}, '{name}' is of type {array.type}, where "
                    "single values are needed"
                )
        kept = np.arange(len(batch.columns[0]))
        while len(kept):  # each failure drops the bad rows of one column, and starts again
            fields: dict[str, Any] = {"time": np.zeros(len(kept), np.int64)}
            try:
                for name, array in cells.items():
                    fields |= columns[name].convert(array.take(kept), batch.decimal_comma)
            except values.BadValueError as error:
                row = int(kept[error.rows].min())
                fault = f"{path}, {batch.locate(row)}: {error.describe(name, array[row])}"
                self._skip(len(error.rows), fault)
                kept = np.delete(kept, error.rows)
            else:
                fields["position"] = self._position + np.arange(len(kept))
                self._position += len(kept)
                return pa.table(fields)
        return None

    def _skip(self, rows: int, fault: str) -> None:
        if not self._config.skip_malformed:
            raise ShardwrightError(fault + self._advice)
        self._skipped += rows
        self._first_skipped = self._first_skipped or fault


def _keys(ids: values.Ids) -> Any:
    return splitmix(keys_of(ids.dictionary)[0])[ids.codes]
