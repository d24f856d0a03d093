"""A batch of variable-length id lists, and how lookups read one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import (
    Features,
    KeyOrder,
    check_integers,
    check_lengths,
    check_plain,
)


class JaggedBatch:
    """For each key (a feature) and sample, a bag of ids. Named like TorchRec's KeyedJaggedTensor.

    Here user 7 has the tags 1 and 4, and user 9 has none:

    >>> ids, lengths = torch.tensor([7, 9, 1, 4]), torch.tensor([1, 1, 2, 0])
    >>> batch = sw.JaggedBatch(["user", "tags"], ids, lengths)
    >>> batch["tags"].values()
    tensor([1, 4])

    Args:
        keys: the names of the features.
        values: [ids], int32 or int64: the ids of all samples of the first key, then of the next.
        lengths: [keys * samples]: the number of ids in each bag, in the same order.
        weights: [ids]: a factor for each id's vector, in tables that pool by sum.
    """

    def __init__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> None:
        self._keys = keys
        self._values = values
        self._lengths = lengths
        self._weights = weights

    def keys(self) -> list[str]:
        """The names of the features."""
        return list(self._keys)

    def values(self) -> Tensor:
        """[ids]: the ids of all bags, key after key."""
        return self._values

    def lengths(self) -> Tensor:
        """[keys * samples]: the number of ids in each bag."""
        return self._lengths

    def weights_or_none(self) -> Tensor | None:
        """[ids]: the weight of each id, or None if the batch has no weights."""
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return self._lengths.numel() // len(self._keys)

    def offsets(self) -> Tensor:
        """[keys * samples + 1]: where each bag starts in `values`, and then their number."""
        return torch.cat([self._lengths.new_zeros(1), self._lengths.flatten().cumsum(0)])

    def to_padded_dense(self, desired_length: int, padding_value: int = 0) -> Tensor:
        """[keys * samples, desired_length]: each bag's first ids, and then `padding_value`."""
        positions = torch.arange(desired_length, device=self._values.device)
        is_id = positions < self._lengths.flatten()[:, None]
        values = torch.cat([self._values.new_full((1,), padding_value), self._values])
        return values[(self.offsets()[:-1, None] + positions + 1) * is_id]

    @runs_eagerly
    def __getitem__(self, key: str) -> "JaggedBatch":
        """The batch of one key. With one id a sample, its `values()` are [samples]."""
        keys = self.keys()
        if key not in keys:
            raise ShardwrightError(f"the batch has no feature '{key}'. {suggest(str(key), keys)}")
        index = keys.index(key)
        lengths = self._lengths.reshape(len(keys), self.stride())
        counts = lengths.sum(1).tolist()
        weights = None if self._weights is None else self._weights.split(counts)[index]
        return JaggedBatch([key], self._values.split(counts)[index], lengths[index], weights)

    def to(self, device: torch.device | str) -> "JaggedBatch":
        """This batch with its tensors on `device`."""
        weights = None if self._weights is None else self._weights.to(device)
        return JaggedBatch(self._keys, self._values.to(device), self._lengths.to(device), weights)


class Jagged(Protocol):
    """A `JaggedBatch`, or TorchRec's KeyedJaggedTensor."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


class Feature(NamedTuple):
    """One feature's part of a batch."""

    ids: Tensor  # [its ids]
    lengths: Tensor  # [samples]
    weights: Tensor | None  # [its ids]


class BatchReader:
    """Finds the features `names` in batches, whose keys seldom change from one to the next."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._keys: list[str] = []
        self._order: KeyOrder | None = None

    def __call__(self, batch: Jagged, *, weighted: bool = True) -> Features:
        """The batch as it is, and without `weighted` as if it had no weights."""
        keys = list(batch.keys())
        ids = batch.values()
        lengths = batch.lengths()
        weights = batch.weights_or_none() if weighted else None
        check_integers(ids, "ids")
        check_integers(lengths, "lengths")
        check_beside_ids(ids, lengths, "lengths")
        check_beside_ids(ids, weights, "weights")
        if not keys or lengths.numel() % len(keys):
            raise ShardwrightError(f"the batch has {lengths.numel()} lengths for {len(keys)} keys")
        if keys != self._keys or self._order is None or self._order.index.device != ids.device:
            self._order = self._order_among(keys, ids.device)
            self._keys = keys
        lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
        return Features(ids, lengths, weights, self._order)

    def _order_among(self, keys: list[str], device: torch.device) -> KeyOrder:
        positions = {key: position for position, key in enumerate(keys)}
        for name in self._names:
            if name not in positions:
                raise ShardwrightError(f"the batch has no feature '{name}'. {suggest(name, keys)}")
        return KeyOrder([positions[name] for name in self._names], len(keys), device)


def split_features(features: Features) -> list[Feature]:
    """Each feature by itself, in int64, after checking that the tensors agree in size."""
    ids = features.ids.long().contiguous()
    lengths = features.lengths.long()
    check_lengths(ids, lengths, features.weights)
    id_counts = lengths.sum(1).tolist()
    ids_by_key = ids.split_with_sizes(id_counts)
    weights_by_key: Sequence[Tensor | None] = [None] * len(lengths)
    if features.weights is not None:
        weights_by_key = features.weights.split_with_sizes(id_counts)
    return [
        Feature(ids_by_key[key], lengths[key], weights_by_key[key]) for key in features.order.keys
    ]


def join_features(features: Sequence[Feature]) -> Features:
    """The inverse of `split_features`. A feature without weights gets ones, if another has any."""
    ids = torch.cat([as_ids(feature.ids) for feature in features])
    lengths = torch.stack([as_ids(feature.lengths, "lengths") for feature in features])
    weights = None
    if any(feature.weights is not None for feature in features):
        weights = torch.cat(
            [torch.ones_like(f.ids) if f.weights is None else f.weights for f in features]
        )
    return Features(
        ids, lengths, weights, KeyOrder(range(len(features)), len(features), ids.device)
    )


def as_ids(tensor: Tensor, what: str = "ids") -> Tensor:
    """An int32 or int64 tensor as contiguous int64 of the same shape. Errors call it `what`."""
    check_integers(tensor, what)
    return tensor.long().contiguous()


def check_beside_ids(ids: Tensor, tensor: Tensor | None, what: str) -> None:
    """Refuse lengths, offsets or weights that are not real numbers on the device of their `ids`."""
    if tensor is None:
        return
    check_plain(tensor, what)
    if tensor.is_complex() or tensor.device != ids.device:
        raise ShardwrightError(
            f"{what} must be real numbers on {ids.device}, where the ids are, not {tensor.dtype} "
            f"on {tensor.device}"
        )
