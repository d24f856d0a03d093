"""Exact metrics over the scores of all ranks, without gathering them on one."""

import torch
from torch import Tensor

from shardwright.sharding.ranks import Ranks


def auc(scores: Tensor, labels: Tensor, ranks: Ranks) -> float | None:
    """The area under the ROC curve, ties counting half. None if only one class is present.

    Each rank in turn shows its positives, and all count how many of their negatives lie below.
    """
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    sizes = ranks.exchange_numbers([[len(positives), len(negatives)]] * ranks.size)
    pairs = sum(size[0] for size in sizes) * sum(size[1] for size in sizes)
    if not pairs:
        return None
    twice_won = torch.zeros(1, dtype=torch.int64, device=scores.device)
    for source, (count, _) in enumerate(sizes):
        shown = ranks.broadcast_(
            positives if source == ranks.rank else scores.new_empty(count), source
        )
        for side in ("left", "right"):
            twice_won += torch.searchsorted(negatives, shown, side=side).sum()
    return int(ranks.sum_(twice_won)) / (2 * pairs)
