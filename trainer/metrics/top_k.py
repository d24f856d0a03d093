"""Recall and NDCG of ranked lists, as means over users."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.metrics.protocol import ratio

CUTOFFS = (10, 20)


class TopKMetrics:
    """Recall is over all the items that a user wants. NDCG's ideal list has as many as fit."""

    def __init__(self) -> None:
        self._users = 0
        self._sums = {f"{name}@{k}": 0.0 for k in CUTOFFS for name in ("recall", "ndcg")}

    def update(self, hits: NDArray[np.bool_], wanted: NDArray[np.int64]) -> None:
        """`hits` [users, max(CUTOFFS)] marks the ranked items that are among a user's `wanted`.

        A user who wants none does not count.
        """
        hits = hits[wanted > 0]
        wanted = wanted[wanted > 0]
        self._users += len(wanted)
        for k in CUTOFFS:
            gains = 1 / np.log2(np.arange(k) + 2)
            ideal = gains.cumsum()[np.minimum(wanted, k) - 1]
            self._sums[f"recall@{k}"] += (hits[:, :k].sum(1) / wanted).sum()
            self._sums[f"ndcg@{k}"] += (hits[:, :k] @ gains / ideal).sum()

    def compute(self, comm: Communicator) -> dict[str, Any]:
        users, *sums = comm.all_reduce_floats([self._users, *self._sums.values()])
        means = {name: ratio(total, users) for name, total in zip(self._sums, sums, strict=True)}
        return {"rows": int(users)} | means
