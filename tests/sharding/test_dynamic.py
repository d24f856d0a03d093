"""Dynamic tables and tables on disk, against a dictionary of rows in plain PyTorch."""

import errno
import functools
import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from shardwright.planner.specs.job import DENSE_ROWS
from shardwright.sharding import extension
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.storage.disk import RowFile
from shardwright.sharding.storage.hash_index import HashIndex
from shardwright.sharding.tables.init import draw_for_keys
from tests.sharding.marks import slow
from tests.support import reference
from tests.support.reference import assert_same_state

DIM, SAMPLES, STEPS = 5, 12, 6
NAMES = ["user", "seen", "next"]
RULES = {
    "sgd": {"lr": 0.3},
    "adagrad": {"lr": 0.1, "initial_accumulator_value": 0.2},
    "rowwise_adagrad": {"lr": 0.1, "eps": 1e-3},
    "adam": {"lr": 0.05, "eps": 1e-3},
    "lamb": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1},
}


@dataclass(frozen=True)
class Case:
    rule: str = "rowwise_adagrad"
    sharding: str = "row_wise"
    dynamic: bool = True
    rows: int = 400
    admit_after: int = 1
    eviction: str | None = None
    cache_rows: int | None = None
    passes: int = 1
    clip: float | None = None
    kernel: str = "auto"
    dtype: torch.dtype = torch.float32
    backing: str = "disk"
    device: str = "cpu"
    dense_rows: int = DENSE_ROWS


def samples_of(step, case):
    """For each sample and feature, a bag of ids. Keys cover all 64 bits."""
    rng = random.Random(step)

    def draw():
        row = int(400 ** rng.random()) - 1
        return (row * 0x9E3779B97F4A7C15 % 2**64 - 2**63) if case.dynamic else row * 7 % 400

    return [[[draw() for _ in range(n)] for n in (1, rng.randrange(3), 1)] for _ in range(SAMPLES)]


def jagged(samples, device="cpu"):
    bags = [sample[feature] for feature in range(3) for sample in samples]
    ids = torch.tensor([key for bag in bags for key in bag], dtype=torch.int64)
    lengths = torch.tensor(list(map(len, bags)), dtype=torch.int64)
    return sw.JaggedBatch(NAMES, ids.to(device), lengths.to(device))


def loss_of(pooled):
    factors = torch.linspace(-2, 3, 3 * DIM).to(pooled.device)
    return (pooled.float() * factors).sum(1).add(1).square().sum() / SAMPLES


def build(case, size, seed=0, mesh=None):
    torch.manual_seed(seed)
    kind, more = sw.TableConfig, {"init_std": 0.3}
    if case.dynamic:
        kind = sw.DynamicTableConfig
        more |= {"admit_after": case.admit_after, "eviction": case.eviction}
    tables = [
        kind("user", case.rows, DIM, **more),
        kind("item", case.rows, DIM, features=NAMES[1:], pooling="mean", **more),
    ]
    model = sw.EmbeddingBagCollection(tables, dtype=case.dtype)
    rule = sw.TableOptimizer(case.rule, **RULES[case.rule], dense_rows=case.dense_rows)
    wishes = {name: {"cache_rows": case.cache_rows} for name in ("user", "item")}
    where = {"sharding": case.sharding, "constraints": wishes, "disk_per_rank": "1MiB"}
    replicas = mesh.size(0) if mesh else 1
    plan = sw.plan(model, optimizer=rule, world_size=size, replicas=replicas, **where)
    plan = replace(plan, tables=tuple(replace(t, backing=case.backing) for t in plan.tables))
    sw.shard(model, optimizer=rule, plan=plan, kernel=case.kernel, device=case.device, mesh=mesh)
    return model, sw.get_fused_optimizers(model)


def advance(rank, size, case, model, optimizer, steps):
    for step in steps:
        own = samples_of(step, case)[rank::size]
        for index in range(case.passes):
            loss = loss_of(model(jagged(own[index :: case.passes], case.device)))
            upcoming = samples_of(step + 1 + step % 2, case)  # the next batch, or a wrong one
            model.prefetch(jagged(upcoming[rank::size], case.device))
            (loss * size).backward()
        if case.clip:
            assert sw.clip_grad_norm_(model, case.clip) > case.clip
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model)


def train(rank, size, case):
    model, optimizer = build(case, size)
    return advance(rank, size, case, model, optimizer, range(STEPS))


@functools.cache
def train_dictionary(case):
    """A row is appended when its key is admitted. Rows that are not yet there are zeros."""
    firsts = {p.table.name: p.table.initial for p in table_parameters(build(case, 1)[0]).values()}
    weights = {name: torch.zeros(400, DIM, requires_grad=True) for name in firsts}
    rows, sightings, touched = {n: {} for n in firsts}, {n: Counter() for n in firsts}, {}
    optimizer = reference.table_optimizer(
        list(weights.values()), case.rule, RULES[case.rule], touched
    )
    homes = ["user", "item", "item"]
    for step in range(STEPS):
        samples = samples_of(step, case)
        for name, weight in weights.items():
            seen = [
                k
                for s in samples
                for home, bag in zip(homes, s, strict=True)
                if home == name
                for k in bag
            ]
            for key in seen:
                if key not in rows[name] and sightings[name][key] >= case.admit_after - 1:
                    rows[name][key] = len(rows[name])
                    weight.data[rows[name][key]] = draw_for_keys(
                        *firsts[name], np.array([key]), DIM
                    )
            sightings[name].update(seen)
            touched[weight] = torch.tensor(
                sorted({rows[name][k] for k in seen if k in rows[name]}), dtype=torch.int64
            )
        pooled = [
            sum(
                (weights[home][rows[home][k]] for k in bag if k in rows[home]), 0 * weights[home][0]
            )
            / max(1, len(bag))
            for sample in samples
            for home, bag in zip(homes, sample, strict=True)
        ]
        loss_of(torch.cat(pooled).view(SAMPLES, -1)).backward()
        if case.clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), case.clip)
        optimizer.step()
        optimizer.zero_grad()
    state = {}
    for name, own in rows.items():
        state[f"tables.{name}.weight"] = weights[name].detach()[[own[key] for key in sorted(own)]]
    return state | {f"tables.{name}.keys": torch.tensor(sorted(own)) for name, own in rows.items()}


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


def test_first_values_depend_on_seed_table_and_key_alone():
    def first(seed, keys):
        model, _ = build(Case(), 1, seed)
        return model(jagged([[[key], [], [key]] for key in keys])).detach()

    many = first(0, range(-200, 200))
    assert torch.equal(first(0, [7, -1])[0], many[207]) and not torch.equal(
        first(1, [7])[0], many[207]
    )
    assert not torch.equal(many[:, :DIM], many[:, -DIM:])
    assert (
        many[:, :DIM].std().item() == pytest.approx(0.3, rel=0.05)
        and abs(many[:, :DIM].mean()) < 0.02
    )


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
def test_eviction(eviction, kept):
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


def step_on(keys, model, optimizer):
    loss_of(model(jagged([[[key], [], []] for key in keys]))).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [3, 4]), ("lfu", [1, 3])])
def test_eviction_chooses_what_a_smaller_table_keeps_of_a_checkpoint(eviction, kept, tmp_path):
    model, optimizer = build(Case(rows=4, eviction=eviction), 1)
    for keys in ([1, 1, 1], [2], [3, 3], [4]):
        step_on(keys, model, optimizer)
    sw.save_checkpoint(tmp_path / "saved", {"model": model})
    smaller, _ = build(Case(rows=2, eviction=eviction), 1)
    sw.load_checkpoint(tmp_path / "saved", {"model": smaller})
    assert sw.full_state_dict(smaller)["tables.user.keys"].tolist() == kept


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


def save_after_three(rank, size, case, folder):
    model, optimizer = build(case, size)
    advance(rank, size, case, model, optimizer, range(3))
    sw.save_checkpoint(folder, {"optimizer": optimizer, "model": model})


def resume(rank, size, case, folder):
    model, optimizer = build(case, size, seed=1)
    advance(rank, size, case, model, optimizer, [9])  # what it holds is replaced
    sw.load_checkpoint(folder, {"optimizer": optimizer, "model": model})
    return advance(rank, size, case, model, optimizer, range(3, STEPS))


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


def test_a_row_is_not_updated_after_its_eviction():
    model, optimizer = build(Case(dynamic=False, cache_rows=2), 1)
    early = model(jagged([[[1], [], []], [[2], [], []]]))
    model(jagged([[[1], [], []]])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model(jagged([[[3], [], []], [[4], [], []]]))
    with pytest.raises(sw.ShardwrightError, match="evicted between"):
        early.sum().backward()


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


@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(-20, 20), max_size=9)), max_size=25))
def test_slots_behave_like_a_dictionary(changes):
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
