"""Joining matrices, as in `torch.cat([users.weight, items.weight])`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.layout import Layout
from shardwright.sharding.weights.derived import wrap
from shardwright.sharding.weights.rules.operands import on_plain_tensors
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tiles import Tiles


@rule("cat", "concat", "concatenate", "vstack", "hstack")
def _concatenate(call: Call) -> Any:
    """The result stays sharded, unless most of its values are plain already."""
    matrices = call.args[0]
    sharded = [matrix for matrix in matrices if isinstance(matrix, StoragelessTensor)]
    mostly_plain = 2 * sum(map(Tensor.numel, sharded)) <= sum(map(Tensor.numel, matrices))
    if mostly_plain or any(matrix.dim() != 2 for matrix in matrices):
        return on_plain_tensors(call)
    default = 1 if call.name == "hstack" else 0
    axis = range(2)[call.argument(1, "dim", call.kwargs.get("axis", default))]
    lead = max(sharded, key=lambda matrix: matrix.tile_layout.comm.size)
    if len({matrix.shape[1 - axis] for matrix in matrices}) > 1:
        shapes = [list(matrix.shape) for matrix in matrices]
        lead.refuse(f"{call.name} of {shapes} along axis {axis}", "Check the shapes.")

    comm = lead.tile_layout.comm
    blocks = [_tiles_of(matrix, lead.table.name, comm) for matrix in matrices if matrix.shape[axis]]
    if axis == 0:
        return wrap(lead.table, _one_below_another(blocks, comm))
    transposed = _one_below_another([block.transposed() for block in blocks], comm)
    return wrap(lead.table, transposed.transposed())


def _tiles_of(matrix: Tensor, name: str, comm: Communicator) -> Tiles:
    """A plain matrix becomes one tile on rank 0."""
    if isinstance(matrix, StoragelessTensor):
        return matrix.tiles()
    layout = Layout(comm, (0, matrix.shape[0]), (0, matrix.shape[1]), owners=((0,),))
    parts = dict.fromkeys(layout.local_tiles, matrix)
    return Tiles(name, layout, parts, stub=matrix[:0, :0]).noting(matrix)


def _one_below_another(blocks: Sequence[Tiles], comm: Communicator) -> Tiles:
    """Collective if a block's columns are cut."""
    _, width = blocks[0].layout.shape
    blocks = [
        block.moved_to(replace(block.layout.with_whole_rows(width), comm=comm)) for block in blocks
    ]
    stub = torch.cat([block.stub for block in blocks])
    row_cuts = [0]
    owners: list[tuple[int, ...]] = []
    parts = {}
    for block in blocks:
        top = row_cuts[-1]
        row_cuts.extend(top + cut for cut in block.layout.row_cuts[1:])
        owners.extend(block.layout.owners)
        for tile, part in block.parts.items():
            rows = (top + tile.rows[0], top + tile.rows[1])
            parts[ShardPlan(tile.rank, rows, tile.columns)] = part.to(stub.dtype, copy=True)
    layout = Layout(comm, tuple(row_cuts), (0, width), tuple(owners))
    return Tiles(blocks[0].name, layout, parts, stub).noting(*(block.digest for block in blocks))
