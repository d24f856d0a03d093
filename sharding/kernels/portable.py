"""Lookups in plain torch ops: any device, any dtype, and the cross-check for FBGEMM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, BagsGradient


def pool(bags: Bags, dtype: torch.dtype) -> Tensor:
    """The weighted sum of each bag, summed in `dtype`: [count, all lanes' columns]."""
    edges = bags.lanes.edges
    pooled = torch.empty(bags.count, edges[-1], dtype=dtype, device=bags.ids.device)
    for lane, shard in enumerate(bags.lanes.shards if bags.count else ()):
        span = bags.span(range(lane, lane + 1))
        ids, rows = bags.ids[span], shard.weight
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
    """For each lane, the row of each of its ids."""
    spans = (bags.span(range(lane, lane + 1)) for lane in range(len(bags.lanes.shards)))
    return [
        s.weight.index_select(0, bags.ids[at])
        for s, at in zip(bags.lanes.shards, spans, strict=True)
    ]


def weights_gradient(gradient: BagsGradient) -> list[Tensor]:
    """For each lane, the gradient of its ids' weights: the id's row times its bag's gradient."""
    bags, result = gradient.bags, []
    for lane, rows in enumerate(bags.rows or rows_of(bags)):
        alone = range(lane, lane + 1)
        result.append((gradient.vectors(alone)[bags.bag_of_ids(alone)] * rows).sum(1))
    return result
