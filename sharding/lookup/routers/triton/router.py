"""The router for GPUs, for sums in fp32. A lookup reads the device once."""

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.kernels.triton.launching import launch_lanes
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.routers.portable import PortableRouter
from shardwright.sharding.lookup.routers.protocol import (
    IDS,
    REQUESTS,
    VALUES,
    WEIGHTED,
    Buckets,
    section_sizes,
)
from shardwright.sharding.lookup.routers.triton import unpack
from shardwright.sharding.lookup.routers.triton.buckets import TritonBuckets
from shardwright.sharding.lookup.routers.triton.layout import DeviceRoute
from shardwright.sharding.transfer import upload


class TritonRouter:
    """What has no ids at all is left to `portable`, so that no program gets an empty tensor."""

    def __init__(self, portable: PortableRouter) -> None:
        self._portable = portable
        self._route = portable.route
        self._tables = DeviceRoute(portable.route)

    def bucketize(self, features: Features) -> Buckets:
        if not len(features.ids):
            return self._portable.bucketize(features)
        return TritonBuckets(self._route, self._tables, features)

    def unpack(self, message: Tensor, counts: Numbers) -> Bags:
        if not counts[:, REQUESTS].any():
            return self._portable.unpack(message, counts)

        def empty(size: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return message.new_empty(size, dtype=dtype)

        route = self._route
        totals = counts.sum(0).tolist()
        bag_count = totals[REQUESTS]
        id_count = totals[IDS]
        received = message, upload(self._senders(counts), message.device), len(counts)
        local_shards = self._tables.local_widths, len(route.local_widths)

        cells = len(counts) * len(route.local_widths)
        sizes = empty(1 + 3 * cells)
        launch_lanes(unpack.count_cells, cells, *received, *local_shards, sizes)

        starts = empty(len(route.local_starts))
        positions = empty(bag_count)
        bag_requests = empty(bag_count)
        lengths = empty(1 + 2 * bag_count)
        launch_lanes(
            unpack.list_bags,
            max(bag_count, len(starts)),
            *received,
            *local_shards,
            sizes.cumsum_(0),
            self._tables.local_starts,
            len(starts),
            bag_count,
            starts,
            positions,
            bag_requests,
            lengths,
        )

        offsets = lengths.cumsum_(0)
        bags = Bags(
            starts=starts,
            offsets=offsets[: bag_count + 1],
            positions=positions,
            message_size=totals[VALUES],
            ids=empty(id_count),
            weights=empty(id_count, torch.float32) if totals[WEIGHTED] else None,
            occurrences=empty(id_count) if route.counts_occurrences else None,
        )
        launch_lanes(
            unpack.list_ids,
            id_count,
            *received,
            bag_requests,
            offsets,
            bag_count,
            id_count,
            bags.ids,
            bags.weights,
            bags.occurrences,
            ID_WORDS=route.id_words,
        )
        return bags

    def _senders(self, counts: Numbers) -> Numbers:
        """[ranks, the fields of a sender in unpack.py]."""
        feature_shards = np.full(len(counts), len(self._route.local_widths))
        sizes = section_sizes(self._route, torch.float32, feature_shards, counts)
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        starts[counts[:, WEIGHTED] == 0, unpack.WEIGHTS_AT.value] = -1
        sent = counts[:, [REQUESTS, IDS]]
        return np.ascontiguousarray(np.column_stack([starts, sent.cumsum(0) - sent]))
