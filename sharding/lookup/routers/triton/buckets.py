"""One batch in the Triton router: its counts, its messages and its output."""

import numpy as np
import torch
import triton
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.kernels.triton.launching import (
    first_value,
    launch,
    launch_lanes,
    tile_for,
    vector_width,
)
from shardwright.sharding.kernels.triton.terms import Runs, empty_piece_sums, sum_pieces_
from shardwright.sharding.lookup.features import Features, refuse_values
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.protocol import (
    REQUESTS,
    VALUES,
    WORDS,
    message_counts,
)
from shardwright.sharding.lookup.routers.triton import assembly, pack
from shardwright.sharding.lookup.routers.triton.layout import DeviceRoute
from shardwright.sharding.lookup.routers.triton.requests import cut_into_requests


class TritonBuckets:
    """See `Buckets`. The batch must have ids."""

    def __init__(self, route: Route, tables: DeviceRoute, features: Features) -> None:
        self._route = route
        self._tables = tables
        self._device = route.comm.device
        self._order = features.order
        self._batch_ids = len(features.ids)
        self._samples = features.lengths.shape[1]
        self._slots, self._requests = cut_into_requests(route, tables, features)
        self._totals = self._requests.totals
        self._may_fetch = self._requests.by_id is not None

        summary = tables.read_summary(self._totals)
        if summary.bad:
            refuse_values(features, route.tables)
        weighted = features.weights is not None
        self.counts = message_counts(route, torch.float32, summary.by_owner, weighted=weighted)
        self.replicated_values = summary.replicated_values
        self.id_counts = summary.id_counts
        self._column_sums = self.counts.sum(0).tolist()

    def _empty(self, size: int | tuple[int, int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _route_arguments(self) -> tuple[object, ...]:
        """Those from `features` to `totals`, with which three of the programs start."""
        tables = self._tables
        return (
            *(tables.features, len(tables.features), tables.buckets),
            *(tables.feature_shards, len(tables.feature_shards), tables.shard_numbers),
            *(self._slots.spans, self._totals),
        )

    def pack(self) -> Tensor:
        slots = self._slots
        requests = self._requests
        del self._requests
        count = len(slots.ids)
        message = self._empty(self._column_sums[WORDS], torch.int32)
        self._slot_requests = self._empty(count, torch.int32)
        self._first_terms = self._empty(max(1, self._column_sums[REQUESTS]), torch.int32)
        self._keys = self._empty(count, torch.int32)
        self._sources = self._empty(count, torch.int64)
        self._scales = None if slots.weights is None else self._empty(count)
        launch_lanes(
            pack.pack,
            max(count, len(requests.first_places)),
            *self._route_arguments(),
            requests.first_places,
            count,
            slots.ids,
            slots.weights,
            slots.targets,
            requests.sorted_buckets,
            requests.by_bucket,
            requests.by_id,
            requests.opened,
            message,
            self._slot_requests,
            self._first_terms,
            self._keys,
            self._sources,
            self._scales,
            ID_WORDS=self._route.id_words,
        )
        return message

    def assemble(self, vectors: Tensor) -> Tensor:
        route = self._route
        slots = self._slots
        if route.pooled:
            output = self._empty((self._samples, route.output_width))
            bag_count = self._samples * len(route.tables)
        else:
            output = self._empty(int(np.dot(self.id_counts, route.feature_field("dim"))))
            bag_count = sum(self.id_counts)
        if not len(vectors):  # all ids are under keys that no feature reads
            return output.zero_()
        tile = tile_for(self._tables.widest_block)
        launch(
            assembly.assemble,
            tile.grid(bag_count, self._tables.widest_block),
            *self._route_arguments(),
            slots.buckets,
            self._slot_requests,
            slots.weights,
            slots.ends if route.pooled else None,
            self._samples,
            route.output_width,
            bag_count,
            vectors,
            output,
            VECTOR=self._tables.vector,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )
        return output

    def scatter_gradient(self, gradient: Tensor, scale: float, outbox: Outbox) -> None:
        outbox.put(self._gradient_message(gradient, scale))

    def _gradient_message(self, gradient: Tensor, scale: float) -> Tensor:
        tables = self._tables
        message = self._empty(self._column_sums[VALUES])
        if not len(message):
            return message
        gradient = _in_memory(gradient)
        # Only a distinct id has a run of several terms.
        keys_in_runs = self._keys if self._may_fetch else self._keys[:0]
        runs = Runs(
            keys=self._keys,
            sources=self._sources,
            scales=self._scales,
            term_count=len(self._keys),
            base=first_value(gradient),
            piece_sums=empty_piece_sums(keys_in_runs, tables.widest_table),
            stride=tables.widest_table,
        )
        vector = vector_width(torch.float32, [tables.vector, runs.base])
        tile = tile_for(tables.widest_block)
        request_count = self._column_sums[REQUESTS]
        if self._may_fetch:
            sum_pieces_(runs, self._slots.spans, vector)
        launch(
            assembly.scatter_gradient,
            tile.grid(request_count, tables.widest_block),
            tables.feature_shards,
            len(tables.feature_shards),
            self._totals,
            self._first_terms,
            request_count,
            *runs,
            scale,
            message,
            VECTOR=vector,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )
        return message

    def weights_gradient(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        products = vectors.new_zeros(self._order.most_readers, self._batch_ids)
        tile = tile_for(self._tables.widest_block)
        if len(vectors):
            launch(
                assembly.weights_gradient,
                (triton.cdiv(sum(self.id_counts), tile.rows),),
                *self._route_arguments(),
                self._slots.buckets,
                self._slot_requests,
                self._slots.targets,
                self._order.earlier_readers,
                self._batch_ids,
                self._tables.widest_block,
                vectors,
                _in_memory(gradient),
                products,
                VECTOR=self._tables.vector,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
            )
        return products.sum(0)


def _in_memory(gradient: Tensor) -> Tensor:
    """A contiguous `gradient`. Autograd may give zeros with no memory, or a lazy negation."""
    if gradient.is_neg() or not gradient.data_ptr():
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient.contiguous()
