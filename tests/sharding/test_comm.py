"""Collectives, through shared memory and through gloo."""

import pytest
import torch

from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.sharding.comm.communicator import Ranks


def communicate(rank, size):
    ranks = Ranks(torch.device("cpu"))

    def message(source, target):  # none, a few values, or several mailboxes' worth
        return torch.arange([0, 5, 400_000][(2 * source + target) % 3]) * (source + 1) + target

    outgoing = [message(rank, other) for other in range(size)]
    expected = [message(other, rank) for other in range(size)]
    arrival = ranks.start_exchange(
        torch.cat(outgoing), [*map(len, outgoing)], [*map(len, expected)]
    )
    for length in (1, 3, 1_000_003):  # these overtake the exchange
        total = ranks.sum_(torch.arange(length) * (rank + 1))
        assert torch.equal(total, torch.arange(length) * (size * (size + 1) // 2))
    assert torch.equal(arrival.wait(), torch.cat(expected))
    if size == 2 and ranks.mailboxes:
        shapes = [(3,), (700, 1000), (1,), (200_000,), (100_000,)]
        draws = [[torch.rand(s, generator=torch.manual_seed(r)) for s in shapes] for r in range(2)]
        means = [(a + b) / 2 for a, b in zip(*draws, strict=True)]
        ranks.mailboxes.average_with_the_other(draws[rank])
        torch.testing.assert_close(draws[rank], means, atol=1e-7, rtol=0)
        assert torch.equal(*ranks.gather(draws[rank][1]))
    assert ranks.gather_json("x" * rank) == ["x" * other for other in range(size)]
    return ranks.mailboxes is not None


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_collectives(pool, size, shared_memory):
    assert pool.run(size, communicate, shared_memory=shared_memory) == [shared_memory] * size


def send_one_way_then_meet(rank, size):
    """As a rank without a shard does in backward, before DDP's all-reduce."""
    sizes = [600_000, 0], [0, 0]
    send, receive = ([0, 0], [0, 600_000]) if rank == 0 else sizes
    arrival = Ranks(torch.device("cpu")).start_exchange(torch.ones(sum(send)), send, receive)
    if rank == 1:
        arrival.wait()
    torch.distributed.barrier()
    return arrival.wait().sum().item()


def test_a_long_message_does_not_wait_for_its_receiver_to_ask(pool):
    assert pool.run(2, send_one_way_then_meet) == [600_000, 0]


def fail_on_last_rank(rank, size):
    with pytest.raises(ShardwrightError) as caught, Ranks(torch.device("cpu")).failing_together():
        if rank == size - 1:
            raise DamagedCheckpointError("cut short")
    return type(caught.value), str(caught.value)


def test_an_error_keeps_its_type_on_other_ranks(pool):
    assert pool.run(2, fail_on_last_rank) == [(DamagedCheckpointError, "cut short")] * 2
