"""Converts a `Plan` to a `ShardingPlan`, for TorchRec's sharded modules."""

from typing import Any

from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Plan, TablePlan, block_ranges
from shardwright.sharding.comm.communicator import default_device
from shardwright.sharding.discovery import discover
from shardwright.sharding.integrations.torchrec import load_torchrec

_SHARDING_TYPES = {
    "table_wise": "table_wise",
    "row_wise": "row_wise",
    "column_wise": "column_wise",
    "replicated": "data_parallel",
}


def to_torchrec_plan(plan: Plan, model: nn.Module) -> Any:
    """`plan` as a TorchRec `ShardingPlan`, for the TorchRec collections of the unsharded `model`.

    >>> shard_modules(model, plan=sw.to_torchrec_plan(plan, model))

    A placement that TorchRec cannot run is refused.
    """
    torchrec = load_torchrec()
    from shardwright.sharding.integrations.torchrec.modules import FORMS

    modules, tables = discover(model, FORMS)
    shapes = {table.name: (table.weight.shape[0], table.weight.shape[1]) for table in tables}
    if plan.replicas > 1:
        raise ShardwrightError("a plan for TorchRec cannot have replicas: plan with replicas=1")
    table_plans = plan.for_tables(shapes, plan.world_size)
    plan_by_weight = {
        table.weight: table_plan for table, table_plan in zip(tables, table_plans, strict=True)
    }
    types = torchrec.distributed.types
    module_plans = {}
    for discovered in modules:
        if discovered.in_collection:
            continue
        pooled = isinstance(discovered.module, torchrec.EmbeddingBagCollection)
        if not pooled and not isinstance(discovered.module, torchrec.EmbeddingCollection):
            raise ShardwrightError(
                f"TorchRec shards only its own collections, not '{discovered.path}'"
            )
        shardings = {}
        for use in discovered.form.uses(discovered.module):
            table_plan = plan_by_weight[use.leaf.get_parameter("weight")]
            shardings[use.name] = _parameter_sharding(table_plan, plan.world_size, pooled)
        module_plans[discovered.path] = types.EmbeddingModuleShardingPlan(shardings)
    return types.ShardingPlan(module_plans)


def _parameter_sharding(table: TablePlan, world_size: int, pooled: bool) -> Any:
    """One table's plan as a TorchRec `ParameterSharding`."""
    obstacle = _obstacle(table, world_size, pooled)
    if obstacle:
        raise ShardwrightError(
            f"TorchRec cannot run table '{table.name}' as {table.sharding}: {obstacle}"
        )
    torchrec = load_torchrec()
    types = torchrec.distributed.types
    shards = sorted(table.shards, key=lambda shard: (shard.rows, shard.columns, shard.rank))
    ranks = [shard.rank for shard in shards]
    if table.sharding == "replicated":
        return types.ParameterSharding(
            sharding_type=_SHARDING_TYPES[table.sharding], compute_kernel="dense", ranks=ranks
        )
    device = default_device().type
    local_size = torchrec.distributed.comm.get_local_size(world_size)
    shard_metadata = [
        types.ShardMetadata(
            shard_offsets=[shard.rows[0], shard.columns[0]],
            shard_sizes=[shard.height, shard.width],
            placement=torchrec.distributed.sharding_plan.placement(device, shard.rank, local_size),
        )
        for shard in shards
    ]
    return types.ParameterSharding(
        sharding_type=_SHARDING_TYPES[table.sharding],
        compute_kernel="fused",
        ranks=ranks,
        sharding_spec=types.EnumerableShardingSpec(shard_metadata),
    )


def _obstacle(table: TablePlan, world_size: int, pooled: bool) -> str | None:
    """Why TorchRec cannot run this table's plan, or None if it can."""
    if table.sharding not in _SHARDING_TYPES:
        return "it has no such layout"
    if any(shard.width % 4 or not shard.width for shard in table.shards):
        return "the width of each shard must be a multiple of 4"
    if table.sharding == "replicated" and not pooled:
        return "its replicated EmbeddingCollection gives wrong results"
    if table.sharding == "row_wise":
        blocks = list(enumerate(block_ranges(table.rows, world_size)))
        if len(blocks) < world_size:
            return f"{table.rows} rows would leave one of {world_size} ranks an empty shard"
        if sorted((shard.rank, shard.rows) for shard in table.shards) != blocks:
            return "it needs equal stripes on all ranks, in rank order"
    elif any(shard.height < table.rows for shard in table.shards):
        return "its shards must hold all rows"
    return None
