"""The gradient of one shard, from `backward()` until it is cleared."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.planner.specs.job import MAX_ROWS


class RowGradient(NamedTuple):
    """Distinct rows in ascending order, and the summed gradient of each."""

    rows: Tensor  # [rows]
    values: Tensor  # [rows, width]


class Deferred(Protocol):
    """The gradient of some shards in the form that backward left it, not yet summed by row."""

    def sum_by_row(self, target: "ShardGradient") -> RowGradient:
        """The part of the shard that `target` belongs to."""


def coalesce(
    ids: Tensor, vectors: Tensor, sources: Tensor | None = None, weights: Tensor | None = None
) -> RowGradient:
    """Sum, for each distinct id, `weights[i] * vectors[sources[i]]` over its positions i.

    `ids`, `sources` and `weights` are [n], and `vectors` is [any, width]. By default, position i
    takes `vectors[i]` with a weight of 1.

    Terms are added in the order of their positions, and no vector is copied for each id.
    """
    if not len(ids):
        return RowGradient(ids, vectors[:0])
    ordered, order = _stable_sort(ids)
    rows, counts = torch.unique_consecutive(ordered, return_counts=True)
    values = F.embedding_bag(
        order if sources is None else sources.index_select(0, order),
        vectors.contiguous(),
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=None if weights is None else weights.index_select(0, order),
    )
    return RowGradient(rows, values)


def _stable_sort(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`ids` [n] in ascending order, and the position that each came from."""
    shift = len(ids).bit_length()
    if ids.device.type != "cpu" or MAX_ROWS << shift > 2**63:
        return torch.sort(ids, stable=True)
    # NumPy's vectorised sort is several times faster. Each id carries its position in its low bits.
    keys = ids.numpy() << shift
    keys |= np.arange(len(keys))
    keys.sort()
    return torch.from_numpy(keys >> shift), torch.from_numpy(keys & (2**shift - 1))


class ShardGradient:
    """Sums a shard's gradients over backward calls.

    The latest stays deferred: if it is the only one, a fused kernel can apply it as it is. Earlier
    ones are summed by row, into a dense buffer if `dense`, else into a list of the rows touched.
    Both add in the same order, so the choice changes no bit.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype, *, dense: bool) -> None:
        self._shape = like.shape
        self._device = like.device
        self._dtype = dtype
        self._prefers_dense = dense
        self.clear()

    def clear(self) -> None:
        self._deferred: Deferred | None = None
        self.only_deferred: Deferred | None = None  # the same, if nothing else has been added
        self._parts: list[RowGradient] = []
        self._dense: tuple[Tensor, Tensor] | None = None  # sums, and which rows were touched

    def defer(self, gradient: Deferred) -> None:
        if self._deferred is not None:
            self._sum_deferred()
        self._deferred = gradient
        self.only_deferred = None if self._parts or self._dense else gradient

    def add_rows(self, gradient: RowGradient) -> None:
        self._sum_deferred()
        if self._dense or (self._prefers_dense and self._parts):
            sums, touched = self.as_dense()
            sums.index_add_(0, gradient.rows, gradient.values)
            touched.index_fill_(0, gradient.rows, True)
            return
        self._parts.append(gradient)
        # Merging when the newer parts outgrow the oldest bounds memory at about twice the distinct
        # rows, and keeps the total work linear in the number of parts.
        if sum(len(part.rows) for part in self._parts[1:]) > len(self._parts[0].rows):
            self._merge()

    def as_dense(self) -> tuple[Tensor, Tensor]:
        """The sums [rows, width], and a mask [rows] of those touched. Callers may change both."""
        self._sum_deferred()
        if self._dense is None:
            sums = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
            touched = torch.zeros(self._shape[0], dtype=torch.bool, device=self._device)
            for part in self._parts:
                sums.index_add_(0, part.rows, part.values)
                touched.index_fill_(0, part.rows, True)
            self._parts = []
            self._dense = (sums, touched)
        return self._dense

    def as_rows(self) -> RowGradient:
        """The sums for the rows touched. The values may be changed in place."""
        self._sum_deferred()
        if self._dense is not None:
            sums, touched = self._dense
            rows = touched.nonzero().view(-1)
            values = sums if len(rows) == len(sums) else sums.index_select(0, rows)
            self._parts = [RowGradient(rows, values)]
            self._dense = None
        if not self._parts:
            rows = torch.empty(0, dtype=torch.int64, device=self._device)
            return RowGradient(rows, rows.new_empty((0, self._shape[1]), dtype=self._dtype))
        self._merge()
        return self._parts[0]

    def _sum_deferred(self) -> None:
        deferred = self._deferred
        self._deferred = self.only_deferred = None
        if deferred is not None:
            self.add_rows(deferred.sum_by_row(self))

    def _merge(self) -> None:
        if len(self._parts) > 1:
            rows, values = zip(*self._parts, strict=True)
            self._parts = []
            self._parts = [coalesce(torch.cat(rows), torch.cat(values))]
