"""One optimizer step of some tables: by a fused kernel where it can, else by `rules.py`."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.sharding.kernels.bags import FUSED_RULES, BagsGradient, ShardBags
from shardwright.sharding.optim.rules import RULES, learning_rate
from shardwright.sharding.tables.reduction import reduce_replicated
from shardwright.sharding.tables.table import Shard, Table


class _FusedUpdate(NamedTuple):
    """The arguments of a kernel's update. Shards that agree in all of them can share a call."""

    gradient: BagsGradient
    optimizer: str
    lr: float
    eps: float


def step_tables(tables: Sequence[Table]) -> None:
    """Update those tables that have a gradient. Collective."""
    by_rule: dict[str, list[Table]] = {}
    for table in tables:
        if table.has_gradient and table.optimizer is not None:
            _check_settings(table)
            table.steps += 1
            table.clock += 1
            by_rule.setdefault(table.optimizer.name, []).append(table)
    reduce_replicated(tables)
    for name, rule_tables in by_rule.items():
        unfused_shards = _apply_fused_updates(rule_tables, name)
        RULES[name](rule_tables, unfused_shards)


def _check_settings(table: Table) -> None:
    """Refuse settings that the table cannot follow. A scheduler may change them at any step."""
    assert table.optimizer is not None
    if table.group.get("momentum") and "momentum_buffer" not in table.state_layout():
        raise ShardwrightError(
            f"table '{table.name}' has been given a momentum, but no state for it. Pass "
            "momentum= to its TableOptimizer, or cycle_momentum=False to the scheduler."
        )
    if table.remapped and table.optimizer.moves_all_rows(table.group):
        raise ShardwrightError(
            f"table '{table.name}' is dynamic or on disk, so its optimizer needs lazy=True"
        )


def _apply_fused_updates(tables: Sequence[Table], optimizer: str) -> list[Shard]:
    """Update the local shards that a fused kernel can serve. Returns the other local shards."""
    ranges_by_update: dict[_FusedUpdate, list[range]] = {}
    unfused_shards = []
    for table in tables:
        for shard in table.shards.values():
            bags = _fusable_gradient(shard, optimizer)
            if bags is None:
                unfused_shards.append(shard)
                continue
            eps = table.group.get("eps", 0.0)
            update = _FusedUpdate(bags.gradient, optimizer, lr=learning_rate(table), eps=eps)
            ranges_by_update.setdefault(update, []).append(bags.lanes)
    for update, ranges in ranges_by_update.items():
        kernel = update.gradient.bags.lanes.kernel
        assert kernel is not None
        for feature_shards in _merge_adjacent(ranges):
            kernel.update(update.gradient, feature_shards, update.optimizer, update.lr, update.eps)
    return unfused_shards


def _fusable_gradient(shard: Shard, optimizer: str) -> ShardBags | None:
    """The shard's whole gradient, if a fused kernel can apply it as backward left it."""
    bags = shard.gradient.only_deferred
    group = shard.table.group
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


def _merge_adjacent(ranges: list[range]) -> list[range]:
    """`ranges` in ascending order, joined wherever one stops at the start of the next."""
    merged: list[range] = []
    for span in sorted(ranges, key=lambda span: span.start):
        if merged and merged[-1].stop == span.start:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return merged
