"""Tables on disk, behind a cache, against the same tables in memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import shardwright as sw
from shardwright.sharding import extension
from shardwright.sharding.storage.disk import RowFile
from tests.sharding.row_stores import (
    RULES,
    STEPS,
    Case,
    build,
    jagged,
    samples_of,
    step_on,
    train,
)
from tests.support.marks import slow
from tests.support.reference import assert_same_state


def most_rows_in_a_step(case):
    steps = (samples_of(step, case) for step in range(STEPS))
    return max(len({k for s in samples for bag in s[1:] for k in bag}) for samples in steps)


@pytest.mark.parametrize("size", [1, 2, slow(3), slow(4)])
def test_a_table_on_disk_matches_one_in_memory_bit_for_bit(pool, size):
    cases = [Case(rule, "table_wise", dynamic=False) for rule in RULES] + [
        Case(sharding="table_wise"),
        Case(sharding="table_wise", dynamic=False, passes=2, clip=0.5, dtype=torch.bfloat16),
        Case(dynamic=False),
    ]
    for case in cases:
        barely = most_rows_in_a_step(case) if case.sharding == "table_wise" else 30 * size
        found, expected = (
            pool.run(size, train, c)[0] for c in (replace(case, cache_rows=barely), case)
        )
        assert_same_state(found, expected, atol=0)


def test_the_cache_evicts_the_row_least_recently_trained_on():
    model, optimizer = build(Case(dynamic=False, cache_rows=3), 1)
    for keys in ([1], [2], [3], [1]):
        step_on(keys, model, optimizer)
    with torch.no_grad():  # evaluation does not count as a use
        model(jagged([[[2], [], []]]))
    step_on([4], model, optimizer)
    (shard,) = model.bag("user").weight.table.shards.values()
    assert (shard.cache.find(np.arange(1, 5)) >= 0).tolist() == [True, False, True, True]


def test_a_failed_write_back_is_an_error_though_reads_still_work(monkeypatch):
    def fail(*arguments):
        raise sw.ShardwrightError("cannot write")

    model, optimizer = build(Case(dynamic=False, cache_rows=2), 1)
    step_on([1, 2], model, optimizer)
    monkeypatch.setattr(RowFile, "write", fail)
    step_on([3, 4], model, optimizer)  # it writes rows 1 and 2 back in the background
    with pytest.raises(sw.ShardwrightError, match="cannot write"):
        step_on([1], model, optimizer)


def test_a_row_is_not_updated_after_its_eviction():
    model, optimizer = build(Case(dynamic=False, cache_rows=2), 1)
    early = model(jagged([[[1], [], []], [[2], [], []]]))
    model(jagged([[[1], [], []]])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model(jagged([[[3], [], []], [[4], [], []]]))
    with pytest.raises(sw.ShardwrightError, match="evicted between"):
        early.sum().backward()


def test_weights_of_ids_get_their_gradient_from_a_frozen_table_on_disk():
    table = torch.nn.EmbeddingBag.from_pretrained(rows := torch.randn(9, 3), mode="sum")
    rule, where = sw.TableOptimizer("sgd", lr=1), {"constraints": {"weight": {"cache_rows": 4}}}
    plan = sw.plan(table, optimizer=rule, world_size=1, disk_per_rank=999, **where)
    sw.shard(table, optimizer=rule, plan=plan)
    weights, ids = torch.ones(2, 1, 4, requires_grad=True), torch.arange(8).view(2, 1, 4)
    sum(table(ids[n], per_sample_weights=weights[n]).sum() for n in range(2)).backward()
    torch.testing.assert_close(weights.grad.view(-1), rows[:8].sum(1))


def test_the_disk_works_without_compiled_code(monkeypatch):
    case = Case(dynamic=False, cache_rows=30, kernel="portable")
    expected = train(0, 1, replace(case, cache_rows=None))
    assert extension.load("shardwright.sharding.storage._rows")
    monkeypatch.setattr(extension, "load", lambda module: None)
    assert_same_state(train(0, 1, case), expected, atol=0)
