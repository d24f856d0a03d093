"""Trains a vocabulary's row for unknown ids, by now and then hiding a known id behind it.

Preparation marks about one occurrence of each id in the training rows, so that the marked ones are
a sample of ids, in which a rare id counts as much as a frequent one. A marked occurrence reads as
unknown in one epoch out of four. Neither choice depends on the ranks. A marked id is stored as its
complement, which is negative. A run that continues another marks its new ids so, and the known ones
as seldom as the most frequent.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.splitmix import splitmix
from shardwright.trainer.randomness import Integers

EPOCHS_A_TURN = 4
# An id that occurs more often is marked at this rate, so that a column of few ids has marks too.
RAREST_MARK = 256


def marked(ids: NDArray[Any], counts: NDArray[Any], first: int) -> NDArray[Any]:
    """`ids` [n], each marked with a chance of 1 over its entry in `counts` [table rows].

    `first` numbers the first of these n occurrences, among all that are ever marked.
    """
    draws = splitmix(np.arange(first, first + len(ids))) >> np.uint64(48)
    chosen = draws.astype(np.int32) * counts.take(ids) < 2**16
    return np.where(chosen, ~ids, ids)


def read_marks_(
    ids: Integers, lengths: Integers, has_marks: NDArray[np.bool_], hiding: NDArray[np.bool_]
) -> None:
    """Turn each marked id into 0 in the rows that are `hiding` [rows], and else into itself.

    `ids` and `lengths` [features, rows] are those of `ClickRows`. Only the features that
    `has_marks` [features] names are changed, since a dynamic table's keys may be negative.
    """
    places = np.flatnonzero(ids < 0)
    bags = places
    if (lengths != 1).any():
        bags = lengths.cumsum().searchsorted(places, "right")
    features, rows = np.divmod(bags, len(hiding))
    is_mark = has_marks[features]
    places = places[is_mark]
    ids[places] = np.where(hiding[rows[is_mark]], 0, ~ids[places])
