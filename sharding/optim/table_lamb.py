"""LAMB for tables. Its norms are over whole tables, and stay on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim.moments import bias_corrections, update_moments
from shardwright.sharding.optim.moving_rows import all_blocks
from shardwright.sharding.tables.joint import joint_gradients
from shardwright.sharding.tables.reduction import ByShard, by_table
from shardwright.sharding.tables.table import Shard, Table
from shardwright.sharding.transfer import upload


def lamb(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    weight_norms_sq = _squared_weight_norms(tables, comm)
    joints, others = joint_gradients(shards)
    terms: list[ByShard] = [(joint.shards, joint.update_moments()) for joint in joints]
    for block in all_blocks(others):
        exp_avg, exp_avg_sq = update_moments(block, block.gradient)
        direction = _direction(block.shard.table, exp_avg, exp_avg_sq, block.read("weight"))
        terms.append(([block.shard], _squared_norm(direction)))
    direction_norms_sq = _sum_over_ranks(tables, terms, comm)
    both_positive = (weight_norms_sq > 0) & (direction_norms_sq > 0)
    trust_ratios = torch.where(both_positive, (weight_norms_sq / direction_norms_sq).sqrt(), 1.0)

    # The direction is worked out again, since keeping it could take as much memory as the table.
    numbers = {table: number for number, table in enumerate(tables)}
    changes: list[ByShard] = []
    for joint in joints:
        index = upload(np.array([numbers[shard.table] for shard in joint.shards]), comm.device)
        changes.append((joint.shards, joint.update_weights(trust_ratios[index])))
    for block in all_blocks(others):
        table = block.shard.table
        weights = block.read("weight")
        direction = _direction(table, block.read("exp_avg"), block.read("exp_avg_sq"), weights)
        norm_sq_before = _squared_norm(weights)
        weights.addcmul_(direction, trust_ratios[numbers[table]] * -table.rate)
        block.write("weight", weights)
        changes.append(([block.shard], _squared_norm(weights) - norm_sq_before))
    _keep_norms(tables, weight_norms_sq + _sum_over_ranks(tables, changes, comm))


def _direction(table: Table, exp_avg: Tensor, exp_avg_sq: Tensor, weights: Tensor) -> Tensor:
    """Adam's direction plus weight decay. All tensors are [block rows, shard width]."""
    correction1, correction2_sqrt = bias_corrections(table)
    denominator = exp_avg_sq.sqrt().div_(correction2_sqrt).add_(table.group["eps"])
    direction = torch.div(exp_avg, denominator, out=denominator).div_(correction1)
    return direction.add_(weights, alpha=table.group["weight_decay"])


def _squared_norm(values: Tensor) -> Tensor:
    """[rows, width] to [1] in fp64. Rows are summed first, so no long sum is made in fp32."""
    return values.square().sum(1).sum(0, keepdim=True, dtype=torch.float64)


def _sum_over_ranks(
    tables: Sequence[Table], terms: Sequence[ByShard], comm: Communicator
) -> Tensor:
    """[tables]: each one's sum of all ranks' `terms`. Collective."""
    return comm.all_reduce_(by_table(tables, terms, comm).sum(1))


def _kept_norms(tables: Sequence[Table]) -> Tensor:
    return torch.stack([table.squared_norm for table in tables if table.squared_norm is not None])


def _keep_norms(tables: Sequence[Table], squared_norms: Tensor) -> None:
    for table, squared_norm in zip(tables, squared_norms.unbind(), strict=True):
        table.squared_norm = squared_norm


def _squared_weight_norms(tables: Sequence[Table], comm: Communicator) -> Tensor:
    """[tables]: the squared norm of each one's weights. Collective.

    Steps keep the norms up to date, so a table is scanned only after its weights have been set.
    One rank may have set them alone, so the ranks first agree on which tables to scan.
    """
    flags = comm.on_any_rank([table.squared_norm is None for table in tables])
    stale = [table for table, is_stale in zip(tables, flags, strict=True) if is_stale]
    dynamic = [t for t, is_stale in zip(tables, flags, strict=True) if t.dynamic and not is_stale]
    if dynamic:
        _keep_norms(dynamic, _with_changes(dynamic, _kept_norms(dynamic), comm))
    if stale:
        _keep_norms(stale, _scan(stale, comm))
    for table in dynamic + stale:
        for shard in table.local_shards:
            shard.norm_change.zero_()
    return _kept_norms(tables)


def _with_changes(tables: Sequence[Table], squared_norms: Tensor, comm: Communicator) -> Tensor:
    """`squared_norms` [tables], after the keys that have been admitted and evicted. Collective."""
    changes = [([s], s.norm_change.view(1)) for table in tables for s in table.local_shards]
    return (squared_norms + _sum_over_ranks(tables, changes, comm)).clamp(min=0)


def _scan(tables: Sequence[Table], comm: Communicator) -> Tensor:
    """[tables]: the squared norms, from all weights. Collective."""
    scans = [([s], s.squared_norm().view(1)) for table in tables for s in table.local_shards]
    scanned = _sum_over_ranks(tables, scans, comm)
    # The saved figure continues a run bit for bit, if these are still the saved weights.
    saved = upload(
        np.array([table.saved_squared_norm or math.nan for table in tables]), comm.device
    )
    saved = _with_changes(tables, saved, comm)
    return torch.where(torch.isclose(saved, scanned, rtol=1e-6, atol=0), saved, scanned)
