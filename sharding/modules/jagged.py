"""A batch of variable-length id lists, and how lookups read one."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding.lookup.input_dist import Feature


class JaggedBatch:
    """For each key (a feature) and sample, a bag of ids. Named like TorchRec's KeyedJaggedTensor.

    Two samples, where the second has no tags:

    >>> JaggedBatch(["user", "tags"], torch.tensor([7, 9, 1, 4]), torch.tensor([1, 1, 2, 0]))

    `values` and `lengths` run through all samples of the first key, then of the next.
    """

    def __init__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> None:
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self._lengths

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return self._lengths.numel() // len(self._keys)

    def to(self, device: torch.device | str) -> "JaggedBatch":
        weights = None if self._weights is None else self._weights.to(device)
        return JaggedBatch(self._keys, self._values.to(device), self._lengths.to(device), weights)


class Jagged(Protocol):
    """Our batch, or TorchRec's."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


def read_features(batch: Jagged, names: Sequence[str], *, weighted: bool = True) -> list[Feature]:
    """The named features of a batch, once its parts are seen to agree."""
    keys, ids, lengths = batch.keys(), as_ids(batch.values()), as_ids(batch.lengths(), "lengths")
    weights = batch.weights_or_none() if weighted else None
    if not keys or lengths.numel() % len(keys):
        raise ShardwrightError(f"the batch has {lengths.numel()} lengths for {len(keys)} keys")
    lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
    counts = lengths.sum(1).tolist()
    if lengths.numel() and lengths.min() < 0:
        raise ShardwrightError(f"the batch has a bag of length {int(lengths.min())}")
    if ids.shape != (sum(counts),) or (weights is not None and weights.shape != ids.shape):
        raise ShardwrightError(
            f"the batch's lengths sum to {sum(counts)}, but its values have shape {list(ids.shape)}"
            + ("" if weights is None else f" and its weights {list(weights.shape)}")
        )
    weights_by_key = [None] * len(keys) if weights is None else weights.split_with_sizes(counts)
    parts = zip(ids.split_with_sizes(counts), lengths.unbind(), weights_by_key, strict=True)
    features = {key: Feature(*part) for key, part in zip(keys, parts, strict=True)}
    for name in names:
        if name not in features:
            raise ShardwrightError(f"the batch has no feature '{name}'. {suggest(name, keys)}")
    return [features[name] for name in names]


def as_ids(tensor: Tensor, what: str = "ids") -> Tensor:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ShardwrightError(f"{what} must be int32 or int64, not {tensor.dtype}")
    return tensor.long().contiguous()
