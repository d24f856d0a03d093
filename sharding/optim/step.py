"""One optimizer step of some tables: by a fused kernel where it can, else by `rules.py`.

With hundreds of tables, a function call for each costs more than its update. So few are made.
"""

from collections import defaultdict
from collections.abc import Sequence

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels.bags import BagsGradient, FusedUpdate
from shardwright.sharding.optim.rules import RULES
from shardwright.sharding.tables.expiry import expire_keys
from shardwright.sharding.tables.joint import joint_gradients
from shardwright.sharding.tables.reduction import by_communicator, reduce_replicated
from shardwright.sharding.tables.table import Shard, Table


def step_tables(tables: Sequence[Table]) -> None:
    """Update those tables that have a gradient. Collective."""
    stepping = [table for table in tables if table.has_gradient]
    _prepare_settings(stepping)
    for comm, group in by_communicator(stepping).items():
        _step_group(group, comm.named("the tables' step()"))


def _step_group(tables: list[Table], comm: Communicator) -> None:
    reduce_replicated(tables, comm)
    for table in tables:
        table.steps += 1
        table.clock += 1
    shards = [shard for table in tables for shard in table.local_shards]
    remaining = _update_held(shards)
    remaining = _update_fused(remaining)
    unfused_shards: dict[str, list[Shard]] = defaultdict(list)
    for shard in remaining:
        unfused_shards[shard.table.rule].append(shard)
    for name in dict.fromkeys([table.rule for table in tables]):
        rule_tables = [table for table in tables if table.rule == name]
        RULES[name](rule_tables, unfused_shards[name], comm)
    # A rank with no shard to update has not waited for what it sent.
    tables[0].comm.finish_messages()
    for table in tables:
        if table.dynamic and table.dynamic.expire_after:
            expire_keys(table)


def _update_held(shards: list[Shard]) -> list[Shard]:
    """Update the shards whose gradients a kernel holds, and can apply alone. Returns the others."""
    alone = [shard for shard in shards if not shard.table.step_spans_shards]
    joints, others = joint_gradients(alone)
    for joint in joints:
        joint.update()
    return others + [shard for shard in shards if shard.table.step_spans_shards]


def _update_fused(shards: list[Shard]) -> list[Shard]:
    """Update the shards that have one pass, if its kernel has their rule. Returns the others."""
    updates_by_gradient: dict[BagsGradient, dict[Shard, FusedUpdate]] = defaultdict(dict)
    others = []
    for shard in shards:
        gradient = shard.gradient.only_deferred
        if (
            type(gradient) is BagsGradient
            and gradient.fusable
            and (update := gradient.kernel.fused_update(shard.table))
        ):
            updates_by_gradient[gradient][shard] = update
        else:
            others.append(shard)
    for gradient, updates in updates_by_gradient.items():
        gradient.kernel.update(gradient.bags, gradient.values, updates)
    return others


def _prepare_settings(tables: Sequence[Table]) -> None:
    """Set each table's `rate` and `moves_all_rows`, and refuse settings that it cannot follow.

    A scheduler may change them at any step. `steps` does not count this step yet.
    """
    for table in tables:
        assert table.optimizer is not None
        group = table.group
        if "momentum" in group and group["momentum"] and "momentum_buffer" not in table.state_names:
            raise ShardwrightError(
                f"table '{table.name}' has been given a momentum, but no state for it. Pass "
                "momentum= to its TableOptimizer, or cycle_momentum=False to the scheduler."
            )
        table.rate = float(group["lr"]) / (1 + table.steps * float(group.get("lr_decay", 0)))
        table.moves_all_rows = table.optimizer.moves_all_rows(group)
        if table.remapped and table.moves_all_rows:
            raise ShardwrightError(
                f"table '{table.name}' is dynamic or cached, so its optimizer needs lazy=True"
            )
