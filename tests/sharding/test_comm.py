"""Collectives, through shared memory, through gloo, and through both."""

from unittest import mock

import pytest
import torch

from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.process_group import GlooTransport


def communicate(rank, size):
    comm = Communicator(torch.device("cpu"))

    def message(source, target):  # none, a few values, or several slots' worth
        return torch.arange([0, 5, 400_000][(2 * source + target) % 3]) * (source + 1) + target

    outgoing = [message(rank, other) for other in range(size)]
    expected = [message(other, rank) for other in range(size)]
    arguments = torch.cat(outgoing), [*map(len, outgoing)], [*map(len, expected)]
    awaitables = [each.all_to_all_announced(*arguments) for each in (comm, comm.for_prefetch())]
    for length in (1, 3, 1_000_003):  # these overtake the exchanges
        total = comm.all_reduce_(torch.arange(length) * (rank + 1))
        assert torch.equal(total, torch.arange(length) * (size * (size + 1) // 2))
    for awaitable in awaitables:
        assert torch.equal(awaitable.wait(), torch.cat(expected))

    shapes = [(3,), (700, 1000), (1,), (200_000,), (100_000,)]
    draws = [[torch.rand(s, generator=torch.manual_seed(r)) for s in shapes] for r in range(size)]
    means = [sum(terms) / size for terms in zip(*draws, strict=True)]
    comm.average_(draws[rank])
    torch.testing.assert_close(draws[rank], means, atol=1e-7 * (size - 1), rtol=0)
    assert all(torch.equal(part, draws[rank][3]) for part in comm.all_gather(draws[rank][3]))

    assert comm.all_gather_json("x" * rank) == ["x" * other for other in range(size)]
    assert comm.all_gather_ints([rank] * 9).tolist() == [[other] * 9 for other in range(size)]
    assert comm.broadcast_text("é" * (3 + rank)) == "ééé"
    assert comm.all_reduce_floats([rank / 2] * 9) == [size * (size - 1) / 4] * 9
    return comm.asynchronous


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_collective_gives_the_right_values(pool, size, shared_memory):
    assert pool.run(size, communicate, shared_memory=shared_memory) == [not shared_memory] * size


@pytest.mark.parametrize(("size", "ranks_per_host"), [(4, 2), (3, 2), (4, 1)])
def test_collectives_on_several_hosts(pool, size, ranks_per_host):
    assert pool.run(size, communicate, ranks_per_host=ranks_per_host) == [True] * size


def values_over_the_network(rank, size):
    comm, sent = Communicator(torch.device("cpu")), torch.zeros(size, dtype=torch.int64)
    original = GlooTransport.all_to_all

    def counting(self, message, buffer, send, receive):
        sent.add_(torch.tensor(send))
        return original(self, message, buffer, send, receive)

    with mock.patch.object(GlooTransport, "all_to_all", counting):
        comm.all_to_all_announced(torch.ones(10 * size), [10] * size, [10] * size).wait()
    return sent.tolist()


def test_only_what_leaves_a_host_goes_over_the_network(pool):
    sent = pool.run(4, values_over_the_network, ranks_per_host=2)
    assert sent == [[0, 0, 10, 10]] * 2 + [[10, 10, 0, 0]] * 2


def send_one_way_then_meet(rank, size):
    """As a rank without a shard does in backward, before DDP's all-reduce."""
    sizes = [600_000, 0], [0, 0]
    send, receive = ([0, 0], [0, 600_000]) if rank == 0 else sizes
    awaitable = Communicator(torch.device("cpu")).all_to_all_announced(
        torch.ones(sum(send)), send, receive
    )
    if rank == 1:
        awaitable.wait()
    torch.distributed.barrier()
    return awaitable.wait().sum().item()


def test_a_long_message_does_not_wait_for_its_receiver_to_ask(pool):
    assert pool.run(2, send_one_way_then_meet) == [600_000, 0]


def fail_on_last_rank(rank, size):
    with (
        pytest.raises(ShardwrightError) as caught,
        Communicator(torch.device("cpu")).raising_on_all_ranks(),
    ):
        if rank == size - 1:
            raise DamagedCheckpointError("cut short")
    return type(caught.value), str(caught.value)


def test_an_error_keeps_its_type_on_other_ranks(pool):
    assert pool.run(2, fail_on_last_rank) == [(DamagedCheckpointError, "cut short")] * 2
