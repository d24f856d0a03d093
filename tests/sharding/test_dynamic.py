"""Dynamic tables, with or without a cache, against a dictionary of rows in plain PyTorch."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from shardwright.sharding.storage.disk import RowFile
from shardwright.sharding.storage.hash_index import HashIndex
from tests.sharding.row_stores import (
    DIM,
    RULES,
    STEPS,
    Case,
    advance,
    build,
    jagged,
    loss_of,
    resume,
    save_after_three,
    step_on,
    train,
    train_dictionary,
)
from tests.support.marks import slow
from tests.support.reference import assert_same_state


@pytest.mark.parametrize("size", [1, 2, slow(3), slow(4)])
def test_a_dynamic_table_matches_a_dictionary(pool, size):
    cases = [Case(rule) for rule in RULES] + [
        Case(sharding="table_wise", kernel="portable"),
        Case(passes=3, clip=0.5),
        Case("adam", admit_after=3, passes=2),
        Case("lamb", admit_after=2, cache_rows=80),
    ]
    for case in cases:
        assert_same_state(pool.run(size, train, case)[-1], train_dictionary(case))


def test_first_values_depend_on_seed_table_and_key_alone():
    def first(seed, keys):
        model, _ = build(Case(), 1, seed)
        return model(jagged([[[key], [], [key]] for key in keys])).detach()

    many = first(0, range(-200, 200))
    assert torch.equal(first(0, [7, -1])[0], many[207])
    assert not torch.equal(first(1, [7])[0], many[207])
    assert not torch.equal(many[:, :DIM], many[:, -DIM:])
    assert many[:, :DIM].std().item() == pytest.approx(0.3, rel=0.05)
    assert abs(many[:, :DIM].mean()) < 0.02


def test_evaluation_leaves_a_full_table_unchanged():
    case = Case(rows=30, eviction="lru")
    model, optimizer = build(case, 1)
    before = advance(0, 1, case, model, optimizer, range(STEPS))
    assert len(before["tables.item.keys"]) == 30
    unseen = jagged([[[key], [key], [key]] for key in range(50)])
    with torch.no_grad():
        assert not model(unseen).any()
    assert not model.eval()(unseen).any()
    assert_same_state(sw.full_state_dict(model), before, atol=0)
    model.train()
    expected = advance(0, 1, case, *build(case, 1), range(STEPS + 2))
    assert_same_state(advance(0, 1, case, model, optimizer, [STEPS, STEPS + 1]), expected, atol=0)


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [2, 3, 4]), ("lfu", [1, 3, 4])])
def test_a_full_table_evicts_by_its_policy_and_an_evicted_key_starts_afresh(eviction, kept):
    model, optimizer = build(Case(rows=3, eviction=eviction), 1)
    outputs = []
    for keys in ([1, 1, 1, 2], [2], [3, 3, 3], [4], [1, 2]):
        if keys == [1, 2]:
            assert sw.full_state_dict(model)["tables.user.keys"].tolist() == kept
        outputs.append(model(jagged([[[key], [], []] for key in keys])))
        loss_of(outputs[-1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    afresh = [torch.equal(outputs[-1][n], outputs[0][m]) for n, m in ((0, 0), (1, 3))]
    assert afresh == [1 not in kept, 2 not in kept]


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [3, 4]), ("lfu", [1, 3])])
def test_eviction_chooses_what_a_smaller_table_keeps_of_a_checkpoint(eviction, kept, tmp_path):
    model, optimizer = build(Case(rows=4, eviction=eviction), 1)
    for keys in ([1, 1, 1], [2], [3, 3], [4]):
        step_on(keys, model, optimizer)
    sw.save_checkpoint(tmp_path / "saved", {"model": model})
    smaller, _ = build(Case(rows=2, eviction=eviction), 1)
    sw.load_checkpoint(tmp_path / "saved", {"model": smaller})
    assert sw.full_state_dict(smaller)["tables.user.keys"].tolist() == kept


RESUMED = {
    "dynamic": (3, Case("adam", admit_after=2), 2, {"cache_rows": 60}),
    "from disk": (1, Case("lamb", cache_rows=30), 4, {"cache_rows": None}),
    "lamb": (1, Case("lamb", rows=50, eviction="lfu"), 1, {}),
    "eviction": (2, Case(rows=40, eviction="lfu"), 2, {}),
    "to disk": (
        4,
        Case(sharding="grid", dynamic=False),
        3,
        {"sharding": "row_wise", "cache_rows": 60},
    ),
    "bf16": (2, Case(dynamic=False, cache_rows=50, dtype=torch.bfloat16), 2, {}),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_resumes_under_another_plan(name, pool, tmp_path):
    size, case, later_size, changes = RESUMED[name]
    pool.run(size, save_after_three, case, tmp_path / "saved")
    expected = pool.run(size, train, case)[0]
    found = pool.run(later_size, resume, replace(case, **changes), tmp_path / "saved")[0]
    assert_same_state(found, expected, atol=1e-5 if changes else 0)


def reload(rank, size, state):
    model, _ = build(Case(), size, seed=2)
    model.load_state_dict(state)
    return sw.full_state_dict(model)


def test_keys_and_rows_load_as_a_state_dict(pool):
    state = train(0, 1, Case())
    assert_same_state(pool.run(3, reload, state)[1], state, atol=0)


def refusal(rank, size, case, failing_disk=False):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.ShardwrightError) as error:
        if failing_disk and rank == 1:
            patch.setattr(
                *((os, "posix_fallocate") if failing_disk == "at once" else (RowFile, "_transfer")),
                full,
            )
        train(rank, size, case)
    return str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([Case(rows=30)], "is full"),
        ([Case(rows=4, eviction="lru")], "one step brings it more keys"),
        ([Case(cache_rows=6)], "one step needs"),
        ([Case(cache_rows=60), "at once"], "No space left"),
        ([Case(cache_rows=60), "later"], "No space left"),
        ([Case(sharding="column_wise")], "must then be table_wise or row_wise"),
    ],
)
def test_every_rank_gets_the_error(arguments, message, pool):
    assert all(message in said for said in pool.run(3, refusal, *arguments))


def after_a_refusal(rank, size, case):
    model, optimizer = build(case, size)
    before = advance(rank, size, case, model, optimizer, [0])
    with pytest.raises(sw.ShardwrightError):
        model(jagged([[[key], [], []] for key in range(35)]))
    assert_same_state(sw.full_state_dict(model), before, atol=0)
    assert not model.eval()(jagged([[[3], [], []]])).any()


@pytest.mark.parametrize("case", [Case(rows=40), Case(sharding="table_wise", cache_rows=30)])
def test_a_refused_lookup_leaves_the_table_as_it_was(case, pool):
    pool.run(2, after_a_refusal, case)


def test_optimizer_state_is_not_dropped_for_want_of_its_keys(tmp_path):
    save_after_three(0, 1, Case(), tmp_path / "saved")
    with pytest.raises(sw.ShardwrightError, match="load the model with its optimizer"):
        sw.load_checkpoint(tmp_path / "saved", {"optimizer": build(Case(), 1)[1]})


@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(-20, 20), max_size=9)), max_size=25))
def test_a_hash_index_behaves_like_a_dictionary(changes):
    slots, expected = HashIndex(12), {}
    for adding, keys in changes:
        if adding:
            new = sorted(keys - expected.keys())[: 12 - len(expected)]
            expected |= dict(zip(new, slots.add(np.array(new, np.int64)).tolist(), strict=True))
        else:
            slots.remove(np.array([expected.pop(k) for k in keys & expected.keys()], np.int64))
        assert slots.find(np.arange(-20, 21)).tolist() == [
            expected.get(k, -1) for k in range(-20, 21)
        ]
        assert slots.used().tolist() == sorted(expected.values())


def admitted_keys(rank, size, kernel):
    """Key 7 is seen twice in one rank's batch, and key 8 once. So 7 gets its row a step sooner."""
    bags = sw.EmbeddingBagCollection([sw.DynamicTableConfig("t", 40, 2, admit_after=3)])
    sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1), sharding="row_wise", kernel=kernel)
    optimizer, admitted = sw.get_fused_optimizers(bags), []
    for keys in ([7, 7, 8], [7, 8], [8]):
        ids = torch.tensor(keys if rank == size - 1 else [], dtype=torch.int64)
        bags(sw.JaggedBatch(["t"], ids, torch.ones_like(ids))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        admitted.append(sw.full_state_dict(bags)["tables.t.keys"].tolist())
    return admitted


def kept_by_lfu(rank, size, kernel):
    """Key 1 is the oldest, and the most frequent only if its repeats in one batch count."""
    bags = sw.EmbeddingBagCollection([sw.DynamicTableConfig("t", 2, 2, eviction="lfu")])
    sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1), sharding="table_wise", kernel=kernel)
    optimizer = sw.get_fused_optimizers(bags)
    for keys in ([1, 1, 1], [2], [2], [3]):
        ids = torch.tensor(keys)
        bags(sw.JaggedBatch(["t"], ids, torch.ones_like(ids))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(bags)["tables.t.keys"].tolist()


@pytest.mark.parametrize("kernel", ["auto", "portable"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_key_that_travels_once_counts_as_often_as_it_occurs(pool, size, kernel):
    assert pool.run(size, admitted_keys, kernel)[0] == [[], [7], [7, 8]]
    assert pool.run(size, kept_by_lfu, kernel)[0] == [1, 3]
