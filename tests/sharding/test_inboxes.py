"""Messages that are written straight into their receivers' memory."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardwright.errors import CommunicationError
from shardwright.sharding.comm import inboxes
from shardwright.sharding.comm.communicator import Communicator

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def resident_bytes(boxes):
    return 512 * os.fstat(boxes.file.descriptor).st_blocks


def test_a_block_is_offered_again_only_once_every_view_has_gone():
    boxes = inboxes.Inboxes()
    first, offset = boxes.take(5000)
    view = first.fill_(7)[10:20]
    del first
    second, other_offset = boxes.take(5000)
    second.fill_(0)
    assert other_offset != offset and view.tolist() == [7] * 10
    del view
    assert boxes.take(4500)[1] == offset


def test_sizes_that_vary_take_bounded_memory():
    boxes = inboxes.Inboxes()
    for size in np.random.default_rng(0).integers(2**15, 2**17, 500):
        boxes.take(int(size))[0].fill_(1)
    assert 0 < resident_bytes(boxes) <= 2 * 4 * 2**17


def test_a_block_that_lies_idle_gives_its_pages_back():
    boxes = inboxes.Inboxes()
    boxes.take(2**22)[0].fill_(1)
    assert resident_bytes(boxes) >= 2**24
    for _ in range(inboxes._IDLE_MESSAGES + 1):
        boxes.take(10)[0].fill_(1)
    assert resident_bytes(boxes) < 2**23


def write_in_place(rank, size):
    """Messages grow, so that files are mapped anew, and some are kept while later ones pass."""
    comm = Communicator(torch.device("cpu"))

    def message(source, target, number):
        length = [0, 3, 1000 * 3**number][(source + 2 * target + number) % 3]
        return torch.arange(length) % 1000 + float(100 * source + 10 * target + number)

    kept = []
    for number in range(7):
        outgoing = [message(rank, other, number) for other in range(size)]
        expected = [message(other, rank, number) for other in range(size)]
        awaitable = comm.write_announced(
            lambda outbox, outgoing=outgoing: outbox.put(torch.cat(outgoing)),
            [*map(len, outgoing)],
            [*map(len, expected)],
        )
        if number % 3:  # the others are dropped unread
            kept.append((awaitable, torch.cat(expected)))
    return [torch.equal(awaitable.wait(), expected) for awaitable, expected in kept]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_write_into_each_others_memory(pool, size):
    assert pool.run(size, write_in_place) == [[True] * 4] * size


def interrupted_write(rank, size):
    comm = Communicator(torch.device("cpu"), dist.new_group())

    def write(outbox):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        comm.write_announced(write, [1, 1], [1, 1])
    with pytest.raises(CommunicationError, match="cannot go on"):
        comm.agree("the next call")


def test_no_call_follows_a_write_that_was_interrupted(pool):
    pool.run(2, interrupted_write)
