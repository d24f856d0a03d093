"""How full the dynamic tables are, and how well the caches of the tables on disk have done."""

from typing import Any

import numpy as np
from torch import nn

from shardwright.planner.plan import Plan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables.table import Table

_TABLES_SHOWN = 8


class Usage:
    def __init__(self, model: nn.Module, comm: Communicator) -> None:
        self._tables = [p.table for p in table_parameters(model).values() if p.table.remapped]
        self._comm = comm
        self.start_last_tenth()

    def start_last_tenth(self) -> None:
        self._before = [_counts(table) for table in self._tables]

    def summary(self, plan: Plan) -> dict[str, dict[str, Any]]:
        """By table. Collective."""
        own = [[_counts(t), before] for t, before in zip(self._tables, self._before, strict=True)]
        expected, found = {table.name: table.hit_rate for table in plan.tables}, {}
        totals = np.sum(self._comm.all_gather_json(own), 0)
        for table, (now, before) in zip(self._tables, totals, strict=True):
            facts: dict[str, Any] = {"rows": table.rows}
            if table.dynamic:
                facts["keys"] = int(now[0])
            if table.cache_rows:
                for name, (_, lookups, misses) in (("", now), ("_last_tenth", now - before)):
                    facts[f"hit_rate{name}"] = float(1 - misses / max(lookups, 1))
                facts["expected_hit_rate"] = expected[table.name]
            found[table.name] = facts
        return found


def _counts(table: Table) -> list[int]:
    """This rank's keys, lookups and misses."""
    shards = table.shards.values()
    return [
        table.keys_here(),
        sum(shard.cache.lookups for shard in shards if shard.cache),
        sum(shard.cache.misses for shard in shards if shard.cache),
    ]


def describe_usage(tables: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for name in sorted(tables, key=lambda name: -tables[name]["rows"])[:_TABLES_SHOWN]:
        facts, parts = tables[name], []
        if "keys" in facts:
            parts.append(f"{facts['keys']:,} keys of {facts['rows']:,}")
        if "hit_rate" in facts:
            parts.append(
                f"{facts['hit_rate']:.1%} cache hits, {facts['hit_rate_last_tenth']:.1%} in the "
                f"last tenth, {facts['expected_hit_rate']:.1%} expected when warm"
            )
        lines.append(f"Table {name}: {'; '.join(parts)}")
    return lines + ["summary.json has the other tables."] * (len(tables) > _TABLES_SHOWN)
