"""Scoring a CSV file from the command line."""

import csv
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from shardwright.trainer.tasks.click.standalone.cells import BadRowError, Row, plain
from shardwright.trainer.tasks.click.standalone.model import Model


def read_rows(file: TextIO, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
    """Each row that is not blank, with the number of its line."""
    csv.field_size_limit(2**22)
    reader = csv.reader(file, strict=True)
    records = (fields for fields in reader if any(map(str.strip, fields)))
    header = next(records, [])
    positions = {}
    for column in columns:
        alike = [place for place, title in enumerate(header) if plain(title) == plain(column)]
        matches = [place for place in alike if header[place] == column] or alike
        if len(matches) != 1:
            raise ValueError(f"the first line has {len(matches) or 'no'} columns named '{column}'")
        positions[column] = matches[0]
    for fields in records:
        if len(fields) != len(header):
            raise ValueError(
                f"line {reader.line_num}: {len(fields)} fields where {len(header)} are expected"
            )
        yield reader.line_num, {column: fields[place] for column, place in positions.items()}


def print_scores(model: Model, file: TextIO) -> None:
    rows = read_rows(file, model.columns)
    batch = list(islice(rows, 4096))
    if not batch:
        raise ValueError("it holds no rows")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(model.score_columns)
    while batch:
        try:
            scores = model([row for _, row in batch])
        except BadRowError as error:
            raise ValueError(f"line {batch[error.index][0]}: {error.problem}") from None
        for score in scores:
            writer.writerow(f"{s:.9g}" for s in (score if isinstance(score, list) else [score]))
        batch = list(islice(rows, 4096))


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python predict.py rows.csv [DELTA ...] > scores.csv")
    try:
        model = Model(Path(__file__).parent, *sys.argv[2:])
    except ValueError as error:
        sys.exit(f"error: {error}")
    try:
        with open(sys.argv[1], encoding="utf-8-sig") as file:
            print_scores(model, file)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"error: cannot score {sys.argv[1]} as UTF-8 CSV: {error}")
    for line in model.unknown_ids():
        print(line, file=sys.stderr)


if __name__ == "__main__":
    try:
        with sys.stdout:  # a full disk may show only when it is closed
            main()
    except OSError as error:
        sys.exit(f"error: {error}")
