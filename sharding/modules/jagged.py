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

    `values` [ids] and `lengths` [keys * samples] run through all samples of the first key, then of
    the next. `weights` [ids] has a weight for each value.
    """

    def __init__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> None:
        self._keys = keys
        self._values = values
        self._lengths = lengths
        self._weights = weights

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
    """A `JaggedBatch`, or TorchRec's KeyedJaggedTensor."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


def read_features(batch: Jagged, names: Sequence[str], *, weighted: bool = True) -> list[Feature]:
    """The features `names` of a batch, after checking that its tensors agree in size.

    Each has ids [its ids], lengths [samples] and, if `weighted` and the batch has any, weights
    [its ids].
    """
    keys = batch.keys()
    ids = as_ids(batch.values())
    lengths = as_ids(batch.lengths(), "lengths")
    weights = batch.weights_or_none() if weighted else None
    check_beside_ids(ids, lengths, "lengths")
    check_beside_ids(ids, weights, "weights")
    if not keys or lengths.numel() % len(keys):
        raise ShardwrightError(f"the batch has {lengths.numel()} lengths for {len(keys)} keys")
    lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
    id_counts = lengths.sum(1).tolist()
    # Each length is bounded first, since a sum of huge ones can wrap around to the right total.
    for length in map(int, lengths.aminmax() if lengths.numel() else ()):
        if not 0 <= length <= ids.numel():
            raise ShardwrightError(
                f"the batch has a bag of length {length}, and values of shape {list(ids.shape)}"
            )
    if ids.shape != (sum(id_counts),) or (weights is not None and weights.shape != ids.shape):
        message = (
            f"the batch's lengths sum to {sum(id_counts)}, "
            f"but its values have shape {list(ids.shape)}"
        )
        if weights is not None:
            message += f" and its weights {list(weights.shape)}"
        raise ShardwrightError(message)
    ids_by_key = ids.split_with_sizes(id_counts)
    lengths_by_key = lengths.unbind()
    weights_by_key = [None] * len(keys) if weights is None else weights.split_with_sizes(id_counts)
    features = {
        key: Feature(ids_by_key[index], lengths_by_key[index], weights_by_key[index])
        for index, key in enumerate(keys)
    }
    for name in names:
        if name not in features:
            raise ShardwrightError(f"the batch has no feature '{name}'. {suggest(name, keys)}")
    return [features[name] for name in names]


def as_ids(tensor: Tensor, what: str = "ids") -> Tensor:
    """An int32 or int64 tensor as contiguous int64 of the same shape. Errors call it `what`."""
    _check_plain(tensor, what)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ShardwrightError(f"{what} must be int32 or int64, not {tensor.dtype}")
    return tensor.long().contiguous()


def check_beside_ids(ids: Tensor, tensor: Tensor | None, what: str) -> None:
    """Refuse lengths, offsets or weights that are not real numbers on the device of their `ids`."""
    if tensor is None:
        return
    _check_plain(tensor, what)
    if tensor.is_complex() or tensor.device != ids.device:
        raise ShardwrightError(
            f"{what} must be real numbers on {ids.device}, where the ids are, not {tensor.dtype} "
            f"on {tensor.device}"
        )


def _check_plain(tensor: object, what: str) -> None:
    """Refuse what is not a tensor with its values in memory."""
    if not isinstance(tensor, Tensor):
        raise ShardwrightError(f"{what} must be a tensor, not a {type(tensor).__name__}")
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise ShardwrightError(f"{what} must be a dense tensor, not a sparse, nested or meta one")
