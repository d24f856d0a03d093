"""All that the plan fixes about a module's lookups, worked out once into arrays.

A table is a grid of shards. A *bucket* is one feature in one stripe of rows: each id goes to one
bucket. A *block* is one feature in one range of columns. A *feature shard* is a bucket in a block,
and so one feature in one shard.

A rank sends each feature shard *requests*: lists of ids. The owner returns a vector for each, the
sum of its rows. A request is either the part of a bag that falls in the bucket, or one distinct id.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.tables.table import Shard, Table

_MOST_NARROW_ROWS = 2**31  # in a shard whose ids travel as 32-bit integers


class FeatureRoute(NamedTuple):
    """One feature's row of `Route.features`, and the struct `Feature` of routing.h."""

    rows: int
    hashed: int  # its ids are keys, which go to the stripe of the row that they hash to
    remote: int  # another rank holds some of its table
    dim: int
    column: int  # where it starts in a row of a pooled output
    first_bucket: int
    stripes: int
    first_block: int
    blocks: int
    first_shard: int  # where its [stripes, blocks] entries start in `Route.shard_numbers`


class Stacking(NamedTuple):
    """The rows of all features' tables under one numbering, in which a device finds buckets."""

    bases: Numbers  # [features]: the number of its table's first row
    bucket_features: Numbers  # [buckets]
    tops: Numbers  # [buckets]: the number of its first row
    id_shifts: Numbers  # [buckets]: what its ids lose to count from that row
    first_entries: Numbers  # [buckets]: where its entries start in `Route.shard_numbers`


class _FeatureShard(NamedTuple):
    feature: int
    stripe: int
    block: int
    place: ShardPlan


class Route:
    """The lookups of a module whose feature i reads `tables[i]`.

    Feature shards are numbered in the order of the messages: owner after owner, and at an owner
    shard after shard. Every owner lists those of the replicated tables too, last. They are empty in
    all messages but a rank's own, so that an owner's messages from all ranks look alike.
    """

    def __init__(self, tables: Sequence[Table], *, pooled: bool) -> None:
        self.tables = tables
        self.pooled = pooled  # a vector for each bag, and not for each id
        self.comm = tables[0].comm
        self.counts_occurrences = any(table.remapped for table in tables)
        tallest = max(stripe[0].height for table in tables for stripe in table.stripes)
        wide_ids = tallest > _MOST_NARROW_ROWS or any(table.dynamic for table in tables)
        self.id_words = 2 if wide_ids else 1
        self.output_width = sum(table.dim for table in tables)

        features = _feature_routes(tables)
        self.features = _array(features)  # [features, the fields of FeatureRoute]
        self.any_striped = any(feature.stripes > 1 for feature in features)
        self.any_hashed = any(feature.hashed for feature in features)
        self.any_remote = any(feature.remote for feature in features)
        self.bucket_tops = _array([stripe[0].rows[0] for t in tables for stripe in t.stripes])
        # [blocks, 2]: the first column among its table's, and the width.
        self.blocks = _array([(p.columns[0], p.width) for t in tables for p in t.stripes[0]])

        by_owner = _feature_shards_by_owner(tables)
        self.owner_starts = _array([0, *accumulate(map(len, by_owner))])  # [ranks + 1]
        # [feature shards, 2]: the bucket, and the width. One more bucket stands for no ids at all.
        self.feature_shards = np.empty((self.owner_starts[-1], 2), np.int64)
        self.shard_numbers = np.empty(sum(f.stripes * f.blocks for f in features), np.int64)
        for owner, feature_shards in enumerate(by_owner):
            for number, shard in enumerate(feature_shards, self.owner_starts[owner]):
                feature = features[shard.feature]
                bucket = len(self.bucket_tops)
                if shard.place.rank == owner:
                    bucket = feature.first_bucket + shard.stripe
                    entry = feature.first_shard + shard.stripe * feature.blocks + shard.block
                    self.shard_numbers[entry] = number
                self.feature_shards[number] = bucket, shard.place.width

        local = by_owner[self.comm.rank]
        self.local_widths = _array([shard.place.width for shard in local])
        shards = [tables[shard.feature].shards[shard.place] for shard in local]
        self.local_shards: list[Shard] = list(dict.fromkeys(shards))
        # [local shards + 1]: the first of each one's feature shards, among the local ones.
        self.local_starts = _array([0, *accumulate(len(list(run)) for _, run in groupby(shards))])
        # The numbers of this rank's feature shards of replicated tables.
        end = int(self.owner_starts[self.comm.rank + 1])
        self.replicated = range(end - sum(table.replicated for table in tables), end)

    def feature_field(self, name: str) -> Numbers:
        """One field of `FeatureRoute`: [features]."""
        return self.features[:, FeatureRoute._fields.index(name)]

    @cached_property
    def stacking(self) -> Stacking:
        field = self.feature_field
        bases = np.cumsum(field("rows")) - field("rows")
        feature = np.repeat(np.arange(len(self.features)), field("stripes"))  # of each bucket
        stripe = np.arange(len(feature)) - field("first_bucket")[feature]
        return Stacking(
            bases=bases,
            bucket_features=feature,
            tops=bases[feature] + self.bucket_tops,
            id_shifts=np.where(field("hashed")[feature], 0, self.bucket_tops),
            first_entries=field("first_shard")[feature] + stripe * field("blocks")[feature],
        )


def _array(values: Sequence[object]) -> Numbers:
    return np.array(values, np.int64)


def _feature_routes(tables: Sequence[Table]) -> list[FeatureRoute]:
    routes = []
    column = buckets = blocks = shards = 0
    for table in tables:
        owners = {place.rank for stripe in table.stripes for place in stripe}
        route = FeatureRoute(
            rows=table.rows,
            hashed=table.dynamic is not None,
            remote=owners != {table.comm.rank},
            dim=table.dim,
            column=column,
            first_bucket=buckets,
            stripes=len(table.stripes),
            first_block=blocks,
            blocks=len(table.stripes[0]),
            first_shard=shards,
        )
        routes.append(route)
        column += route.dim
        buckets += route.stripes
        blocks += route.blocks
        shards += route.stripes * route.blocks
    return routes


def _feature_shards_by_owner(tables: Sequence[Table]) -> list[list[_FeatureShard]]:
    """Each owner's feature shards, in the order that its shards have in memory."""
    readers: dict[Table, list[int]] = {}
    for feature, table in enumerate(tables):
        readers.setdefault(table, []).append(feature)
    blocks = [(table, block) for table in readers for block in range(len(table.stripes[0]))]
    blocks.sort(key=lambda pair: pair[0].memory_order(pair[0].stripes[0][pair[1]].width))
    ranks = range(tables[0].comm.size)
    by_owner: list[list[_FeatureShard]] = [[] for _ in ranks]
    for table, block in blocks:
        for stripe, places in enumerate(table.stripes):
            place = places[block]
            shards = [_FeatureShard(feature, stripe, block, place) for feature in readers[table]]
            for owner in ranks if table.replicated else [place.rank]:
                by_owner[owner] += shards
    return by_owner
