"""Our own kernels for fp32 tables on the CPU, from csrc/."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.comm.outbox import Outbox, StagedOutbox
from shardwright.sharding.kernels.bags import Bags, BagsGradient
from shardwright.sharding.kernels.portable import PortableKernel
from shardwright.sharding.kernels.settings import Settings, settings_of
from shardwright.sharding.tables.gradient import RowGradient, ShardGradient
from shardwright.sharding.tables.table import Shard

_NO_PADDING = -1


class CpuKernel(PortableKernel):
    """One call serves all shards, whatever their widths, optimizers and backward passes."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        super().__init__(shards, dtype)
        self.holds_gradients = True
        self._shard_of = {shard.gradient: shard for shard in shards}
        self._structs = {shard: _shard_struct(shard).tobytes() for shard in shards}
        self._all_structs = self.structs_of(shards)

    def structs_of(self, shards: Sequence[Shard]) -> "array[int]":
        """The struct `Shard` of tables.h for each of `shards`, which are among this kernel's."""
        return array("q", b"".join(map(self._structs.__getitem__, shards)))

    def pool(self, bags: Bags) -> Tensor:
        outbox = StagedOutbox(bags.message_size)
        self.pool_into(bags, outbox)
        return outbox.message

    def pool_into(self, bags: Bags, outbox: Outbox) -> None:
        _call("pool", self._all_structs, len(self.shards), _bags_struct(bags), outbox.spans())

    def joint_gradient(self, shards: Sequence[Shard], *, every_row: bool) -> "CpuJointGradient":
        return CpuJointGradient(self, shards, every_row=every_row)

    def add_to_dense(self, gradients: Sequence[ShardGradient]) -> None:
        shards = [self._shard_of[gradient] for gradient in gradients]
        CpuJointGradient(self, shards, scaled=False).add_to_dense()

    def sum_held(self, gradient: ShardGradient) -> RowGradient:
        return CpuJointGradient(self, [self._shard_of[gradient]], scaled=False).as_rows()


class CpuJointGradient:
    """See `JointGradient`. It owns the memory of the struct `Gradients` in visit.h.

    With `every_row`, rows that have no gradient are visited too. Without `scaled`, the gradients'
    factors are ignored.
    """

    def __init__(
        self,
        kernel: CpuKernel,
        shards: Sequence[Shard],
        *,
        every_row: bool = False,
        scaled: bool = True,
    ) -> None:
        self.shards = shards
        gradients: list[ShardGradient] = list(map(attrgetter("gradient"), shards))
        self._passes = cast(Sequence[BagsGradient], gradients[0].deferred)
        self._numbers = [
            array("q", map(one.shard_numbers.__getitem__, gradients)) for one in self._passes
        ]
        passes = array("q")
        for one, numbers in zip(self._passes, self._numbers, strict=True):
            message = extension.checked_address(one.values, torch.float32, one.bags.message_size)
            padding = _NO_PADDING if one.padding is None else one.padding
            passes += _bags_struct(one.bags) + extension.struct(message, numbers, padding)
        dense = None
        if gradients[0].dense is not None:
            dense = extension.struct(*chain.from_iterable(g.dense or () for g in gradients))
        factors = None
        if scaled:
            factors = array("d", [1 if g.factor is None else float(g.factor) for g in gradients])
        structs = kernel.structs_of(shards)
        self._arrays = structs, passes, dense, factors
        self._struct = extension.struct(
            structs, len(shards), passes, len(self._passes), dense, factors, every_row
        )

    def norm_terms(self, order: float) -> Tensor:
        return self._by_shard("norm_terms", array("d", [order]))

    def update(self, whole_row_squares: Mapping[Shard, Tensor] | None = None) -> None:
        squares = addresses = None
        if whole_row_squares is not None:
            squares = [whole_row_squares[shard].float() for shard in self.shards]
            addresses = extension.struct(*squares)
        _call("update", self._struct, self._settings(), addresses)

    def row_squares(self) -> dict[Shard, Tensor]:
        squares = [_empty(count) for count in self._row_counts()]
        _call("row_squares", self._struct, self._settings(), extension.struct(*squares))
        return dict(zip(self.shards, squares, strict=True))

    def update_moments(self) -> Tensor:
        return self._by_shard("update_moments", self._settings())

    def update_weights(self, trust_ratios: Tensor) -> Tensor:
        settings = np.array(self._settings()).reshape(len(self.shards), len(Settings._fields))
        settings[:, Settings._fields.index("rate")] *= trust_ratios.numpy()
        return self._by_shard("update_weights", settings)

    def add_to_dense(self) -> None:
        """Add the passes to the shards' dense buffers."""
        _call("add_to_dense", self._struct)

    def as_rows(self) -> RowGradient:
        """The gradient of the only shard."""
        (shard,) = self.shards
        (count,) = self._row_counts()
        gradient = RowGradient(_empty(count, dtype=torch.int64), _empty(count, shard.place.width))
        _call("list_rows", self._struct, *gradient)
        return gradient

    def _settings(self) -> "array[float]":
        return array("d", chain.from_iterable([settings_of(shard.table) for shard in self.shards]))

    def _row_counts(self) -> list[int]:
        return list(map(int, self._by_shard("count_rows").tolist()))

    def _by_shard(self, name: str, *arguments: extension.Argument) -> Tensor:
        results = _empty(len(self.shards), dtype=torch.float64)
        _call(name, self._struct, *arguments, results)
        return results


def _call(name: str, *arguments: extension.Argument) -> None:
    extension.call(extension.TABLES, name, *arguments, torch.get_num_threads())


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _shard_struct(shard: Shard) -> "array[int]":
    states = {name: view.matrix for name, view in shard.views.items()}
    by_row = shard.table.rule == "rowwise_adagrad"
    return extension.struct(
        shard.weight,
        states.get("exp_avg", states.get("momentum_buffer")),
        None if by_row else states.get("exp_avg_sq", states.get("sum")),
        states["sum"] if by_row else None,
        *shard.weight.shape,
        shard.place.rows[0],
    )


def _bags_struct(bags: Bags) -> "array[int]":
    return extension.struct(bags.starts, bags.offsets, bags.positions, bags.ids, bags.weights)
