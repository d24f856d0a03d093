"""Lists of numbers that lie end to end in one array."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.sampler import ranges
from shardwright.trainer.randomness import Integers


class Lists(NamedTuple):
    values: Integers  # [values]
    lengths: Integers  # [lists]

    @classmethod
    def of_spans(cls, array: NDArray[Any], starts: Integers, stops: Integers) -> "Lists":
        """`array[start:stop]` for each start and stop."""
        lengths = stops - starts
        return cls(array[ranges(starts, lengths)].astype(np.int64), lengths)

    @property
    def owners(self) -> Integers:
        """[values]: the list that each is in."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def where(self, kept: NDArray[np.bool_]) -> "Lists":
        """With only the values that the mask `kept` [values] marks."""
        return Lists(self.values[kept], np.bincount(self.owners[kept], minlength=len(self.lengths)))

    def last(self, count: int) -> "Lists":
        """With at most `count` values from the end of each list."""
        stops = self.lengths.cumsum()
        return Lists.of_spans(self.values, stops - np.minimum(self.lengths, count), stops)

    def holds(self, lists: Integers, values: Integers) -> NDArray[np.bool_]:
        """Whether list `lists[i]` has `values[i]`, for values of 32 bits. Shapes broadcast."""
        return np.isin((lists << 32) + values, (self.owners << 32) + self.values)


def places(lengths: Integers) -> Integers:
    """[values]: the place of each value in its list."""
    result: Integers = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return result
