"""Runs a model whose tables are on the meta device, and measures what a training pass holds."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.sharding import torch_private
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import BatchReader, Jagged, split_features
from shardwright.sharding.modules.sequences import EmbeddingCollection, JaggedVectors


class StandInTables(TorchFunctionMode):
    """Within it, an op on a table gives zeros of the right shape, and the lookups are noted.

    It replaces the `forward` of the model's collections for good.
    """

    def __init__(self, model: nn.Module, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._table_sizes = {weight.numel() for weight in weights}
        self.ids: dict[int, list[Tensor]] = defaultdict(list)  # of each lookup, by id(weight)
        self.projected: dict[int, int] = defaultdict(int)  # vectors times the whole table
        for module in model.modules():
            if isinstance(module, EmbeddingBagCollection):
                module.forward = self._forward_of(module)  # type: ignore[method-assign,assignment]
            elif isinstance(module, EmbeddingCollection):
                module.forward = self._sequences_of(module)  # type: ignore[method-assign,assignment]

    def _sequences_of(
        self, collection: EmbeddingCollection
    ) -> Callable[[Jagged], dict[str, JaggedVectors]]:
        def forward(batch: Jagged) -> dict[str, JaggedVectors]:
            names = collection.feature_names
            features = split_features(BatchReader(names)(batch, weighted=False))
            vectors = {}
            for name, table, (ids, lengths, _) in zip(
                names, collection.feature_configs, features, strict=True
            ):
                self.ids[id(collection.embedding(table.name).weight)].append(ids)
                vectors[name] = JaggedVectors(_zeros((len(ids), table.dim), []), lengths)
            return vectors

        return forward

    def _forward_of(self, collection: EmbeddingBagCollection) -> Callable[[Jagged], Tensor]:
        """As the sharded collection, it makes one output, and takes dynamic tables."""

        def forward(batch: Jagged) -> Tensor:
            features = collection.read(batch)
            for feature, table in zip(features, collection.feature_configs, strict=True):
                self.ids[id(collection.bag(table.name).weight)].append(feature.ids)
            width = sum(table.dim for table in collection.feature_configs)
            return _zeros((len(features[0].lengths), width), [f.weights for f in features])

        return forward

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [v for v in torch_private.leaves((args, kwargs)) if isinstance(v, Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag):
            self.ids[id(args[1])].append(args[0].flatten())
        elif func is F.linear and args[1].is_meta:
            self.projected[id(args[1])] += args[0].shape[:-1].numel()
        meta_args, meta_kwargs = torch_private.map_leaves(_on_meta, (args, kwargs))
        result = func(*meta_args, **meta_kwargs)
        if isinstance(result, torch.device):
            return torch.device("cpu")
        if not isinstance(result, Tensor):
            return result
        if result.numel() in self._table_sizes and all(tensor.is_meta for tensor in tensors):
            return result  # it is like a table, as `weight.T` is
        return _zeros(result.shape, tensors).to(result.dtype)


def _on_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, Tensor) else value


def _zeros(shape: Sequence[int], inputs: Iterable[Tensor | None]) -> Tensor:
    """Backward goes through them, to those `inputs` that take a gradient."""
    zero = torch.zeros((), requires_grad=True)
    for tensor in inputs:
        if tensor is not None and tensor.requires_grad and not tensor.is_meta:
            zero = zero + 0 * tensor.sum()
    return zero.expand(tuple(shape)).contiguous()


class PeakBytes(torch_private.DispatchMode):
    """The most that is alive at once of the tensors that are made within it.

    Those that are shaped like one of `parameters` are left out: they are its gradient, or its copy
    in another type, and do not grow with the batch.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._ignored = {_extents(parameter) for parameter in parameters}
        self._alive = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        known = {id(tensor.untyped_storage()) for tensor in _strided((args, kwargs))}
        for tensor in _strided(result):
            storage = tensor.untyped_storage()
            if id(storage) not in known and _extents(tensor) not in self._ignored:
                known.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._alive += size
        self.peak = max(self.peak, self._alive)


def _strided(values: Any) -> list[Tensor]:
    tensors = (value for value in torch_private.leaves(values) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_meta]


def _extents(tensor: Tensor) -> tuple[int, ...]:
    """The shape, up to transposing and unsqueezing."""
    return tuple(sorted(size for size in tensor.shape if size != 1))
