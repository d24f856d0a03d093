"""`start` and `prefetch` change when messages travel, and no bit of the result."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.lookup.input_dist import InputDist
from tests.support.reference import assert_same_state

NAMES = ["user", "item", "tags"]
SAMPLES, PASSES, STEPS = 6, 2, 5


def build(size, dynamic=False, cached=False):
    torch.manual_seed(0)
    user = sw.TableConfig("user", 40, 4)
    if dynamic:
        user = sw.DynamicTableConfig("user", 400, 4, admit_after=2, eviction="lfu")
    bags = sw.EmbeddingBagCollection(
        [user, sw.TableConfig("item", 40, 4), sw.TableConfig("tags", 40, 3, pooling="mean")]
    )
    rule = sw.TableOptimizer("adagrad", lr=0.1)
    kinds = {"user": "row_wise", "item": "table_wise", "tags": "replicated"}
    on_disk = {"constraints": {"item": {"cache_rows": 38}}, "disk_per_rank": "1MiB"}
    plan = sw.plan(
        bags, optimizer=rule, world_size=size, sharding=kinds, **on_disk if cached else {}
    )
    return sw.shard(bags, optimizer=rule, plan=plan)


def batch_of(number, rank):
    generator = torch.Generator().manual_seed(100 * number + rank)
    lengths = torch.randint(3, (len(NAMES) * SAMPLES,), generator=generator)
    ids = (40 * torch.rand(int(lengths.sum()), generator=generator) ** 3).long()
    return sw.JaggedBatch(NAMES, ids, lengths)


@contextmanager
def counting_fresh_exchanges():
    """Yields a list with an entry for each exchange of ids that a lookup makes for itself."""
    fresh, original = [], InputDist._send

    def counting(self, comm, *arguments):
        if comm is self._comm:
            fresh.append(comm)
        return original(self, comm, *arguments)

    with mock.patch.object(InputDist, "_send", counting):
        yield fresh


def train(rank, size, overlap, options, folder):
    """With accumulation, an evaluation, a checkpoint, and a batch that is dropped."""
    bags = build(size, **options)
    optimizer = sw.get_fused_optimizers(bags)
    outputs = []
    with counting_fresh_exchanges() as fresh:
        for number in range(STEPS * PASSES):
            if number == 7:
                continue
            batch = batch_of(number, rank)
            if overlap:
                handle = bags.start(batch)
                bags.prefetch(batch_of(number + 1, rank))
            outputs.append(handle.wait() if overlap else bags(batch))
            outputs[-1].sin().sum().backward()
            if number % PASSES == PASSES - 1:
                optimizer.step()
                optimizer.zero_grad()
            if number == 1:
                with torch.inference_mode():
                    outputs.append(bags.eval()(batch_of(99, rank)))
                bags.train()
            if number == 3:
                state = {"model": bags, "optimizer": optimizer}
                sw.save_checkpoint(folder / str(overlap), state)
                sw.load_checkpoint(folder / str(overlap), state)
    return sw.full_state_dict(bags) | {"outputs": torch.cat(outputs).detach()}, len(fresh)


@pytest.mark.parametrize("options", [{}, {"dynamic": True, "cached": True}], ids=str)
@pytest.mark.parametrize(("size", "ranks_per_host"), [(1, 1), (2, 2), (3, 2)])
def test_overlap_changes_no_bit(pool, size, ranks_per_host, options, tmp_path):
    plain, overlapped = (
        pool.run(size, train, overlap, options, tmp_path, ranks_per_host=ranks_per_host)
        for overlap in (False, True)
    )
    for (expected, all_lookups), (found, not_prefetched) in zip(plain, overlapped, strict=True):
        assert_same_state(found, expected, atol=0)
        assert (all_lookups, not_prefetched) == (10, 3)  # the first, the evaluation, and number 8


def disagree_on_the_prefetch(rank, size):
    bags = build(size)
    expected = [bags(batch_of(number, rank)) for number in range(3)]

    bags.prefetch(batch_of(rank, rank))  # the right one on rank 0 alone
    assert torch.equal(bags(batch_of(0, rank)), expected[0])

    changed = batch_of(1, rank)
    bags.prefetch(changed)
    if rank == 1:
        changed.values().numpy()[:] = 39  # torch does not see this
    assert torch.equal(bags(changed), expected[1]) == (rank == 0)

    bad = batch_of(2, rank)
    bad.values()[0] = 40 * rank
    bags.prefetch(bad)
    assert torch.equal(bags(batch_of(2, rank)), expected[2])
    with pytest.raises(sw.ShardwrightError, match="id 40 is out of range"):
        bags(bad)

    with counting_fresh_exchanges() as fresh:  # the next may be sent before this one is looked up
        bags.prefetch(batch_of(0, rank))
        for number in range(2):
            bags.prefetch(batch_of(number + 1, rank))
            assert torch.equal(bags(batch_of(number, rank)), expected[number])
    assert not fresh


@pytest.mark.parametrize("shared_memory", [True, False])
def test_another_batch_or_a_changed_one_is_sent_afresh(pool, shared_memory):
    pool.run(2, disagree_on_the_prefetch, shared_memory=shared_memory)


def prefetch_weights_that_learn(rank, size):
    bags = sw.EmbeddingBagCollection([sw.TableConfig("t", 9, 3)])
    sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1), sharding="row_wise")
    rows = sw.full_state_dict(bags)["tables.t.weight"]
    ids, weights = torch.tensor([8, 1, 8]), torch.ones(3, requires_grad=rank == 0)
    batch = sw.JaggedBatch(["t"], ids, torch.tensor([2, 1]), weights if rank < 2 else None)
    for grad_mode in (torch.no_grad, torch.enable_grad):
        with grad_mode():
            bags.prefetch(batch)
        output = bags(batch)
        output.sum().backward()
        torch.testing.assert_close(output, torch.stack([rows[8] + rows[1], rows[8]]))
    if rank == 0:
        torch.testing.assert_close(weights.grad, 2 * rows[ids].sum(1))


def test_ranks_may_differ_in_whether_they_have_weights_and_whether_those_learn(pool):
    pool.run(3, prefetch_weights_that_learn)


def test_training_may_use_what_an_evaluation_has_prefetched(tmp_path):
    bags = sw.EmbeddingBagCollection([sw.DynamicTableConfig("t", 40, 2, admit_after=2)])
    rule = sw.TableOptimizer("sgd", lr=1)
    on_disk = {"constraints": {"t": {"cache_rows": 8}}, "disk_per_rank": "1MiB"}
    plan = sw.plan(bags, optimizer=rule, world_size=1, **on_disk)
    sw.shard(bags, optimizer=rule, plan=plan, disk_dir=tmp_path)
    batch = sw.JaggedBatch(["t"], torch.tensor([7]), torch.tensor([1]), torch.ones(1))
    with torch.inference_mode():
        bags.prefetch(batch)
    with counting_fresh_exchanges() as fresh:
        assert not bags(batch).any()  # the key is not admitted yet
    assert not fresh


def order_of_events(rank, size):
    bags, bottom, events = build(size), nn.Linear(2, 11), []
    bottom.weight.register_hook(lambda gradient: events.append("bottom's gradient"))
    original = Communicator.all_to_all_announced

    def recording(self, message, send, receive):
        awaitable = original(self, message, send, receive)
        if not message.is_floating_point():
            return awaitable
        events.append("sent")
        return mock.Mock(wait=lambda: (events.append("waited"), awaitable.wait())[1])

    with mock.patch.object(Communicator, "all_to_all_announced", recording):
        handle = bags.start(batch_of(0, rank))
        dense = bottom(torch.ones(SAMPLES, 2))
        events.append("bottom")
        assert handle.wait() is handle.wait()
        (dense * handle.wait()).sum().backward()
        sw.get_fused_optimizers(bags).step()
    return events


def test_vectors_and_gradients_travel_while_the_bottom_layers_run(pool):
    events = ["sent", "bottom", "waited", "sent", "bottom's gradient", "waited"]
    assert pool.run(2, order_of_events, shared_memory=False) == [events] * 2


def test_a_handle_gives_what_a_call_gives():
    plain = sw.EmbeddingBagCollection([sw.TableConfig(name, 40, 2) for name in NAMES])
    batch = batch_of(0, 0)
    for bags in (plain, build(1)):
        assert torch.equal(bags.start(batch).wait(), bags(batch))
        with torch.no_grad():
            handle = bags.start(batch)
        assert not handle.wait().requires_grad
        handle = bags.start(batch)
        with torch.inference_mode():
            assert handle.wait().requires_grad
        with mock.patch.object(bags, "forward", return_value=batch):
            assert bags.start(batch).wait() is batch
        bags.register_forward_hook(lambda module, inputs, output: output + 100)
        assert bags.start(batch).wait().min() > 99
