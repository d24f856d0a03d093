"""Finds the embedding modules and tables of an unsharded model."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from shardwright.errors import ShardwrightError, listing, suggest
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.modules.shardable import check_module, check_unaliased, checked_uses
from shardwright.sharding.modules.sharded import (
    Sharded,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    TableUse,
)
from shardwright.sharding.modules.sharded_collections import (
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)

_T = TypeVar("_T")

_BUILTIN_FORMS = (
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)


@dataclass(frozen=True)
class DiscoveredModule:
    """An embedding module of the model, and the sharded class that will replace its class."""

    path: str
    module: nn.Module
    form: type[Sharded]
    in_collection: bool  # it holds the weight of one table of a collection


@dataclass(eq=False)
class DiscoveredTable:
    """One embedding weight, however many modules read it."""

    name: str
    weight: nn.Parameter  # [rows, dim]
    pooled: bool
    paths: list[str] = field(default_factory=list)  # of the modules that hold the weight
    features: int = 0
    ids_per_sample: float = 0
    tied: bool = False  # the weight is also that of a linear layer
    padded: bool = False  # a module that reads it has a padding_idx
    dynamic: Dynamic | None = None
    in_own_collection: bool = False


def discover(
    model: nn.Module,
    other_forms: Sequence[type[Sharded]] = (),
    excluded: Collection[nn.Module] = (),
) -> tuple[list[DiscoveredModule], list[DiscoveredTable]]:
    """The modules to shard, outermost first, and their tables.

    A table is named by its collection where that name is unique, else by its module's path.
    `other_forms` are the sharded forms of other libraries' modules. The `excluded` stay plain.
    """
    paths = {module: path for path, module in model.named_modules()}
    modules: list[DiscoveredModule] = []
    tables: dict[int, DiscoveredTable] = {}  # by the id of the weight
    seen_leaves: set[nn.Module] = set()
    forms: Sequence[type[Sharded]] = (*_BUILTIN_FORMS, *other_forms)
    for module, path in paths.items():
        check_module(module, path)
        form = next((form for form in forms if isinstance(module, form.replaces)), None)
        if form is None:
            continue
        in_collection = module in seen_leaves
        if module in excluded:
            _check_excluded(module, path, in_collection=in_collection)
            continue
        try:
            uses = checked_uses(module, form)
        except ShardwrightError as error:
            remedy = ""
            if path and not in_collection:
                remedy = f" To keep it plain, pass exclude=['{path}']."
            raise ShardwrightError(
                f"cannot shard '{path or 'the model'}': {str(error).rstrip('.')}.{remedy}"
            ) from None
        modules.append(DiscoveredModule(path, module, form, in_collection))
        if in_collection:  # the collection's uses have counted this module's table
            continue
        for use in uses:
            seen_leaves.add(use.leaf)
            _record_use(tables, use, paths[use.leaf])

    check_unaliased(model, weight_ids=tables.keys())
    for module in excluded:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and id(module.weight) in tables:
            raise ShardwrightError(
                f"'{paths[module]}' is excluded, but shares its weight with "
                f"'{tables[id(module.weight)].paths[0]}'. Exclude both, or neither."
            )
    name_counts = Counter(table.name for table in tables.values())
    linear_weight_ids = {id(module.weight) for module in paths if isinstance(module, nn.Linear)}
    for table in tables.values():
        table.tied = id(table.weight) in linear_weight_ids
        if name_counts[table.name] > 1:
            table.name = table.paths[0]
    return modules, list(tables.values())


def _check_excluded(module: nn.Module, path: str, *, in_collection: bool) -> None:
    if in_collection:
        raise ShardwrightError(
            f"'{path}' is one table of a collection, so it cannot be excluded by itself. Exclude "
            "the collection, or give the table the sharding 'replicated'."
        )
    is_leaf = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if not is_leaf and any(parameter.is_meta for parameter in module.parameters()):
        raise ShardwrightError(
            f"the collection '{path}' is excluded, so its tables need values: it can be neither "
            "dynamic nor on the meta device"
        )


def _record_use(tables: dict[int, DiscoveredTable], use: TableUse, leaf_path: str) -> None:
    """Add `use` to its table's totals. The first use of a weight adds the table to `tables`."""
    weight = use.leaf.weight
    assert isinstance(weight, nn.Parameter)
    if id(weight) not in tables:
        tables[id(weight)] = DiscoveredTable(
            name=use.name or leaf_path or "weight",
            weight=weight,
            pooled=isinstance(use.leaf, nn.EmbeddingBag),
        )
    table = tables[id(weight)]
    table.paths.append(leaf_path)
    table.dynamic = table.dynamic or use.dynamic
    table.in_own_collection |= use.in_own_collection
    table.padded |= use.leaf.padding_idx is not None
    table.features += use.features
    table.ids_per_sample += use.features if use.ids_per_sample is None else use.ids_per_sample


def setting_by_table(
    setting: _T | Mapping[str, _T], tables: list[DiscoveredTable], argument: str, default: _T | None
) -> dict[str, _T]:
    """A setting given for all tables, or by table name or module path, as a dict by table name.

    Without a `default`, a dict must cover every table that is not frozen. `argument` is the
    name of the setting, for error messages.
    """
    if not isinstance(setting, Mapping):
        return {table.name: setting for table in tables}
    name_by_alias = {alias: table.name for table in tables for alias in (*table.paths, table.name)}
    for key in setting:
        if key not in name_by_alias:
            raise ShardwrightError(
                f"{argument} names '{key}', which is no table of the model. "
                + suggest(str(key), (table.name for table in tables))
            )
    by_name = {name_by_alias[key]: value for key, value in setting.items()}
    if default is not None:
        return {table.name: by_name.get(table.name, default) for table in tables}
    missing = [
        table.name for table in tables if table.name not in by_name and table.weight.requires_grad
    ]
    if missing:
        raise ShardwrightError(f"{argument} has no entry for the tables {listing(missing)}")
    return by_name
