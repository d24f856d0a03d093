"""Our own kernels for tables, from tables.c. They trust their ids, as FBGEMM's do."""

from array import array
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.kernels.bags import FUSED_RULES, Bags, BagsGradient, Lanes

_layouts: WeakKeyDictionary[Lanes, "array[int]"] = WeakKeyDictionary()


def _layout(lanes: Lanes) -> "array[int]":
    if lanes not in _layouts:
        words = _layouts[lanes] = array("q")
        for shard, column in zip(lanes.shards, lanes.edges, strict=False):
            state = shard.views["sum"].matrix.data_ptr() if "sum" in shard.views else 0
            words.extend((shard.weight.data_ptr(), state, shard.place.width, column))
    return _layouts[lanes]


def _inputs(bags: Bags) -> tuple[extension.Argument, ...]:
    return array("q", bags.starts), bags.ids, bags.weights, bags.lengths, bags.count


def pool(bags: Bags) -> Tensor:
    """The weighted sum of each bag of every lane, in one call: [count, all lanes' columns]."""
    lanes, width = bags.lanes, bags.lanes.edges[-1]
    pooled = torch.empty(bags.count, width, dtype=torch.float32, device="cpu")
    arguments = _layout(lanes), len(lanes.shards), *_inputs(bags), pooled, width
    extension.call(extension.TABLES, "pool", *arguments, torch.get_num_threads())
    return pooled


def update(gradient: BagsGradient, lanes: range, optimizer: str, lr: float, eps: float) -> None:
    """Sum by row and apply the gradient of these lanes, which hold all lanes of their shards."""
    bags = gradient.bags
    where = _layout(bags.lanes), lanes.start, lanes.stop, *_inputs(bags)
    rule = FUSED_RULES.index(optimizer), array("d", (lr, eps))
    values = gradient.values, bags.lanes.edges[-1]
    extension.call(extension.TABLES, "update", *where, *values, *rule, torch.get_num_threads())
