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
        stripes = field("stripes")
        hashed = field("hashed").astype(bool)
        self.any_striped = bool((stripes > 1).any())
        self.any_hashed = bool(hashed.any())
        self.any_remote = bool(field("remote").any())

        # By feature. Stacked, the tables' rows have one numbering, in which a feature has a base.
        row_bases = np.cumsum(field("rows")) - field("rows")
        self.row_bases = tensor(row_bases)
        self.rows = tensor(field("rows"))
        self.hashed = tensor(hashed)
        self.remote = tensor(field("remote").astype(bool))
        self.dims = tensor(field("dim"))
        self.columns = tensor(field("column"))
        self.bucket_starts = tensor([*field("first_bucket"), len(route.bucket_tops)])

        # By bucket.
        feature = np.repeat(np.arange(len(stripes)), stripes)
        stripe = np.arange(len(feature)) - field("first_bucket")[feature]
        self.stacked_tops = tensor(row_bases[feature] + route.bucket_tops)
        self.id_shifts = tensor(np.where(hashed[feature], 0, route.bucket_tops))
        # Where its entries start in `shard_numbers`.
        self.first_shards = tensor(
            field("first_shard")[feature] + stripe * field("blocks")[feature]
        )
        self.bucket_numbers = tensor(np.arange(len(feature) + 2))  # with the empty one, and an end

        # By feature shard.
        self.shard_buckets = tensor(route.feature_shards[:, 0])
        self.shard_widths = tensor(route.feature_shards[:, 1])
        self.shard_numbers = tensor(route.shard_numbers)
        self.owner_starts = tensor(route.owner_starts)
        self.local_widths = tensor(route.local_widths)
        self.local_starts = tensor(route.local_starts)

        block_features = np.repeat(np.arange(len(stripes)), field("blocks"))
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
