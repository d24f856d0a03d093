"""What preparation found, for a person to check."""

import os
import sys
from pathlib import Path
from typing import Any

from shardwright.trainer.data.click.prepared import Encoding
from shardwright.trainer.data.click.recipe import Recipe

_WARNING, _INFERRED = "warning: ", "The roles were inferred."


def describe(
    recipe: Recipe, encoding: Encoding, distinct: dict[str, int], pieces: list[Any], survey: Any
) -> str:
    shape, rows = encoding.shape, sum(piece["rows"] for piece in pieces)

    def missing(column: str) -> str:
        return f"{sum(piece['missing'].get(column, 0) for piece in pieces) / rows:.1%}"

    cells = [["column", "role", "distinct", "missing", "becomes"]]
    if recipe.label:
        rule = "" if recipe.threshold is None else f"1 from {recipe.threshold:g} up; "
        cells.append([recipe.label, "label", "", "", f"{rule}{shape.positive_rate:.1%} positive"])
    if recipe.weight:
        cells.append([recipe.weight, "weight", "", "", ""])
    for name, transform in recipe.numeric.items():
        steps = "standardised" if transform == "none" else f"{transform}, standardised"
        cells.append([name, "numeric", "", missing(name), steps])
    for column, feature in zip(recipe.features, shape.features, strict=True):
        count, kind = distinct[column.table.name], column.table.ids
        role = "multi_valued" if column.separator else "categorical"
        shown = f"{count:,}" if count < 1000 else f"~{int(float(f'{count:.3g}')):,}"
        home = f" of table '{feature.table}'" if feature.table else ""
        role, shown = ("numeric", "") if kind == "buckets" else (role, shown)
        becomes = f"{feature.rows:,} rows{home} ({kind})"
        cells.append([column.column, role, shown, missing(column.column), becomes])
    cells += [[name, "left out", "", "", why] for name, why in survey["left_out"].items()]
    widths = [max(len(row[index]) for row in cells) for index in range(4)]
    lines = [
        f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}  {d:>{widths[3]}}  {e}".rstrip()
        for a, b, c, d, e in cells
    ]
    lines.append(f"{shape.train_rows:,} rows to train on, and {shape.eval_rows:,} to evaluate on.")
    if survey["inferred"]:
        lines.append(
            f"{_INFERRED} To change them, set data.categorical, data.multi_valued and "
            "data.numeric, or data.ignore."
        )
    warnings = [warning for piece in pieces for warning in piece["warnings"]]
    unique = (name for name, why in survey["left_out"].items() if why.startswith("unique"))
    warnings += [f"'{name}' is unique to each row, and is left out" for name in unique]
    warnings += [
        f"{Path(file).name} has no labels, and is left out" for file in survey["unlabelled"]
    ]
    if skipped := sum(piece["skipped"] for piece in pieces):
        first = next(piece["first_skipped"] for piece in pieces if piece["skipped"])
        rows_were = "rows were" if skipped > 1 else "row was"
        warnings.append(f"{skipped:,} malformed {rows_were} left out. The first is {first}")
    lines += [_WARNING + warning for warning in warnings]
    return "".join("".join(c if c.isprintable() else "?" for c in line) + "\n" for line in lines)


def show(folder: Path, *, in_full: bool = False) -> None:
    """On the first rank: the warnings, and the columns if asked for or if we chose their roles."""
    if os.environ.get("RANK", "0") == "0":
        text = (folder / "summary.txt").read_text(encoding="utf-8")
        for line in text.splitlines():
            if line.startswith(_WARNING):
                print(line, file=sys.stderr)
            elif in_full or _INFERRED in text:
                print(line, file=sys.stdout if in_full else sys.stderr, flush=True)
