"""Tells codes from quantities among whole numbers, by how the rows spread over the values.

Codes that are taken for a quantity lose nearly all that they say, and a quantity that is also taken
for codes costs one small table. So a column that could be either enters as both.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BOTH = "numeric and categorical"
FEW_VALUES = 10  # whole numbers that take no more values are categories

_MANY_VALUES = 200  # more than an age, a percentage or a year takes
_FULL_RANGE = 0.9  # of the whole numbers from the least to the greatest occur
_UNEVEN_SHARE = 0.25  # of the rows have a value that is far more frequent than the next number
_RECURRING_ROWS = 5  # from which a value has enough rows to be learnt by itself


class Verdict(NamedTuple):
    role: str
    choice: str  # for the summary: what the column is taken for, and why


def judge(numbers: NDArray[np.float64], counts: NDArray[Any]) -> Verdict:
    """`numbers` [distinct] are a column's values, and `counts` [distinct] their rows."""
    order = np.argsort(numbers)
    numbers = numbers[order]
    counts = counts[order]
    rows = counts.sum()
    if len(numbers) <= FEW_VALUES:
        zeros = counts[numbers == 0].sum()
        ones = counts[numbers == 1].sum()
        if zeros >= 0.9 * rows and zeros + ones >= 0.99 * rows:
            return Verdict("numeric", "numbers, since they are 0 in most rows, or else mostly 1")
        return Verdict("categorical", f"ids, since they take at most {FEW_VALUES} values")

    # The commonest value may stand for "none" in any column, so it is no evidence.
    others = counts.copy()
    others[counts.argmax()] = 0
    # A quantity is about as frequent as the next number. A code's frequency is its own.
    next_counts = np.append(np.where(np.diff(numbers) == 1, counts[1:], 0), 0)
    is_uneven = others[counts > 2 * next_counts + 5].sum() >= _UNEVEN_SHARE * others.sum()
    recurs = others[counts >= _RECURRING_ROWS].sum() >= others.sum() / 2
    is_full = len(numbers) >= _FULL_RANGE * (numbers[-1] - numbers[0] + 1)
    if is_full and is_uneven and numbers[0] in (-1, 0, 1) and len(numbers) > _MANY_VALUES:
        return Verdict(
            "categorical", "ids, since they fill a range, with frequencies unlike their neighbours'"
        )
    if numbers[0] < -1 and not is_uneven:  # -1 is a usual code for a missing value
        return Verdict("numeric", "numbers, since some are negative")
    # The first rows of a long log show few of its users, from all over the range of their numbers.
    quartiles = np.quantile(numbers, [0.25, 0.5, 0.75]) / numbers[-1]
    is_flat = np.allclose(quartiles, [0.25, 0.5, 0.75], atol=0.1)
    repeats_beyond_chance = others @ (counts - 1) > 2 * others @ next_counts + rows / 100
    is_part_of_a_range = is_flat and repeats_beyond_chance
    if is_uneven or recurs or is_part_of_a_range or (is_full and len(numbers) < 0.9 * rows):
        return Verdict(BOTH, "both numbers and ids, since their values recur as codes do")
    return Verdict("numeric", "numbers, since their values seldom recur")
