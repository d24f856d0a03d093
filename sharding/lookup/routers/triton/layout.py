"""The tables of integers that the router's programs read, and the ways to read them.

A batch's ids are listed in *slots*, feature after feature. The host knows only a bound on their
number, so the last slots may be empty. Slots are sorted in two ways, and in both every feature and
bucket has the same *places*: by bucket, for a feature whose requests are parts of bags, and by
bucket and id, for one that is *fetched* by distinct ids.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.triton.launching import vector_width
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.transfer import upload

# A feature, as in `FeatureRoute`. Stacked, the rows of all features' tables have one numbering.
_FROM_ROUTE = ("rows", "hashed", "remote", "dim", "column", "stripes", "blocks", "first_shard")
ROWS, HASHED, REMOTE, DIM, COLUMN, STRIPES, BLOCKS, FIRST_SHARD = map(tl.constexpr, range(8))
STACKED_BASE = tl.constexpr(8)
FEATURE_FIELDS = tl.constexpr(9)

# A bucket: its first row when stacked, what its ids lose to count from that row, and where the
# numbers of its feature shards start in `Route.shard_numbers`.
STACKED_TOP, ID_SHIFT, FIRST_ENTRY = map(tl.constexpr, range(3))
BUCKET_FIELDS = tl.constexpr(3)

# A feature shard. The last two are the numbers at which those of its owner start and end.
BUCKET, FEATURE, BLOCK_COLUMN, BLOCK_WIDTH, OWNER_START, OWNER_END = map(tl.constexpr, range(6))
FEATURE_SHARD_FIELDS = tl.constexpr(6)

# A *span* is a feature in one batch. To `sum_pieces` it is a shard, by its first three fields.
# `FIRST_ID` and `FIRST_BAG` are in the batch, and `FIRST_VALUE` is in an output that is not pooled.
FIRST_SLOT, SLOTS, SPAN_DIM, FIRST_ID, FIRST_BAG, FIRST_VALUE, FETCHED = map(tl.constexpr, range(7))
SPAN_FIELDS = tl.constexpr(7)

# The sections of `totals`, a running sum in which each has an entry for each feature shard.
REQUESTS, IDS, VALUES = map(tl.constexpr, range(3))


class Summary(NamedTuple):
    """What the host learns of a batch."""

    bad: bool
    by_owner: Numbers  # [3, ranks]: requests, ids and values
    replicated_values: int
    id_counts: list[int]  # of each feature


class DeviceRoute:
    """A route on its device."""

    def __init__(self, route: Route) -> None:
        device = route.comm.device
        with torch.inference_mode(False):
            self.features, self.buckets, self.feature_shards = (
                upload(table, device) for table in _tables_of(route)
            )
            self.shard_numbers = upload(route.shard_numbers, device)
            self.local_widths = upload(route.local_widths, device)
            self.local_starts = upload(route.local_starts, device)
            self._summary_index = upload(_summary_index(route), device)
        field = route.feature_field
        self.route = route
        self.stacked_count = int(field("rows").sum())
        self.widest_table = int(field("dim").max())
        widths = route.blocks[:, 1].tolist()
        self.widest_block = max(widths)
        self.vector = vector_width(torch.float32, widths)
        self.size_count = 1 + 3 * len(self.feature_shards) + len(self.features) + 1

    def read_summary(self, totals: Tensor) -> Summary:
        """This reads the device."""
        starts, ends = totals[self._summary_index].cpu().numpy()
        by_owner, rest = np.split(ends - starts, [3 * self.route.comm.size])
        replicated_values, *id_counts, bad = rest.tolist()
        return Summary(bool(bad), by_owner.reshape(3, -1), replicated_values, id_counts)


def _summary_index(route: Route) -> Numbers:
    """[2, figures]: the places in `totals` whose differences are the figures of a `Summary`."""
    shard_count = len(route.feature_shards)
    sections = np.arange(3)[:, None] * shard_count
    replicated = VALUES.value * shard_count + np.array(
        [route.replicated.start, route.replicated.stop]
    )
    singles = 3 * shard_count + np.arange(len(route.features) + 1)
    starts = [(sections + route.owner_starts[:-1]).ravel(), replicated[:1], singles]
    ends = [(sections + route.owner_starts[1:]).ravel(), replicated[1:], singles + 1]
    return np.stack([np.concatenate(starts), np.concatenate(ends)])


def _tables_of(route: Route) -> tuple[Numbers, Numbers, Numbers]:
    """Those of the features, the buckets and the feature shards."""
    field = route.feature_field
    stacking = route.stacking
    features = np.column_stack([*map(field, _FROM_ROUTE), stacking.bases])
    buckets = np.column_stack([stacking.tops, stacking.id_shifts, stacking.first_entries])

    # Another rank's copy of a replicated table is asked for nothing, and passes for feature 0.
    shards = np.zeros((len(route.feature_shards), FEATURE_SHARD_FIELDS.value), np.int64)
    shards[:, [BUCKET.value, BLOCK_WIDTH.value]] = route.feature_shards
    blocks = field("blocks")[stacking.bucket_features]
    entry_features = np.repeat(stacking.bucket_features, blocks)
    block = np.arange(len(entry_features)) - np.repeat(stacking.first_entries, blocks)
    block_columns = route.blocks[field("first_block")[entry_features] + block, 0]
    shards[route.shard_numbers, FEATURE.value] = entry_features
    shards[route.shard_numbers, BLOCK_COLUMN.value] = block_columns
    owner_counts = np.diff(route.owner_starts)
    shards[:, OWNER_START.value] = np.repeat(route.owner_starts[:-1], owner_counts)
    shards[:, OWNER_END.value] = np.repeat(route.owner_starts[1:], owner_counts)
    return features, buckets, shards


@triton.jit
def total_before(
    totals: tl.tensor, SECTION: tl.constexpr, shard_count: tl.tensor, shard: tl.tensor
) -> tl.tensor:
    """The requests, ids or values of all feature shards before `shard`."""
    section = totals + SECTION * shard_count
    return tl.load(section + shard) - tl.load(section)


@triton.jit
def start_of_bag(ends: tl.tensor, bag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`ends` is the running sum of the batch's lengths."""
    return tl.load(ends + bag - 1, mask & (bag > 0), other=0)
