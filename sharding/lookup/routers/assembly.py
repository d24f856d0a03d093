"""The portable router's second half: from the owners' vectors to the output, and back.

A *term* is one request's vector in the sum of one bag. A feature that asks for distinct ids has a
term for each id, with the id's weight. Any other has a term for each request.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.flat import put_vectors_, take_vectors
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.indexes import RouteIndexes, WidthGroup
from shardwright.sharding.lookup.routers.ranges import cumulative, enumerate_ranges, positions_of
from shardwright.sharding.lookup.routers.requests import Ids, Requests
from shardwright.sharding.tables.gradient import coalesce


class _Terms(NamedTuple):
    """The terms of the blocks of one width, in the order of their bags."""

    width: int
    vectors: Tensor  # [terms], into `vector_positions`
    bags: Tensor  # [terms], into `bag_positions`
    weights: Tensor | None  # [terms]
    origins: Tensor | None  # [terms]: where its weight is in the batch
    vector_positions: Tensor  # in the message
    bag_positions: Tensor  # in the flattened output


class Assembly:
    """`shard_requests` is [feature shards]. The counts are [features], on the host."""

    def __init__(
        self,
        route: Route,
        indexes: RouteIndexes,
        ids: Ids,
        requests: Requests,
        shard_requests: Tensor,
        *,
        id_counts: Numbers,
        request_counts: Numbers,
        term_counts: Numbers,
    ) -> None:
        self._batch_ids = ids.batch_ids
        if route.pooled:
            self._shape: tuple[int, ...] = (ids.samples, route.output_width)
            bag_counts = np.full_like(id_counts, ids.samples)
        else:
            self._shape = (int(id_counts @ route.feature_field("dim")),)
            bag_counts = id_counts
        finder = _TermFinder(route, indexes, ids, requests, shard_requests, int(term_counts.sum()))
        self._groups = [
            finder.terms_of(
                group,
                terms=int(term_counts[group.features_on_host].sum()),
                vectors=int(request_counts[group.features_on_host].sum()),
                bags=int(bag_counts[group.features_on_host].sum()),
            )
            for group in indexes.width_groups
        ]

    def assemble(self, message: Tensor) -> Tensor:
        output = message.new_empty(self._shape)
        for terms in self._groups:
            vectors = take_vectors(message, terms.vector_positions, terms.width)
            sums = _sum_terms(
                vectors, terms.vectors, terms.bags, terms.weights, len(terms.bag_positions)
            )
            put_vectors_(output.view(-1), terms.bag_positions, sums)
        return output

    def scatter_gradient(self, gradient: Tensor, scale: float, message_size: int) -> Tensor:
        flat = gradient.contiguous().view(-1)
        message = flat.new_empty(message_size)
        for terms in self._groups:
            vectors, order = torch.sort(terms.vectors, stable=True)
            sums = _sum_terms(
                take_vectors(flat, terms.bag_positions, terms.width),
                terms.bags[order],
                vectors,
                None if terms.weights is None else terms.weights[order],
                len(terms.vector_positions),
            )
            put_vectors_(message, terms.vector_positions, sums.mul_(scale))
        return message

    def weights_gradient(self, message: Tensor, gradient: Tensor) -> Tensor:
        """That of one id is the dot product of its row and its bag's gradient."""
        flat = gradient.contiguous().view(-1)
        totals = flat.new_zeros(self._batch_ids)
        for terms in self._groups:
            assert terms.origins is not None
            rows = take_vectors(message, terms.vector_positions[terms.vectors], terms.width)
            bags = take_vectors(flat, terms.bag_positions[terms.bags], terms.width)
            origins, sums = coalesce(terms.origins, (rows * bags).sum(1, keepdim=True))
            totals.index_add_(0, origins, sums.view(-1))
        return totals


def _sum_terms(
    matrix: Tensor, rows: Tensor, targets: Tensor, weights: Tensor | None, count: int
) -> Tensor:
    """[count, width]: `weights[i] * matrix[rows[i]]`, summed by the ascending `targets[i]`."""
    if not len(rows):
        return matrix.new_zeros(count, matrix.shape[1])
    offsets = torch.searchsorted(targets, torch.arange(count, device=targets.device))
    return F.embedding_bag(rows, matrix, offsets, mode="sum", per_sample_weights=weights)


class _TermFinder:
    """Lists each feature's terms once, and then repeats them for the blocks of each width."""

    def __init__(
        self,
        route: Route,
        indexes: RouteIndexes,
        ids: Ids,
        requests: Requests,
        shard_requests: Tensor,
        term_count: int,
    ) -> None:
        self._indexes = indexes
        self._term_starts = requests.term_starts
        self._shard_requests = shard_requests
        self._vector_starts = cumulative(shard_requests * indexes.shard_widths)

        def unsorted(values: Tensor) -> Tensor:
            return torch.empty_like(values).index_copy_(0, requests.order, values)

        of_term = positions_of(unsorted(requests.opens) | requests.fetched, term_count)  # its id
        buckets = ids.buckets[of_term]
        request_numbers = unsorted(requests.opens.cumsum(0) - 1)[of_term]
        self._requests = request_numbers - requests.bucket_requests[buckets]  # in its bucket
        self._first_shards = indexes.first_shards[buckets]
        self._bags = ids.bags[of_term]
        self._weights = self._origins = None
        if ids.weights is not None:
            self._weights = ids.weights[of_term].masked_fill_(~requests.fetched[of_term], 1)
            self._origins = of_term if ids.origins is None else ids.origins[of_term]

        # By feature: its bags, and where their vectors are in the flattened output.
        if route.pooled:
            self._bag_counts = torch.full_like(indexes.dims, ids.samples)
            self._output_starts = indexes.columns
            self._output_strides = torch.full_like(indexes.dims, route.output_width)
        else:
            self._bag_counts = ids.feature_starts.diff()
            self._output_starts = cumulative(self._bag_counts * indexes.dims)
            self._output_strides = indexes.dims

    def terms_of(self, group: WidthGroup, *, terms: int, vectors: int, bags: int) -> _Terms:
        """The other arguments are the numbers that the group has of each."""
        shard_requests = self._shard_requests * group.has_width
        shard, place = enumerate_ranges(shard_requests, vectors)
        vector_positions = self._vector_starts[shard] + place * group.width

        bag_counts = self._bag_counts[group.features]
        block, place = enumerate_ranges(bag_counts, bags)
        block_starts = self._output_starts[group.features] + group.columns
        bag_positions = block_starts[block] + place * self._output_strides[group.features][block]

        block, place = enumerate_ranges(self._term_starts.diff()[group.features], terms)
        term = self._term_starts[group.features][block] + place
        shard = self._indexes.shard_numbers[self._first_shards[term] + group.block_numbers[block]]
        return _Terms(
            width=group.width,
            vectors=cumulative(shard_requests)[shard] + self._requests[term],
            bags=cumulative(bag_counts)[block] + self._bags[term],
            weights=None if self._weights is None else self._weights[term],
            origins=None if self._origins is None else self._origins[term],
            vector_positions=vector_positions,
            bag_positions=bag_positions,
        )
