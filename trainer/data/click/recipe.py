"""From the data keys to what is done with each column."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from shardwright.conf.schema import ClickFiles, ColumnOverride, IdKind, TableData, Transform
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.specs.job import Eviction
from shardwright.trainer.data.click.rules import Rules


@dataclass(frozen=True)
class Roles:
    """The names of the feature columns, by how they are read.

    A column may be both numeric and categorical.
    """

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
    """A column that is looked up in an embedding table."""

    column: str
    table: IdTable
    separator: str | None = None  # if a row has any number of ids
    last_characters: int | None = None  # the id is only these
    suffix: str = ""  # tells this feature from another use of its column

    @property
    def name(self) -> str:
        return _module_name(self.column) + self.suffix


@dataclass(frozen=True)
class Recipe:
    """What is done with each column, once the config's defaults and overrides are resolved."""

    label: str | None  # None: the rows are only to be scored
    threshold: float | None
    positives: tuple[str, ...]  # the labels that are 1, where they are named
    weight: str | None
    numeric: dict[str, Transform]
    features: tuple[IdColumn, ...]  # those with one id a row come first
    columns: dict[str, str]  # all that are read, each with the key that names it
    rules: Rules

    @property
    def tables(self) -> list[IdTable]:
        return list(dict.fromkeys(feature.table for feature in self.features))

    @property
    def meanings(self) -> dict[str, str]:
        """A description of each of the model's inputs, in order: what trained weights depend on."""
        inputs = {
            name: f"numeric, with transform {transform}" for name, transform in self.numeric.items()
        }
        for feature in self.features:
            table = feature.table
            rows = f" into {table.max_rows} rows" if table.ids == "hash" else ""
            name = feature.column + feature.suffix
            if name in inputs:
                name += " as an id"
            inputs[name] = f"in table '{table.name}', with ids {table.ids}{rows}"
        return inputs


def given_roles(config: ClickFiles) -> Roles | None:
    """The roles that the config names, or None if it names none."""
    if isinstance(config, TableData):
        roles = Roles(config.numeric, config.categorical, config.multi_valued)
        return roles if roles.columns else None
    return None


def label_of(config: ClickFiles) -> str:
    if isinstance(config, TableData):
        return config.label
    return "click" if config.name == "avazu" else "label"


def recipe_for(config: ClickFiles, roles: Roles, rules: Rules, *, labelled: bool = True) -> Recipe:
    """Raises if the data keys contradict each other. Without `labelled`, no label is read."""
    table_config = config if isinstance(config, TableData) else None
    label = weight = None
    if labelled:
        label = label_of(config)
        if table_config and table_config.weight:
            weight = table_config.weight
    only_ids = Counter(roles.categorical) - Counter(roles.numeric)
    named = [label_of(config), weight, *roles.numeric, *only_ids.elements(), *roles.multi_valued]
    for name, count in Counter(filter(None, named)).items():
        if count > 1:
            raise ShardwrightError(f"column '{name}' is named twice in the data keys")
    overrides = _overrides(config, roles)
    features = _id_columns(config, roles, overrides, rules)
    numeric = {
        name: overrides[name].transform or config.transform
        for name in roles.numeric
        if _keeps_value(config, overrides[name])
    }
    columns = {}
    if label:
        columns[label] = "data.label"
    if weight:
        columns[weight] = "data.weight"
    return Recipe(
        label=label,
        threshold=table_config.label_threshold if table_config else None,
        positives=table_config.label_positive if table_config else (),
        weight=weight,
        numeric=numeric,
        features=features,
        columns=columns | roles.columns,
        rules=rules,
    )


def _keeps_value(config: ClickFiles, override: ColumnOverride) -> bool:
    """Whether a number enters as itself. Buckets that only its own entry asks for replace it."""
    if override.keep_value is None:
        return bool(config.buckets or not override.buckets)
    return override.keep_value or not (override.buckets or config.buckets)


def _overrides(config: ClickFiles, roles: Roles) -> dict[str, ColumnOverride]:
    """Each feature column's entry in data.per_column, or an empty one."""
    overrides = dict.fromkeys(roles.columns, ColumnOverride())
    for name, override in config.per_column.items():
        if name not in overrides:
            raise ShardwrightError(
                f"data.per_column: '{name}' is no feature. {suggest(name, overrides)}"
            )
        _check_applies(name, override, roles)
        overrides[name] = override
    return overrides


def _id_columns(
    config: ClickFiles, roles: Roles, overrides: dict[str, ColumnOverride], rules: Rules
) -> tuple[IdColumn, ...]:
    """The categorical columns, then the numeric ones with buckets, then the multi-valued ones."""
    tables = _tables(
        config, {name: overrides[name] for name in roles.categorical + roles.multi_valued}
    )
    features = []
    for name in roles.categorical:
        # Avazu writes the hour as YYMMDDHH, of which the days never recur.
        is_hour = config.name == "avazu" and name == "hour"
        features.append(IdColumn(name, tables[name], last_characters=2 if is_hour else None))
    for name in roles.numeric:
        if buckets := overrides[name].buckets or config.buckets:
            has_other_use = name in roles.categorical or _keeps_value(config, overrides[name])
            suffix = "_buckets" if has_other_use else ""
            table = IdTable(_module_name(name) + suffix, "buckets", buckets=buckets)
            features.append(IdColumn(name, table, suffix=suffix))
    default_separator = config.value_separator if isinstance(config, TableData) else "|"
    for name in roles.multi_valued:
        is_sequence = rules.typed_titles and name.endswith(":token_seq")
        separator = overrides[name].value_separator or (" " if is_sequence else default_separator)
        features.append(IdColumn(name, tables[name], separator=separator))
    if not features:
        raise ShardwrightError("name at least one column in data.categorical or data.multi_valued")
    _check_names(features)
    return tuple(features)


def _check_names(features: list[IdColumn]) -> None:
    """In the model, no two features may have one name, nor two tables."""
    by_name: dict[str, IdColumn] = {}
    by_table: dict[str, IdColumn] = {}
    for feature in features:
        other = by_name.setdefault(feature.name, feature)
        if other != feature:
            raise ShardwrightError(
                f"columns '{other.column}' and '{feature.column}' would both be '{feature.name}' "
                "in the model, whose names have _ for a dot. Rename one in the file, or leave it "
                "out, as with data.ignore."
            )
        other = by_table.setdefault(feature.table.name, feature)
        if other.table != feature.table:
            raise ShardwrightError(
                f"'{other.column}' and '{feature.column}' cannot share the table "
                f"'{feature.table.name}', since it holds the buckets of a number"
            )


def _check_applies(name: str, override: ColumnOverride, roles: Roles) -> None:
    for key, value in vars(override).items():
        if key in ("transform", "buckets", "keep_value"):
            columns = roles.numeric
        elif key == "value_separator":
            columns = roles.multi_valued
        else:
            columns = roles.categorical + roles.multi_valued
        if value is not None and name not in columns:
            raise ShardwrightError(
                f"data.per_column.{name}.{key} does not apply to a column in {roles.columns[name]}"
            )


def _tables(config: ClickFiles, overrides: dict[str, ColumnOverride]) -> dict[str, IdTable]:
    """The table of each id column. What one column asks of a shared table holds for all."""
    table_names = {
        column: _module_name(override.table or column) for column, override in overrides.items()
    }
    tables = {}
    for name in dict.fromkeys(table_names.values()):
        sharing = [overrides[column] for column in overrides if table_names[column] == name]
        settings = {}
        for key in ("ids", "min_count", "max_table_rows", "eviction"):
            requested = {getattr(override, key) for override in sharing} - {None}
            if len(requested) > 1:
                raise ShardwrightError(f"the columns that share table '{name}' differ in {key}")
            settings[key] = requested.pop() if requested else getattr(config, key)
        table = IdTable(
            name,
            ids=settings["ids"],
            min_count=settings["min_count"],
            max_rows=settings["max_table_rows"],
            eviction=settings["eviction"],
        )
        if table.ids == "hash" and table.max_rows is None:
            raise ShardwrightError(f"to hash '{name}', give its rows: data.max_table_rows=N")
        tables[name] = table
    return {column: tables[name] for column, name in table_names.items()}


def _module_name(name: str) -> str:
    """A dot would read as a step in a module's path."""
    return name.replace(".", "_")
