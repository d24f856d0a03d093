"""Reading parts of a prepared file. Mapped pages would stay in the rank's memory."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwright.errors import ShardwrightError
from shardwright.trainer.randomness import Integers


class ArrayFile:
    """A flat array on disk. It stays open, so that the cache may be cleared under a run."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(
        self, starts: Integers, counts: Integers, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """The spans of `counts` items from `starts` on, both [spans], end to end.

        They are written to `out` [counts.sum()] if it is given.
        """
        if out is None:
            out = np.empty(counts.sum(), self.dtype)
        target = out.view(np.uint8).data
        item_bytes = self.dtype.itemsize
        done = 0
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            size = count * item_bytes
            if os.preadv(self._descriptor, [target[done : done + size]], start * item_bytes) < size:
                raise ShardwrightError(
                    f"{self._path} is cut short. The same command prepares it anew."
                )
            done += size
        return out
