"""Launches the Triton programs. Their tile sizes are reasoned, and have not been tuned on a GPU."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, repeat
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, FusedUpdate
from shardwright.sharding.kernels.portable import PortableKernel
from shardwright.sharding.kernels.triton import forward, row_sums, update
from shardwright.sharding.kernels.triton.update import Settings
from shardwright.sharding.tables.gradient import RowGradient
from shardwright.sharding.tables.table import LOWER_HALF, Shard, Table

_TILE_VALUES = 1024  # 8 for each thread of four warps
_UPDATE_TILE_VALUES = 512  # an update holds weights, gradients and two states, and must not spill
_MOST_TILE_COLUMNS = 256  # where a program need not see a whole row
_MOST_FUSED_WIDTH = 8192  # an update holds a whole row in registers
_TERMS_A_PROGRAM = 256
_VECTOR_BYTES = 16
_PIECE: int = row_sums.PIECE.value
# Left to itself, NVIDIA's assembler spills to save a few registers. AMD's has no such option.
_UPDATE_OPTIONS = {} if torch.version.hip else {"maxnreg": 128}


class _SortedTerms(NamedTuple):
    """The first arguments of `sum_runs` in row_sums.py."""

    keys: Tensor  # [terms]
    positions: Tensor  # [terms]
    scales: Tensor | None  # [terms]
    term_count: int
    gradient: Tensor
    piece_sums: Tensor  # [pieces, stride]
    stride: int


class TritonKernel(PortableKernel):
    """For shards that are all fp32 or all bf16. `pool` and `update` never read the device."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        super().__init__(shards, dtype)
        weights = shards[0].weight
        self._device = weights.device
        self._bf16 = weights.dtype == torch.bfloat16
        *self._first_rows, rows = accumulate((len(shard.weight) for shard in shards), initial=0)
        self._key_dtype = torch.int32 if rows < 2**31 else torch.int64  # half the passes to sort
        self._widest = max(shard.place.width for shard in shards)

        matrices = list(map(_matrices_of, shards))
        fields = [
            [first_row, shard.place.width, *(0 if m is None else m.data_ptr() for m in own)]
            for first_row, shard, own in zip(self._first_rows, shards, matrices, strict=True)
        ]
        self._shards = torch.tensor(fields, dtype=torch.int64, device=self._device)
        _, _, *self._any_state = (
            any(matrix is not None for matrix in field) for field in zip(*matrices, strict=True)
        )
        first_values = [
            matrix.data_ptr() // matrix.itemsize
            for *whole_rows, _ in matrices
            for matrix in whole_rows
            if matrix is not None
        ]
        widths = [shard.place.width for shard in shards]
        self._vector = math.gcd(_VECTOR_BYTES // weights.itemsize, *widths, *first_values)

    def pool(self, bags: Bags) -> Tensor:
        message = bags.ids.new_empty(bags.message_size, dtype=torch.float32)
        bag_count = len(bags.positions)
        if bag_count:
            rows, columns = _tile(min(self._widest, _MOST_TILE_COLUMNS))
            grid = triton.cdiv(bag_count, rows), triton.cdiv(self._widest, columns)
            with self._on_device():
                forward.pool[grid](
                    *self._bag_arguments(bags),
                    bags.weights,
                    message,
                    BF16=self._bf16,
                    VECTOR=self._vector,
                    ROWS=rows,
                    COLUMNS=columns,
                )
        return message

    def sum_by_row(self, bags: Bags, gradient: Tensor, shard: int) -> RowGradient:
        _, span = bags.spans(range(shard, shard + 1))
        width = self.shards[shard].place.width
        if span.start == span.stop:
            return RowGradient(bags.ids[span], gradient.new_empty(0, width))
        with self._on_device():
            terms = self._sort_terms(bags, gradient, span)
            keys, run_numbers = torch.unique_consecutive(terms.keys, return_inverse=True)
            sums = gradient.new_empty(len(keys), width)
            rows, columns = _tile(min(width, _MOST_TILE_COLUMNS))
            grid = triton.cdiv(terms.term_count, rows), triton.cdiv(width, columns)
            row_sums.store_row_sums[grid](
                *terms, run_numbers, width, sums, VECTOR=self._vector, ROWS=rows, COLUMNS=columns
            )
        return RowGradient(keys.long() - self._first_rows[shard], sums)

    def fused_update(self, table: Table) -> FusedUpdate | None:
        """All but LAMB and row-wise Adagrad on split rows, if only the rows looked up move."""
        assert table.optimizer is not None
        needs_other_ranks = table.rule == "lamb" or table.needs_whole_rows
        too_wide = self._widest > _MOST_FUSED_WIDTH
        if needs_other_ranks or too_wide or table.optimizer.moves_all_rows(table.group):
            return None
        return _settings_of(table)

    def update(self, bags: Bags, gradient: Tensor, updates: Mapping[Shard, FusedUpdate]) -> None:
        if not len(bags.ids):
            return
        by_shard = list(map(updates.get, self.shards, repeat(Settings(moves=0))))
        settings = torch.tensor(by_shard, dtype=torch.float32, device="cpu")
        rows, columns = _tile(self._widest, _UPDATE_TILE_VALUES)
        with self._on_device():
            terms = self._sort_terms(bags, gradient, slice(0, len(bags.ids)))
            update.update_rows[(triton.cdiv(terms.term_count, rows),)](
                self._shards,
                settings.to(self._device, non_blocking=True),
                len(self.shards),
                *terms,
                self._bf16,
                *self._any_state,
                VECTOR=min(self._vector, _VECTOR_BYTES // gradient.itemsize),
                ROWS=rows,
                COLUMNS=columns,
                num_warps=4 if columns <= _UPDATE_TILE_VALUES else 16,
                **_UPDATE_OPTIONS,
            )

    def _sort_terms(self, bags: Bags, gradient: Tensor, span: slice) -> _SortedTerms:
        """The terms of the ids in `span`, which are whole shards', with their pieces summed."""
        count = span.stop - span.start
        keys = bags.ids.new_empty(count, dtype=self._key_dtype)
        positions = bags.ids.new_empty(count)
        row_sums.list_terms[(triton.cdiv(count, _TERMS_A_PROGRAM),)](
            *self._bag_arguments(bags), span.start, count, keys, positions, TERMS=_TERMS_A_PROGRAM
        )
        keys, order = torch.sort(keys, stable=True)
        positions = positions[order]
        scales = None if bags.weights is None else bags.weights[span][order]

        small_pieces = count // _PIECE
        large_pieces = small_pieces // _PIECE
        stride = self._widest
        # A last row that no piece has, so that the large pieces' rows are never an empty tensor.
        piece_sums = gradient.new_empty(small_pieces + large_pieces + 1, stride)
        _, columns = _tile(min(stride, _MOST_TILE_COLUMNS // 2))
        for pieces, size, sources, sums in (
            (small_pieces, _PIECE, (gradient, positions, scales), piece_sums),
            (large_pieces, _PIECE**2, (piece_sums, None, None), piece_sums[small_pieces:]),
        ):
            if pieces:
                row_sums.sum_pieces[pieces, triton.cdiv(stride, columns)](
                    self._shards,
                    len(self.shards),
                    keys,
                    *sources,
                    sums,
                    stride,
                    TERMS=size,
                    VECTOR=self._vector,
                    COLUMNS=columns,
                )
        return _SortedTerms(keys, positions, scales, count, gradient, piece_sums, stride)

    def _bag_arguments(self, bags: Bags) -> tuple[object, ...]:
        """The arguments from `shards` to `ids` of `pool` and of `list_terms`."""
        bag_fields = bags.starts, bags.offsets, bags.positions, len(bags.positions), bags.ids
        return self._shards, len(self.shards), *bag_fields

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _tile(width: int, values: int = _TILE_VALUES) -> tuple[int, int]:
    """The rows and columns of a tile that covers `width` columns."""
    columns = triton.next_power_of_2(width)
    return min(max(1, values // columns), 128), columns


def _matrices_of(shard: Shard) -> list[Tensor | None]:
    """What the fields of common.py from WEIGHTS on point to."""
    matrices = {name: view.matrix for name, view in shard.views.items()}
    row_squares = matrices.pop("sum") if shard.table.rule == "rowwise_adagrad" else None
    return [
        shard.weight,
        matrices.get(LOWER_HALF),
        matrices.get("momentum_buffer", matrices.get("exp_avg")),
        matrices.get("sum", matrices.get("exp_avg_sq")),
        row_squares,
    ]


def _settings_of(table: Table) -> Settings:
    """This step of the table's rule in optim/rules.py, in the terms of update.py."""
    group = table.group
    lr = table.learning_rate()
    decay = group["weight_decay"]
    if table.rule == "adam":  # a lazy one, which adds eps before it corrects the root
        beta1, beta2 = group["betas"]
        decoupled = group["decoupled_weight_decay"]
        return Settings(
            moves=1,
            rate=lr * math.sqrt(1 - beta2**table.steps) / (1 - beta1**table.steps),
            eps=group["eps"],
            decay=0 if decoupled else decay,
            weight_kept=1 - lr * decay if decoupled else 1,
            momentum=beta1,
            momentum_gain=1 - beta1,
            gradient_share=0,
            momentum_share=1,
            squares_kept=beta2,
            squares_gain=1 - beta2,
        )
    if "momentum_buffer" in table.state_names:
        return Settings(
            moves=1,
            rate=lr,
            decay=decay,
            momentum=group["momentum"],
            momentum_gain=1 if table.steps == 1 else 1 - group["dampening"],
            gradient_share=1 if group["nesterov"] else 0,
            momentum_share=group["momentum"] if group["nesterov"] else 1,
        )
    return Settings(moves=1, rate=lr, eps=group.get("eps", 1), decay=decay)
