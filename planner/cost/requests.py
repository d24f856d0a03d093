"""What one rank is expected to ask of one stripe of a table. See sharding/lookup/route.py.

A request is the part of a bag that falls in the stripe, or one distinct id, and is answered with a
vector. Ids are taken to be independent, and rows of any popularity to be spread over all stripes.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from shardwright.planner.specs.job import TableSpec


class RequestCounts(NamedTuple):
    ids: float = 0  # that reach the owner
    vectors: float = 0  # that come back, one a request
    terms: float = 0  # additions of such a vector to a bag of the output

    def times(self, factor: float) -> "RequestCounts":
        return RequestCounts(self.ids * factor, self.vectors * factor, self.terms * factor)


def bags_per_sample(table: TableSpec) -> float:
    """Without pooling, each id is a bag of its own."""
    return table.features if table.pooled else table.pooling


def bag_length(table: TableSpec) -> float:
    return table.pooling / table.features if table.pooled else 1


def chance_of_a_part(table: TableSpec, share: float) -> float:
    """The chance that a bag has an id in a stripe which gets `share` of the ids.

    Bags are taken to be as equal as their mean allows, which gives the most parts.
    """
    extra, length = math.modf(bag_length(table))
    return float(1 - (1 - share) ** length * (1 - extra * share))


def parts_per_bag(table: TableSpec, stripes_by_height: Iterable[tuple[int, int]]) -> float:
    """The number of stripes in which a bag has an id. The order of the heights changes no bit."""
    return math.fsum(
        count * chance_of_a_part(table, height / table.rows) for height, count in stripes_by_height
    )


def distinct_ids(table: TableSpec, samples: float) -> float:
    """In one rank's batch. Each feature finds its own."""
    return table.features * table.distinct(samples * table.pooling / table.features)


def asks_for_distinct_ids(table: TableSpec, samples: float, parts: float) -> bool:
    """The routers' rule for a feature with remote shards, whose bags have `parts` parts each."""
    return distinct_ids(table, samples) < samples * bags_per_sample(table) * parts


def of_bags(table: TableSpec, samples: float, share: float) -> RequestCounts:
    parts = samples * bags_per_sample(table) * chance_of_a_part(table, share)
    return RequestCounts(ids=samples * table.pooling * share, vectors=parts, terms=parts)


def of_distinct_ids(table: TableSpec, samples: float, share: float) -> RequestCounts:
    distinct = distinct_ids(table, samples) * share
    return RequestCounts(ids=distinct, vectors=distinct, terms=samples * table.pooling * share)


def of_every_bag(table: TableSpec, samples: float, share: float) -> RequestCounts:
    """A vector for each bag, even an empty one."""
    bags = samples * bags_per_sample(table)
    return RequestCounts(ids=samples * table.pooling * share, vectors=bags, terms=bags)


def linear_bound(
    table: TableSpec, samples: float, share: float, *, usual_stripes: int, most_stripes: int
) -> RequestCounts:
    """No fewer than a stripe gets however the table is cut, and linear in `share`.

    A stripe gets a request for each id at most, and also a part of each bag at most. This takes
    the limit that is nearer with `usual_stripes` equal stripes.
    """
    ids = samples * table.pooling * share
    if bag_length(table) <= usual_stripes:
        return RequestCounts(ids, ids, ids)
    bags = of_every_bag(table, samples, share)
    most_parts = most_stripes * chance_of_a_part(table, 1 / most_stripes)
    if not asks_for_distinct_ids(table, samples, most_parts):
        return bags
    distinct = min(distinct_ids(table, samples), bags.vectors * most_parts)
    return RequestCounts(ids, bags.vectors + distinct * share, bags.terms + ids)
