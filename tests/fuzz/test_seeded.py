"""The first cases of each fuzz target, without AddressSanitizer."""

import pytest

from tests.fuzz.targets import COLLECTIVE, TARGETS, run_case

CASES = {"lookup": 40, "mlp": 15, "data_file": 25, "criteo_arrays": 10, "checkpoint": 10}


def run_cases(rank, size, target, seeds):
    for seed in seeds:
        run_case(target, seed)


@pytest.mark.parametrize("target", TARGETS)
def test_on_one_rank(pool, target):
    pool.run(1, run_cases, target, range(CASES.get(target, 40)))


@pytest.mark.parametrize("target", COLLECTIVE)
def test_on_two_ranks(pool, target):
    pool.run(2, run_cases, target, range(100, 120))
