"""Our plans, for TorchRec's own sharded modules."""

from typing import Any

from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Plan, TablePlan, block_ranges
from shardwright.sharding.comm.communicator import default_device
from shardwright.sharding.discovery import discover
from shardwright.sharding.integrations.torchrec import load_torchrec

_TYPES = {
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
    placed = zip(tables, plan.for_tables(shapes, plan.world_size), strict=True)
    by_weight = {table.weight: placements for table, placements in placed}
    converted = {}
    for found in (found for found in modules if not found.inner):
        pooled = isinstance(found.module, torchrec.EmbeddingBagCollection)
        if not pooled and not isinstance(found.module, torchrec.EmbeddingCollection):
            raise ShardwrightError(f"TorchRec shards only its own collections, not '{found.path}'")
        converted[found.path] = torchrec.distributed.types.EmbeddingModuleShardingPlan(
            {
                use.name: _convert(
                    by_weight[use.leaf.get_parameter("weight")], plan.world_size, pooled
                )
                for use in found.form.uses(found.module)
            }
        )
    return torchrec.distributed.types.ShardingPlan(converted)


def _convert(table: TablePlan, world_size: int, pooled: bool) -> Any:
    if obstacle := _obstacle(table, world_size, pooled):
        raise ShardwrightError(
            f"TorchRec cannot run table '{table.name}' as {table.sharding}: {obstacle}"
        )
    torchrec = load_torchrec()
    shards = sorted(table.shards, key=lambda shard: (shard.rows, shard.columns, shard.rank))
    ranks = [shard.rank for shard in shards]
    if table.sharding == "replicated":
        return torchrec.distributed.types.ParameterSharding(_TYPES[table.sharding], "dense", ranks)
    device, local_size = default_device().type, torchrec.distributed.comm.get_local_size(world_size)
    pieces = [
        torchrec.distributed.types.ShardMetadata(
            shard_offsets=[shard.rows[0], shard.columns[0]],
            shard_sizes=[shard.height, shard.width],
            placement=torchrec.distributed.sharding_plan.placement(device, shard.rank, local_size),
        )
        for shard in shards
    ]
    spec = torchrec.distributed.types.EnumerableShardingSpec(pieces)
    return torchrec.distributed.types.ParameterSharding(
        _TYPES[table.sharding], "fused", ranks, spec
    )


def _obstacle(table: TablePlan, world_size: int, pooled: bool) -> str | None:
    if table.sharding not in _TYPES:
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
