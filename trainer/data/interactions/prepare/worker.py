"""The process that prepares a log. Rows are sorted on disk by user, and then items by their keys.

files.py describes what it writes.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from shardwright.conf.data_schema import InteractionData
from shardwright.errors import ShardwrightError, counted
from shardwright.trainer.data.click.encode.parsing import SKIPPING_ADVICE
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.data.interactions import files
from shardwright.trainer.data.interactions.files import HELD_OUT, TRAINING, VALIDATION
from shardwright.trainer.data.interactions.prepare.entities import (
    FROM_OTHER_ROW,
    FROM_OWN_FILE,
    FROM_TRAINING_ROW,
    EntityWriter,
    latest_of_each,
)
from shardwright.trainer.data.interactions.prepare.reading import LogReader, feature_fields
from shardwright.trainer.data.interactions.prepare.runs import (
    SortedRuns,
    append,
    column,
    read_chunks,
)
from shardwright.trainer.data.interactions.prepare.splitting import (
    OrderedRows,
    Splitter,
    find_cutoff,
)
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve


class _Preparation:
    def __init__(self, request: dict[str, Any], paths: list[Path], queue: FileTaskQueue) -> None:
        config = TypeAdapter(InteractionData).validate_python(request["config"])
        self._config = config
        self._request = request
        remaining = iter(paths)
        self._paths = {key: list(islice(remaining, n)) for key, n in request["files"].items()}
        self._queue = queue
        self._folder = queue.output
        self._scratch = queue.scratch / "sorting"
        for folder in (self._folder, self._scratch):  # a killed worker may have left files
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        advice = "" if "input" in self._paths else SKIPPING_ADVICE
        self._reader = LogReader(
            config, RULES[request["rules"]], self._stage("reading"), advice=advice
        )
        self._rows = SortedRuns(self._scratch / "rows")

    def _stage(self, name: str) -> Callable[[float], None]:
        return partial(self._queue.report, name)

    def prepare_input(self) -> None:
        columns = self._reader.entity("user", "key", "id")
        if self._request["with_items"]:
            columns |= self._reader.entity("item", "item_key", "item_id")
        for rows in self._reader.read("input", self._paths["input"], columns):
            if not self._request["with_items"]:
                rows = _with_constants(rows, item_key=np.uint64(0))
            self._rows.add(_with_constants(rows, given=True))
        users = EntityWriter("user", {}, (), self._scratch)
        self._write_events(Splitter(), self._folder / "event_keys.bin", users, None)
        users.write(self._folder, self._stage("numbering users"))

    def prepare_log(self) -> None:
        config = self._config
        folder = self._folder
        users, items = (
            EntityWriter(side, feature_fields(config, side), config.numeric, self._scratch)
            for side in ("user", "item")
        )
        splitter = self._read_log()  # first, so that its positions start at 0
        self._read_own_file("user", users)
        self._read_own_file("item", items)
        event_keys = self._scratch / "event_keys"
        rows_by_part, users_by_part = self._write_events(splitter, event_keys, users, items)
        meta = files.Meta(
            format_version=files.FORMAT_VERSION,
            rules=self._request["rules"],
            ordered=self._request["ordered"],
            held_out_is_seen="data.eval_path" not in self._paths,
            users=users.write(folder, self._stage("numbering users")),
            items=items.write(folder, self._stage("numbering items")),
        )
        item_keys = files.mapped(folder / "item_keys.bin", "<u8")
        outside = 0
        for keys in read_chunks(event_keys, "<u8"):
            events = files.find_keys(item_keys, keys)
            outside += int(np.count_nonzero(events < 0))
            append(folder / "events.bin", events, "<i4")
        notes = files.Notes(
            _describe(meta, splitter, rows_by_part, users_by_part, outside),
            self._reader.warnings + users.warnings + items.warnings,
        )
        if config.eval_fraction != 0 and not rows_by_part[HELD_OUT]:
            notes.warnings.append(
                "no row is held out: no user goes on to an item that is new to them"
            )
        (folder / "meta.json").write_text(json.dumps(asdict(meta)))
        (folder / "notes.json").write_text(json.dumps(asdict(notes)))

    def _read_own_file(self, side: str, writer: EntityWriter) -> None:
        key = f"data.{side}_path"
        if key in self._paths:
            columns = self._reader.entity(side, "key", "id") | self._reader.features(side)
            for rows in self._reader.read(key, self._paths[key], columns):
                writer.add(_with_constants(rows, source=FROM_OWN_FILE, count=0))

    def _read_log(self) -> Splitter:
        """Read data.path and data.eval_path, and return the rule that splits their rows."""
        config = self._config
        reader = self._reader
        pair = reader.entity("user", "key", "id") | reader.entity("item", "item_key", "item_id")
        columns = pair | reader.time()
        for side in ("user", "item"):
            if f"data.{side}_path" not in self._paths:
                columns |= reader.features(side)
        times = self._scratch / "times"
        for rows in reader.read("data.path", self._paths["data.path"], columns):
            if config.eval_fraction:
                append(times, column(rows, "time"), "<i8")
            self._rows.add(_with_constants(rows, given=False))
        splitter = Splitter(
            validation_users=config.validation_users, ordered=self._request["ordered"]
        )
        if paths := self._paths.get("data.eval_path"):
            for rows in reader.read("data.eval_path", paths, pair):
                self._rows.add(_with_constants(rows, given=True))
        elif config.eval_fraction:
            count = self._rows.rows
            if count < 2:
                raise ShardwrightError("data.eval_fraction: data.path has only one row")
            held_out = min(max(1, round(count * config.eval_fraction)), count - 1)
            splitter.cutoff = find_cutoff(times, count - held_out)
        else:
            splitter.last_item = config.eval_fraction is None
        return splitter

    def _write_events(
        self, splitter: Splitter, event_keys: Path, users: EntityWriter, items: EntityWriter | None
    ) -> tuple[list[int], list[int]]:
        """Returns the rows of each part, and the users that have any there."""
        totals = np.zeros((2, len(files.PARTS)), np.int64)
        append(self._folder / "bounds.bin", [0], "<i8")
        for done, rows in self._rows.drain():
            split = splitter.split(rows)
            append(self._folder / "bounds.bin", totals[0].sum() + split.counts.cumsum(), "<i8")
            append(event_keys, column(split.rows, "item_key"), "<u8")
            sizes = split.counts.sum(1)
            first_rows = np.minimum.reduceat(column(split.rows, "position"), sizes.cumsum() - sizes)
            append(self._folder / "first_rows.bin", first_rows, "<i8")
            totals += [split.counts.sum(0), np.count_nonzero(split.counts, 0)]
            users.add(_users_of(split, users.fields))
            if items:
                items.add(_items_of(split, items.fields))
            self._queue.report("ordering each user's rows", done)
        return totals[0].tolist(), totals[1].tolist()


def _with_constants(rows: pa.Table, **values: Any) -> pa.Table:
    for name, value in values.items():
        rows = rows.append_column(name, pa.array(np.full(len(rows), value)))
    return rows


def _entity_rows(split: OrderedRows, key: str, id_field: str, fields: Iterable[str]) -> pa.Table:
    """What each row says of its user, or of its item."""
    rows = split.rows
    columns = {"key": rows[key], "id": rows[id_field]}
    columns["source"] = np.where(split.parts == TRAINING, FROM_TRAINING_ROW, FROM_OTHER_ROW)
    for name in ("time", "position", *fields):
        if name in rows.column_names:
            columns[name] = rows[name]
    return pa.table(columns)


def _users_of(split: OrderedRows, fields: list[str]) -> pa.Table:
    """A user that has only held-out rows has no features, which would enter the tables' sizes."""
    users = latest_of_each(_with_constants(_entity_rows(split, "key", "id", fields), count=1))
    is_known = pa.array(column(users, "source") == FROM_TRAINING_ROW)
    for index, name in enumerate(users.column_names):
        if name in fields:
            users = users.set_column(index, name, pc.if_else(is_known, users[name], None))
    return users


def _items_of(split: OrderedRows, fields: list[str]) -> pa.Table:
    """Held-out rows bring no item into the catalogue."""
    rows = _entity_rows(split, "item_key", "item_id", fields)
    rows = rows.append_column("count", pa.array((split.parts == TRAINING).astype(np.int64)))
    return latest_of_each(rows.filter(split.parts != HELD_OUT))


def _describe(
    meta: files.Meta, splitter: Splitter, rows: list[int], users: list[int], outside: int
) -> list[str]:
    """`rows` and `users` are by part, and `outside` counts held-out rows of unknown items."""
    notes = [
        f"The log has {counted(meta.users.count, 'user')} and {counted(meta.items.count, 'item')}: "
        f"{counted(rows[TRAINING], 'row')} for training, {rows[VALIDATION]:,} for validation, and "
        f"{rows[HELD_OUT]:,} held out, from {counted(users[HELD_OUT], 'user')}."
    ]
    remarks = {
        "Left out, since they repeat an earlier row": splitter.duplicates,
        "Held out but not scored, since their user has had that item": splitter.seen_again,
        "Held out with an item that is in no other row, and so counted as misses": outside,
    }
    return notes + [f"{remark}: {counted(n, 'row')}." for remark, n in remarks.items() if n]


def build(request: dict[str, Any], paths: list[Path], queue: FileTaskQueue) -> None:
    def prepare_all() -> None:
        preparation = _Preparation(request, paths, queue)
        if "input" in request["files"]:
            preparation.prepare_input()
        else:
            preparation.prepare_log()
        for file in queue.output.iterdir():
            queue.writes(file)

    queue.undigested = ("notes.json",)
    queue.once("all", prepare_all)


if __name__ == "__main__":
    serve(build)
