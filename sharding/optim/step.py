"""One optimizer step of some tables: by a fused kernel where it can, else by the rules."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.sharding.kernels.bags import FUSED_RULES, BagsGradient, ShardBags
from shardwright.sharding.optim.rules import RULES, rate
from shardwright.sharding.tables.reduction import reduce_replicated
from shardwright.sharding.tables.table import Shard, Table


class _FusedUpdate(NamedTuple):
    gradient: BagsGradient
    optimizer: str
    lr: float
    eps: float


def step_tables(tables: Sequence[Table]) -> None:
    """Update those tables that have a gradient. Collective."""
    by_rule: dict[str, list[Table]] = {}
    for table in tables:
        if table.has_gradient and table.optimizer is not None:
            if table.group.get("momentum") and "momentum_buffer" not in table.state_layout():
                raise ShardwrightError(
                    f"table '{table.name}' has been given a momentum, but no state for it. Pass "
                    "momentum= to its TableOptimizer, or cycle_momentum=False to the scheduler."
                )
            if table.remapped and table.optimizer.moves_all_rows(table.group):
                raise ShardwrightError(
                    f"table '{table.name}' is dynamic or on disk, so its optimizer needs lazy=True"
                )
            table.steps += 1
            table.clock += 1
            by_rule.setdefault(table.optimizer.name, []).append(table)
    reduce_replicated(tables)
    for name, members in by_rule.items():
        fused: dict[_FusedUpdate, list[range]] = {}
        rest = []
        for shard in (shard for table in members for shard in table.shards.values()):
            if bags := _fusable(shard, name):
                eps = shard.table.group.get("eps", 0.0)
                update = _FusedUpdate(bags.gradient, name, rate(shard.table), eps)
                fused.setdefault(update, []).append(bags.lanes)
            else:
                rest.append(shard)
        for (gradient, optimizer, lr, eps), lanes in fused.items():
            for run in _joined(lanes):
                assert gradient.bags.lanes.kernel is not None
                gradient.bags.lanes.kernel.update(gradient, run, optimizer, lr, eps)
        RULES[name](members, rest)


def _fusable(shard: Shard, optimizer: str) -> ShardBags | None:
    """The shard's whole gradient, if a fused kernel can apply it as backward left it."""
    bags, group = shard.gradient.only_deferred, shard.table.group
    if (
        isinstance(bags, ShardBags)
        and bags.gradient.bags.lanes.kernel is not None
        and optimizer in FUSED_RULES
        and not group["weight_decay"]
        and "momentum_buffer" not in shard.views
        and (optimizer != "rowwise_adagrad" or shard.place.width == shard.table.dim)
    ):
        return bags
    return None


def _joined(ranges: list[range]) -> list[range]:
    runs: list[range] = []
    for lanes in sorted(ranges, key=lambda lanes: lanes.start):
        if runs and runs[-1].stop == lanes.start:
            runs[-1] = range(runs[-1].start, lanes.stop)
        else:
            runs.append(lanes)
    return runs
