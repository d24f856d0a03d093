"""A lookup's input: one rank's batch as one set of tensors."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.tables.table import Table
from shardwright.sharding.transfer import upload

MOST_IDS = 2**31 - 1  # in one rank's batch, counting a key once for each feature that reads it


class KeyOrder:
    """Which of a batch's `key_count` keys each feature of a module reads.

    A module that makes lengths from other input says in `bad_lengths` what that input must be.
    """

    def __init__(
        self,
        keys: Sequence[int],
        key_count: int,
        device: torch.device,
        bad_lengths: Callable[[Tensor], str] | None = None,
    ) -> None:
        self.keys = tuple(keys)
        self.bad_lengths = bad_lengths
        readers: Counter[int] = Counter()
        earlier_readers = []
        for key in keys:
            earlier_readers.append(readers[key])
            readers[key] += 1
        with torch.inference_mode(False):  # they are kept for later calls
            self.index = upload(np.array(keys, np.int64), device)  # [features]
            # [features]: how many features before each read its key too.
            self.earlier_readers = upload(np.array(earlier_readers, np.int64), device)
        self.is_identity = self.keys == tuple(range(key_count))
        self.is_permutation = sorted(keys) == list(range(key_count))
        self.most_readers = max(readers.values())  # of one key


class Features(NamedTuple):
    """Dense tensors on one device. Ids and lengths are int32 or int64, of any values so far."""

    ids: Tensor  # [ids], key after key and bag after bag
    lengths: Tensor  # [keys, samples]
    weights: Tensor | None  # [ids]
    order: KeyOrder

    @property
    def weights_learn(self) -> bool:
        return self.weights is not None and self.weights.requires_grad and torch.is_grad_enabled()


def check_plain(tensor: object, what: str) -> None:
    """Refuse what is not a tensor with its values in memory."""
    if not isinstance(tensor, Tensor):
        raise ShardwrightError(f"{what} must be a tensor, not a {type(tensor).__name__}")
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise ShardwrightError(f"{what} must be a dense tensor, not a sparse, nested or meta one")


def check_integers(tensor: Tensor, what: str) -> None:
    check_plain(tensor, what)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ShardwrightError(f"{what} must be int32 or int64, not {tensor.dtype}")


def check_features(features: Features, device: torch.device) -> None:
    """Refuse what is wrong with the tensors' shapes and device. This reads no value."""
    ids, lengths, weights, order = features
    if ids.device != device:
        raise ShardwrightError(f"ids must be on {device}, where the tables are, not {ids.device}")
    mismatched = weights is not None and weights.shape != ids.shape
    if ids.dim() != 1 or mismatched or (ids.numel() and not lengths.numel()):
        check_lengths(ids, lengths, weights)
    if max(ids.numel(), lengths.numel()) * order.most_readers > MOST_IDS:
        raise ShardwrightError(f"one rank's batch may have up to {MOST_IDS:,} ids or bags")


def check_lengths(ids: Tensor, lengths: Tensor, weights: Tensor | None) -> None:
    """Refuse `lengths` that do not cut `ids` [ids] and `weights` [ids] into bags."""
    # Each length is bounded first, since a sum of huge ones can wrap around to the right total.
    for length in map(int, lengths.aminmax() if lengths.numel() else ()):
        if not 0 <= length <= ids.numel():
            raise ShardwrightError(
                f"the batch has a bag of length {length}, and values of shape {list(ids.shape)}"
            )
    total = int(lengths.sum())
    if ids.shape != (total,) or (weights is not None and weights.shape != ids.shape):
        message = f"the batch's lengths sum to {total}, but its values have shape {list(ids.shape)}"
        if weights is not None:
            message += f" and its weights {list(weights.shape)}"
        raise ShardwrightError(message)


def refuse_values(features: Features, tables: Sequence[Table]) -> NoReturn:
    """Name the bad length or id that a router has found. Feature i reads `tables[i]`."""
    if features.order.bad_lengths and (features.lengths < 0).any():
        raise ShardwrightError(features.order.bad_lengths(features.ids))
    check_lengths(features.ids, features.lengths, features.weights)
    ids_by_key = features.ids.split_with_sizes(features.lengths.sum(1).tolist())
    for key, table in zip(features.order.keys, tables, strict=True):
        ids = ids_by_key[key].long()
        outside = ids[(ids < 0) | (ids >= table.rows)]
        if len(outside) and not table.dynamic:
            raise ShardwrightError(
                f"id {int(outside[0])} is out of range for table '{table.name}', "
                f"which has rows 0 to {table.rows - 1}"
            )
    raise ShardwrightError("the batch was changed while its lookup was reading it")
