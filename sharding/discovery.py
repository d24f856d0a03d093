"""Finds the embedding modules and tables of an unsharded model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from shardwright.errors import ShardwrightError, listing, suggest
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.modules.sharded import (
    Sharded,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
)

_T = TypeVar("_T")

_OWN_FORMS = (ShardedEmbedding, ShardedEmbeddingBag, ShardedEmbeddingBagCollection)


@dataclass(frozen=True)
class FoundModule:
    path: str
    module: nn.Module
    form: type[Sharded]
    inner: bool  # a table's own module inside a collection


@dataclass(eq=False)
class FoundTable:
    """One weight, however many modules read it."""

    name: str
    weight: nn.Parameter
    pooled: bool
    paths: list[str] = field(default_factory=list)  # of the modules that hold it
    features: int = 0
    ids_per_sample: float = 0
    tied: bool = False  # it is also the weight of a linear layer
    dynamic: Dynamic | None = None


def discover(
    model: nn.Module, other_forms: Sequence[type[Sharded]] = ()
) -> tuple[list[FoundModule], list[FoundTable]]:
    """The modules to shard, outermost first, and their tables.

    A table is named by its collection where that name is unique, else by its module's path.
    `other_forms` are the sharded forms of other libraries' modules.
    """
    paths = {module: path for path, module in model.named_modules()}
    modules: list[FoundModule] = []
    tables: dict[int, FoundTable] = {}
    collected: set[nn.Module] = set()
    for module, path in paths.items():
        try:
            form = _sharded_form(module, (*_OWN_FORMS, *other_forms))
            uses = list(form.uses(module)) if form else []
        except ShardwrightError as error:
            raise ShardwrightError(f"cannot shard '{path or 'the model'}': {error}") from None
        if form is None:
            continue
        modules.append(FoundModule(path, module, form, module in collected))
        for leaf, name, features, ids_per_sample, dynamic in () if module in collected else uses:
            collected.add(leaf)
            assert isinstance(leaf.weight, nn.Parameter)
            new = FoundTable(
                name or paths[leaf] or "weight", leaf.weight, isinstance(leaf, nn.EmbeddingBag)
            )
            table = tables.setdefault(id(leaf.weight), new)
            table.paths.append(paths[leaf])
            table.dynamic = table.dynamic or dynamic
            table.features += features
            table.ids_per_sample += features if ids_per_sample is None else ids_per_sample
    counts = Counter(table.name for table in tables.values())
    linear = {id(module.weight) for module in paths if isinstance(module, nn.Linear)}
    for table in tables.values():
        table.tied = id(table.weight) in linear
        if counts[table.name] > 1:
            table.name = table.paths[0]
    return modules, list(tables.values())


def _sharded_form(module: nn.Module, forms: Sequence[type[Sharded]]) -> type[Sharded] | None:
    if isinstance(module, Sharded):
        raise ShardwrightError("it is sharded already")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise ShardwrightError("shard the model first, and then wrap it in DistributedDataParallel")
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise ShardwrightError("it is a lazy module that has not been called yet")
    for form in forms:
        if isinstance(module, form.replaces):
            if type(module).forward is not form.replaces.forward or "forward" in vars(module):
                raise ShardwrightError(
                    f"{type(module).__name__} overrides the forward() of {form.replaces.__name__}. "
                    f"Make it a module that holds an {form.replaces.__name__} and calls it."
                )
            return form
    return None


def by_table(
    setting: _T | Mapping[str, _T], tables: list[FoundTable], argument: str, default: _T | None
) -> dict[str, _T]:
    """A setting given for all tables, or by table name or module path, as a dict by table name.

    Without a `default`, a dict must cover every table that is not frozen.
    """
    if not isinstance(setting, Mapping):
        return {table.name: setting for table in tables}
    names = {alias: table.name for table in tables for alias in (*table.paths, table.name)}
    for key in setting:
        if key not in names:
            raise ShardwrightError(
                f"{argument} names '{key}', which is no table of the model. "
                + suggest(str(key), (table.name for table in tables))
            )
    chosen = {names[key]: value for key, value in setting.items()}
    if default is not None:
        return {table.name: chosen.get(table.name, default) for table in tables}
    if missing := [t.name for t in tables if t.name not in chosen and t.weight.requires_grad]:
        raise ShardwrightError(f"{argument} has no entry for the tables {listing(missing)}")
    return chosen
