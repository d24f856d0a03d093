"""Brings the operands of an op, sharded or plain, into the tiles of one of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.tables.layout import Layout
from shardwright.sharding.weights.storageless import Call, StoragelessTensor
from shardwright.sharding.weights.tiles import Tiles, Window

_NOWHERE = Window((0, 0), (0, 0))


def on_plain_tensors(call: Call) -> Any:
    """Gather every sharded operand, and call the op. Collective."""
    args, kwargs = torch_private.map_leaves(_gathered, (call.args, call.kwargs))
    return call.function(*args, **kwargs)


def _gathered(value: Any) -> Any:
    return value.gathered() if isinstance(value, StoragelessTensor) else value


class Operands:
    """The arguments of `call`, for any window of a result of `shape` that lies as `layout` says.

    A sharded operand of that shape moves to the layout, and a smaller one is gathered. Either is
    collective. `as_matrix` gives a plain operand the two axes of the result.
    """

    def __init__(
        self,
        call: Call,
        shape: torch.Size,
        layout: Layout,
        as_matrix: Callable[[Tensor], Tensor] = torch.atleast_2d,
    ) -> None:
        def prepare(value: Any) -> Any:
            if isinstance(value, StoragelessTensor) and value.shape == shape and len(shape) == 2:
                return value.tiles().moved_to(layout)
            value = _gathered(value)
            return as_matrix(value) if isinstance(value, Tensor) and value.dim() else value

        self._call = call.mapped(prepare)

    @property
    def fingerprint(self) -> list[object]:
        """What all ranks must have given, for `Tiles.noting`."""
        values = self._call.values()
        return [self._call.name, *(v.digest if isinstance(v, Tiles) else v for v in values)]

    def at(self, window: Window | None) -> Call:
        """The call on a window within one of this rank's tiles, or with None on the stubs."""

        def cut(value: Any) -> Any:
            if isinstance(value, Tiles):
                return next(value.pieces(window))[1] if window else value.stub
            if isinstance(value, Tensor) and value.dim():
                return (window or _NOWHERE).of(value)
            return value

        return self._call.mapped(cut)
