"""Sharding never changes the result."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from tests.support.marks import cross, slow
from tests.support.reference import assert_same_state
from tests.support.scenario import FBGEMM, KINDS, Model, Scenario, Table, check, compare

TABLES = (
    Table(50, 8, features=2),
    Table(3, 1, pooling="mean"),
    Table(17, 10, pooling="mean", features=3),
    Table(23, 3, module="bag"),
    Table(2, 5, module="bag", pooling="mean"),
)
OPTIMIZERS = {
    "sgd": ("sgd", {"lr": 0.5}),
    "adagrad": ("adagrad", {"lr": 0.1, "eps": 1e-3}),
    "rowwise_adagrad": ("rowwise_adagrad", {"lr": 0.1, "eps": 1e-3}),
}


def is_quick(size, sharding, optimizer):
    """Two ranks run every case, and the other world sizes the rule that couples a row's shards."""
    if size == 2:
        return True
    return optimizer == "rowwise_adagrad" and (size < 4 or sharding == "auto")


@pytest.mark.parametrize(
    ("size", "sharding", "optimizer"),
    cross([1, 2, 3, 4], [*KINDS, "auto"], OPTIMIZERS, quick=is_quick),
)
def test_matches_plain_pytorch(pool, size, sharding, optimizer):
    scenario = Scenario(TABLES, *OPTIMIZERS[optimizer], sharding=sharding)
    kernels = ["auto", "portable"]
    if size == 2:
        kernels.append(FBGEMM)
    for kernel in kernels:
        assert check(pool, size, replace(scenario, kernel=kernel, shared_memory=False)) > 0.01


@pytest.mark.parametrize(
    "sharding", ["row_wise", *map(slow, ["table_wise", "column_wise", "replicated", "auto"])]
)
def test_two_hosts_of_two_ranks_with_prefetch(pool, sharding):
    scenario = Scenario(
        TABLES, *OPTIMIZERS["rowwise_adagrad"], sharding, ranks_per_host=2, prefetch=True
    )
    assert check(pool, 4, scenario) > 0.01
    assert check(pool, 4, replace(scenario, micro_batches=2, clip=0.1, kernel="portable")) > 0.01


def compare_in_groups(rank, size, scenario, folder):
    """Two groups train different models at once, and each saves its own."""
    members = [[0, 2], [1, 3]]
    groups = [torch.distributed.new_group(ranks) for ranks in members]
    group = groups[rank % 2]
    with pytest.raises(sw.ShardwrightError, match="a member of"):
        sw.shard(Model(TABLES), optimizer=None, process_group=groups[1 - rank % 2])
    for sharding in KINDS:
        own = replace(scenario, sharding=sharding, seed=rank % 2)
        state, moved = compare(rank // 2, 2, own, group)
        assert moved > 0.01
    rule = sw.TableOptimizer("sgd", lr=1)
    saved, loaded = (sw.shard(Model(TABLES), optimizer=rule, process_group=group) for _ in "ab")
    saved.load_state_dict(state)
    sw.save_checkpoint(folder / str(rank % 2), {"model": saved})
    sw.load_checkpoint(folder / str(rank % 2), {"model": loaded})
    assert_same_state(sw.full_state_dict(loaded), state, atol=0)
    holder = SimpleNamespace(state_dict=saved.state_dict)  # it is no module, but has tables
    sw.save_checkpoint(folder / f"held{rank % 2}", {"model": holder})
    sw.load_checkpoint(folder / f"held{rank % 2}", {"model": loaded})
    assert_same_state(sw.full_state_dict(loaded), state, atol=0)


@pytest.mark.parametrize("ranks_per_host", [2, slow(4)])
def test_sub_groups_train_and_save_apart(pool, ranks_per_host, tmp_path):
    scenario = Scenario(TABLES, "lamb", {"lr": 0.1, "eps": 1e-3}, clip=0.1, prefetch=True)
    pool.run(4, compare_in_groups, scenario, tmp_path, ranks_per_host=ranks_per_host)


def compare_with_mixed_routers(rank, size, scenario):
    kernel = ["auto", "portable", FBGEMM][rank]
    return compare(rank, size, replace(scenario, kernel=kernel))[1]


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_ranks_may_differ_in_their_kernels(pool, sharding):
    """As when one host has no compiler."""
    scenario = Scenario(TABLES, *OPTIMIZERS["adagrad"], sharding)
    assert min(pool.run(3, compare_with_mixed_routers, scenario)) > 0.01


@pytest.mark.parametrize("dense_rows", [0, 1000])
def test_replicated_tables_stay_in_sync_without_ddp(pool, dense_rows):
    settings = {"lr": 0.1, "eps": 1e-3, "dense_rows": dense_rows}
    assert check(pool, 3, Scenario(TABLES, "adagrad", settings, "replicated", ddp=False)) > 0.01


def test_one_id_many_times_is_one_update(pool):
    scenario = Scenario((Table(1, 4),), *OPTIMIZERS["adagrad"], "table_wise", samples=50)
    assert check(pool, 2, scenario) > 0.01


@st.composite
def tilings(draw, name, table, size):
    """Any rectangles on any ranks: uneven, empty, several a rank, and not always a grid."""
    if draw(st.integers(0, 5)) == 0:
        copies = tuple(ShardPlan(r, (0, table.rows), (0, table.dim)) for r in range(size))
        return TablePlan(name, table.rows, table.dim, "replicated", copies)

    def ranges(length):
        return list(
            pairwise([0, *sorted(draw(st.lists(st.integers(0, length), max_size=2))), length])
        )

    if draw(st.booleans()):
        pieces = [(rows, columns) for rows in ranges(table.rows) for columns in ranges(table.dim)]
    else:
        pieces = [(rows, columns) for columns in ranges(table.dim) for rows in ranges(table.rows)]
    shards = tuple(ShardPlan(draw(st.integers(0, size - 1)), *piece) for piece in pieces)
    return TablePlan(name, table.rows, table.dim, "grid", shards)


@st.composite
def scenarios(draw, size):
    table = st.builds(
        Table,
        rows=st.integers(1, 40),
        dim=st.integers(1, 9),
        module=st.sampled_from(["collection", "collection", "bag"]),
        pooling=st.sampled_from(["sum", "mean"]),
        features=st.integers(1, 3),
    )
    tables = tuple(draw(st.lists(table, min_size=1, max_size=4)))
    names = Model(tables).names()
    plans = tuple(draw(tilings(name, t, size)) for name, t in zip(names, tables, strict=True))
    return Scenario(
        tables,
        *OPTIMIZERS[draw(st.sampled_from(list(OPTIMIZERS)))],
        plan=sw.Plan(size, plans),
        kernel=draw(st.sampled_from(["auto", FBGEMM, "portable"])),
        samples=draw(st.integers(1, 16)),
        longest_bag=draw(st.sampled_from([3, 1, 6, 0])),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.parametrize("size", [slow(1), 2, slow(3), slow(4)])
@settings(max_examples=30)
@given(data=st.data())
def test_any_tables_bags_and_plan(pool, size, data):
    check(pool, size, data.draw(scenarios(size)))


def build(device):
    torch.manual_seed(7)
    tables = [sw.TableConfig("big", 30_000, 7), sw.TableConfig("twin", 30_000, 7)]
    with torch.device(device):
        return torch.nn.ModuleDict(
            {
                "ours": sw.EmbeddingBagCollection(tables),
                "dense": torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)),
                "bag": torch.nn.EmbeddingBag(20_000, 5, padding_idx=12_345),
            }
        )


def drawn_state(rank, size, sharding):
    model = sw.shard(build("meta"), optimizer=sw.TableOptimizer("sgd", lr=1), sharding=sharding)
    return sw.full_state_dict(model)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_meta_models_start_bit_equal(pool, size):
    alone, plain = drawn_state(0, 1, "auto"), build("cpu").state_dict()
    for sharding in KINDS:
        for state in pool.run(size, drawn_state, sharding):
            assert_same_state(state, alone, atol=0)
    bag, _ = alone.pop("bag.weight"), plain.pop("bag.weight")
    assert_same_state(alone, plain, atol=0)
    assert not torch.equal(alone["ours.tables.big.weight"], alone["ours.tables.twin.weight"])
    assert float(alone["ours.tables.big.weight"].std()) == pytest.approx(0.01, rel=0.02)
    assert float(bag.std()) == pytest.approx(1, rel=0.02)
    assert not bag[12_345].any()
