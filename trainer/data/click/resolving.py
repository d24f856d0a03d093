"""From the data keys and the columns' roles to a `Recipe`."""

from collections import Counter
from dataclasses import replace

from shardwright.conf.data_schema import ClickFiles, ColumnOverride, LabelOverride, TableData
from shardwright.errors import ShardwrightError, suggest
from shardwright.trainer.data.click.recipe import (
    IdColumn,
    IdTable,
    LabelColumn,
    Recipe,
    Roles,
    Vector,
    module_name,
)
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.names import plain


def label_columns(config: ClickFiles) -> tuple[LabelColumn, ...]:
    if not isinstance(config, TableData):
        return (LabelColumn("click" if config.name == "avazu" else "label"),)
    default = LabelOverride(threshold=config.label_threshold, positive=config.label_positive)
    labels = []
    for name in config.labels:
        rule = config.per_label.get(name, default)
        labels.append(
            LabelColumn(name, rule.kind, rule.threshold, rule.positive, len(config.labels) > 1)
        )
    return tuple(labels)


def given_roles(config: ClickFiles) -> Roles | None:
    """The roles that the config names, or None if it names none."""
    if isinstance(config, TableData):
        roles = Roles(config.numeric, config.categorical, config.multi_valued)
        return roles if roles.columns else None
    return None


def recipe_for(config: ClickFiles, roles: Roles, rules: Rules, *, labelled: bool = True) -> Recipe:
    """Raises if the data keys contradict each other. Without `labelled`, only features are read."""
    labels = label_columns(config)
    weight = group = time = None
    if labelled and isinstance(config, TableData):
        weight = config.weight
        group = _as_spelled_in(roles, config.group)
        time = _as_spelled_in(roles, config.time)
    only_ids = Counter(roles.categorical) - Counter(roles.numeric)
    named = [
        *(label.name for label in labels),
        weight,
        *roles.numeric,
        *only_ids.elements(),
        *roles.multi_valued,
    ]
    for name, count in Counter(filter(None, named)).items():
        if count > 1:
            raise ShardwrightError(f"column '{name}' is named twice in the data keys")
    overrides = _overrides(config, roles)
    features = _id_columns(config, roles, overrides, rules)
    vectors = {
        name: Vector(width, separator_of(name, config, rules)) for name, width in roles.vectors
    }
    numeric = {
        name: overrides[name].transform or ("none" if name in vectors else config.transform)
        for name in roles.numeric
        if _keeps_value(config, overrides[name])
    }
    return Recipe(
        labels=labels,
        labelled=labelled,
        weight=weight,
        group=group,
        time=time,
        numeric=numeric,
        vectors=vectors,
        features=features,
        roles=roles,
        rules=rules,
    )


def separator_of(name: str, config: ClickFiles, rules: Rules) -> str:
    """What stands between the items in a cell of this column."""
    override = config.per_column.get(name)
    if override and override.value_separator:
        return override.value_separator
    if rules.typed_titles and name.endswith(":token_seq"):
        return " "
    if rules.numbers_in_lists and name.endswith(":float_seq"):
        return " "
    return config.value_separator if isinstance(config, TableData) else "|"


def _as_spelled_in(roles: Roles, name: str | None) -> str | None:
    """A feature's name for the column, if it is a feature too."""
    if name is None or name in roles.columns:
        return name
    return next((other for other in roles.columns if plain(other) == plain(name)), name)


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
    of_ids = {name: overrides[name] for name in roles.categorical + roles.multi_valued}
    for name, override in of_ids.items():
        # A number may be negative, or larger in new rows, and so cannot be its own row.
        if config.ids == "identity" and name in roles.numeric and not override.ids:
            of_ids[name] = replace(override, ids="vocabulary")
    tables = _tables(config, of_ids)
    features = []
    for name in roles.categorical:
        # Avazu writes the hour as YYMMDDHH, of which the days never recur.
        is_hour = config.name == "avazu" and name == "hour"
        features.append(IdColumn(name, tables[name], last_characters=2 if is_hour else None))
    for name in roles.numeric:
        buckets = overrides[name].buckets or config.buckets
        if buckets and name not in dict(roles.vectors):
            has_other_use = name in roles.categorical or _keeps_value(config, overrides[name])
            suffix = "_buckets" if has_other_use else ""
            table = IdTable(module_name(name) + suffix, "buckets", buckets=buckets)
            features.append(IdColumn(name, table, suffix=suffix))
    for name in roles.multi_valued:
        override = overrides[name]
        if override.weights and override.weighted is not None:
            raise ShardwrightError(f"data.per_column.{name}: give weighted or weights, not both")
        in_cells = name in roles.weighted if override.weighted is None else override.weighted
        features.append(
            IdColumn(
                name,
                tables[name],
                separator=separator_of(name, config, rules),
                weighted=in_cells or bool(override.weights),
                weight_column=override.weights,
            )
        )
    if not features:
        raise ShardwrightError("name at least one column in data.categorical or data.multi_valued")
    _check_names(features)
    expiring = {feature.table.ids for feature in features if feature.table.expire_after}
    if expiring and "dynamic" not in expiring:
        raise ShardwrightError("data.expire_after is for dynamic tables: add data.ids=dynamic")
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
    is_vector = name in dict(roles.vectors)
    for key, value in vars(override).items():
        if key == "transform":
            applies = name in roles.numeric
        elif key in ("buckets", "keep_value"):
            applies = name in roles.numeric and not is_vector
        elif key == "value_separator":
            applies = name in roles.multi_valued or is_vector
        elif key in ("weighted", "weights"):
            applies = name in roles.multi_valued
        else:
            applies = name in roles.categorical + roles.multi_valued
        if value is not None and not applies:
            column = "a column of vectors" if is_vector else f"a column in {roles.columns[name]}"
            raise ShardwrightError(f"data.per_column.{name}.{key} does not apply to {column}")


def _tables(config: ClickFiles, overrides: dict[str, ColumnOverride]) -> dict[str, IdTable]:
    """The table of each id column. What one column asks of a shared table holds for all."""
    table_names = {
        column: module_name(override.table or column) for column, override in overrides.items()
    }
    tables = {}
    for name in dict.fromkeys(table_names.values()):
        sharing = [overrides[column] for column in overrides if table_names[column] == name]
        settings = {}
        for key in ("ids", "min_count", "max_table_rows", "eviction", "expire_after"):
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
            expire_after=settings["expire_after"],
        )
        if table.ids == "hash" and table.max_rows is None:
            raise ShardwrightError(f"to hash '{name}', give its rows: data.max_table_rows=N")
        tables[name] = table
    return {column: tables[name] for column, name in table_names.items()}
