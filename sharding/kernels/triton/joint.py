"""Launches the programs that visit the gradients of many shards at once."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from shardwright.sharding.kernels.settings import settings_of
from shardwright.sharding.kernels.triton import common, update, visit
from shardwright.sharding.kernels.triton.launching import (
    LANES,
    THREADS,
    first_value,
    launch,
    tile_for,
    vector_width,
    whole_row_tile,
)
from shardwright.sharding.kernels.triton.matrices import ShardMatrices
from shardwright.sharding.kernels.triton.terms import Runs, SortedTerms
from shardwright.sharding.tables.gradient import RowGradient
from shardwright.sharding.tables.table import Shard
from shardwright.sharding.transfer import upload

_TILE_VALUES = 512  # an update holds weights, gradients and two states, and must not spill
_PARTS = 32  # programs that share the lanes of one shard, to sum their results
_UNVISITED = -1.0  # in place of a row's sum of squares
_NO_RUNS = (None, None, None, 0, 0, None, 0)


class TritonJointGradient:
    """The gradients of `shards`: in `terms`, or without them in the shards' dense buffers.

    See `JointGradient` for the methods. With `every_row`, rows that have no term are visited too.
    """

    def __init__(
        self,
        matrices: ShardMatrices,
        shards: Sequence[Shard],
        terms: SortedTerms | None,
        *,
        every_row: bool = False,
        scaled: bool = True,
    ) -> None:
        self.shards = sorted(shards, key=terms.first_keys.__getitem__) if terms else list(shards)
        self._device = matrices.device
        self._bf16 = matrices.bf16
        self._terms = terms
        self._runs: Runs | tuple[Any, ...] = terms.runs if terms else _NO_RUNS
        self._by_row = every_row or terms is None

        fields = matrices.fields_of(self.shards)
        heights = fields[:, common.HEIGHT.value]
        fields[:, common.FIRST_LANE.value] = np.cumsum(heights) - heights
        counts = [matrices.vector, terms.vector if terms else 0]
        for shard, own in zip(self.shards, fields, strict=True):
            gradient = shard.gradient
            if terms:
                own[common.FIRST_KEY.value] = terms.first_keys[shard]
            if scaled and gradient.factor is not None:
                own[common.FACTOR.value] = gradient.factor.data_ptr()
            if gradient.dense is not None:
                own[common.DENSE_SUMS.value] = gradient.dense.sums.data_ptr()
                own[common.TOUCHED.value] = gradient.dense.touched.data_ptr()
                counts.append(first_value(gradient.dense.sums))
        self._fields = fields
        self._table = upload(fields, self._device)
        single_values = any(map(_sums_rows_on_each_rank, self.shards))
        self._vector = 1 if single_values else vector_width(torch.float32, counts)
        self._widest = int(fields[:, common.WIDTH.value].max())
        self._tile = whole_row_tile(self._widest, _TILE_VALUES)
        self._lanes = terms.runs.term_count if terms and not every_row else int(heights.sum())

    def norm_terms(self, order: float) -> Tensor:
        return self._reduce(self._measure(order, None, 0.0), largest=order == math.inf)

    def update(self, whole_row_squares: Mapping[Shard, Tensor] | None = None) -> None:
        by_lane = None
        if whole_row_squares is not None:
            by_lane, visited, _ = self._row_squares
            squares = torch.cat([whole_row_squares[shard] for shard in self.shards])
            by_lane = by_lane.index_copy(0, visited, squares.float())
        self._update(whole_row_squares=by_lane)

    def row_squares(self) -> dict[Shard, Tensor]:
        by_lane, visited, counts = self._row_squares
        return dict(zip(self.shards, by_lane[visited].split_with_sizes(counts), strict=True))

    def update_moments(self) -> Tensor:
        results = self._empty_results()
        self._update(results=results, moves_weights=False)
        return self._reduce(results)

    def update_weights(self, trust_ratios: Tensor) -> Tensor:
        results = self._empty_results()
        self._update(results=results, trust_ratios=trust_ratios.float(), moves_state=False)
        return self._reduce(results)

    def add_to_dense(self) -> None:
        """Add the terms to the shards' dense buffers."""
        self._store(None, None)

    def as_rows(self) -> RowGradient:
        """The terms of the only shard, summed by row. This reads the device."""
        assert self._terms is not None
        (shard,) = self.shards
        ((start, end),) = self._terms.spans_of(self.shards).tolist()
        all_keys = self._terms.runs.keys
        keys, run_numbers = torch.unique_consecutive(all_keys[start:end], return_inverse=True)
        sums = keys.new_empty(len(keys), shard.place.width, dtype=torch.float32)
        if len(keys):
            places = run_numbers.new_empty(len(all_keys))
            places[start:end] = run_numbers
            self._store(places, sums)
        return RowGradient(keys.long() - self._terms.first_keys[shard], sums)

    @cached_property
    def _settings(self) -> Tensor:
        settings = [settings_of(shard.table) for shard in self.shards]
        return upload(np.array(settings, np.float32), self._device)

    @cached_property
    def _spans(self) -> Tensor:
        """[shards, 2]: where the lanes of each start and end."""
        if self._terms and not self._by_row:
            return self._terms.spans_of(self.shards)
        starts = self._fields[:, common.FIRST_LANE.value]
        ends = starts + self._fields[:, common.HEIGHT.value]
        return upload(np.column_stack([starts, ends]), self._device)

    @cached_property
    def _row_squares(self) -> tuple[Tensor, Tensor, list[int]]:
        """Each lane's squares, the lanes whose rows move, and how many of them each shard has."""
        by_lane = self._measure(2.0, self._settings, _UNVISITED)
        visited = by_lane != _UNVISITED
        before = torch.nn.functional.pad(visited.cumsum(0), (1, 0))
        counts = before[self._spans].diff().view(-1).tolist()
        return by_lane, torch.nonzero_static(visited, size=sum(counts)).view(-1), counts

    def _empty_results(self) -> Tensor:
        """A value for each lane of each program."""
        lanes = triton.cdiv(self._lanes, self._tile.rows) * self._tile.rows
        return torch.empty(lanes, dtype=torch.float32, device=self._device)

    def _visit(self, program: Any, *arguments: object, **constants: object) -> None:
        """Launch a program that holds whole rows."""
        launch(
            program,
            (triton.cdiv(self._lanes, self._tile.rows),),
            self._table,
            len(self.shards),
            *self._runs,
            *arguments,
            **constants,
            BY_ROW=self._by_row,
            BF16=self._bf16,
            VECTOR=self._vector,
            ROWS=self._tile.rows,
            COLUMNS=self._tile.columns,
            threads=THREADS if self._tile.columns <= _TILE_VALUES else 4 * THREADS,
        )

    def _measure(self, order: float, settings: Tensor | None, unvisited: float) -> Tensor:
        results = self._empty_results()
        self._visit(visit.measure_rows, settings, results, ORDER=float(order), UNVISITED=unvisited)
        return results

    def _update(
        self,
        *,
        whole_row_squares: Tensor | None = None,
        trust_ratios: Tensor | None = None,
        results: Tensor | None = None,
        moves_state: bool = True,
        moves_weights: bool = True,
    ) -> None:
        present = list(map(any, self._fields.T.tolist()))
        self._visit(
            update.update_rows,
            self._settings,
            whole_row_squares,
            trust_ratios,
            results,
            MOVES_STATE=moves_state,
            MOVES_WEIGHTS=moves_weights,
            ANY_MOMENTUM=present[common.MOMENTUM.value],
            ANY_SQUARES=present[common.SQUARES.value],
            ANY_ROW_SQUARES=present[common.ROW_SQUARES.value],
        )

    def _store(self, places: Tensor | None, row_sums: Tensor | None) -> None:
        tile = tile_for(self._widest)
        launch(
            visit.store_rows,
            tile.grid(self._lanes, self._widest),
            self._table,
            len(self.shards),
            *self._runs,
            places,
            row_sums,
            VECTOR=self._vector,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )

    def _reduce(self, by_lane: Tensor, *, largest: bool = False) -> Tensor:
        """[shards] in fp64: the sum, or the largest, of each one's lanes."""
        parts = by_lane.new_empty(len(self.shards), _PARTS, dtype=torch.float64)
        launch(
            visit.reduce_spans,
            (len(self.shards), _PARTS),
            by_lane,
            self._spans,
            parts,
            LARGEST=largest,
            LANES=LANES,
        )
        return parts.amax(1) if largest else parts.sum(1)


def _sums_rows_on_each_rank(shard: Shard) -> bool:
    """Whether each copy of a table sums a row's squares for itself, and must get the same bits.

    Such a launch loads single values. The width of loads sets the order of the sum, and the widest
    that is possible depends on the rank's other shards.
    """
    table = shard.table
    return table.replicated and table.copies > 1 and table.rule == "rowwise_adagrad"
