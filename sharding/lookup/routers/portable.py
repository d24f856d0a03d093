"""A router in plain torch ops, for any device and dtype."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.features import Features, refuse_values
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.assembly import Assembly
from shardwright.sharding.lookup.routers.indexes import RouteIndexes
from shardwright.sharding.lookup.routers.protocol import (
    IDS,
    REQUESTS,
    VALUES,
    WEIGHTED,
    WORDS,
    message_counts,
    section_sizes,
)
from shardwright.sharding.lookup.routers.ranges import (
    concatenated_ranges,
    cumulative,
    enumerate_ranges,
    positions_of,
    sums_between,
    transposed,
)
from shardwright.sharding.lookup.routers.requests import cut_into_requests, read_ids
from shardwright.sharding.transfer import upload


class PortableRouter:
    """Sums are taken in `dtype`."""

    def __init__(self, route: Route, dtype: torch.dtype) -> None:
        self.route = route
        self.dtype = dtype

    @cached_property
    def indexes(self) -> RouteIndexes:
        """Made at first use, since a module with another router may never need them."""
        with torch.inference_mode(False):
            return RouteIndexes(self.route)

    def bucketize(self, features: Features) -> "PortableBuckets":
        return PortableBuckets(self, features)

    def to_device(self, numbers: Numbers) -> Tensor:
        return upload(numbers, self.route.comm.device)

    def unpack(self, message: Tensor, counts: Numbers) -> Bags:
        route = self.route
        totals = counts.sum(0).tolist()
        feature_shards = len(route.local_widths)
        sizes = section_sizes(route, self.dtype, np.full(len(counts), feature_shards), counts)
        by_section = message[transposed(self.to_device(sizes), len(message))]
        sections = by_section.split_with_sizes(sizes.sum(0).tolist())
        request_counts = sections[0].long().view(len(counts), feature_shards)
        words = sections[1].long()
        ids = sections[2].long() if route.id_words == 1 else _from_words(sections[2], torch.int64)

        # So far all is listed rank after rank. The kernel wants it shard after shard.
        widths = self.indexes.local_widths.repeat(len(counts))
        widths = widths.repeat_interleave(request_counts.flatten(), output_size=len(words))
        lengths = words.clamp(min=1)
        request_order = transposed(request_counts, len(words))
        bag, place = enumerate_ranges(lengths[request_order], len(ids))
        id_order = cumulative(lengths)[request_order][bag] + place

        weights = occurrences = None
        if totals[WEIGHTED]:
            weights = self._weights_of_ids(_from_words(sections[3], self.dtype), counts)[id_order]
        if route.counts_occurrences:
            occurrences = words.neg().clamp(min=1)[request_order][bag]
        return Bags(
            starts=cumulative(request_counts.sum(0))[self.indexes.local_starts],
            offsets=cumulative(lengths[request_order]),
            positions=cumulative(widths)[request_order],
            message_size=totals[VALUES],
            ids=ids[id_order],
            weights=weights,
            occurrences=occurrences,
        )

    def _weights_of_ids(self, sent: Tensor, counts: Numbers) -> Tensor:
        """[all ranks' ids]: the weights that were `sent`, and 1 for ranks that have none."""
        id_counts = counts[:, IDS]
        starts = self.to_device(np.cumsum(id_counts) - id_counts)
        weighted = self.to_device(id_counts * counts[:, WEIGHTED])
        weights = sent.new_ones(int(id_counts.sum()))
        return weights.index_copy_(0, concatenated_ranges(starts, weighted, len(sent)), sent)


class PortableBuckets:
    """Until the one read from the device, every tensor has a size that the host knows already."""

    def __init__(self, router: PortableRouter, features: Features) -> None:
        self._router = router
        route = router.route
        indexes = router.indexes
        ids = read_ids(features, route, indexes, router.dtype)
        requests = cut_into_requests(ids, indexes, fetch_all=features.weights_learn)
        self._ids = ids
        self._requests = requests

        self._shard_requests = requests.bucket_requests.diff()[indexes.shard_buckets]
        self._shard_ids = requests.bucket_ids.diff()[indexes.shard_buckets]
        shard_values = self._shard_requests * indexes.shard_widths
        by_owner = [
            sums_between(sizes, indexes.owner_starts)
            for sizes in (self._shard_requests, self._shard_ids, shard_values)
        ]
        by_feature = [
            ids.feature_starts.diff(),
            requests.bucket_requests[indexes.bucket_starts].diff(),
            requests.bucket_ids[indexes.bucket_starts].diff(),
            requests.term_starts.diff(),
        ]
        replicated_values = shard_values[route.replicated.start : route.replicated.stop].sum()
        summary = torch.stack([ids.bad.long(), replicated_values])
        on_host = torch.cat([summary, *by_owner, *by_feature]).cpu().numpy()

        if on_host[0]:
            refuse_values(features, route.tables)
        self.replicated_values = int(on_host[1])
        owner_counts, feature_counts = np.split(on_host[2:], [len(by_owner) * route.comm.size])
        self.counts = message_counts(
            route,
            router.dtype,
            owner_counts.reshape(len(by_owner), -1),
            weighted=ids.weights is not None,
        )
        id_counts, request_counts, sent_counts, term_counts = feature_counts.reshape(4, -1)
        self.id_counts: list[int] = id_counts.tolist()
        self._request_count = int(request_counts.sum())
        self._sent_count = int(sent_counts.sum())
        self._assembly = Assembly(
            route,
            indexes,
            ids,
            requests,
            self._shard_requests,
            id_counts=id_counts,
            request_counts=request_counts,
            term_counts=term_counts,
        )

    def pack(self) -> Tensor:
        router = self._router
        indexes = router.indexes
        ids = self._ids
        requests = self._requests
        totals = self.counts.sum(0).tolist()

        # Requests and ids are listed bucket after bucket, and each block gets its bucket's.
        firsts = positions_of(requests.opens, self._request_count)
        sizes = torch.cat([firsts, firsts.new_full([1], len(requests.opens))]).diff()
        words = torch.where(requests.fetched[firsts], -sizes, sizes)
        request_starts = requests.bucket_requests[indexes.shard_buckets]
        words = words[concatenated_ranges(request_starts, self._shard_requests, totals[REQUESTS])]
        id_starts = requests.bucket_ids[indexes.shard_buckets]
        sent = requests.order[positions_of(requests.sent, self._sent_count)]
        sent = sent[concatenated_ranges(id_starts, self._shard_ids, totals[IDS])]

        local_ids = ids.values[sent] - indexes.id_shifts[ids.buckets[sent]]
        sections = [
            self._shard_requests.int(),
            words.int(),
            local_ids.int() if router.route.id_words == 1 else _to_words(local_ids),
        ]
        if ids.weights is not None:
            sections.append(_to_words(ids.weights[sent].masked_fill_(requests.fetched[sent], 1)))
        route = router.route
        words_by_owner = section_sizes(
            route, router.dtype, np.diff(route.owner_starts), self.counts
        )
        del self._ids, self._requests
        return torch.cat(sections)[transposed(router.to_device(words_by_owner).t(), totals[WORDS])]

    def assemble(self, vectors: Tensor) -> Tensor:
        return self._assembly.assemble(vectors)

    def scatter_gradient(self, gradient: Tensor, scale: float, outbox: Outbox) -> None:
        size = int(self.counts[:, VALUES].sum())
        outbox.put(self._assembly.scatter_gradient(gradient, scale, size))

    def weights_gradient(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        return self._assembly.weights_gradient(vectors, gradient)


def _to_words(values: Tensor) -> Tensor:
    return values.view(torch.int32) if len(values) else values.int()


def _from_words(words: Tensor, dtype: torch.dtype) -> Tensor:
    """The words may start at an odd place, so they are copied."""
    return words.clone().view(dtype) if len(words) else words.to(dtype)
