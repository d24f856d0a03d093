"""bf16 weights with a split master copy, bf16 exchange, and loss scaling."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.sharding.tables import split_bf16
from tests.sharding.test_optimizers import IDS, RULES, Pair
from tests.support import reference
from tests.support.marks import slow
from tests.support.scenario import KINDS


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1))
def test_halves_lose_no_bit(numbers):
    bits = torch.tensor(numbers, dtype=torch.int32)
    assert torch.equal(
        split_bf16.join(*split_bf16.split(bits.view(torch.float32))).view(torch.int32), bits
    )


def bf16_table(rank, size, sharding, rule):
    """The gradient is exact in bf16 and does not depend on the weights, so all must match fp32."""
    torch.manual_seed(0)
    name, settings = RULES[rule]
    narrow = nn.EmbeddingBag(9, 5, mode="sum", dtype=torch.bfloat16)
    wide = copy.deepcopy(narrow).float()
    sw.shard(narrow, optimizer=sw.TableOptimizer(name, **settings), sharding=sharding)
    ours = sw.get_fused_optimizers(narrow)
    theirs = reference.table_optimizer([wide.weight], name, settings, {wide.weight: IDS.unique()})
    for _ in range(5):
        slopes = (torch.randn(4, 5) / 100).bfloat16()
        for model, optimizer in ((narrow, ours), (wide, theirs)):
            optimizer.zero_grad()
            (model(IDS) * slopes).sum().backward()
            optimizer.step()
    upper, lower = narrow.weight.whole(), ours.state[narrow.weight]["lower_half"].whole()
    assert (upper.dtype, lower.dtype) == (torch.bfloat16, torch.int16)
    torch.testing.assert_close(
        split_bf16.join(upper, lower), wide.weight.detach(), atol=1e-5, rtol=0
    )
    assert torch.equal(narrow(IDS), upper.float()[IDS].sum(1).bfloat16())


@pytest.mark.parametrize("sharding", KINDS)
@pytest.mark.parametrize("size", [1, 2, slow(3), slow(4)])
def test_bf16_tables_update_as_exactly_as_fp32(pool, size, sharding):
    for rule in ("sgd", "rowwise", "sparse adam", "lamb"):
        pool.run(size, bf16_table, sharding, rule)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.AdamW, sw.Lamb])
def test_bf16_dense_weights_update_as_exactly_as_fp32(kind):
    torch.manual_seed(0)
    narrow = nn.Linear(4, 3).bfloat16()
    wide = copy.deepcopy(narrow).float()
    ours, theirs = (
        sw.SplitMaster(narrow.parameters(), kind, lr=1e-4),
        kind(wide.parameters(), lr=1e-4),
    )
    for step in range(20):
        for small, large in zip(narrow.parameters(), wide.parameters(), strict=True):
            small.grad = torch.randn_like(small)
            large.grad = small.grad.float()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        if step == 10:
            state, ours = ours.state_dict(), sw.SplitMaster(narrow.parameters(), kind, lr=1)
            ours.load_state_dict(state)
    joined = split_bf16.join(narrow.weight.detach(), ours.state_dict()["lower_halves"][0])
    assert torch.equal(joined, wide.weight)


def bf16_exchange(rank, size, sharding):
    plain, rule = Pair(), sw.TableOptimizer("sgd", lr=1)
    model = sw.shard(Pair(), optimizer=rule, sharding=sharding, exchange_dtype=torch.bfloat16)
    assert torch.equal(model.a(IDS), plain.a(IDS).bfloat16().float())
    assert not torch.equal(model.b(IDS), plain.b(IDS))
    for each, optimizer in (
        (model, sw.get_fused_optimizers(model)),
        (plain, torch.optim.SGD([plain.a.weight, plain.b.weight], lr=1)),
    ):
        each(IDS).backward()
        optimizer.step()
    reference.assert_same_state(sw.full_state_dict(model), plain.state_dict(), atol=5e-3)


@pytest.mark.parametrize("sharding", KINDS[:3])
def test_a_bf16_exchange_rounds_vectors_and_stays_near_fp32(pool, sharding):
    pool.run(2, bf16_exchange, sharding)


def loss_scaling(rank, size, sharding):
    plain = Pair()
    inner = sw.shard(Pair(), optimizer=sw.TableOptimizer("sgd", lr=0.5), sharding=sharding)
    model = DistributedDataParallel(inner)
    dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.5)
    ours = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    theirs, scaler = torch.optim.SGD(plain.parameters(), lr=0.5), torch.amp.GradScaler("cpu")
    for step in range(4):
        scaler.scale(model(IDS)).backward()
        if step == 1:  # an overflow in one row of one table, met by one rank
            (
                inner.a(torch.tensor([8])).sum() * (float("inf") if rank == size - 1 else 0)
            ).backward()
        else:
            plain(IDS).backward()
            theirs.step()
            theirs.zero_grad()
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        reference.assert_same_state(sw.full_state_dict(model), plain.state_dict())
    return scaler.get_scale()


@pytest.mark.parametrize("sharding", KINDS)
@pytest.mark.parametrize("size", [1, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all(pool, size, sharding):
    assert pool.run(size, loss_scaling, sharding) == [2.0**15] * size
