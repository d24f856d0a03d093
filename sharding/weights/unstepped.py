"""Warns of tables that get gradients but are never stepped, as when a loop steps only the rest.

A table misses an update when it has a new gradient, and some optimizer steps or the gradient is
cleared. Backward passes that accumulate count once. A table is watched until it is seen to step.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.errors import listing
from shardwright.sharding.tables.table import Table

# Missed updates before the warning. A loop may drop its first batches, or step its tables rarely.
_PATIENCE = 12
# How many misses another optimizer's step counts for, while none was made for the table.
_WITHOUT_OPTIMIZER = 4


def warn_if_never_stepped(tables: Iterable[Table]) -> None:
    """Watch the tables of one model, which gets one warning at most."""
    watches = _active_watches()
    watches.add(_Watch(tables))


def stop_watching(table: Table) -> None:
    """For a table whose optimizer is known to be in the loop, even if it has not stepped yet."""
    for watch in _active_watches():
        watch.release(table)


@functools.cache
def _active_watches() -> "WeakSet[_Watch]":
    """The watches that hear of every optimizer's step. Each lives as long as it has a table."""
    watches: WeakSet[_Watch] = WeakSet()

    def before_step(optimizer: object, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling() and watches:
            for watch in list(watches):
                watch.before_any_step()

    register_optimizer_step_pre_hook(before_step)
    return watches


class _Watch:
    """Counts the updates that a model's tables miss. The tables' callbacks keep it alive."""

    def __init__(self, tables: Iterable[Table]) -> None:
        # Each table's step count at its first miss. A loaded checkpoint may have set it above 0.
        self._steps: dict[Table, int | None] = dict.fromkeys(tables)
        self._misses: Counter[Table] = Counter()
        for table in self._steps:
            table.on_clear = self._count_misses

    def before_any_step(self) -> None:
        for table in [table for table in self._steps if table.new_gradient]:
            has_optimizer = "params" in table.group
            self._count_misses(table, 1 if has_optimizer else _WITHOUT_OPTIMIZER)

    def release(self, table: Table) -> None:
        if table in self._steps:
            table.on_clear = None
            del self._steps[table], self._misses[table]

    def _count_misses(self, table: Table, count: int = 1) -> None:
        table.new_gradient = False
        if table not in self._steps:  # the warning has just been given for another table
            return
        if self._steps[table] not in (None, table.steps):
            self.release(table)
            return
        self._steps[table] = table.steps
        self._misses[table] += count
        if self._misses[table] >= _PATIENCE:
            self._warn()

    def _warn(self) -> None:
        names = [f"'{table.name}'" for table in self._misses if table.steps == self._steps[table]]
        for table in list(self._steps):
            self.release(table)
        warnings.warn(
            f"the sharded tables {listing(names)} get gradients but are never stepped, so they do "
            "not learn. Call step() on get_fused_optimizers(model) as well, or freeze them with "
            "requires_grad_(False).",
            stacklevel=1,  # the user's loop is at no fixed depth
        )
