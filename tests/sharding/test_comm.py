"""Collectives, through shared memory and through gloo."""

import pytest
import torch

from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.sharding.comm.communicator import Communicator


def communicate(rank, size):
    comm = Communicator(torch.device("cpu"))

    def message(source, target):  # none, a few values, or several mailboxes' worth
        return torch.arange([0, 5, 400_000][(2 * source + target) % 3]) * (source + 1) + target

    outgoing = [message(rank, other) for other in range(size)]
    expected = [message(other, rank) for other in range(size)]
    awaitable = comm.all_to_all_async(
        torch.cat(outgoing), [*map(len, outgoing)], [*map(len, expected)]
    )
    for length in (1, 3, 1_000_003):  # these overtake the exchange
        total = comm.all_reduce_(torch.arange(length) * (rank + 1))
        assert torch.equal(total, torch.arange(length) * (size * (size + 1) // 2))
    assert torch.equal(awaitable.wait(), torch.cat(expected))
    if size == 2 and comm.shared_memory:
        shapes = [(3,), (700, 1000), (1,), (200_000,), (100_000,)]
        draws = [[torch.rand(s, generator=torch.manual_seed(r)) for s in shapes] for r in range(2)]
        means = [(a + b) / 2 for a, b in zip(*draws, strict=True)]
        comm.shared_memory.average_pair_(draws[rank])
        torch.testing.assert_close(draws[rank], means, atol=1e-7, rtol=0)
        assert torch.equal(*comm.all_gather(draws[rank][1]))
    assert comm.all_gather_json("x" * rank) == ["x" * other for other in range(size)]
    return comm.shared_memory is not None


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_collectives(pool, size, shared_memory):
    assert pool.run(size, communicate, shared_memory=shared_memory) == [shared_memory] * size


def send_one_way_then_meet(rank, size):
    """As a rank without a shard does in backward, before DDP's all-reduce."""
    sizes = [600_000, 0], [0, 0]
    send, receive = ([0, 0], [0, 600_000]) if rank == 0 else sizes
    awaitable = Communicator(torch.device("cpu")).all_to_all_async(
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
