"""Scores rows with the exported model in this folder. It needs torch and safetensors alone.

    python predict.py rows.csv > scores.csv

The input is a UTF-8 CSV file with a header. In your own program, call `Model(folder)(rows)`, which
raises a `ValueError` for a row that `shardwright predict` would refuse.
"""

import ast
import csv
import functools
import json
import math
import re
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TextIO

import torch
from safetensors.torch import load_file

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
ROUNDED = r"[0-9]([.,][0-9]+)?[eE]\+[0-9][0-9]"  # as a spreadsheet leaves a long id
PRINTED_LIST = r"""(?s)\[.*\]|\{.*\}|\(['"0-9-].*,.*\)|\(\)"""
ITEM = r"""(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*"""
MAX_IDS_A_SAMPLE = 100_000
LARGEST = torch.finfo(torch.float32).max
TRANSFORMS: dict[str, Any] = {"log": torch.log1p, "sqrt": torch.sqrt, "none": torch.abs}

Row = Mapping[str, str]


class BadRowError(ValueError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"row {index + 1}: {problem}")
        self.index = index
        self.problem = problem


def scramble(bits: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits % 2**64 ^ bits % 2**64 >> shift) * factor % 2**64
    return bits ^ bits >> 31


def key_of(word: str) -> int:
    """A whole number of 64 bits is its own key, and other text is hashed."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,19}", word) and -(2**63) <= int(word) < 2**64:
        return int(word) % 2**64
    text = word.encode()
    groups = (int.from_bytes(text[at : at + 8], "little") for at in range(0, len(text) or 1, 8))
    parts = (scramble(group + place * 0x9E3779B97F4A7C15) for place, group in enumerate(groups, 1))
    return scramble(sum(parts) + len(text))


@functools.cache
def plain(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def cell_of(row: Row, column: str) -> str:
    """Case and spaces count only between columns that they tell apart."""
    if column in row:
        return row[column]
    for name, cell in row.items():
        if plain(name) == plain(column):
            return cell
    raise ValueError(f"there is no column '{column}'")


def number(cell: str) -> float:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in MISSING:
        return math.nan
    if text in ("true", "false"):
        return float(text == "true")
    if not re.fullmatch(NUMBER, text):
        raise ValueError("not a number (write it without units or thousands separators)")
    if math.isinf(float(text)):
        raise ValueError("too large")
    return float(text)


def split(cell: str, separator: str, printed_lists: bool) -> list[str]:
    """The items of a|b, or of a list as JSON, Python, NumPy or a database prints it."""
    cell = cell.strip()
    is_printed = printed_lists and re.fullmatch(PRINTED_LIST, cell)
    if not is_printed or re.search(rf"[\]}})]{re.escape(separator)}[\[{{(]", cell):
        return cell.split(separator)
    inside = cell[1:-1]
    if re.fullmatch(r"[-0-9.\s]*", inside):
        return inside.split()
    items = []
    for item in re.findall(ITEM, inside):
        if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"":
            items.append(unquoted(item))
        elif item.strip() not in ("null", "NULL", "None"):
            items += item.split(separator)
    return items


def numbers(cell: str, separator: str) -> list[float]:
    """The numbers of 1|2, or of a printed list. A cell that is missing has none."""
    cell = cell.strip()
    if cell.startswith(("[", "{", "(")):
        return list(map(number, cell.strip("[]{}()").replace(",", " ").split()))
    return [] if cell.lower() in MISSING else list(map(number, cell.split(separator)))


def vector(cell: str, width: int, separator: str) -> list[float]:
    values = numbers(cell, separator) or [math.nan] * width
    if len(values) != width:
        raise ValueError(f"not a vector of {width:,} numbers")
    return values


def pair(item: str) -> tuple[str, float]:
    """The id and the weight on either side of the last colon. Without one, the weight is 1."""
    word, colon, weight = item.strip().rpartition(":")
    if colon and not word:
        raise ValueError("not id:weight pairs")
    return (word, number(weight)) if colon else (item, 1.0)


def unquoted(item: str) -> str:
    if "\\" in item:
        for parse in (json.loads, ast.literal_eval):
            try:
                return str(parse(item))
            except (ValueError, SyntaxError):
                continue
    return item[1:-1]


def read_description(folder: Path) -> dict[str, Any]:
    """The content of model.json, once the files that it lists have been found whole."""
    path = folder / "model.json"
    advice = "is missing or cut short: copy the export again, or export the run anew"
    try:
        about: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise OSError(f"{path} {advice}") from None
    for name, size in about["file_bytes"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            raise OSError(f"{folder / name} {advice}")
    return about


def load_table(path: Path) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A table as the program takes it: its [rows, dim], and if it is dynamic their sorted keys."""
    tensors = load_file(path)
    weight = tensors["weight"]
    if "keys" not in tensors:
        return weight, None
    keys, order = tensors["keys"].sort()
    zeros = torch.zeros(1, weight.shape[1])  # for a key without a row
    return torch.cat([weight[order], zeros]), torch.cat([keys, torch.tensor([2**63 - 1])])


class Table:
    """How the ids in a table's columns become its rows, or in a dynamic table its keys."""

    def __init__(self, folder: Path, about: dict[str, Any]) -> None:
        self._about = about
        self._height: int = about["rows"]
        self._rows: dict[object, int] = {}
        self._keys: set[int] | None = None
        self.kind = about["ids"]
        if "vocabulary" in about:
            words = json.loads((folder / about["vocabulary"]).read_text())
            self._rows = {word: row for row, word in enumerate(words)}
        elif self.kind == "dynamic" and about["weights"]:
            self._keys = set(load_file(folder / about["weights"])["keys"].tolist())

    def unknown(self, rows: list[int]) -> int:
        """How many of these results of `row` the model has not learnt."""
        if self.kind == "dynamic":
            return 0 if self._keys is None else sum(key not in self._keys for key in rows)
        return rows.count(0)

    def row(self, word: str) -> int:
        match self.kind:
            case "buckets":
                value = number(word)
                return 0 if math.isnan(value) else bisect(self._about["edges"], value) + 1
            case "hash":
                return scramble(key_of(word)) % self._height
            case "identity":
                if not re.fullmatch("0|[1-9][0-9]*", word) or int(word) >= self._height:
                    raise ValueError(f"not a row from 0 to {self._height - 1:,}")
                return int(word)
            case "dynamic":
                return (key_of(word) + 2**63) % 2**64 - 2**63
        return self._rows.get(word, 0)


class Model:
    def __init__(self, folder: Path) -> None:
        self._about = read_description(folder)
        self._program = torch.export.load(folder / "model.pt2").module()
        self._tables = {about["name"]: Table(folder, about) for about in self._about["tables"]}
        loaded = [load_table(folder / name) for name in self._about["program_tables"].values()]
        self._weights = [weight for weight, _ in loaded]
        self._keys = [keys for _, keys in loaded if keys is not None]
        self._rewrites = [(re.compile(old), new) for old, new in self._about["rules"]["rewrites"]]
        self._id_of = functools.lru_cache(2**16)(self._rewritten)
        self._unknown: Counter[str] = Counter()
        self._looked_up: Counter[str] = Counter()

    @property
    def columns(self) -> list[str]:
        columns = list(self._about["numeric"]["columns"])
        for feature in self._about["features"]:
            columns += filter(None, [feature["column"], feature["weight_column"]])
        return list(dict.fromkeys(columns))

    @property
    def score_columns(self) -> list[str]:
        labels = self._about["labels"]
        return ["score"] if len(labels) == 1 else [f"score_{label['name']}" for label in labels]

    def __call__(self, rows: Sequence[Row]) -> list[Any]:
        """A score for each row, which maps column names to text. With several labels, a list.

        A score is the probability of a 1, or for a label that is a number its predicted value.
        """
        ids, offsets = [], []
        id_weights: list[torch.Tensor] = []  # for each weighted feature
        for feature in self._about["features"]:
            table = self._tables[feature["table"]]
            if feature["weighted"]:
                bags, weights = self._weighted_bags(feature, rows)
                id_weights.append(torch.tensor(weights, dtype=torch.float32))
            else:
                bags = converted(rows, feature["column"], functools.partial(self._bag, feature))
            flat = [row for bag in bags for row in bag]
            ids.append(torch.tensor(flat, dtype=torch.int64))
            offsets.append(torch.tensor([0, *accumulate(map(len, bags))][:-1]))
            if table.kind in ("vocabulary", "dynamic"):
                self._unknown[feature["column"]] += table.unknown(flat)
                self._looked_up[feature["column"]] += len(flat)
        with torch.no_grad():
            numeric = self._numeric(rows)
            scores = self._program(numeric, ids, offsets, id_weights, self._weights, self._keys)
        return list(scores.squeeze(1).tolist())

    def unknown_ids(self) -> list[str]:
        """Lines about the share of unknown ids so far, by column."""
        shares = {name: self._unknown[name] / ids for name, ids in self._looked_up.items() if ids}
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        lines = [f"Unknown ids in the scored rows: {listed}"] if shares else []
        for name, share in shares.items():
            usual = self._about["unknown"].get(name)
            limit = 0.5 if usual is None else max(usual + 0.1, min(2 * usual, (1 + usual) / 2))
            if share >= limit:
                lines.append(
                    f"warning: {share:.1%} of the ids in '{name}' are unknown to the model. Check "
                    "that they are written as in training (007 is not 7)."
                )
        return lines

    def _bag(self, feature: dict[str, Any], cell: str) -> list[int]:
        """The table's rows for the ids in a cell."""
        table = self._tables[feature["table"]]
        if table.kind == "buckets":
            return [table.row(cell)]
        if feature["separator"]:
            words = list(filter(None, map(self._id_of, self._items(feature, cell))))
        else:
            words = [self._id_of(cell)[-(feature["last_characters"] or 0) :]]
        return list(map(table.row, words))

    def _items(self, feature: dict[str, Any], cell: str) -> list[str]:
        items = split(cell, feature["separator"], self._about["rules"]["printed_lists"])
        if len(items) > MAX_IDS_A_SAMPLE:
            raise ValueError(f"over the limit of {MAX_IDS_A_SAMPLE:,} ids a sample")
        return items if cell.strip() else []

    def _weighted_bags(
        self, feature: dict[str, Any], rows: Sequence[Row]
    ) -> tuple[list[list[int]], list[float]]:
        """The table's rows for the ids in each cell, and the weights of all, end to end."""
        table = self._tables[feature["table"]]
        source = feature["weight_column"]
        read_list = functools.partial(numbers, separator=feature["separator"])
        given = iter(converted(rows, source, read_list) if source else [])
        all_weights = []

        def bag(cell: str) -> list[int]:
            items = self._items(feature, cell)
            pairs: Iterator[tuple[str, float]] = map(pair, items)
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
                    found.append(table.row(word))
                    all_weights.append(weight)
            return found

        return converted(rows, feature["column"], bag), all_weights

    def _rewritten(self, text: str) -> str:
        """The id that all spellings of a value have, as 7 for 7.0."""
        text = text.strip()
        for pattern, replacement in self._rewrites:
            text = pattern.sub(replacement, text)
        if re.fullmatch(ROUNDED, text):
            raise ValueError("an id that has lost digits")
        return text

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


def converted(rows: Sequence[Row], column: str, convert: Callable[[str], Any]) -> list[Any]:
    values = []
    for index, row in enumerate(rows):
        cell = cell_of(row, column)
        try:
            values.append(convert(cell))
        except ValueError as error:
            raise BadRowError(index, f"'{column}' is {cell[:60]!r}, {error}") from None
    return values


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
    if len(sys.argv) != 2:
        sys.exit("usage: python predict.py rows.csv > scores.csv")
    model = Model(Path(__file__).parent)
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
