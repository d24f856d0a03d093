"""The base of the tensors that have a table's global shape, but no memory."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.tables.table import Table

# These bypass `__torch_dispatch__`, which refuses every other op that needs the values.
_UNDISPATCHED = frozenset(
    {
        Tensor.__array__,
        Tensor.__dlpack__,
        Tensor.apply_,
        Tensor.backward,
        Tensor.map_,
        Tensor.map2_,
        Tensor.numpy,
        Tensor.share_memory_,
        Tensor.storage,
        Tensor.tolist,
        Tensor.untyped_storage,
    }
)


@runs_eagerly
class StoragelessTensor(Tensor):
    """Stands for a table's weights, state or gradient, whose values lie in the table's shards."""

    table: Table

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        runs_eagerly(cls)

    def __new__(cls, table: Table, shape: tuple[int, int], dtype: torch.dtype) -> Self:
        self = torch_private.wrapper_tensor(cls, shape, dtype, table.comm.device)
        torch_private.forbid_data_access(self)  # for `to_dlpack` and others that skip both hooks
        self.table = table
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # Module.to() assigns a tensor to itself if it has nothing to convert
            self._assign_data(value)

    def _assign_data(self, value: Tensor) -> None:
        self._refuse("setting its .data")

    def data_ptr(self) -> int:
        """0, by which libraries recognise a tensor without memory, such as a DTensor."""
        return 0

    const_data_ptr = data_ptr

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._refuse("pickling, which would save this rank's part alone,")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNDISPATCHED:
            first_instance(StoragelessTensor, (args, kwargs))._refuse(f"{func.__name__}()")
        with torch_private.plain_torch_functions():
            return func(*args, **(kwargs or {}))

    def _refuse(self, what: str) -> NoReturn:
        """Raise an error that names the table, `what` was tried, and what to do instead."""
        raise NotImplementedError


def _check_data_assignment(target: Tensor, source: Tensor) -> None:
    """A plain tensor would take over the null pointer, and crash the process at its next use."""
    if isinstance(source, StoragelessTensor) and not isinstance(target, StoragelessTensor):
        source._refuse("making it the .data of another tensor")


_DATA_ASSIGNMENT_HOOK = torch_private.before_data_assignment(_check_data_assignment)


def first_instance(kind: type, nested: Any) -> Any:
    """The first instance of `kind` in nested lists, tuples and dicts, or None."""
    if isinstance(nested, kind):
        return nested
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        for item in nested:
            instance = first_instance(kind, item)
            if instance is not None:
                return instance
    return None
