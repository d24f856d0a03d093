"""From the data keys to what is done with each column."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from shardwright.conf.schema import ClickFiles, ColumnOverride, IdKind, TableData, Transform
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.specs.job import Eviction


@dataclass(frozen=True)
class Roles:
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    multi_valued: tuple[str, ...] = ()

    @property
    def columns(self) -> dict[str, str]:
        """Each column's name, and the key that names it."""
        return {name: f"data.{role}" for role, names in vars(self).items() for name in names}


@dataclass(frozen=True)
class IdTable:
    """How ids become rows."""

    name: str
    ids: IdKind | Literal["buckets"]
    min_count: int = 1
    max_rows: int | None = None
    eviction: Eviction | None = None
    buckets: int | tuple[float, ...] | None = None  # how many quantiles, or their edges


@dataclass(frozen=True)
class IdColumn:
    column: str
    table: IdTable
    separator: str | None = None  # if a row has any number of ids
    last_characters: int | None = None  # the id is only these

    @property
    def name(self) -> str:
        return _module_name(self.column)


@dataclass(frozen=True)
class Recipe:
    label: str | None  # None: the rows are only to be scored
    threshold: float | None
    weight: str | None
    numeric: dict[str, Transform]
    features: tuple[IdColumn, ...]  # those with one id a row come first
    columns: dict[str, str]  # all that are read, each with the key that names it

    @property
    def tables(self) -> list[IdTable]:
        return list(dict.fromkeys(feature.table for feature in self.features))

    @property
    def meanings(self) -> dict[str, str]:
        """Of each of the model's inputs, in order: what trained weights depend on."""
        inputs = {name: f"numeric, with transform {how}" for name, how in self.numeric.items()}
        for feature in self.features:
            table = feature.table
            rows = f" into {table.max_rows} rows" if table.ids == "hash" else ""
            inputs[feature.column] = f"in table '{table.name}', with ids {table.ids}{rows}"
        return inputs


def given_roles(config: ClickFiles) -> Roles | None:
    if isinstance(config, TableData):
        roles = Roles(config.numeric, config.categorical, config.multi_valued)
        return roles if roles.columns else None
    return None


def label_of(config: ClickFiles) -> str:
    if isinstance(config, TableData):
        return config.label
    return "click" if config.name == "avazu" else "label"


def recipe_for(config: ClickFiles, roles: Roles, *, labelled: bool = True) -> Recipe:
    own = config if isinstance(config, TableData) else None
    label, weight = (label_of(config), own and own.weight) if labelled else (None, None)
    named = [label_of(config), weight, *roles.numeric, *roles.categorical, *roles.multi_valued]
    for name, count in Counter(filter(None, named)).items():
        if count > 1:
            raise ShardwrightError(f"column '{name}' is named twice in the data keys")
    wishes = dict.fromkeys(roles.columns, ColumnOverride())
    for name, wish in config.per_column.items():
        if name not in wishes:
            raise ShardwrightError(
                f"data.per_column: '{name}' is no feature. {suggest(name, wishes)}"
            )
        _check_applies(name, wish, roles)
        wishes[name] = wish
    bucketed = [name for name in roles.numeric if wishes[name].buckets]
    tables = _tables(config, {n: wishes[n] for n in roles.categorical + roles.multi_valued})
    hour = "hour" if config.name == "avazu" else None  # as YYMMDDHH, of which the days never recur
    separator = own.value_separator if own else "|"
    features = (
        *(IdColumn(n, tables[n], None, 2 if n == hour else None) for n in roles.categorical),
        *(
            IdColumn(n, IdTable(_module_name(n), "buckets", buckets=wishes[n].buckets))
            for n in bucketed
        ),
        *(
            IdColumn(n, tables[n], wishes[n].value_separator or separator)
            for n in roles.multi_valued
        ),
    )
    if not features:
        raise ShardwrightError("name at least one column in data.categorical or data.multi_valued")
    for names in ([f.name for f in features], [t.name for t in {f.table for f in features}]):
        if len(set(names)) < len(names):
            raise ShardwrightError(
                f"two features or tables are named '{max(names, key=names.count)}'"
            )
    numeric = {
        name: wishes[name].transform or config.transform
        for name in roles.numeric
        if name not in bucketed
    }
    keys = {name: key for name, key in ((label, "data.label"), (weight, "data.weight")) if name}
    threshold = own.label_threshold if own else None
    return Recipe(label, threshold, weight or None, numeric, features, keys | roles.columns)


def _check_applies(name: str, wish: ColumnOverride, roles: Roles) -> None:
    for key, value in vars(wish).items():
        for_numbers = key in ("transform", "buckets")
        misplaced = key == "value_separator" and name not in roles.multi_valued
        if value is not None and (misplaced or for_numbers != (name in roles.numeric)):
            raise ShardwrightError(
                f"data.per_column.{name}.{key} does not apply to a column in {roles.columns[name]}"
            )


def _tables(config: ClickFiles, wishes: dict[str, ColumnOverride]) -> dict[str, IdTable]:
    """The table of each id column. What one column asks of a shared table holds for all."""
    homes = {column: _module_name(wish.table or column) for column, wish in wishes.items()}
    tables = {}
    for name in dict.fromkeys(homes.values()):
        settings = []
        for key in ("ids", "min_count", "max_table_rows", "eviction"):
            asked = {getattr(wishes[c], key) for c in wishes if homes[c] == name} - {None}
            if len(asked) > 1:
                raise ShardwrightError(f"the columns that share table '{name}' differ in {key}")
            settings.append(asked.pop() if asked else getattr(config, key))
        tables[name] = IdTable(name, *settings)
        if tables[name].ids == "hash" and tables[name].max_rows is None:
            raise ShardwrightError(f"to hash '{name}', give its rows: data.max_table_rows=N")
    return {column: tables[home] for column, home in homes.items()}


def _module_name(name: str) -> str:
    """A dot would read as a step in a module's path."""
    return name.replace(".", "_")
