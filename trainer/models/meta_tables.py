"""Builds a model with its tables on the meta device, whatever device its code asks for."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.sharding import torch_private
from shardwright.sharding.modules.collection_base import TableCollection


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    result: Any


class MetaTables(TorchFunctionMode):
    """Within `building`, no embedding module allocates its table.

    What the constructors then do to such a table, as `nn.init.normal_(self.user.weight)`, has no
    effect. It is recorded, and `replay` does it to the sharded table.
    """

    def __init__(self) -> None:
        super().__init__()
        self._leaves: list[tuple[nn.Module, Tensor]] = []  # each module, and its meta weight
        self._followed: dict[int, Tensor] = {}  # the weights and what came of them, by id
        self._calls: list[_Call] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in (nn.Embedding, nn.EmbeddingBag, TableCollection):
                stack.callback(setattr, kind, "__init__", kind.__init__)
                setattr(kind, "__init__", self._on_meta(kind.__init__))  # noqa: B010
            stack.enter_context(self)
            yield
        self._leaves = [(leaf, meta) for leaf, meta in self._leaves if leaf.weight is meta]

    def _on_meta(self, constructor: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(constructor)
        def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            constructor(module, *args, **kwargs | {"device": "meta"})
            weight = getattr(module, "weight", None)
            if weight is not None and weight.is_meta:  # from_pretrained brings its own values
                self._leaves.append((module, weight))
                self._followed[id(weight)] = weight

        return construct

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _sets_data(func) and id(args[0]) in self._followed and not args[1].is_meta:
            func = Tensor.copy_  # a meta tensor cannot take another device's data
            args = (self.__torch_function__(Tensor.detach, types, args[:1]), args[1])
        result = func(*args, **kwargs)
        if any(id(value) in self._followed for value in torch_private.leaves((args, kwargs))):
            tensors = [v for v in torch_private.leaves(result) if isinstance(v, Tensor)]
            if tensors or func.__name__ == "__setitem__" or _sets_data(func):
                self._calls.append(_Call(func, (args, kwargs), result))
                self._followed |= {id(tensor): tensor for tensor in tensors}
        return result

    def replay(self) -> None:
        """Make the recorded calls on the tables, now that they are sharded. Collective."""
        actual: dict[int, Any] = {id(meta): leaf.weight for leaf, meta in self._leaves}
        with torch.no_grad():
            for function, arguments, recorded in self._calls:
                args, kwargs = torch_private.map_leaves(lambda v: actual.get(id(v), v), arguments)
                results = torch_private.leaves(function(*args, **kwargs))
                for old, new in zip(torch_private.leaves(recorded), results, strict=True):
                    if isinstance(old, Tensor):
                        actual.setdefault(id(old), new)
        self._calls.clear()


def _sets_data(function: Callable[..., Any]) -> bool:
    return bool(function == Tensor.data.__set__)  # type: ignore[attr-defined]
