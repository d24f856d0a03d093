"""Tables from a file, to plan without a model: JSON, YAML or CSV."""

import csv
import difflib
import io
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any, NamedTuple, TypeVar

import yaml

from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.constraints import Constraint
from shardwright.planner.cost.hit_rates import MAX_EXPONENT, zipf_skew
from shardwright.planner.specs.job import MAX_TABLES, TableSpec
from shardwright.planner.specs.optimizer import OPTIMIZERS

_REQUIRED = ("name", "rows", "dim")
_CONSTRAINTS = ("sharding", "ranks", "group")
_STRICT_FIELDS = (*_REQUIRED, "pooling", *_CONSTRAINTS)  # a key that is like one is a slip
# Files may have notes under these names, so what cannot be read there is a warning, not an error.
_LENIENT_FIELDS = ("skew", "optimizer", "precision")
_FIELDS = (*_STRICT_FIELDS, *_LENIENT_FIELDS)
_LINES_BEFORE_HEADER = 20
_OPTIMIZERS = {name: name for name in OPTIMIZERS}
_PRECISIONS = {"fp32": "fp32", "bf16": "bf16", "float32": "fp32", "bfloat16": "bf16"}

_Value = TypeVar("_Value")


class Workload(NamedTuple):
    """The tables of a file, and by name what it states for some of them."""

    tables: tuple[TableSpec, ...]
    constraints: dict[str, Constraint]
    optimizers: dict[str, str]
    precisions: dict[str, str]
    warnings: tuple[str, ...]


class _Entry(NamedTuple):
    table: TableSpec
    constraint: Constraint | None
    optimizer: str | None
    precision: str | None


class _TextLoader(yaml.SafeLoader):
    """Reads scalars but null as text, so that a table named 007 or no keeps its name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("null", "merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_workload(path: str) -> Workload:
    text = read_text(path, "planner.tables")
    try:
        entries = _entries(text, path)
        if not entries:
            raise ShardwrightError("it lists no tables")
        if len(entries) > MAX_TABLES:
            raise ShardwrightError(
                f"{len(entries):,} tables are more than the limit of {MAX_TABLES:,}"
            )
        notes: dict[str, str] = {}
        parsed = [_parse_table(entry, number, notes) for number, entry in enumerate(entries, 1)]
        tables = tuple(entry.table for entry in parsed)
        _refuse_total_row(tables)
    except ShardwrightError as error:
        raise ShardwrightError(f"planner.tables: {path}: {error}") from None
    return Workload(
        tables,
        constraints={each.table.name: each.constraint for each in parsed if each.constraint},
        optimizers={each.table.name: each.optimizer for each in parsed if each.optimizer},
        precisions={each.table.name: each.precision for each in parsed if each.precision},
        warnings=tuple(
            f"planner.tables: {path}: ignored as a note: {why}" for why in notes.values()
        ),
    )


def _refuse_total_row(tables: tuple[TableSpec, ...]) -> None:
    """A spreadsheet's last line may be the sum of the others."""
    *others, last = tables
    named_as_total = last.name.lower().startswith(("total", "sum"))
    if named_as_total and last.rows == sum(table.rows for table in others):
        raise ShardwrightError(f"'{last.name}' is the sum of the tables above it: remove it")


def _entries(text: str, path: str) -> list[Any]:
    rows = _csv_entries(text)
    if rows is not None:
        return rows
    try:
        if text.lstrip().startswith(("{", "[")) and not path.lower().endswith((".yaml", ".yml")):
            document = json.loads(text)
        else:
            document = yaml.load(text, _TextLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ShardwrightError(
            f"it is not valid JSON or YAML: {' '.join(str(error).split())[:200]}"
        ) from None
    tables = document.get("tables") if isinstance(document, dict) else document or []
    if not isinstance(tables, list):
        raise ShardwrightError("it needs a list 'tables', or a CSV header with name, rows and dim")
    return tables


def _csv_entries(text: str) -> list[dict[str, str]] | None:
    """The rows of a CSV file, or None if no early line is the header of one."""
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        if len(line) >= 10_000:
            continue
        for delimiter in ",;\t|":
            titles = next(csv.reader([line], delimiter=delimiter), [])
            header = [title.strip().lower() for title in titles]
            if len(set(header) & set(_REQUIRED)) < 2:
                continue
            for title in _FIELDS:
                if header.count(title) > 1:
                    raise ShardwrightError(f"it has {header.count(title)} columns named '{title}'")
            body = io.StringIO("".join(lines[number + 1 :]), newline="")
            try:
                rows = list(csv.reader(body, delimiter=delimiter))
            except csv.Error as error:
                raise ShardwrightError(f"it is not valid CSV: {error}") from None
            return [_csv_entry(header, row, delimiter) for row in rows if any(map(str.strip, row))]
    return None


def _csv_entry(header: list[str], row: list[str], delimiter: str) -> dict[str, str]:
    if any(map(str.strip, row[len(header) :])):
        raise ShardwrightError(
            f"the row {delimiter.join(row)[:80]!r} has more fields than the header"
        )
    entry = {title: cell.strip() for title, cell in zip(header, row, strict=False) if cell.strip()}
    if delimiter == ";":
        for title in entry.keys() & {"pooling", "skew"}:
            entry[title] = entry[title].replace(",", ".")
    return entry


def _parse_table(entry: object, number: int, notes: dict[str, str]) -> _Entry:
    """`notes` gets the first doubt about each key that is taken as a note."""
    if not isinstance(entry, dict):
        raise ShardwrightError(f"table {number} must have a name, rows and dim")
    fields = {str(key).strip().lower(): value for key, value in entry.items() if value is not None}
    name = fields.get("name")
    if not isinstance(name, str | int) or not str(name).strip():
        raise ShardwrightError(f"table {number} has no name")
    label = f"table '{name}'"
    _check_unknown_keys(fields, label, notes)
    rows = _parse_number(fields.get("rows"), f"{label}: rows", whole=True)
    dim = _parse_number(fields.get("dim"), f"{label}: dim", whole=True)
    pooling = _parse_number(fields.get("pooling", 1), f"{label}: pooling", whole=False)
    constraint = _parse_constraint(fields, label)
    table = TableSpec(str(name).strip(), int(rows), int(dim), float(pooling))

    def or_note(key: str, parse: Callable[[object, str], _Value]) -> _Value | None:
        try:
            return parse(fields[key], f"{label}: {key}") if key in fields else None
        except ShardwrightError as error:
            notes.setdefault(key, str(error))
            return None

    if exponent := or_note("skew", _parse_skew):
        table = replace(table, skew=zipf_skew(table.rows, exponent))
    return _Entry(
        table,
        constraint,
        optimizer=or_note("optimizer", partial(_parse_choice, choices=_OPTIMIZERS)),
        precision=or_note("precision", partial(_parse_choice, choices=_PRECISIONS)),
    )


def _check_unknown_keys(fields: Mapping[str, object], label: str, notes: dict[str, str]) -> None:
    """Keys that are no field are notes, unless they look like slips."""
    for key in sorted(fields.keys() - set(_FIELDS)):
        unused = [field for field in _FIELDS if field not in fields]
        near = difflib.get_close_matches(key, unused, n=1, cutoff=0.8)
        if not near:
            near = [field for field in unused if field in _STRICT_FIELDS and key.startswith(field)]
        if near:
            doubt = f"{label} has the unknown key '{key}'. Did you mean '{near[0]}'?"
            if near[0] in _STRICT_FIELDS:
                raise ShardwrightError(doubt)
            notes.setdefault(key, doubt)


def _parse_constraint(fields: Mapping[str, Any], label: str) -> Constraint | None:
    placement = {key: fields[key] for key in _CONSTRAINTS if key in fields}
    for key in placement.keys() - {"group"}:
        if isinstance(placement[key], str):
            placement[key] = re.split(r"[\s,;|]+", placement[key].strip())
    return validated(Constraint, placement, f"{label} is malformed") if placement else None


def _parse_skew(value: object, label: str) -> float:
    exponent = _parse_number(value, label, whole=False)
    if not 0 <= exponent <= MAX_EXPONENT:
        raise ShardwrightError(
            f"{label} is the exponent of Zipf's law, from 0 to {MAX_EXPONENT}, not {exponent}"
        )
    return float(exponent)


def _parse_choice(value: object, label: str, choices: Mapping[str, str]) -> str:
    """Case, spaces and hyphens are free, so `Row-wise Adagrad` is rowwise_adagrad."""
    text = value[:40] if isinstance(value, str) else type(value).__name__
    for name, choice in choices.items():
        if re.sub(r"[\s_-]", "", text.lower()) == name.replace("_", ""):
            return choice
    raise ShardwrightError(f"{label} cannot be {text!r}. {suggest(text, choices)}")


def _parse_number(value: object, label: str, *, whole: bool) -> Decimal:
    if value is None:
        raise ShardwrightError(f"{label} is missing")
    text = str(value).strip() if isinstance(value, str | int | float) else type(value).__name__
    if whole and re.fullmatch(r"\d{1,3}([,\s']\d{3})+", text):
        text = re.sub(r"\D", "", text)
    try:
        number = Decimal(text)
    except InvalidOperation:
        number = Decimal("nan")
    grouped_by_points = whole and re.fullmatch(r"\d{1,3}\.\d{3}", text)  # 10.000 is not 10
    if not number.is_finite() or grouped_by_points:
        raise ShardwrightError(f"{label} must be a plain number, not {text[:40]!r}")
    if number.adjusted() > 30:
        raise ShardwrightError(f"{label} is far too large: {text[:40]}")
    if whole and number != number.to_integral_value():
        raise ShardwrightError(f"{label} must be a whole number, not {text[:40]}")
    return number
