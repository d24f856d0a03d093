"""How full the dynamic tables are, and how well the tables' caches have done."""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from shardwright.planner.plan import Plan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables.table import Table

_TABLES_SHOWN = 8


class _Counts(NamedTuple):
    """Of one table: the keys that it holds, and its cache's lookups and misses so far."""

    keys: int
    lookups: int
    misses: int

    @property
    def hit_rate(self) -> float:
        return float(1 - self.misses / max(self.lookups, 1))


class Usage:
    """Reads the counters of the remapped tables, for the whole run and for its last tenth."""

    def __init__(self, model: nn.Module, comm: Communicator) -> None:
        self._tables = [p.table for p in table_parameters(model).values() if p.table.remapped]
        self._comm = comm
        self.start_last_tenth()

    def start_last_tenth(self) -> None:
        self._before = [_local_counts(table) for table in self._tables]

    def summary(self, plan: Plan) -> dict[str, dict[str, Any]]:
        """The usage of each table, by name, over all ranks. Collective."""
        local = [
            [list(_local_counts(table)), list(before)]
            for table, before in zip(self._tables, self._before, strict=True)
        ]
        expected_hit_rates = {table.name: table.hit_rate for table in plan.tables}
        totals = np.sum(self._comm.all_gather_json(local), axis=0)  # [tables, 2, 3]
        by_table = {}
        for table, (now, before) in zip(self._tables, totals, strict=True):
            whole_run = _Counts(*now)
            usage: dict[str, Any] = {"rows": table.rows}
            if table.dynamic:
                usage["keys"] = int(whole_run.keys)
            if table.cache_rows:
                usage["hit_rate"] = whole_run.hit_rate
                usage["hit_rate_last_tenth"] = _Counts(*(now - before)).hit_rate
                usage["expected_hit_rate"] = expected_hit_rates[table.name]
            by_table[table.name] = usage
        return by_table


def _local_counts(table: Table) -> _Counts:
    if not table.counted_here:  # every replica has the keys, and makes the lookups, of all
        return _Counts(keys=0, lookups=0, misses=0)
    caches = [shard.cache for shard in table.shards.values() if shard.cache]
    return _Counts(
        keys=table.keys_here(),
        lookups=sum(cache.lookups for cache in caches),
        misses=sum(cache.misses for cache in caches),
    )


def describe_usage(tables: dict[str, dict[str, Any]]) -> list[str]:
    """A line for each of the largest tables of `Usage.summary`."""
    lines = []
    for name in sorted(tables, key=lambda name: -tables[name]["rows"])[:_TABLES_SHOWN]:
        usage = tables[name]
        clauses = []
        if "keys" in usage:
            clauses.append(f"{usage['keys']:,} keys of {usage['rows']:,}")
        if "hit_rate" in usage:
            clauses.append(
                f"{usage['hit_rate']:.1%} cache hits, {usage['hit_rate_last_tenth']:.1%} in the "
                f"last tenth, {usage['expected_hit_rate']:.1%} expected when warm"
            )
        lines.append(f"Table {name}: {'; '.join(clauses)}")
    if len(tables) > _TABLES_SHOWN:
        lines.append("summary.json has the other tables.")
    return lines
