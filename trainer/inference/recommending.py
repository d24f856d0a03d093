"""Writes each user's best items from a checkpoint, on any number of ranks."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TextIO

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, counted
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference.restoring import restore_trainer
from shardwright.trainer.inference.source import destination
from shardwright.trainer.tasks.protocol import Recommendations, Recommending

_COLUMNS = ("user", "item", "rank", "score")
_OTHER_FORMATS = (".parquet", ".feather", ".arrow", ".json", ".tsv", ".xlsx", ".gz", ".zst")
# Text that a spreadsheet would run as a formula. A negative number is none.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)[=+\-@\t\r]")

_Row = tuple[str, str, int, float | None]


def recommend(config: Config, comm: Communicator) -> int:
    if (config.to or "").lower().endswith(_OTHER_FORMATS):
        raise ShardwrightError(f"to={config.to}: recommend writes CSV, or to=NAME.jsonl JSON Lines")
    with comm.raising_on_all_ranks():
        output = destination(config, "recommendations.csv") if comm.rank == 0 else None
    trainer = restore_trainer(config, comm, "recommend")
    task = trainer.task
    assert isinstance(task, Recommending)
    with trainer.scoring() as batches:
        rows = _rows(task.recommend(trainer.model, batches, config.k))
        if output is None:
            for _ in rows:  # take part in the ranking; rank 0 alone writes
                pass
            return 0
        with output.file() as file:
            write = _write_json_lines if str(output.path).endswith(".jsonl") else _write_csv
            write(rows, file)
    output.say(f"The best items for {counted(trainer.eval_rows, 'user')} are in {output.path}")
    return 0


def _rows(parts: Iterable[Recommendations]) -> Iterator[_Row]:
    for part in parts:
        ranked = zip(part.items, part.scores, strict=True)
        for user, count in zip(part.users, part.counts, strict=True):
            for rank, (item, score) in enumerate(islice(ranked, count), 1):
                yield user, item, rank, None if math.isnan(score) else float(f"{score:.9g}")


def _write_json_lines(rows: Iterable[_Row], file: TextIO) -> None:
    for row in rows:
        file.write(json.dumps(dict(zip(_COLUMNS, row, strict=True)), ensure_ascii=False) + "\n")


def _write_csv(rows: Iterable[_Row], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_COLUMNS)
    escaped = 0
    for user, item, rank, score in rows:
        cells = [f"'{text}" if _FORMULA.match(text) else text for text in (user, item)]
        if cells != [user, item]:
            escaped += 1
        writer.writerow([*cells, rank, score])
    if escaped:
        print(
            f"warning: in {counted(escaped, 'row')}, an apostrophe keeps a spreadsheet from "
            "running an id as a formula. to=NAME.jsonl writes ids as they are.",
            file=sys.stderr,
        )
