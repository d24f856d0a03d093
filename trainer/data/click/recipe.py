"""What is done with each column. resolving.py works that out from the config."""

from dataclasses import dataclass
from typing import Literal

from shardwright.conf.field_types import IdKind, Transform
from shardwright.planner.specs.job import Eviction
from shardwright.trainer.data.click.rules import Rules

ROLES = ("numeric", "categorical", "multi_valued")


@dataclass(frozen=True)
class Roles:
    """The names of the feature columns, by how they are read.

    A column may be both numeric and categorical.
    """

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    multi_valued: tuple[str, ...] = ()
    weighted: tuple[str, ...] = ()  # the multi-valued columns whose cells have weights too
    vectors: tuple[tuple[str, int], ...] = ()  # the numeric columns that hold lists, and how long

    @property
    def columns(self) -> dict[str, str]:
        """Each column's name, and the key that names it."""
        return {name: f"data.{role}" for role in ROLES for name in getattr(self, role)}


@dataclass(frozen=True)
class LabelColumn:
    name: str
    kind: Literal["binary", "number"] = "binary"
    threshold: float | None = None  # a value of this or more is 1
    positives: tuple[str, ...] = ()  # the values that are 1, where they are named
    optional: bool = False  # a row may lack it, since it is one of several


@dataclass(frozen=True)
class Vector:
    """A numeric column with the same count of numbers in each row."""

    width: int
    separator: str  # between the numbers of a cell that is no printed list


@dataclass(frozen=True)
class IdTable:
    """How ids become rows."""

    name: str
    ids: IdKind | Literal["buckets"]
    min_count: int = 1
    max_rows: int | None = None
    eviction: Eviction | None = None
    expire_after: int | None = None
    buckets: int | tuple[float, ...] | None = None  # how many quantiles, or their edges


@dataclass(frozen=True)
class IdColumn:
    """A column that is looked up in an embedding table."""

    column: str
    table: IdTable
    separator: str | None = None  # if a row has any number of ids
    last_characters: int | None = None  # the id is only these
    suffix: str = ""  # tells this feature from another use of its column
    weighted: bool = False
    weight_column: str | None = None  # where the weights are, unless they are in the ids' cells

    @property
    def name(self) -> str:
        return module_name(self.column) + self.suffix


@dataclass(frozen=True)
class Recipe:
    """What is done with each column, once the config's defaults and overrides are resolved."""

    labels: tuple[LabelColumn, ...]
    labelled: bool  # False: the rows are only to be scored, and their labels are not read
    weight: str | None
    group: str | None
    time: str | None
    numeric: dict[str, Transform]
    vectors: dict[str, Vector]  # the columns of `numeric` that hold lists
    features: tuple[IdColumn, ...]  # those with one id a row come first
    roles: Roles
    rules: Rules

    @property
    def columns(self) -> dict[str, str]:
        """All that are read, each with the key that names it."""
        columns = {label.name: "data.label" for label in self.labels if self.labelled}
        if self.weight:
            columns[self.weight] = "data.weight"
        columns |= self.roles.columns
        for feature in self.features:
            if feature.weight_column:
                key = f"data.per_column.{feature.column}.weights"
                columns.setdefault(feature.weight_column, key)
        for name, key in ((self.group, "data.group"), (self.time, "data.time")):
            if name:
                columns.setdefault(name, key)
        return columns

    @property
    def number_columns(self) -> list[str]:
        """The column of each number of a row. A vector's name stands as often as it is wide."""
        widths = {name: vector.width for name, vector in self.vectors.items()}
        return [name for name in self.numeric for _ in range(widths.get(name, 1))]

    @property
    def tables(self) -> list[IdTable]:
        return list(dict.fromkeys(feature.table for feature in self.features))

    @property
    def meanings(self) -> dict[str, str]:
        """A description of each of the model's inputs, in order: what trained weights depend on."""
        inputs = {
            name: f"numeric, with transform {transform}" for name, transform in self.numeric.items()
        }
        for name, vector in self.vectors.items():
            inputs[name] += f", in vectors of {vector.width}"
        for feature in self.features:
            table = feature.table
            rows = f" into {table.max_rows} rows" if table.ids == "hash" else ""
            name = feature.column + feature.suffix
            if name in inputs:
                name += " as an id"
            inputs[name] = f"in table '{table.name}', with ids {table.ids}{rows}"
            if feature.weighted:
                inputs[name] += ", weighted"
        return inputs


def module_name(name: str) -> str:
    """A dot would read as a step in a module's path."""
    return name.replace(".", "_")
