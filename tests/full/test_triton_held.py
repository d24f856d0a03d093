"""Gradients that the Triton kernel holds until the step act as those of plain PyTorch."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.sharding.tables import gradient
from tests.support.reference import assert_same_state

IDS = torch.tensor([[1, 4, 1], [0, 4, 2]])


def shared_table():
    """Two modules read one table."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"words": nn.Embedding(6, 5), "bags": nn.EmbeddingBag(6, 5, mode="sum")})
    model.bags.weight = model.words.weight
    return model


def both(dense_rows=0):
    """The model in Triton and in plain PyTorch, each with its optimizer."""
    plain = shared_table()
    rule = sw.TableOptimizer("adagrad", lr=0.1, eps=1e-3, dense_rows=dense_rows)
    model = sw.shard(copy.deepcopy(plain), optimizer=rule, kernel="triton")
    plain_optimizer = torch.optim.Adagrad(plain.parameters(), lr=0.1, eps=1e-3)
    return (model, sw.get_fused_optimizers(model)), (plain, plain_optimizer)


def assert_same_step(accumulate, dense_rows=0):
    pairs = both(dense_rows)
    for model, optimizer in pairs:
        accumulate(model)
        optimizer.step()
    (model, optimizer), (plain, plain_optimizer) = pairs
    assert_same_state(sw.full_state_dict(model), plain.state_dict())
    squares = optimizer.state[model.words.weight]["sum"].whole()
    torch.testing.assert_close(squares, plain_optimizer.state[plain.words.weight]["sum"])
    assert squares.any()


def test_two_modules_that_share_a_table():
    def accumulate(model):
        weights = torch.linspace(-1, 1, 6).view(2, 3)
        (model.words(IDS).sin().sum() + model.bags(IDS, None, weights).sin().sum()).backward()

    assert_same_step(accumulate)


@pytest.mark.parametrize("dense_rows", [0, 99])
def test_more_passes_than_are_held(dense_rows):
    def accumulate(model):
        for shift in range(3):
            model.words(IDS[0] + shift % 2).sin().sum().backward()

    with mock.patch.object(gradient, "MOST_HELD_PASSES", 2):
        assert_same_step(accumulate, dense_rows)


@pytest.mark.parametrize("dense_rows", [0, 99])
def test_a_factor_applies_to_what_came_before_it_and_is_read_at_once(dense_rows):
    def accumulate(model):
        factor = torch.tensor(0.5)
        for ids in IDS:
            model.words(ids).sin().sum().backward()
            model.words.weight.grad.mul_(factor).div_(3)
            factor.add_(1)

    assert_same_step(accumulate, dense_rows)


def test_a_tied_output_layer():
    def accumulate(model):
        for ids in IDS:
            F.linear(model.words(ids), model.words.weight).sin().sum().backward()
        model.words.weight.grad.mul_(0.5)

    assert_same_step(accumulate)


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_norms_of_any_order(order):
    norms = []
    for model, _ in both():
        model.bags(IDS).sin().sum().backward()
        model.words.weight.grad.mul_(-2)
        norms.append(torch.linalg.vector_norm(model.words.weight.grad, order))
    torch.testing.assert_close(*norms)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_loss_scaling_skips_a_step_that_overflows(bad):
    (model, optimizer), _ = both()
    before = sw.full_state_dict(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale((model.bags(IDS) * torch.tensor([1, 1, bad, 1, 1])).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same_state(sw.full_state_dict(model), before, atol=0)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 7], [0, 2**63 - 1, -(2**63) + 9, 1]])
@pytest.mark.parametrize("padding", [None, 1])
def test_bad_offsets_are_named(offsets, padding):
    bags = nn.EmbeddingBag(6, 2, padding_idx=padding, include_last_offset=True)
    sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1), kernel="triton")
    with pytest.raises(sw.ShardwrightError, match="offsets must start at 0"):
        bags(IDS.view(-1), torch.tensor(offsets))
