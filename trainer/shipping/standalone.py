"""Scores rows with the exported model in this folder. It needs torch and safetensors alone.

    python predict.py rows.csv > scores.csv

The input is a UTF-8 CSV file with a header. In your own program, call `Model(folder)(rows)`.
"""

import csv
import json
import math
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path

import torch
from safetensors.torch import load_file

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}

Row = Mapping[str, str]


class Model:
    def __init__(self, folder: Path) -> None:
        self._about = json.loads((folder / "model.json").read_text())
        self._program = torch.export.load(folder / "model.pt2").module()
        self._tables = [load_file(folder / t["weights"])["weight"] for t in self._about["tables"]]
        self._vocabularies = [
            {
                word: row
                for row, word in enumerate(json.loads((folder / t["vocabulary"]).read_text()))
            }
            for t in self._about["tables"]
        ]

    def __call__(self, rows: Sequence[Row]) -> list[float]:
        """The probability of a 1 for each row, which maps column names to text."""
        ids, offsets = [], []
        for table, vocabulary in zip(self._about["tables"], self._vocabularies, strict=True):
            bags = [self._words(row[table["column"]], table["multi_valued"]) for row in rows]
            ids.append(
                torch.tensor([vocabulary.get(w, 0) for bag in bags for w in bag], dtype=torch.int64)
            )
            offsets.append(torch.tensor([0, *accumulate(map(len, bags))][:-1]))
        with torch.no_grad():
            scores: list[float] = self._program(
                self._numeric(rows), ids, offsets, self._tables
            ).tolist()
        return scores

    def _words(self, cell: str, multi_valued: bool) -> list[str]:
        if not multi_valued:
            return [cell.strip()]
        return [
            word for part in cell.split(self._about["value_separator"]) if (word := part.strip())
        ]

    def _numeric(self, rows: Sequence[Row]) -> torch.Tensor:
        about = self._about["numeric"]
        cells = [[row[name].strip().lower() for name in about["columns"]] for row in rows]
        raw = torch.tensor(
            [[math.nan if c in MISSING else float(c) for c in own] for own in cells],
            dtype=torch.float64,
        )
        logs = (raw.sign() * raw.abs().log1p()).float()
        scaled = (logs - torch.tensor(about["mean"])) / torch.tensor(about["deviation"])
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
    main()
