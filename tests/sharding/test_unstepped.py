"""Tables that get gradients but are never stepped give one warning, and no sound loop does."""

import gc
import sys
import warnings

import pytest
import torch
from torch import nn

import shardwright as sw

SGD = sw.TableOptimizer("sgd", lr=0.01)
IDS = torch.tensor([1, 2])


class Loop:
    def __init__(self, tables=2):
        embeddings = nn.ModuleList(nn.Embedding(4, 2) for _ in range(tables))
        model = nn.ModuleDict({"tables": embeddings, "head": nn.Linear(2, 1)})
        self.model = sw.shard(model, optimizer=SGD)
        self.dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)

    def tables(self):
        return sw.get_fused_optimizers(self.model)

    def loss(self, used=None):
        return self.model["head"](sum(table(IDS) for table in self.model["tables"][:used])).sum()

    def backward(self):
        self.loss().backward()


def warnings_of(step, loop, steps=40):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number in range(steps):
            step(loop, number)
    return [str(warning.message) for warning in caught]


def dense_alone(loop, number):
    loop.backward()
    loop.dense.step()
    loop.dense.zero_grad()


def tables_only_cleared(loop, number):
    loop.backward()
    loop.dense.step()
    loop.tables().zero_grad()


def nothing_stepped(loop, number):
    loop.backward()
    loop.model.zero_grad(set_to_none=number % 2)


@pytest.mark.parametrize("step", [dense_alone, tables_only_cleared, nothing_stepped])
def test_one_warning_names_the_tables_and_the_remedy(step):
    (message,) = warnings_of(step, Loop())
    assert "'tables.0', 'tables.1'" in message and "get_fused_optimizers(model)" in message


def warned_early(rank, size):
    return len(warnings_of(dense_alone, Loop(), steps=3))


def test_the_warning_comes_early_if_the_tables_have_no_optimizer(pool):
    assert pool.run(2, warned_early) == [1, 1]


def test_steps_from_a_checkpoint_do_not_count():
    earlier, loop = Loop(), Loop()
    earlier.backward()
    earlier.tables().step()
    loop.tables().load_state_dict(earlier.tables().state_dict())
    assert len(warnings_of(dense_alone, loop)) == 1


def test_the_warning_names_only_the_tables_that_are_left_out():
    def step(loop, number):
        loop.backward()
        sw.get_fused_optimizers(loop.model["tables"][0]).step()
        loop.model.zero_grad()

    (message,) = warnings_of(step, Loop())
    assert "'tables.1'" in message and "'tables.0'" not in message


def dense_first(loop, number):
    loop.backward()
    for _ in range(4):  # as several dense optimizers would
        loop.dense.step()
    loop.tables().step()
    loop.model.zero_grad()


def long_accumulation(loop, number):
    loop.backward()
    if number == 30:
        loop.dense.step()
        loop.tables().step()


def tables_at_every_eighth_step(loop, number):
    tables = loop.tables()
    dense_alone(loop, number)
    if number % 8 == 7:
        tables.step()
        tables.zero_grad()


def overflow_in_the_tables(loop, number):
    """The scaler skips their first 25 steps or so, and takes those of the dense optimizer."""
    vectors = loop.model["tables"][0](IDS).half()
    loop.scaler.scale(vectors.float().sum() + loop.model["head"].bias.sum() * 0).backward()
    loop.scaler.step(loop.dense)
    loop.scaler.step(loop.tables())
    loop.scaler.update()
    loop.model.zero_grad()
    assert number > 20 or loop.tables().state_dict()["state"]["tables.0.weight"]["step"] == 0


def dropped_batches(loop, number):
    loop.backward()
    if number > 4 and number % 3:
        loop.dense.step()
        loop.tables().step()
    loop.model.zero_grad()


def frozen_at_first(loop, number):
    loop.model["tables"].requires_grad_(number > 30)
    loop.backward()
    loop.dense.step()
    if number > 30:
        loop.tables().step()


def one_old_gradient(loop, number):
    if number == 0:
        loop.backward()
    loop.dense.step()


@pytest.mark.parametrize(
    "step",
    [
        dense_first,
        long_accumulation,
        tables_at_every_eighth_step,
        overflow_in_the_tables,
        dropped_batches,
        frozen_at_first,
        one_old_gradient,
    ],
)
def test_a_sound_loop_gets_no_warning(step):
    assert warnings_of(step, Loop()) == []


def calls_a_step(tables):
    """The Python calls that watching costs. One table is idle, so the watch never ends."""
    gc.collect()  # the watch of an earlier model would be counted too
    loop, calls = Loop(tables), []
    optimizer = loop.tables()
    for _ in range(3):
        calls.clear()
        loop.loss(used=-1).backward()
        sys.setprofile(lambda frame, event, _: calls.append((frame.f_code, event)))
        optimizer.step()
        optimizer.zero_grad()
        sys.setprofile(None)
    return [code for code, event in calls if event == "call" and "unstepped" in code.co_filename]


def test_watching_costs_no_call_for_each_table():
    few, many = (len(calls_a_step(tables)) for tables in (2, 30))
    assert 0 < many <= few
