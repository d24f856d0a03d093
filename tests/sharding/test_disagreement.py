"""Ranks that are in different calls get an error that names them, and never each other's bytes."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.errors import CommunicationError
from shardwright.sharding.api import shard as shard_module
from shardwright.sharding.comm.communicator import Communicator
from tests.support.marks import slow
from tests.support.reference import assert_same_state

IDS = torch.arange(8).view(8, 1)
BATCH = sw.JaggedBatch(["t"], torch.arange(8), torch.ones(8, dtype=torch.int64))
TRANSPORTS = {"shared memory": {}, "gloo": {"shared_memory": False}, "both": {"ranks_per_host": 2}}


def build(rule="sgd", sharding="row_wise", **options):
    torch.manual_seed(0)
    modules = {name: nn.EmbeddingBag(8, 4, mode="sum") for name in "ab"}
    modules |= {name: sw.EmbeddingBagCollection([sw.TableConfig("t", 8, 4)]) for name in "cd"}
    model = nn.ModuleDict(modules)
    return sw.shard(model, optimizer=sw.TableOptimizer(rule, lr=1), sharding=sharding, **options)


def other_output(model, odd, folder):
    outputs = model["a"](IDS), model["b"](IDS)
    outputs[odd].sum().backward()


def one_more_output(model, odd, folder):
    outputs = model["a"](IDS), model["b"](IDS)
    sum(outputs[: 1 + odd]).sum().backward()


def other_collection(model, odd, folder):
    outputs = model["c"](BATCH), model["d"](BATCH)
    outputs[odd].sum().backward()


def other_call_of_one_module(model, odd, folder):
    outputs = model["c"](BATCH), model["c"](BATCH)
    outputs[odd].sum().backward()


def skipped_backward(model, odd, folder):
    loss = model["c"](BATCH).sum()
    if odd:
        model["c"](BATCH)
    else:
        loss.backward()


def lone_save(model, odd, folder):
    if odd:
        sw.save_checkpoint(folder / "saved", {"model": model})
    else:
        model["a"](IDS)


def lone_gather(model, odd, folder):
    if odd:
        sw.full_state_dict(model)
    else:
        model["a"](IDS)


def lone_prefetch(model, odd, folder):
    if odd:
        model["c"].prefetch(BATCH)
    else:
        model["c"](BATCH)


def lone_product(model, odd, folder):
    if odd:
        F.linear(torch.ones(2, 4), model["a"].weight)
    else:
        model["a"](IDS)


def namesake_of_another_model(model, odd, folder):
    (model, build())[odd]["a"](IDS)


# Each mistake is made by the last rank, and comes with what the error must say.
MISTAKES = {
    other_output: "backward pass of 'a' on rank 0, 1; the backward pass of 'b' on rank 2",
    one_more_output: "backward pass of 'a' on rank 0, 1; the backward pass of 'a', 'b' on rank 2",
    other_collection: "backward pass of 'c' on rank 0, 1; the backward pass of 'd' on rank 2",
    other_call_of_one_module: r"'c' \(of call \d+, .* on rank 0, 1; .*'c' \(of call .* on rank 2",
    skipped_backward: "backward pass of 'c' on rank 0, 1; the lookup of 'c' on rank 2",
    lone_save: r"lookup of 'a' on rank 0, 1; save_checkpoint\(\) on rank 2",
    lone_gather: "lookup of 'a' on rank 0, 1; gathering table 'a' on rank 2",
    lone_prefetch: "lookup of 'c' on rank 0, 1; the prefetch of 'c' on rank 2",
    lone_product: "lookup of 'a' on rank 0, 1; F.linear with table 'a' on rank 2",
    namesake_of_another_model: r"lookup of 'a' \(sharded at .* on rank 0, 1; .* on rank 2",
}


def make_mistakes(rank, size, folder):
    model = build()
    optimizer = sw.get_fused_optimizers(model)
    before = sw.full_state_dict(model)
    for mistake, message in MISTAKES.items():
        with pytest.raises(sw.ShardwrightError, match=f"same order.*{message}"):
            mistake(model, rank == size - 1, folder)
        optimizer.step()
        assert_same_state(sw.full_state_dict(model), before, atol=0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_rank_gets_an_error_that_names_both_calls(pool, transport, tmp_path):
    pool.run(3, make_mistakes, tmp_path, **TRANSPORTS[transport])


def differ_in_state(rank, size):
    model = sw.EmbeddingBagCollection([sw.TableConfig(name, 8, 4) for name in "tu"])
    sw.shard(model, optimizer=sw.TableOptimizer("sgd", lr=1), sharding="row_wise")
    model.bag("u").weight.requires_grad_(rank == 0)
    ids = torch.arange(2)
    with pytest.raises(sw.ShardwrightError, match="for the learning tables"):
        model(sw.JaggedBatch(["t", "u"], ids, torch.ones_like(ids))).sum().backward()

    with pytest.raises(sw.ShardwrightError, match="takes vectors of 4 values"):
        F.linear(torch.ones(2, 4 + rank), model.bag("t").weight)

    with pytest.raises(sw.ShardwrightError, match="exchange_dtype on rank 1 differs"):
        build(exchange_dtype=torch.bfloat16 if rank else None)

    with pytest.raises(sw.ShardwrightError, match="disagree on the sizes"):
        Communicator(torch.device("cpu")).all_to_all(torch.ones(4), [2, 2], [2, 2 + (rank == 0)])


def test_ranks_that_freeze_other_tables_or_post_other_sizes_are_told(pool):
    pool.run(2, differ_in_state)


def lamb_after_a_write_by_some(rank, size, writers):
    """Setting weights makes LAMB measure them again, which takes a collective."""
    model = build("lamb")
    optimizer = sw.get_fused_optimizers(model)
    for _ in range(2):
        model["a"](IDS).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank in writers:
            model["a"].weight.table.assign(0, torch.full((1, 4), 50.0))  # rank 0 holds this row
    return sw.full_state_dict(model)


def test_no_rank_chooses_lambs_collectives_alone(pool):
    alone, together = (pool.run(2, lamb_after_a_write_by_some, w)[1] for w in ([0], [0, 1]))
    assert_same_state(alone, together, atol=0)


def plan_by_first_rank(rank, size):
    with mock.patch.object(shard_module, "make_plan", wraps=shard_module.make_plan) as planner:
        build(sharding="auto")
    refusal = sw.ShardwrightError("it does not fit")
    with (
        mock.patch.object(shard_module, "make_plan", side_effect=refusal),
        pytest.raises(sw.ShardwrightError, match="does not fit"),
    ):
        build(sharding="auto")
    return planner.call_count


def test_rank_0_alone_makes_the_plan(pool):
    assert pool.run(3, plan_by_first_rank) == [1, 0, 0]


def go_on_after_a_time_out(rank, size):
    model = build(process_group=dist.new_group(timeout=timedelta(seconds=4)))
    loss = model["c"](BATCH).sum()
    if rank == 0:
        with pytest.raises(CommunicationError, match=r"has stalled.*backward pass of 'c'") as error:
            loss.backward()
        assert not isinstance(error.value, sw.ShardwrightError)
        for call in (lambda: model["c"](BATCH), lambda: sw.full_state_dict(model)):
            with pytest.raises(CommunicationError, match=r"cannot go on.*backward pass of 'c'"):
                call()
    dist.barrier()  # stands for a collective of DistributedDataParallel


@pytest.mark.parametrize("shared_memory", [True, slow(False)])
def test_a_time_out_names_the_call_and_ends_the_group(pool, shared_memory):
    pool.run(2, go_on_after_a_time_out, shared_memory=shared_memory)


def outlive_the_default_group(rank, size, folder):
    model = build()
    before = sw.full_state_dict(model)
    dist.barrier()
    dist.destroy_process_group()
    with pytest.raises(CommunicationError, match="has been destroyed"):
        sw.save_checkpoint(folder / "saved", {"model": model})
    dist.init_process_group("gloo", f"file://{folder}/again", rank=rank, world_size=size)
    sw.save_checkpoint(folder / "saved", {"model": model})
    loaded = build(sharding="table_wise")
    sw.load_checkpoint(folder / "saved", {"model": loaded})
    for restored in (model, loaded):
        assert_same_state(sw.full_state_dict(restored), before, atol=0)


def test_a_model_goes_on_when_the_default_group_is_made_anew(pool, tmp_path):
    pool.run(2, outlive_the_default_group, tmp_path)
