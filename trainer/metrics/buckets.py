"""Brings together the rows of all ranks that must be compared, a bounded number at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.transfer import upload

BUCKETS = 2**16
PART_ROWS = 2**17

Records = NDArray[Any]  # [rows], of a structured dtype


class BucketedRows:
    """Keeps this rank's rows. `bucket_of` gives each of them a number below `BUCKETS`."""

    def __init__(self, dtype: np.dtype[Any], bucket_of: Callable[[Records], NDArray[Any]]) -> None:
        self.dtype = dtype
        self._bucket_of = bucket_of
        self._chunks: list[Records] = []  # each in the order of its buckets
        self._counts = np.zeros(BUCKETS, np.int64)

    def add(self, rows: Records) -> None:
        buckets = self._bucket_of(rows).astype(np.uint16)
        self._chunks.append(rows[np.argsort(buckets, kind="stable")])
        self._counts += np.bincount(buckets, minlength=BUCKETS)

    def parts(self, comm: Communicator) -> Iterator[Records]:
        """In each round, every rank gets all rows of some consecutive buckets. Collective.

        The buckets rise with the rank, and then with the round. A part has about `PART_ROWS` rows,
        unless one bucket has more, and may be empty.
        """
        counts = comm.all_reduce_(upload(self._counts.copy(), comm.device)).cpu().numpy()
        rounds = math.ceil(counts.sum() / (PART_ROWS * comm.size))
        rows_before = counts.cumsum() - counts
        first_rows = np.linspace(0, counts.sum(), rounds * comm.size + 1)
        first_buckets = np.searchsorted(rows_before, first_rows)
        starts = [np.searchsorted(self._bucket_of(chunk), first_buckets) for chunk in self._chunks]

        def local_rows(part: int) -> Records:
            slices = [
                chunk[start[part] : start[part + 1]]
                for chunk, start in zip(self._chunks, starts, strict=True)
            ]
            return np.concatenate([np.empty(0, self.dtype), *slices])

        for first in range(0, rounds * comm.size, comm.size):
            yield _exchange([local_rows(first + rank) for rank in range(comm.size)], comm)


def _exchange(by_rank: list[Records], comm: Communicator) -> Records:
    """Send each rank its rows, and return those that are sent here."""
    send = [rows.nbytes for rows in by_rank]
    receive = comm.agree("an exchange of scored rows", np.array(send)[:, None])[:, 0].tolist()
    message = upload(torch.from_numpy(np.concatenate(by_rank).view(np.uint8)), comm.device)
    received = comm.all_to_all_announced(message, send, receive).wait()
    return received.cpu().numpy().view(by_rank[0].dtype)
