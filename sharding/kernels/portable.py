"""Lookups in plain torch ops: any device, any dtype, and the cross-check for FBGEMM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, BagsGradient


def pool(bags: Bags, dtype: torch.dtype) -> Tensor:
    """The weighted sum of each bag, summed in `dtype`: [count, all lanes' columns]."""
    edges = bags.lanes.edges
    pooled = torch.empty(bags.count, edges[-1], dtype=dtype, device=bags.ids.device)
    if not bags.count:
        return pooled
    for lane, shard in enumerate(bags.lanes.shards):
        span = bags.span(range(lane, lane + 1))
        ids = bags.ids[span]
        rows = shard.weight
        if rows.dtype != dtype:  # widen the rows first, or partial sums would be rounded
            distinct, ids = torch.unique(ids, return_inverse=True)
            rows = rows.index_select(0, distinct).to(dtype)
        pooled[:, edges[lane] : edges[lane + 1]] = F.embedding_bag(
            ids,
            rows,
            bags.offsets[lane * bags.count : (lane + 1) * bags.count] - span.start,
            mode="sum",
            per_sample_weights=None if bags.weights is None else bags.weights[span],
        )
    return pooled


def rows_of(bags: Bags) -> list[Tensor]:
    """For each lane, the row of each of its ids: [lane's ids, width]."""
    return [
        shard.weight.index_select(0, bags.ids[bags.span(range(lane, lane + 1))])
        for lane, shard in enumerate(bags.lanes.shards)
    ]


def weights_gradient(gradient: BagsGradient) -> list[Tensor]:
    """For each lane, the gradient of its ids' weights: [lane's ids].

    That of one id is the dot product of its row and its bag's gradient.
    """
    bags = gradient.bags
    gradients = []
    for lane, rows in enumerate(bags.rows or rows_of(bags)):
        one_lane = range(lane, lane + 1)
        bag_gradients = gradient.vectors(one_lane)[bags.bag_of_ids(one_lane)]
        gradients.append((bag_gradients * rows).sum(1))
    return gradients
