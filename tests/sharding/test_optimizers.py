"""Every optimizer, with accumulation and clipping, against plain PyTorch."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim import lamb, moving_rows
from shardwright.sharding.tables import gradient
from shardwright.sharding.tables.table import Shard
from tests.sharding.test_equivalence import tilings
from tests.support import reference
from tests.support.marks import cross
from tests.support.scenario import KINDS, Model, Scenario, Table, check, compare

TABLES = (
    Table(60, 7, features=2),
    Table(3, 1, pooling="mean"),
    Table(9, 4, frozen=True),
    Table(40, 3, module="bag", pooling="mean", padding=1, features=2),
    Table(50, 10, module="embedding", padding=0, features=2),
)
ADAPTIVE = {"lr": 0.05, "eps": 1e-3}
DECAYING = ADAPTIVE | {"weight_decay": 0.1}
RULES = {
    "sgd": ("sgd", {"lr": 0.5}),
    "sgd with momentum": (
        "sgd",
        {"lr": 0.2, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    ),
    "nesterov": ("sgd", {"lr": 0.2, "momentum": 0.9, "nesterov": True}),
    "adagrad": ("adagrad", ADAPTIVE | {"lr_decay": 0.1, "initial_accumulator_value": 1e-4}),
    "adagrad with decay": ("adagrad", DECAYING),
    "rowwise": ("rowwise_adagrad", ADAPTIVE),
    "rowwise with decay": ("rowwise_adagrad", DECAYING),
    "sparse adam": ("adam", ADAPTIVE),
    "adam": ("adam", DECAYING | {"lazy": False, "betas": (0.8, 0.9)}),
    "adamw": ("adam", DECAYING | {"lazy": False, "decoupled_weight_decay": True}),
    "lazy lamb": ("lamb", DECAYING),
    "lamb": ("lamb", DECAYING | {"lazy": False}),
}


@pytest.mark.parametrize(
    ("size", "rule"),
    cross([1, 2, 3, 4], RULES, quick=lambda size, rule: size < 3 or (size, rule) == (3, "lamb")),
)
def test_every_rule_matches_plain_pytorch(pool, size, rule):
    """On 1 and 3 ranks, gradients are accumulated and clipped."""
    micro_batches, clip = (3, 0.1) if size in (1, 3) else (1, None)
    for sharding in KINDS:
        scenario = Scenario(TABLES, *RULES[rule], sharding, micro_batches=micro_batches, clip=clip)
        assert check(pool, size, scenario) > 1e-3


def check_a_drawn_combination(pool, size, data):
    names = Model(TABLES).names()
    plans = [data.draw(tilings(name, t, size)) for name, t in zip(names, TABLES, strict=True)]
    name, options = RULES[data.draw(st.sampled_from(list(RULES)))]
    scenario = Scenario(
        TABLES,
        name,
        options | {"dense_rows": data.draw(st.sampled_from([0, 45, 100]))},
        plan=sw.Plan(size, tuple(plans)),
        samples=data.draw(st.integers(1, 20)),
        micro_batches=data.draw(st.integers(1, 4)),
        clip=data.draw(st.sampled_from([None, 0.1, 100])),
        seed=data.draw(st.integers(0, 1000)),
        shared_memory=size == 2,
    )
    check(pool, size, scenario)


@settings(max_examples=8)
@given(data=st.data())
def test_a_few_combinations_on_any_plan(pool, data):
    check_a_drawn_combination(pool, 2, data)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=25)
@given(data=st.data())
def test_any_combination_on_any_plan(pool, size, data):
    check_a_drawn_combination(pool, size, data)


def in_small_blocks(rank, size, scenario):
    with mock.patch.object(moving_rows, "_CPU_BLOCK_VALUES", 16):
        compare(rank, size, scenario)


@pytest.mark.parametrize("rule", ["rowwise", "rowwise with decay", "lazy lamb", "lamb", "adam"])
def test_shards_of_several_blocks(pool, rule):
    pool.run(2, in_small_blocks, Scenario(TABLES, *RULES[rule], sharding="column_wise"))


def test_coalescing_or_densifying_changes_no_bit(pool):
    sparse, dense = (
        pool.run(
            2,
            compare,
            Scenario(TABLES, "adam", ADAPTIVE | {"dense_rows": rows}, "row_wise", micro_batches=5),
        )
        for rows in (0, 1000)
    )
    reference.assert_same_state(sparse[0][0], dense[0][0], atol=0)


def test_accumulated_memory_follows_the_distinct_rows():
    summed = gradient.ShardGradient(
        torch.empty(10**6, 4, device="meta"), torch.float32, dense=False
    )
    for _ in range(200):
        summed.add_rows(gradient.coalesce(torch.randint(50, (100,)) * 7, torch.ones(100, 4)))
        assert sum(len(part.rows) for part in summed._parts) <= 100
    assert summed.as_rows().values.sum() == 200 * 100 * 4


def accumulated_state(rank, size, micro_batches):
    torch.manual_seed(0)
    bag, ids = nn.EmbeddingBag(30, 4), torch.randint(30, (256, 3))
    sw.shard(bag, optimizer=sw.TableOptimizer("adagrad", **ADAPTIVE), sharding="row_wise")
    optimizer = sw.get_fused_optimizers(bag)
    for chunk in ids.chunk(micro_batches):
        (bag(chunk[rank::size]).square().sum() / 256).backward()
    optimizer.step()
    return {"weight": bag.weight.whole(), "sum": optimizer.state[bag.weight]["sum"].whole()}


def test_four_micro_batches_leave_the_state_of_one_batch(pool):
    split, whole = (pool.run(2, accumulated_state, count)[0] for count in (4, 1))
    assert whole["sum"].min() > 0
    torch.testing.assert_close(split, whole, atol=0, rtol=1e-5)


def test_lazy_weight_decay_touches_only_the_rows_looked_up():
    table = nn.Embedding.from_pretrained(torch.ones(100, 2), freeze=False)
    sw.shard(table, optimizer=sw.TableOptimizer("sgd", lr=0.5, weight_decay=0.5, lazy=True))
    (table(torch.tensor([3])).sum() * 0).backward()
    sw.get_fused_optimizers(table).step()
    assert table.weight.whole()[2:5, 0].tolist() == [1, 0.75, 1]


def test_lamb_measures_a_whole_table_only_at_first_and_after_a_load(monkeypatch):
    table = sw.shard(nn.Embedding(100, 2), optimizer=sw.TableOptimizer("lamb", lr=0.1))
    measured, measure = [], Shard.squared_norm
    monkeypatch.setattr(Shard, "squared_norm", lambda s: (measured.append(s.height), measure(s))[1])
    for _ in range(4):
        table(torch.tensor([3, 4])).sum().backward()
        sw.get_fused_optimizers(table).step()
    assert measured.count(100) == 1
    table.load_state_dict({"weight": torch.ones(100, 2)})
    sw.get_fused_optimizers(table).step()
    assert measured.count(100) == 2


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.head = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4), nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.a(ids[:, 0]) * self.b(ids)).float().square().mean()


IDS = torch.tensor([[1, 2], [8, 0], [2, 2], [5, 7]])


def own_rules_under_torchs_clipping(rank, size, sharding):
    plain = Pair()
    chosen = {"a": sw.TableOptimizer("sgd", lr=3.0), "b": sw.TableOptimizer("adagrad", **ADAPTIVE)}
    model = DistributedDataParallel(sw.shard(Pair(), optimizer=chosen, sharding=sharding))
    steppers = [
        sw.get_fused_optimizers(model),
        torch.optim.SGD(plain.a.parameters(), lr=3.0),
        torch.optim.Adagrad(plain.b.parameters(), **ADAPTIVE),
    ]
    for order in (2, float("inf"), 1):
        for _ in range(2):  # a second backward after clipping adds to what was clipped
            model(IDS[rank::size]).backward()
            plain(IDS).backward()
            norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1, order) for m in (model, plain)]
            torch.testing.assert_close(*norms)
        torch.testing.assert_close(
            sw.clip_grad_norm_(model, 0.05, order),
            nn.utils.clip_grad_norm_(plain.parameters(), 0.05, order),
        )
        for each in steppers:
            each.step()
        model.zero_grad()
        plain.zero_grad()
    reference.assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("sharding", KINDS)
def test_a_rule_for_each_table_and_torchs_own_clipping(pool, sharding):
    pool.run(2, own_rules_under_torchs_clipping, sharding)


def count_reductions(rank, size):
    model = sw.shard(Pair(), optimizer=sw.TableOptimizer("sgd", lr=1), sharding="replicated")
    with mock.patch.object(
        Communicator, "all_reduce_", autospec=True, side_effect=Communicator.all_reduce_
    ) as all_reduce:
        for _ in range(4):
            model(IDS).backward()
        sw.get_fused_optimizers(model).step()
    return all_reduce.call_count


def test_replicated_gradients_are_reduced_once(pool):
    assert pool.run(2, count_reductions) == [1, 1]


@pytest.mark.parametrize("bundle_values", [lamb._BUNDLE_VALUES, 10])
def test_dense_lamb_with_groups(bundle_values, monkeypatch):
    monkeypatch.setattr(lamb, "_BUNDLE_VALUES", bundle_values)
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 1))  # a bias of norm 0
    theirs, inputs = copy.deepcopy(ours), torch.randn(8, 5)
    for model, kind in ((ours, sw.Lamb), (theirs, reference.Lamb)):
        matrices, vectors = ([p for p in model.parameters() if p.dim() == d] for d in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.01}]
        optimizer = kind(groups, **ADAPTIVE)
        for _ in range(5):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    assert ours[1].bias.abs().min() > 0
    reference.assert_same_state(ours.state_dict(), theirs.state_dict())


def test_dense_lamb_leaves_a_weight_with_a_zero_gradient_alone():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.zeros(3)
    sw.Lamb([weight], lr=0.1).step()
    assert weight.tolist() == [1, 1, 1]


def test_lamb_moves_a_table_of_zeros_with_a_trust_ratio_of_one():
    table = nn.Embedding.from_pretrained(torch.zeros(2, 2), freeze=False)
    sw.shard(table, optimizer=sw.TableOptimizer("lamb", lr=0.1))
    table(torch.tensor([1])).sum().backward()
    sw.get_fused_optimizers(table).step()
    torch.testing.assert_close(table.weight.whole(), torch.tensor([[0, 0], [-0.1, -0.1]]))


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_the_gradient_norm_covers_all_shards_of_one_rank(norm_type):
    shards = ShardPlan(0, (0, 1), (0, 2)), ShardPlan(0, (1, 3), (0, 2))
    plan = sw.Plan(1, (TablePlan("weight", 3, 2, "grid", shards),))
    table = sw.shard(nn.Embedding(3, 2), optimizer=sw.TableOptimizer("sgd", lr=1), plan=plan)
    gradients = torch.tensor([[1.0, -9], [2, 3], [4, 5]])
    table(torch.arange(3)).backward(gradients)
    expected = torch.linalg.vector_norm(gradients, norm_type)
    torch.testing.assert_close(sw.clip_grad_norm_(table, 100, norm_type), expected)


def test_the_norm_of_bf16_gradients_is_not_rounded_to_bf16():
    layer = nn.Linear(3, 1, bias=False, dtype=torch.bfloat16)
    layer.weight.grad = torch.ones_like(layer.weight)
    assert sw.clip_grad_norm_(layer, 100).item() == pytest.approx(3**0.5, rel=1e-6)
