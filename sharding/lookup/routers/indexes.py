"""A route as index tensors on the device, for the portable router."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.transfer import upload


class WidthGroup(NamedTuple):
    """The blocks that have one width, and so can be assembled by one set of ops."""

    width: int
    features_on_host: Numbers  # [its blocks]
    features: Tensor  # the same on the device
    block_numbers: Tensor  # [its blocks], each among its feature's
    columns: Tensor  # [its blocks], each among its table's
    has_width: Tensor  # a mask [all feature shards]


class RouteIndexes:
    """See `Route` for what is not explained here."""

    def __init__(self, route: Route) -> None:
        def tensor(values: object) -> Tensor:
            return upload(np.array(values), route.comm.device)

        field = route.feature_field
        stacking = route.stacking
        self.route = route

        # By feature.
        self.row_bases = tensor(stacking.bases)
        self.rows = tensor(field("rows"))
        self.hashed = tensor(field("hashed").astype(bool))
        self.remote = tensor(field("remote").astype(bool))
        self.dims = tensor(field("dim"))
        self.columns = tensor(field("column"))
        self.bucket_starts = tensor([*field("first_bucket"), len(route.bucket_tops)])

        # By bucket.
        self.stacked_tops = tensor(stacking.tops)
        self.id_shifts = tensor(stacking.id_shifts)
        self.first_shards = tensor(stacking.first_entries)
        # With the empty one, and an end.
        self.bucket_numbers = tensor(np.arange(len(route.bucket_tops) + 2))

        # By feature shard.
        self.shard_buckets = tensor(route.feature_shards[:, 0])
        self.shard_widths = tensor(route.feature_shards[:, 1])
        self.shard_numbers = tensor(route.shard_numbers)
        self.owner_starts = tensor(route.owner_starts)
        self.local_widths = tensor(route.local_widths)
        self.local_starts = tensor(route.local_starts)

        block_features = np.repeat(np.arange(len(route.features)), field("blocks"))
        block_numbers = np.arange(len(block_features)) - field("first_block")[block_features]
        columns, widths = route.blocks.T
        self.width_groups = [
            WidthGroup(
                width=width,
                features_on_host=block_features[widths == width],
                features=tensor(block_features[widths == width]),
                block_numbers=tensor(block_numbers[widths == width]),
                columns=tensor(columns[widths == width]),
                has_width=self.shard_widths == width,
            )
            for width in np.unique(widths).tolist()
        ]
