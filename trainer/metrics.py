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
        # A level is an int32 that sorts as its score does. The two lists run in parallel.
        self._levels: list[Tensor] = []  # each [n]
        self._weights: list[Tensor] = []  # each [n, 2]: of negatives, and of positives
        self._unmerged = 0

    def add(self, scores: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Count a batch. All three are [B], and a label is 0 or 1."""
        bits = scores.float().contiguous().view(torch.int32)
        magnitude = (bits & 0x7FFFFFFF) >> self._shift
        self._levels.append(torch.where(bits < 0, -magnitude, magnitude))
        self._weights.append(torch.stack([1 - labels, labels], 1).double() * weights[:, None])
        self._unmerged += len(scores)
        if self._unmerged > _MERGE_ROWS:
            self._merge()

    def compute(self, comm: Communicator) -> float | None:
        """The AUC over all ranks. Ties count half. None if only one class occurs. Collective."""
        self._merge()
        local_levels = self._levels.pop()
        local_weights = self._weights.pop()
        counts = comm.all_gather_ints([len(local_levels)])[:, 0].tolist()
        for source, count in enumerate(counts):
            if source == comm.rank:
                levels = local_levels
                weights = local_weights
            else:
                levels = local_levels.new_empty(count)
                weights = local_weights.new_empty(count, 2)
            self._levels.append(comm.broadcast_(levels, source))
            self._weights.append(comm.broadcast_(weights, source))
            self._merge()
        negatives, positives = self._weights[0].cpu().unbind(1)
        pairs = float(negatives.sum() * positives.sum())
        if not pairs:
            return None
        negatives_below = negatives.cumsum(0) - negatives / 2
        return float(positives @ negatives_below) / pairs

    def _merge(self) -> None:
        """Leave one tensor in each list, with distinct levels in rising order."""
        levels, inverse = torch.cat(self._levels).unique(return_inverse=True)
        weights = torch.cat(self._weights)
        self._levels = [levels]
        # On a GPU this sums in a fixed order, where index_add_ uses atomics.
        sums = weights.new_zeros(len(levels), 2).index_put_([inverse], weights, accumulate=True)
        self._weights = [sums]
        self._unmerged = 0
