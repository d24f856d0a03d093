"""Scores rows with the exported model in this folder. It needs torch and safetensors alone.

    python predict.py rows.csv > scores.csv

The input is a UTF-8 CSV file with a header. In your own program, call `Model(folder)(rows)`.
"""

import csv
import functools
import json
import math
import re
import sys
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}
TRANSFORMS: dict[str, Any] = {"log": torch.log1p, "sqrt": torch.sqrt, "none": torch.abs}

Row = Mapping[str, str]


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


def number(cell: str) -> float:
    return math.nan if cell.strip().lower() in MISSING else float(cell)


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


class Table:
    def __init__(self, folder: Path, about: dict[str, Any]) -> None:
        self._about, tensors = about, load_file(folder / about["weights"])
        self.weight, self._rows = tensors["weight"], dict[object, int]()
        if "vocabulary" in about:
            words = json.loads((folder / about["vocabulary"]).read_text())
            self._rows = {word: row for row, word in enumerate(words)}
        elif "keys" in tensors:  # a key without a row counts as zeros
            self._rows = {key % 2**64: row for row, key in enumerate(tensors["keys"].tolist(), 1)}
            self.weight = torch.cat([torch.zeros(1, self.weight.shape[1]), self.weight])

    def row(self, word: str) -> int:
        match self._about["ids"]:
            case "buckets":
                value = number(word)
                return 0 if math.isnan(value) else bisect(self._about["edges"], value) + 1
            case "hash":
                return scramble(key_of(word)) % len(self.weight)
            case "identity":
                return int(word)
            case "dynamic":
                return self._rows.get(key_of(word), 0)
        return self._rows.get(word, 0)


class Model:
    def __init__(self, folder: Path) -> None:
        self._about = read_description(folder)
        self._program = torch.export.load(folder / "model.pt2").module()
        self._tables = {about["name"]: Table(folder, about) for about in self._about["tables"]}

    def __call__(self, rows: Sequence[Row]) -> list[float]:
        """The probability of a 1 for each row, which maps column names to text."""
        rows = [{plain(name): cell for name, cell in row.items()} for row in rows]
        ids, offsets, weights = [], [], []
        for feature in self._about["features"]:
            table = self._tables[feature["table"]]
            bags = [self._words(row[plain(feature["column"])], feature) for row in rows]
            ids.append(torch.tensor([table.row(w) for bag in bags for w in bag], dtype=torch.int64))
            offsets.append(torch.tensor([0, *accumulate(map(len, bags))][:-1]))
            weights.append(table.weight)
        with torch.no_grad():
            scores: list[float] = self._program(self._numeric(rows), ids, offsets, weights).tolist()
        return scores

    def _words(self, cell: str, feature: dict[str, Any]) -> list[str]:
        parts = filter(str.strip, cell.split(at)) if (at := feature["separator"]) else [cell]
        words = (re.sub(r"^(-?[0-9]+)\.0$", r"\1", part.strip()) for part in parts)
        return [word[-(feature["last_characters"] or 0) :] for word in words]

    def _numeric(self, rows: Sequence[Row]) -> torch.Tensor:
        about = self._about["numeric"]
        cells = [[number(row[plain(name)]) for name in about["columns"]] for row in rows]
        raw = torch.tensor(cells, dtype=torch.float64)
        for column, transform in zip(raw.T, about["columns"].values(), strict=True):
            column.copy_(TRANSFORMS[transform](column.abs()).copysign(column))
        scaled = (raw.float() - torch.tensor(about["mean"])) / torch.tensor(about["deviation"])
        flags = raw.isnan()[:, about["flagged"]].float()
        return torch.cat([scaled.clamp(-about["clip"], about["clip"]).nan_to_num(0), flags], 1)


def main() -> None:
    model = Model(Path(__file__).parent)
    with open(sys.argv[1], newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        print("score")
        while rows := list(islice(reader, 4096)):
            print("\n".join(f"{score:.9g}" for score in model(rows)))


if __name__ == "__main__":
    try:
        with sys.stdout:  # a full disk may show only when it is closed
            main()
    except OSError as error:
        sys.exit(f"error: {error}")
