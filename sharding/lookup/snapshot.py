"""Tells whether the batch of a lookup is one that was prefetched, and has not changed since."""

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.lookup.features import Features


class BatchSnapshot:
    """What a batch was when it was prefetched.

    On the CPU it is a copy, and values are compared, since NumPy changes a tensor without a trace.
    On another device that would be a read, so a batch must be the same tensors, unchanged.
    """

    def __init__(self, features: Features) -> None:
        self._weights_learn = features.weights_learn
        self._on_cpu = features.ids.is_cpu
        if self._on_cpu:
            ids, lengths, weights, order = features
            weights = None if weights is None else weights.clone()
            features = Features(ids.clone(), lengths.clone(), weights, order)
        self.features = features
        self._identities = None if self._on_cpu else _identities(features)

    def matches(self, features: Features) -> bool:
        ours = self.features
        if features.order.keys != ours.order.keys or features.weights_learn != self._weights_learn:
            return False
        if not self._on_cpu:
            return self._identities is not None and self._identities == _identities(features)
        return all(map(_equal, _tensors(features), _tensors(ours)))


def _tensors(features: Features) -> tuple[Tensor | None, ...]:
    return features.lengths, features.ids, features.weights


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.dtype == second.dtype and torch.equal(first, second)


def _identities(features: Features) -> list[object] | None:
    """The tensors' places in memory and their versions, or None if they do not keep a version."""
    tensors = [tensor for tensor in _tensors(features) if tensor is not None]
    if any(tensor.is_inference() for tensor in tensors):
        return None
    return [(t.data_ptr(), t.dtype, t.shape, t.stride(), torch_private.version(t)) for t in tensors]
