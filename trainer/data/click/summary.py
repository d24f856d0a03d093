"""What preparation found, for a person to check."""

import sys
from pathlib import Path
from typing import Any

from shardwright.errors import listing
from shardwright.trainer.data.click.prepared import Encoding
from shardwright.trainer.data.click.recipe import LabelColumn, Recipe
from shardwright.trainer.runtime.first_rank import is_first_rank

_WARNING = "warning: "
_UNKNOWN = "Unknown ids in the "
_GROWTH = "Ids of table "
_LEFT_OUT = "Left out: "
_TAKEN = "Taken for "
_INFERRED = "The roles were inferred."


def describe(
    recipe: Recipe,
    encoding: Encoding,
    distinct: dict[str, int],
    pieces: list[Any],
    survey: Any,
    *,
    label_means: dict[str, float],
    unknown_ids: str,
    growth: list[str],
    warnings: list[str],
) -> str:
    """The text of summary.txt: a table of the columns, the row counts, and the warnings.

    `distinct` counts each table's ids. `pieces` and `survey` are task results of encode/worker.py.
    """
    shape = encoding.shape
    left_out = _left_out(recipe, pieces, survey)
    lines = _aligned(_column_table(recipe, encoding, distinct, label_means, pieces, left_out))
    lines.append(f"{shape.train_rows:,} rows to train on, and {shape.eval_rows:,} to evaluate on.")
    choices = survey["choices"]
    for choice in dict.fromkeys(choices.values()):
        names = [name for name in choices if choices[name] == choice]
        lines.append(f"{_TAKEN}{choice}: {listing(names, 20)}")
    if survey["inferred"]:
        lines.append(
            f"{_INFERRED} To change them, set data.categorical, data.multi_valued and "
            "data.numeric, or data.ignore."
        )
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name, why in left_out.items() if why == reason]
        lines.append(f"{_LEFT_OUT}{listing(names, 20)} ({reason})")
    lines += [_GROWTH + line for line in growth]
    if unknown_ids:
        lines.append(_UNKNOWN + unknown_ids)
    if shape.train_rows:
        warnings = warnings + _constant_labels(recipe, label_means)
    lines += [_WARNING + warning for warning in _warnings(pieces, survey) + warnings]
    return "".join(_printable(line) + "\n" for line in lines)


def _left_out(recipe: Recipe, pieces: list[Any], survey: Any) -> dict[str, str]:
    """The reason for each column of the headers that is not read, and for each later key."""
    left_out = dict(survey["left_out"])
    for piece in pieces:
        for key in piece["unlisted"]:
            if key not in recipe.columns:
                left_out.setdefault(key, "a key that the first lines lack: name it to use it")
    return left_out


def _column_table(
    recipe: Recipe,
    encoding: Encoding,
    distinct: dict[str, int],
    label_means: dict[str, float],
    pieces: list[Any],
    left_out: dict[str, str],
) -> list[list[str]]:
    """A row of titles, and a row of cells for each column of the data."""
    shape = encoding.shape
    rows = sum(piece["rows"] for piece in pieces)

    def missing(column: str) -> str:
        return f"{sum(piece['missing'].get(column, 0) for piece in pieces) / rows:.1%}"

    cells = [["column", "role", "distinct", "missing", "becomes"]]
    for label in recipe.labels if recipe.labelled else ():
        becomes = _label_in_words(label, label_means.get(label.name))
        cells.append(
            [label.name, "label", "", missing(label.name) if label.optional else "", becomes]
        )
    if recipe.weight:
        cells.append([recipe.weight, "weight", "", "", ""])
    if recipe.group:
        cells.append([recipe.group, "group", "", "", ""])
    if recipe.time:
        cells.append([recipe.time, "time", "", "", "the order of the rows"])
    for name, transform in recipe.numeric.items():
        steps = "standardised" if transform == "none" else f"{transform}, standardised"
        if name in recipe.vectors:
            steps = f"{recipe.vectors[name].width:,} numbers, {steps}"
        cells.append([name, "numeric", "", missing(name), steps])
    for column, feature in zip(recipe.features, shape.features, strict=True):
        kind = column.table.ids
        if kind == "buckets":
            role = "numeric"
            shown_count = ""
        else:
            role = "multi_valued" if column.separator else "categorical"
            count = distinct[column.table.name]
            shown_count = f"{count:,}" if count < 1000 else f"~{int(float(f'{count:.3g}')):,}"
        of_table = f" of table '{feature.table}'" if feature.table else ""
        becomes = f"{feature.rows:,} rows{of_table} ({kind})"
        if column.weighted:
            becomes += (
                f", weighted by '{column.weight_column}'" if column.weight_column else ", weighted"
            )
        cells.append([column.column, role, shown_count, missing(column.column), becomes])
    cells += [[name, "left out", "", "", why] for name, why in left_out.items()]
    return cells


def _label_in_words(label: LabelColumn, mean: float | None) -> str:
    if mean is None:
        return "no row has it"
    if label.kind == "number":
        return f"a number, with a mean of {mean:.4g}"
    rule = "" if label.threshold is None else f"1 from {label.threshold:g} up; "
    if label.positives:
        rule = f"1 for {', '.join(label.positives)}; "
    return f"{rule}{mean:.1%} positive"


def _constant_labels(recipe: Recipe, label_means: dict[str, float]) -> list[str]:
    """Warnings for what a threshold that suits one of several labels does to the others."""
    return [
        f"the label '{label.name}' is {label_means[label.name]:.0f} in every training row under "
        f"the threshold {label.threshold:g}. To read it as 0 and 1, give "
        f"+data.per_label.{label.name}={{kind:binary}}"
        for label in recipe.labels
        if label.optional and label.threshold is not None and label_means.get(label.name) in (0, 1)
    ]


def _aligned(cells: list[list[str]]) -> list[str]:
    """The lines of the column table, with text to the left and numbers to the right."""
    widths = [max(len(row[index]) for row in cells) for index in range(4)]
    lines = []
    for name, role, distinct, missing, becomes in cells:
        padded = [
            name.ljust(widths[0]),
            role.ljust(widths[1]),
            distinct.rjust(widths[2]),
            missing.rjust(widths[3]),
            becomes,
        ]
        lines.append("  ".join(padded).rstrip())
    return lines


def _warnings(pieces: list[Any], survey: Any) -> list[str]:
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
    return warnings


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in line)


def warnings_of(folder: Path) -> tuple[str, ...]:
    lines = (folder / "summary.txt").read_text(encoding="utf-8").splitlines()
    return tuple(line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING))


def notes_of(folder: Path) -> tuple[str, ...]:
    """The new and unknown ids, and what we chose or left out unless all columns are shown."""
    text = (folder / "summary.txt").read_text(encoding="utf-8")
    starts = (_UNKNOWN, _GROWTH, *(() if _INFERRED in text else (_LEFT_OUT, _TAKEN)))
    return tuple(line for line in text.splitlines() if line.startswith(starts))


def show(folder: Path, *, in_full: bool = False, with_notes: bool = True) -> None:
    """On the first rank: the warnings and the notes. A run prints the notes in its own log.

    The table of all columns is shown if it is asked for, or if we chose their roles.
    """
    if not is_first_rank():
        return
    text = (folder / "summary.txt").read_text(encoding="utf-8")
    with_table = in_full or _INFERRED in text
    stream = sys.stdout if in_full else sys.stderr
    for line in text.splitlines():
        if line.startswith(_WARNING):
            print(line, file=sys.stderr)
        elif line.startswith(_LEFT_OUT):
            if with_notes and not with_table:  # which lists them too
                print(line, file=sys.stderr)
        elif line.startswith((_UNKNOWN, _GROWTH)):
            if with_notes:
                print(line, file=stream, flush=True)
        elif with_table or (with_notes and line.startswith(_TAKEN)):
            print(line, file=stream, flush=True)
