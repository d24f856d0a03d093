"""A step's work stays flat in tables and ranks, and only what is needed travels."""

import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from benchmarks import many_ranks
from shardwright.planner.plan import ShardPlan, TablePlan, even_ranges
from shardwright.sharding.comm.shared_memory import SharedMemoryTransport
from tests.support.forks import CONTEXT
from tests.support.marks import slow
from tests.support.reference import assert_same_state

ADAGRAD = sw.TableOptimizer("rowwise_adagrad", lr=0.1)


def build(size, tables, rows, dim, sharding, kernel="auto"):
    """A collection, its optimizer, and a function that takes a step on one id a bag."""
    names = [f"t{number}" for number in range(tables)]
    stripes = [ShardPlan(r, span, (0, dim)) for r, span in enumerate(even_ranges(rows, size))]
    placements = [
        stripes if sharding == "row_wise" else [ShardPlan(n % size, (0, rows), (0, dim))]
        for n in range(tables)
    ]
    plans = [
        TablePlan(name, rows, dim, sharding, tuple(shards))
        for name, shards in zip(names, placements, strict=True)
    ]
    bags = sw.EmbeddingBagCollection([sw.TableConfig(n, rows, dim) for n in names], device="meta")
    sw.shard(bags, optimizer=ADAGRAD, plan=sw.Plan(size, tuple(plans)), kernel=kernel)
    optimizer = sw.get_fused_optimizers(bags)

    def step(ids):
        bags(sw.JaggedBatch(names, ids, torch.ones_like(ids))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return bags, optimizer, step


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def ops_in_a_step(rank, size, tables, kernel):
    *_, step = build(size, tables, 600, 4, "row_wise", kernel)
    ids = torch.randint(600, (tables * 16,))
    step(ids)
    with OpCounter() as counter:
        step(ids)
    return counter.count


@pytest.mark.parametrize(
    ("kernel", "shared_memory"), [("auto", True), slow("fbgemm", True), slow("auto", False)]
)
def test_torch_ops_do_not_grow_with_tables_or_ranks(pool, kernel, shared_memory):
    few = pool.run(2, ops_in_a_step, 26, kernel, shared_memory=shared_memory)
    many = pool.run(6, ops_in_a_step, 260, kernel, shared_memory=shared_memory)
    assert max(many) <= 1.1 * min(few)


def portable_lookup_ops(rank, size, tables):
    bags, *_ = build(size, tables, 600, 4, "row_wise", "portable")
    ids = torch.randint(600, (tables * 16,))
    batch = sw.JaggedBatch(bags.feature_names, ids, torch.ones_like(ids))
    bags(batch)
    with OpCounter() as counter:
        bags(batch).sum().backward()
    return counter.count


def test_the_portable_lookup_is_flat_too(pool):
    assert pool.run(2, portable_lookup_ops, 3) * 2 == pool.run(4, portable_lookup_ops, 30)


def calls_in_a_step(rank, size, tables):
    """Each table has its own rate, and one is frozen."""
    bags, optimizer, step = build(size, tables, 600, 4, "row_wise")
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] = number / 1000
    bags.bag("t2").weight.requires_grad_(False)
    ids = torch.arange(tables * 16) % 2
    before = sw.full_state_dict(bags)
    step(ids)
    moved = [(weights - before[key])[0, 0] for key, weights in sw.full_state_dict(bags).items()]
    expected = [0.0 if number == 2 else -number / 1000 for number in range(tables)]
    torch.testing.assert_close(torch.stack(moved), torch.tensor(expected))

    for _ in range(3):
        step(ids)
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    # A rank that spins while it waits makes calls by the clock.
    with mock.patch("shardwright.sharding.comm.peers._SPIN_SECONDS", 0):
        sys.setprofile(count)
        step(ids)
        sys.setprofile(None)
    return calls


def test_each_further_table_costs_few_calls(pool):
    few, many = (max(pool.run(2, calls_in_a_step, tables)) for tables in (26, 260))
    assert (many - few) / (260 - 26) <= 10


@contextmanager
def counting_exchanges(rank):
    """Yields a list that gets the bytes of each exchange, headers too, that leave this rank."""
    sent = []
    start, exchange_rows = SharedMemoryTransport._start, SharedMemoryTransport.exchange_rows
    open_boxes = SharedMemoryTransport.open_boxes

    def counting_payloads(self, outgoing, *arguments):
        sent.append(sum(size for _, size in outgoing) - outgoing[rank][1])
        start(self, outgoing, *arguments)

    def counting_headers(self, rows):
        sent.append(rows.nbytes - rows[rank].nbytes)
        return exchange_rows(self, rows)

    def counting_in_place(self, send, receive):
        sent.append(4 * (sum(send) - send[rank]) + 8 * (len(send) - 1))
        return open_boxes(self, send, receive)

    with mock.patch.multiple(
        SharedMemoryTransport,
        _start=counting_payloads,
        exchange_rows=counting_headers,
        open_boxes=counting_in_place,
    ):
        yield sent


def bytes_in_a_step(rank, size, sharding, rows, kernel):
    """The bytes sent, and those of a vector and a gradient for each remote bag."""
    tables, samples, dim = 12, 1024, 64
    *_, step = build(size, tables, rows, dim, sharding, kernel)
    draws = torch.rand(tables * samples, generator=torch.manual_seed(rank), dtype=torch.float64)
    ids = (rows * draws if sharding == "row_wise" else rows**draws - 1).long()
    owners = ids * size // rows
    if sharding == "table_wise":
        owners = torch.arange(len(ids)) // samples % size
    with counting_exchanges(rank) as sent:
        step(ids)
    return sum(sent), int((owners != rank).sum()) * 2 * dim * 4


@pytest.mark.parametrize("kernel", ["auto", "portable"])
@pytest.mark.parametrize(
    ("sharding", "rows", "limit"), [("row_wise", 60_000, 1.25), ("table_wise", 20_000, 0.65)]
)
def test_only_what_is_needed_travels(pool, sharding, rows, limit, kernel):
    results = pool.run(6, bytes_in_a_step, sharding, rows, kernel)
    sent, plain = map(sum, zip(*results, strict=True))
    assert 0.3 * plain < sent <= limit * plain


def test_a_rank_of_512_sends_little_more_than_one_of_8():
    with CONTEXT.Pool(1) as process:
        few, many = process.starmap(many_ranks.measure, [(8, 40), (512, 40)])
    assert 1e6 < few.bytes_sent < many.bytes_sent <= 1.5 * few.bytes_sent


def many_plain_modules(rank, size):
    def build_model():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Embedding(30, 1 + number % 3) for number in range(40))

    def loss_of(model, seed):
        ids = torch.randint(30, (40, 5 + seed), generator=torch.manual_seed(seed))
        return sum(table(own).sin().sum() for table, own in zip(model, ids, strict=True))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = sw.shard(
            build_model(), optimizer=sw.TableOptimizer("sgd", lr=1), sharding="row_wise"
        )
        with counting_exchanges(rank) as sent:
            loss = loss_of(model, rank)
            forward = len(sent)
            loss.backward()
            sw.get_fused_optimizers(model).step()
    plain = build_model()
    (sum(loss_of(plain, seed) for seed in range(size)) / size).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())
    return forward, len(sent) - forward, [str(warning.message) for warning in caught]


def test_the_gradients_of_many_plain_modules_travel_together(pool):
    first, second, _ = pool.run(3, many_plain_modules)
    assert second == (120, 2, [])
    (advice,) = first[2]
    assert "40 separate" in advice
    scope = {"sw": sw, "sizes": {"a": 5, "b": 7}, "dim": 3, "self": nn.Module()}
    scope |= {"ids": torch.tensor([4, 6]), "lengths": torch.tensor([1, 1])}
    exec("\n".join(line.strip() for line in advice.splitlines()[1:]), scope)
    assert scope["vectors"].shape == (1, 6)
