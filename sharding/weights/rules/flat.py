"""A sharded matrix as one long vector, which code that logs or penalises weights often makes."""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.tables.layout import Layout
from shardwright.sharding.weights.derived import Result
from shardwright.sharding.weights.rules.elementwise import VALUE_BY_VALUE
from shardwright.sharding.weights.rules.reduction import STATISTICS
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, name_of
from shardwright.sharding.weights.tiles import Tiles, Window

_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten")
_LIKE_ELEMENTWISE = (*VALUE_BY_VALUE, "detach", "copy", "fill", "zero", "normal", "uniform")
_REMEDY = (
    "A flattened table takes element-wise ops and statistics of all its values, so compute those "
    "for each tensor by itself. To have all values on every rank, flatten "
    "torch.zeros(weight.shape) + weight."
)


class Flat(Result):
    """`matrix.view(-1)`. It serves the ops that do not depend on where a value lies."""

    matrix: StoragelessTensor

    def __new__(cls, matrix: StoragelessTensor) -> Self:
        with torch_private.plain_torch_functions():
            self = super().__new__(cls, matrix.table, [matrix.numel()], matrix.dtype)
            self.matrix = matrix
            self.note_gradient(matrix.requires_grad and torch.is_grad_enabled())
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a flat view of {self.matrix!r}"

    @property
    def tile_layout(self) -> Layout:
        self._refuse_as_matrix()

    def tiles(self) -> Tiles:
        self._refuse_as_matrix()

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        self._refuse_as_matrix()

    def _refuse_as_matrix(self) -> NoReturn:
        self.refuse("this op on it when flattened", _REMEDY)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(name_of(func), func, tuple(args), kwargs or {})
        flat = next((value for value in call.values() if isinstance(value, Flat)), None)
        result = NotImplemented if flat is None else flat._through_matrix(call)
        if result is not NotImplemented:
            return result
        with torch_private.plain_torch_functions():
            return call.dispatch(_REMEDY)

    def _through_matrix(self, call: Call) -> Any:
        if call.name in _RESHAPES and call.args[0] is self:
            shadow = torch.empty(self.shape, dtype=self.dtype, device="meta")
            result = call.function(shadow, *call.args[1:], **call.kwargs)
            if result.shape == self.matrix.shape:
                return self._as_matrix(self)
            unchanged = result.shape == self.shape and result.dtype == self.dtype
            return self if unchanged else NotImplemented
        if call.name in STATISTICS and _over_all_values(call):
            return call.mapped(self._as_matrix).run()
        if call.name not in _LIKE_ELEMENTWISE and call.name[:-1] not in _LIKE_ELEMENTWISE:
            return NotImplemented
        result = call.mapped(self._as_matrix).run()
        if isinstance(result, StoragelessTensor):
            return Flat(result)
        has_all_values = isinstance(result, Tensor) and result.shape == self.matrix.shape
        return result.reshape(-1) if has_all_values else result

    def _as_matrix(self, operand: Any) -> Any:
        """An operand of this vector's op, as an operand of its matrix's."""
        if isinstance(operand, Flat) and operand.matrix.shape == self.matrix.shape:
            return operand.matrix if operand.requires_grad else operand.matrix.detach()
        if not isinstance(operand, Tensor) or (operand.dim() <= 1 and operand.numel() == 1):
            return operand
        if isinstance(operand, StoragelessTensor) or operand.shape != self.shape:
            self.refuse(f"an op on it when flattened, with {list(operand.shape)},", _REMEDY)
        return operand.reshape(self.matrix.shape)


def _over_all_values(call: Call) -> bool:
    """Whether a statistic names no axis, and so means the same for a vector and for a matrix."""
    if call.name == "histc":
        return True
    takes_order = call.name in ("norm", "linalg_vector_norm")
    if len(call.args) > (2 if takes_order else 1):
        return False
    harmless = ("dtype", "unbiased", "correction", *(("p", "ord") if takes_order else ()))
    given = [key for key, value in call.kwargs.items() if value is not None and value is not False]
    return all(key in harmless for key in given)
