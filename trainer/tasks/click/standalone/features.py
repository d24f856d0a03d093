"""From rows to the inputs of an export's network, as training made them."""

import functools
import json
import math
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch

from shardwright.trainer.tasks.click.standalone.cells import (
    BadRowError,
    Row,
    converted,
    key_of,
    number,
    numbers,
    pair,
    scramble,
    several,
    split,
    text_of,
    vector,
)
from shardwright.trainer.tasks.click.standalone.network import Inputs

ROUNDED = r"[0-9]([.,][0-9]+)?[eE]\+[0-9][0-9]"  # as a spreadsheet leaves a long id
MAX_IDS_A_SAMPLE = 100_000
LARGEST = torch.finfo(torch.float32).max
TRANSFORMS: dict[str, Any] = {"log": torch.log1p, "sqrt": torch.sqrt, "none": torch.abs}


class Table:
    """How the ids in a table's columns become its rows, or in a dynamic table its keys."""

    def __init__(self, folder: Path, about: dict[str, Any], base: Self | None) -> None:
        """A delta's vocabulary has the ids that follow those of its `base`."""
        self._about = about
        self._height: int = about["rows"]
        self.kind = about["ids"]
        self._rows: dict[object, int] = base._rows if base else {}
        self._added: dict[object, int] = {}  # by deltas, so that none copies the whole vocabulary
        self._padded_widths: list[int] = base._padded_widths if base else []  # of ids such as 007
        if "vocabulary" in about:
            words = json.loads((folder / about["vocabulary"]).read_text())
            widths = {len(word) for word in words if word and word[0] == "0" and word.isdigit()}
            self._padded_widths = sorted(widths.union(self._padded_widths))
            rows = {word: row for row, word in enumerate(words, self._height - len(words))}
            if base:
                self._added = base._added | rows
            else:
                self._rows = rows

    def bucket(self, value: float) -> int:
        return 0 if math.isnan(value) else bisect(self._about["edges"], value) + 1

    def row(self, word: str, value: Any) -> int:
        """`word` is the id of `value`. A number that is no known id may have lost its zeros."""
        row = self._row(word)
        if not row and not isinstance(value, str) and word.isdigit():
            padded = (self._row(word.zfill(width)) for width in self._padded_widths)
            return next(filter(None, padded), 0)
        return row

    def _row(self, word: str) -> int:
        match self.kind:
            case "hash":
                return scramble(key_of(word)) % self._height
            case "identity":
                if not re.fullmatch("0|[1-9][0-9]*", word) or int(word) >= self._height:
                    raise ValueError(f"not a row from 0 to {self._height - 1:,}")
                return int(word)
            case "dynamic":
                return (key_of(word) + 2**63) % 2**64 - 2**63
        return self._rows.get(word) or self._added.get(word, 0)


class Features:
    """`about` is the content of model.json."""

    def __init__(self, folder: Path, about: dict[str, Any], base: Self | None = None) -> None:
        self._about = about
        self._tables: dict[str, Table] = {
            table["name"]: Table(folder, table, base._tables[table["name"]] if base else None)
            for table in about["tables"]
        }
        rewrites = [(re.compile(old), new) for old, new in about["rules"]["rewrites"]]
        self._rewritten = functools.lru_cache(2**16)(functools.partial(rewritten, rewrites))

    def inputs(self, rows: Sequence[Row]) -> Inputs:
        inputs = Inputs(self._numeric(rows), [], [], [])
        for feature in self._about["features"]:
            if feature["weighted"]:
                bags, weights = self._weighted_bags(feature, rows)
                inputs.id_weights.append(torch.tensor(weights, dtype=torch.float32))
            else:
                bags = converted(rows, feature["column"], functools.partial(self._bag, feature))
            inputs.ids.append(torch.tensor([row for bag in bags for row in bag], dtype=torch.int64))
            inputs.offsets.append(torch.tensor([0, *accumulate(map(len, bags))][:-1]))
        return inputs

    def _id_of(self, value: Any) -> str:
        return str(value) if type(value) is int else self._rewritten(text_of(value))

    def _bag(self, feature: dict[str, Any], cell: Any) -> list[int]:
        """The table's rows for the ids in a cell."""
        table = self._tables[feature["table"]]
        if table.kind == "buckets":
            return [table.bucket(number(cell))]
        if feature["separator"]:
            items = self._items(feature, cell)
            return [table.row(word, item) for item in items if (word := self._id_of(item))]
        return [table.row(self._id_of(cell)[-(feature["last_characters"] or 0) :], cell)]

    def _items(self, feature: dict[str, Any], cell: Any) -> list[Any]:
        items = several(cell)
        if items is None:
            text = text_of(cell).strip()
            printed_lists = self._about["rules"]["printed_lists"]
            items = split(text, feature["separator"], printed_lists) if text else []
        if len(items) > MAX_IDS_A_SAMPLE:
            raise ValueError(f"over the limit of {MAX_IDS_A_SAMPLE:,} ids a sample")
        return items

    def _weighted_bags(
        self, feature: dict[str, Any], rows: Sequence[Row]
    ) -> tuple[list[list[int]], list[float]]:
        """The table's rows for the ids in each cell, and the weights of all, end to end."""
        table = self._tables[feature["table"]]
        source = feature["weight_column"]
        read_list = functools.partial(numbers, separator=feature["separator"])
        given = iter(converted(rows, source, read_list) if source else [])
        all_weights = []

        def bag(cell: Any) -> list[int]:
            items = self._items(feature, cell)
            pairs: Iterator[tuple[Any, float]] = map(pair, items)
            if source:
                weights = next(given)
                if len(weights) != len(items):
                    raise ValueError(f"with another count of weights in '{source}'")
                pairs = zip(items, weights, strict=True)
            found = []
            for item, weight in pairs:
                if word := self._id_of(item):
                    if not abs(weight) <= LARGEST:
                        raise ValueError("with a weight that is no number")
                    found.append(table.row(word, item))
                    all_weights.append(weight)
            return found

        return converted(rows, feature["column"], bag), all_weights

    def _numeric(self, rows: Sequence[Row]) -> torch.Tensor:
        about = self._about["numeric"]
        columns = [torch.empty(len(rows), 0, dtype=torch.float64)]
        for name, transform in about["columns"].items():
            form = about["vectors"].get(name)
            cells = converted(rows, name, functools.partial(vector, **form) if form else number)
            values = torch.tensor(cells, dtype=torch.float64).view(
                len(rows), form["width"] if form else 1
            )
            columns.append(TRANSFORMS[transform](values.abs()).copysign(values))
            if too_large := columns[-1].float().isinf().any(1).nonzero().flatten().tolist():
                raise BadRowError(too_large[0], f"'{name}' is too large")
        raw = torch.cat(columns, 1)
        scaled = (raw.float() - torch.tensor(about["mean"])) / torch.tensor(about["deviation"])
        flags = raw.isnan()[:, about["flagged"]].float()
        return torch.cat([scaled.clamp(-about["clip"], about["clip"]).nan_to_num(0), flags], 1)


def rewritten(rewrites: list[tuple[re.Pattern[str], str]], text: str) -> str:
    """The id that all spellings of a value have, as 7 for 7.0."""
    text = text.strip()
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    if re.fullmatch(ROUNDED, text):
        raise ValueError("an id that has lost digits")
    return text
