"""Our own kernels for tables, from tables.c. They trust their ids, as FBGEMM's do."""

from array import array
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.kernels.bags import FUSED_RULES, Bags, BagsGradient, Lanes

_layouts: WeakKeyDictionary[Lanes, "array[int]"] = WeakKeyDictionary()


def _layout(lanes: Lanes) -> "array[int]":
    """The lanes as an array of the struct `Lane` in tables.c."""
    if lanes not in _layouts:
        fields = array("q")
        for shard, column in zip(lanes.shards, lanes.edges, strict=False):
            state = shard.views["sum"].matrix.data_ptr() if "sum" in shard.views else 0
            fields.extend((shard.weight.data_ptr(), state, shard.place.width, column))
        _layouts[lanes] = fields
    return _layouts[lanes]


def _bag_arguments(bags: Bags) -> tuple[extension.Argument, ...]:
    """The arguments `starts, ids, scales, lengths, bags` of `pool` and `update` in tables.c."""
    return array("q", bags.starts), bags.ids, bags.weights, bags.lengths, bags.count


def pool(bags: Bags) -> Tensor:
    """The weighted sum of each bag of every lane, in one call: [count, all lanes' columns]."""
    lanes = bags.lanes
    width = lanes.edges[-1]
    pooled = torch.empty(bags.count, width, dtype=torch.float32, device="cpu")
    extension.call(
        extension.TABLES,
        "pool",
        _layout(lanes),
        len(lanes.shards),
        *_bag_arguments(bags),
        pooled,
        width,
        torch.get_num_threads(),
    )
    return pooled


def update(gradient: BagsGradient, lanes: range, optimizer: str, lr: float, eps: float) -> None:
    """Sum by row and apply the gradient of these lanes, which hold all lanes of their shards."""
    bags = gradient.bags
    stride = bags.lanes.edges[-1]
    rule = FUSED_RULES.index(optimizer)
    lr_and_eps = array("d", (lr, eps))
    extension.call(
        extension.TABLES,
        "update",
        _layout(bags.lanes),
        lanes.start,
        lanes.stop,
        *_bag_arguments(bags),
        gradient.values,
        stride,
        rule,
        lr_and_eps,
        torch.get_num_threads(),
    )
