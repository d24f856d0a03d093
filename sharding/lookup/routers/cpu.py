"""Our router for fp32 sums on the CPU, from lookup/csrc/."""

from array import array

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.features import Features, refuse_values
from shardwright.sharding.lookup.routers.portable import PortableRouter
from shardwright.sharding.lookup.routers.protocol import (
    COUNT_COLUMNS,
    IDS,
    REQUESTS,
    VALUES,
    WEIGHTED,
    WORDS,
    Buckets,
)

# The fields that Python reads, of `Summary` in requests.c and of `FeatureState` in routing.h.
_BAD_INPUT, _OUTPUT_SIZE, _REPLICATED_VALUES = range(3)
_SUMMARY_FIELDS = 3
_FEATURE_STATE_FIELDS = 5
_ID_COUNT = 0


def _empty(size: int | tuple[int, ...], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def _column_sums(counts: Numbers) -> list[int]:
    """With a few ranks, this is several times as fast as NumPy's reduction."""
    return list(map(sum, counts.T.tolist()))


class CpuRouter:
    """Batches whose weights learn are left to `portable`."""

    def __init__(self, portable: PortableRouter) -> None:
        self._portable = portable
        self.route = route = portable.route
        self.struct = extension.struct(
            len(route.features),
            len(route.bucket_tops),
            route.comm.size,
            route.id_words,
            route.pooled,
            route.output_width,
            route.replicated.start,
            route.replicated.stop,
            route.features,
            route.bucket_tops,
            route.blocks,
            route.feature_shards,
            route.shard_numbers,
            route.owner_starts,
            len(route.local_widths),
            len(route.local_shards),
            route.local_widths,
            route.local_starts,
        )

    def bucketize(self, features: Features) -> Buckets:
        if features.weights_learn:
            return self._portable.bucketize(features)
        return CpuBuckets(self, features)

    def unpack(self, message: Tensor, counts: Numbers) -> Bags:
        counts = np.ascontiguousarray(counts)
        totals = _column_sums(counts)
        assert message.shape == (totals[WORDS],)
        requests = totals[REQUESTS]
        ids = totals[IDS]
        sizes = [len(self.route.local_starts), requests + 1, requests, ids]
        starts, offsets, positions, all_ids = _empty(sum(sizes)).split_with_sizes(sizes)
        bags = Bags(
            starts=starts,
            offsets=offsets,
            positions=positions,
            message_size=totals[VALUES],
            ids=all_ids,
            weights=_empty(ids, torch.float32) if totals[WEIGHTED] else None,
            occurrences=_empty(ids) if self.route.counts_occurrences else None,
        )
        outputs = extension.struct(
            starts, offsets, positions, all_ids, bags.weights, bags.occurrences
        )
        extension.call(extension.ROUTING, "unpack", self.struct, message, counts, outputs)
        return bags


class CpuBuckets:
    """Owns the memory of the struct `Buckets` in routing.h."""

    def __init__(self, router: CpuRouter, features: Features) -> None:
        route = router.route
        self._router = router
        ids = features.ids.long().contiguous()
        lengths = features.lengths.long().contiguous()
        keys, self._samples = lengths.shape
        # A copy, since backward reads the weights, and the caller may have changed its own by then.
        self._weights = None
        if features.weights is not None:
            self._weights = _empty(ids.numel(), torch.float32).copy_(features.weights.detach())
        self._input = ids, lengths, features.order  # kept for `pack`
        self._batch = extension.struct(
            ids, lengths, features.order.index, ids.numel(), keys, self._samples
        )

        feature_count = len(route.features)
        self.counts = np.empty((route.comm.size, COUNT_COLUMNS), np.int64)
        summary = array("q", [0] * _SUMMARY_FIELDS)
        self._feature_states = np.empty((feature_count, _FEATURE_STATE_FIELDS), np.int64)
        pooled_bags = feature_count * self._samples if route.pooled else 0
        self._arrays = (
            np.empty((len(route.bucket_tops) + 1, 2), np.int32),  # bucket_sizes
            np.empty(len(route.feature_shards) + 1, np.int64),  # vector_starts
            np.empty(pooled_bags, np.int32),  # term_ends
            np.empty((ids.numel() * features.order.most_readers, 2), np.int32),  # terms
        )
        self._struct = extension.struct(
            self._samples, self._weights, self._feature_states, *self._arrays
        )
        self._call("bucketize", self._batch, self.counts, summary)
        if summary[_BAD_INPUT]:
            refuse_values(features, route.tables)
        self.replicated_values = summary[_REPLICATED_VALUES]
        self._output_size = summary[_OUTPUT_SIZE]
        self._totals = _column_sums(self.counts)

    @property
    def id_counts(self) -> list[int]:
        id_counts: list[int] = self._feature_states[:, _ID_COUNT].tolist()
        return id_counts

    def _call(self, name: str, *arguments: extension.Argument) -> None:
        threads = torch.get_num_threads()
        extension.call(
            extension.ROUTING, name, self._router.struct, self._struct, *arguments, threads
        )

    def pack(self) -> Tensor:
        message = _empty(self._totals[WORDS], torch.int32)
        self._call("pack", self._batch, self.counts, message)
        del self._input, self._batch
        return message

    def _output_shape(self) -> tuple[int, ...]:
        route = self._router.route
        return (self._samples, route.output_width) if route.pooled else (self._output_size,)

    def assemble(self, vectors: Tensor) -> Tensor:
        assert vectors.shape == (self._totals[VALUES],) and vectors.dtype == torch.float32
        output = _empty(self._output_shape(), torch.float32)
        self._call("assemble", vectors, output, self._router.route.output_width)
        return output

    def scatter_gradient(self, gradient: Tensor, scale: float, outbox: Outbox) -> None:
        assert gradient.shape == self._output_shape() and gradient.dtype == torch.float32
        assert gradient.is_cpu
        # Autograd may give zeros that have no memory, as the backward of `sgn` does.
        if gradient.stride(-1) != 1 or gradient.is_neg() or not gradient.data_ptr():
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        rows = gradient.data_ptr(), gradient.stride(0)  # it may be some columns of a wider matrix
        self._call("scatter_gradient", outbox.spans(), *rows, array("d", [scale]))
