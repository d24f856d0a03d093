"""Cases of a parametrised test that `make test` leaves to `make test-full`."""

from itertools import product

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cross(*axes, quick):
    """Every combination of the axes' values. It is slow unless `quick(*values)` is true.

    The first axis changes least often. Make it the world size, so that the pool keeps its group.
    """
    return [values if quick(*values) else slow(*values) for values in product(*axes)]
