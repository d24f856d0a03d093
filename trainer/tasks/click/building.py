"""Builds a click model from its class and keys, and does for a task all that needs no label."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwright.conf.targets import Target
from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.collection_base import TableCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.meta_tables import MetaTables
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.importing import construct, import_target


def build_model(
    target: Target, features: ModelFeatures, tables: MetaTables | None, *, use_extension: bool
) -> nn.Module:
    """With `tables`, they are on the meta device. `use_extension` allows our blocks' C kernels."""
    kind = import_target("model", target.path)
    with tables.building() if tables else contextlib.nullcontext():
        model = construct("model", kind, target, features)
    if not isinstance(model, nn.Module):
        raise ShardwrightError(
            f"model._target_={target.path} must be a torch.nn.Module, not a {type(model).__name__}"
        )
    for module in model.modules():
        if isinstance(module, Mlp | DotInteraction):
            module.use_extension &= use_extension
    return model


def dense_blocks(model: nn.Module) -> list[nn.Module]:
    """What FSDP2 gathers one at a time: each `Mlp`, and each entry of a ModuleList or Sequential.

    An `Mlp` is one block, since our C kernels take all its layers in one call. A module that holds
    a table, or shares a parameter, is no block.
    """
    holders = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def can_be_block(module: nn.Module) -> bool:
        has_table = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
        has_forward = type(module).forward is not nn.Module.forward
        return has_forward and not has_table and {holders[p] for p in module.parameters()} == {1}

    def blocks_below(parent: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
        for child in parent.children():
            if (is_list or isinstance(child, Mlp)) and can_be_block(child):
                yield child
            else:
                yield from blocks_below(child)

    return list(blocks_below(model))


class ModelBuilder:
    """The methods of a `Task` that concern its model alone."""

    def __init__(self, target: Target, features: ModelFeatures, *, use_extension: bool) -> None:
        self._build = functools.partial(build_model, target, features, use_extension=use_extension)
        self._meta_tables = MetaTables()
        self._collections: list[TableCollection] = []

    def build_model(self, tables_device: str = "meta") -> nn.Module:
        self._meta_tables = MetaTables()
        return self._build(self._meta_tables if tables_device == "meta" else None)

    def initialise(self, model: nn.Module) -> None:
        self._meta_tables.replay()
        self._collections = [m for m in model.modules() if isinstance(m, TableCollection)]

    def dense_blocks(self, model: nn.Module) -> list[nn.Module]:
        return dense_blocks(model)

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": parameters}]

    def prefetch(self, model: nn.Module, batch: Any) -> None:
        """A collection that the model then gives other ids sends those afresh."""
        ids: JaggedBatch = batch.ids
        for collection in self._collections:
            collection.prefetch(ids)
