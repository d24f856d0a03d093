"""The gradients that the Triton kernel holds, summed over the replicas of a mesh."""

import pytest

from tests.sharding.test_mesh import RULES, check
from tests.support.scenario import Scenario, Table

TABLES = (Table(20, 7), Table(6, 4, pooling="mean"))  # one sends its rows, and one all-reduces


@pytest.mark.parametrize(
    ("rule", "sharding", "more"),
    [
        ("lazy adam", "row_wise", {"clip": 0.1, "micro_batches": 2}),
        ("rowwise_adagrad", "column_wise", {}),
        ("lamb", "table_wise", {}),
    ],
)
def test_matches_plain_pytorch(pool, rule, sharding, more):
    tiny = {"samples": 6, "longest_bag": 3}
    check(pool, Scenario(TABLES, *RULES[rule], sharding, kernel="triton", **tiny, **more))
