"""The base of the tensors that have a global shape but no memory, and how ops reach their rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.tables.layout import Layout, layout_of
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.tiles import Tiles, Window

_USUAL_REMEDY = (
    "To have all values on every rank, use torch.zeros(weight.shape) + weight, which has a "
    "gradient, or full_state_dict. To save, use save_checkpoint. To keep a small table plain, name "
    "it in shard(exclude=). Give DistributedDataParallel the model that shard() was given, not one "
    "around it."
)
_HOW_TO_SAVE = (
    "Save with save_checkpoint, or save full_state_dict(model), which save_pretrained takes as its "
    "state_dict. Under Lightning, Accelerate or transformers, use our LightningStrategy, "
    "Accelerator or TransformersTrainer."
)
_FOREACH = "_foreach_"
IN_PLACE_OPERATORS = ("__iand__", "__ior__", "__ixor__", "__imod__", "__ipow__", "__ifloordiv__")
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
        Tensor.tolist,
    }
)
# So do these, which safetensors calls on what it is to save.
_STORAGE = frozenset({Tensor.storage, Tensor.untyped_storage})


@runs_eagerly
class StoragelessTensor(Tensor):
    """Stands for a table's weights, state or gradient, or for what an op has made of them.

    Its values lie in tiles on the ranks. An op that has no rule in rules/ is refused by name.
    """

    table: Table

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        runs_eagerly(cls)

    def __new__(cls, table: Table, shape: Sequence[int], dtype: torch.dtype) -> Self:
        self = torch_private.wrapper_tensor(cls, shape, dtype, table.comm.device)
        torch_private.forbid_data_access(self)  # for `to_dlpack` and others that skip both hooks
        self.table = table
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def tile_layout(self) -> Layout:
        return layout_of(self.table)

    def tiles(self) -> Tiles:
        """Its values, tied to the table's gradient if autograd is recording one."""
        raise NotImplementedError

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        """What this rank has of `window`, in blocks to be changed in place, and where each lies."""
        raise NotImplementedError

    def gathered(self) -> Tensor:
        """A plain copy. Collective."""
        return self.tiles().gather()

    def guard_view(self, result: Any, copy: Tensor) -> Any:
        """The `result` of an op on the gathered `copy`, as the caller may have it."""
        return result

    def look_up(self, ids: Tensor, padding: int | None) -> Tensor | None:
        """`F.embedding`, if it has a quicker way than through its tiles."""
        return None

    def tied_linear(self, inputs: Tensor, bias: Tensor | None) -> Tensor | None:
        """`F.linear`, likewise."""
        return None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # Module.to() assigns a tensor to itself if it has nothing to convert
            self._assign_data(value)

    def _assign_data(self, value: Tensor) -> None:
        self.refuse("setting its .data")

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        """In Python, since torch.compile reads attributes with `__torch_function__` off."""
        with torch_private.subclass_torch_functions():
            return self.t()

    mT = T

    def data_ptr(self) -> int:
        """0, by which libraries recognise a tensor without memory, such as a DTensor."""
        return 0

    const_data_ptr = data_ptr

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("pickling, which would save this rank's part alone,", _HOW_TO_SAVE)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        call = Call(name, func, tuple(args), kwargs or {})
        if name.startswith(_FOREACH) and hasattr(Tensor, name.removeprefix(_FOREACH)):
            return _one_by_one(call)
        with torch_private.plain_torch_functions():
            rows = [v for v in torch_private.leaves(call.values()) if _is_row(v)]
            if not rows or call.writes_sharded:
                return call.answer()
            if not is_in_place(name):
                with suppress(ShardwrightError):  # raised if the op needs the values
                    return call.answer() if name in _ROW_OPS else call.dispatch()
            copies = {id(row): row.gathered() for row in rows}
        args, kwargs = torch_private.map_leaves(lambda v: copies.get(id(v), v), (args, call.kwargs))
        return rows[0].guard_view(func(*args, **kwargs), copies[id(rows[0])])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by the ops that have no rule, and by those within torch's own functions."""
        call = Call(func.overloadpacket.__name__, func, tuple(args), kwargs or {})
        result = call.apply_rule() if call.writes_sharded else NotImplemented
        if result is NotImplemented:
            raise _NoRuleError(call.subject.table, str(func))
        return result

    def refuse(self, what: str, remedy: str = _USUAL_REMEDY) -> NoReturn:
        """Raise an error that names the table, `what` was tried, and what to do instead."""
        raise _RefusalError(_refusal(self.table, what, remedy), what)


def _refusal(table: Table, what: str, remedy: str) -> str:
    return f"table '{table.name}' is sharded, so {what} is not possible. {remedy}"


class _RefusalError(ShardwrightError):
    """From `refuse`, whose caller may not know the op. `Call.answer` then adds its name."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what


class _NoRuleError(ShardwrightError):
    """An ATen op needs the values. `Call.dispatch` adds the name of what the user called."""

    def __init__(self, table: Table, op: str) -> None:
        super().__init__(_refusal(table, op, _USUAL_REMEDY))
        self.table = table
        self.op = op


@dataclass(frozen=True)
class Call:
    """One call of a torch op."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def subject(self) -> StoragelessTensor:
        """The first sharded operand."""
        subject = _first_sharded(self.values())
        assert subject is not None
        return subject

    @property
    def writes_sharded(self) -> bool:
        return is_in_place(self.name) and isinstance(self.values()[0], StoragelessTensor)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def mapped(self, convert: Callable[[Any], Any]) -> Self:
        kwargs = {key: convert(value) for key, value in self.kwargs.items()}
        return replace(self, args=tuple(map(convert, self.args)), kwargs=kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def apply_rule(self) -> Any:
        """NotImplemented if the op has no rule, or that does not serve these arguments."""
        if not self.args and "input" in self.kwargs:
            others = {key: value for key, value in self.kwargs.items() if key != "input"}
            return replace(self, args=(self.kwargs["input"],), kwargs=others).apply_rule()
        if self.name not in _RULES or not self.args or self.kwargs.get("out") is not None:
            return NotImplemented
        return _RULES[self.name](self)

    def dispatch(self, remedy: str = _USUAL_REMEDY) -> Any:
        if self.function in _STORAGE:
            self.subject.refuse(f"{self.name}()", _HOW_TO_SAVE)
        if self.function in _UNDISPATCHED:
            self.subject.refuse(f"{self.name}()", remedy)
        try:
            return self.run()
        except _NoRuleError as error:
            what = f"{self.name} ({error.op})"
            raise ShardwrightError(_refusal(error.table, what, remedy)) from None

    def answer(self) -> Any:
        try:
            result = self.apply_rule()
        except _RefusalError as error:
            if error.what.startswith(self.name):
                raise
            raise ShardwrightError(f"{error} The op was {self.name}.") from None
        return self.dispatch() if result is NotImplemented else result


Rule = Callable[[Call], Any]
_RULES: dict[str, Rule] = {}
_ROW_OPS = ("__getitem__", "detach")  # their rules also read views of fewer than two axes


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the rule for torch's functions and methods of these names.

    It runs with `__torch_function__` off, so it must compute on tiles and plain tensors.
    """

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def name_of(function: Any) -> str:
    """That of a function or method, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or name in IN_PLACE_OPERATORS
    return name.endswith("_")


def _is_row(value: object) -> bool:
    """Whether it is a view of one row, column or value."""
    return isinstance(value, StoragelessTensor) and value.dim() < 2


def _one_by_one(call: Call) -> list[Any]:
    """A multi-tensor op, as the method of each tensor in turn."""
    name = call.name.removeprefix(_FOREACH)
    results = []
    for number, tensor in enumerate(call.args[0]):
        own = call.mapped(lambda v: v[number] if isinstance(v, list | tuple) else v)  # noqa: B023
        results.append(getattr(tensor, name)(*own.args[1:], **own.kwargs))
    return results


def _check_data_assignment(target: Tensor, source: Tensor) -> None:
    """A plain tensor would take over the null pointer, and crash the process at its next use."""
    if isinstance(source, StoragelessTensor) and not isinstance(target, StoragelessTensor):
        source.refuse("making it the .data of another tensor")


_DATA_ASSIGNMENT_HOOK = torch_private.before_data_assignment(_check_data_assignment)


def _first_sharded(values: Iterable[Any]) -> StoragelessTensor | None:
    """The first among `values`, or within their nested lists, tuples and dicts."""
    for value in values:
        if isinstance(value, StoragelessTensor):
            return value
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list | tuple) and (inner := _first_sharded(value)) is not None:
            return inner
    return None
