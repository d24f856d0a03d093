"""The AUC of the scores of all ranks, in memory that does not grow with their number."""

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator

EXACT_ROWS = 2**20

_DROPPED_BITS = 12  # of an fp32 score's 23, beyond EXACT_ROWS
_MERGE_ROWS = 2**17


class Auc:
    """Keeps the weight of negatives and of positives at each distinct score.

    Of more than `EXACT_ROWS` rows in all, scores within 0.05% of each other count as tied.
    """

    def __init__(self, rows: int) -> None:
        self._shift = _DROPPED_BITS if rows > EXACT_ROWS else 0
        self._levels: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._unmerged = 0

    def add(self, scores: Tensor, labels: Tensor, weights: Tensor) -> None:
        bits = scores.float().contiguous().view(torch.int32)
        size = (bits & 0x7FFFFFFF) >> self._shift
        self._levels.append(torch.where(bits < 0, -size, size))
        self._weights.append(torch.stack([1 - labels, labels], 1).double() * weights[:, None])
        self._unmerged += len(scores)
        if self._unmerged > _MERGE_ROWS:
            self._merge()

    def over(self, comm: Communicator) -> float | None:
        """Ties count half. None if only one class is present. Collective."""
        self._merge()
        levels, weights = self._levels.pop(), self._weights.pop()
        for source, (count,) in enumerate(comm.all_to_all_ints([[len(levels)]] * comm.size)):
            own = source == comm.rank
            self._levels.append(comm.broadcast_(levels if own else levels.new_empty(count), source))
            self._weights.append(
                comm.broadcast_(weights if own else weights.new_empty(count, 2), source)
            )
            self._merge()
        negatives, positives = self._weights[0].unbind(1)
        pairs = float(negatives.sum() * positives.sum())
        return float(positives @ (negatives.cumsum(0) - negatives / 2)) / pairs if pairs else None

    def _merge(self) -> None:
        levels, places = torch.cat(self._levels).unique(return_inverse=True)
        weights = torch.cat(self._weights)
        self._levels, self._unmerged = [levels], 0
        self._weights = [weights.new_zeros(len(levels), 2).index_add_(0, places, weights)]
