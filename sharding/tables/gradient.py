"""The gradient of one shard, from `backward()` until it is cleared."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.planner.specs.job import MAX_ROWS, MOST_HELD_PASSES


class RowGradient(NamedTuple):
    """Distinct rows in ascending order, and the summed gradient of each."""

    rows: Tensor  # [rows]
    values: Tensor  # [rows, width]


class DenseGradient(NamedTuple):
    sums: Tensor  # [rows, width]
    touched: Tensor  # [rows], not 0 where a row has a gradient. It has the dtype of the sums.


class Deferred(Protocol):
    """The gradient of some shards in the form that backward left it, not yet summed by row."""

    @property
    def holder(self) -> "Holder | None":
        """Its kernel, if that can work on several backward passes together."""

    def sum_by_row(self, target: "ShardGradient") -> RowGradient:
        """The part of the shard that `target` belongs to."""


class Holder(Protocol):
    """A kernel that works on the passes that a `ShardGradient` holds. Both ignore its factor."""

    def add_to_dense(self, gradients: Sequence["ShardGradient"]) -> None:
        """Add the passes, which are the same for all `gradients`, to their dense buffers."""

    def sum_held(self, gradient: "ShardGradient") -> RowGradient:
        """The sum of the passes."""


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

    The length of such a list must be read from the device. So with a `holder`, several passes stay
    deferred, and a `factor` for the whole gradient waits with them.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype, *, dense: bool) -> None:
        self._shape = like.shape
        self._device = like.device
        self._dtype = dtype
        self._prefers_dense = dense
        self.holder: Holder | None = None  # that of the latest pass
        self.clear()

    def clear(self) -> None:
        self.deferred: tuple[Deferred, ...] = ()
        self.only_deferred: Deferred | None = None  # the one pass, if nothing else has been added
        self.sorted_terms: object = None  # what the holder has worked out from `deferred`
        self.factor: Tensor | None = None  # a scalar in fp32, by which all is yet to be multiplied
        self.dense: DenseGradient | None = None
        self._parts: list[RowGradient] = []
        self.is_held = False  # the holder can work on all of it

    def _note_held(self) -> None:
        self.is_held = bool(self.holder and not self._parts and (self.deferred or self.dense))

    def defer(self, gradient: Deferred) -> None:
        holder = gradient.holder
        if self.factor is not None or (self.deferred and not self._can_join(holder)):
            self._settle()
        self.holder = holder
        self.deferred += (gradient,)
        self.sorted_terms = None
        self.only_deferred = None if holder or self._parts or self.dense else gradient
        self.is_held = holder is not None and not self._parts

    def _can_join(self, holder: Holder | None) -> bool:
        return bool(holder and self.holder) and len(self.deferred) < MOST_HELD_PASSES

    def add_rows(self, gradient: RowGradient) -> None:
        self._settle()
        self._add_rows(gradient)
        self._note_held()

    def as_dense(self) -> DenseGradient:
        """All of it. Callers may change both tensors."""
        self.use_dense()
        self._settle()
        assert self.dense is not None
        return self.dense

    def use_dense(self, zeros: DenseGradient | None = None) -> None:
        """From now on, sum into a dense buffer: `zeros`, the one in use, or else a new one."""
        if zeros is None and self.dense is not None:
            return
        if zeros is None:
            sums = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
            zeros = DenseGradient(sums, sums.new_zeros(len(sums)))
        if self.dense is not None:
            zeros.sums.copy_(self.dense.sums)
            zeros.touched.copy_(self.dense.touched)
        self.dense = zeros
        self.only_deferred = None
        parts, self._parts = self._parts, []
        for part in parts:
            self._add_rows(part)
        self._note_held()

    def as_rows(self) -> RowGradient:
        """The sums for the rows touched. The values may be changed in place."""
        self._settle()
        if self.dense is not None:
            sums, touched = self.dense
            rows = touched.nonzero().view(-1)
            values = sums if len(rows) == len(sums) else sums.index_select(0, rows)
            self._parts = [RowGradient(rows, values)]
            self.dense = None
            self._note_held()
        if not self._parts:
            rows = torch.empty(0, dtype=torch.int64, device=self._device)
            return RowGradient(rows, rows.new_empty((0, self._shape[1]), dtype=self._dtype))
        self._merge()
        return self._parts[0]

    def drop_deferred(self) -> None:
        """The deferred passes have been added to the rest."""
        self.deferred = ()
        self.only_deferred = self.sorted_terms = None
        self._note_held()

    def _settle(self) -> None:
        """Sum the deferred passes, and apply the factor."""
        if self.deferred:
            self._sum_deferred()
        if self.factor is not None:
            for values in [self.dense.sums] if self.dense else [p.values for p in self._parts]:
                values.mul_(self.factor)
            self.factor = None

    def _sum_deferred(self) -> None:
        if self.holder is None:
            (only,) = self.deferred
            self._add_rows(only.sum_by_row(self))
        elif self.dense or self._prefers_dense:
            self.use_dense()
            self.holder.add_to_dense([self])
        else:
            self._add_rows(self.holder.sum_held(self))
        self.drop_deferred()

    def _add_rows(self, gradient: RowGradient) -> None:
        if self._prefers_dense and self._parts:
            self.use_dense()
        if self.dense is not None:
            self.dense.sums.index_add_(0, gradient.rows, gradient.values)
            self.dense.touched.index_fill_(0, gradient.rows, 1)
            return
        self._parts.append(gradient)
        # Merging when the newer parts outgrow the oldest bounds memory at about twice the distinct
        # rows, and keeps the total work linear in the number of parts.
        if sum(len(part.rows) for part in self._parts[1:]) > len(self._parts[0].rows):
            self._merge()

    def _merge(self) -> None:
        if len(self._parts) > 1:
            rows, values = zip(*self._parts, strict=True)
            self._parts = []
            self._parts = [coalesce(torch.cat(rows), torch.cat(values))]


def sum_into_dense(gradients: Iterable[ShardGradient]) -> None:
    """Add held passes to the dense buffers that `gradients` have, in one call for those alike."""
    groups: dict[tuple[Holder, tuple[Deferred, ...]], list[ShardGradient]] = {}
    for gradient in gradients:
        if gradient.holder and gradient.deferred:
            groups.setdefault((gradient.holder, gradient.deferred), []).append(gradient)
    for (holder, _), members in groups.items():
        holder.add_to_dense(members)
        for gradient in members:
            gradient.drop_deferred()
