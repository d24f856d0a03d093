"""All-to-all between the ranks of one Linux host, through shared memory instead of TCP.

Each pair of ranks shares an anonymous memory file and a Unix socket. Data goes through the file.
One byte on the socket says that it is there, and the socket's end says that the peer has died.
"""

import ctypes
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.cluster import shared_memory_slot_bytes

_AWAKE_SECONDS = 0.02

Span = tuple[int, int]  # an address, and a number of bytes


class _Peer:
    """Turns alternate between two slots each way. A slot is reused two turns later, by when the
    peer's signal for the turn between has shown that it has read it."""

    def __init__(self, rank: int, link: socket.socket, file: int, size: int, side: int) -> None:
        self.rank, self.link, self.turn = rank, link, 0
        slots = torch.frombuffer(mmap.mmap(file, 4 * size), dtype=torch.uint8).view(2, 2, size)
        os.close(file)
        self._signals = select.poll()
        self._signals.register(link, select.POLLIN)
        self._slots, self.inbox = slots, slots[1 - side].unbind()
        self._outbox = [slot.data_ptr() for slot in slots[side]]

    def write(self, address: int, size: int, at: int = 0) -> None:
        ctypes.memmove(self._outbox[self.turn % 2] + at, address, size)

    def signal(self) -> None:
        try:
            self.link.send(b".", socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise self._gone() from None

    def collect(self) -> Tensor:
        """The slot that the peer has filled, which is ours until the next `signal`."""
        # A core that has gone to sleep is slow to wake, so short waits are spent awake.
        awake_until = time.perf_counter() + _AWAKE_SECONDS
        while not self._signals.poll(0) and time.perf_counter() < awake_until:
            os.sched_yield()
        try:
            if not self.link.recv(1):
                raise self._gone()
        except ConnectionError:
            raise self._gone() from None
        except TimeoutError:
            raise ShardwrightError(
                f"rank {self.rank} has stalled: no answer in {self.link.gettimeout():g} seconds "
                "(the process group's timeout, which is cluster.timeout_seconds in the trainer)"
            ) from None
        self.turn += 1
        return self.inbox[(self.turn - 1) % 2]

    def _gone(self) -> ShardwrightError:
        return ShardwrightError(f"rank {self.rank} has exited while the others still need it")


class SharedMemoryTransport:
    def __init__(self, rank: int, peers: list[_Peer]) -> None:
        self._rank, self._peers = rank, peers
        self._slot = peers[0].inbox[0].numel()
        self._unfinished: Iterator[None] = iter(())
        self._views: dict[object, Tensor] = {}

    def start(self, outgoing: Sequence[Span], incoming: Sequence[Span], *alive: object) -> None:
        """Begin to send `outgoing[r]` to rank r and to fill `incoming[r]` from it.

        Spans, since a tensor's view costs more than copying a small message. They lie in `alive`.
        """
        self.finish()
        self._unfinished = self._turns(outgoing, incoming, alive)
        next(self._unfinished)
        # A later turn needs both ranks, and one of them may go on to wait in another collective.
        if any(max(outgoing[p.rank][1], incoming[p.rank][1]) > self._slot for p in self._peers):
            self.finish()

    def finish(self) -> None:
        for _ in self._unfinished:
            pass

    def _turns(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], alive: object
    ) -> Iterator[None]:
        peers, start = self._peers, 0
        while peers:
            for peer in peers:
                peer.write(*self._part(outgoing[peer.rank], start))
                peer.signal()
            if not start and incoming[self._rank] != outgoing[self._rank]:
                ctypes.memmove(incoming[self._rank][0], *outgoing[self._rank])
            yield
            for peer in peers:
                address, size = self._part(incoming[peer.rank], start)
                ctypes.memmove(address, peer.collect().data_ptr(), size)
            start += self._slot
            peers = [p for p in peers if max(outgoing[p.rank][1], incoming[p.rank][1]) > start]

    def _part(self, span: Span, start: int) -> Span:
        return span[0] + start, max(0, min(self._slot, span[1] - start))

    def average_pair_(self, tensors: Sequence[Tensor]) -> None:
        """Of two ranks, in place. That takes one copy, and no flat buffer on either side."""
        self.finish()
        (peer,) = self._peers
        for parts in self._slotfuls(tensors):
            for at, part in parts:
                peer.write(part.data_ptr(), part.nbytes, at)
            peer.signal()
            slot = peer.collect()
            for at, part in parts:
                if (key := (peer.turn % 2, at, part.shape, part.dtype)) not in self._views:
                    self._views[key] = slot[at : at + part.nbytes].view(part.dtype).view(part.shape)
                # In the same order on both, so that they round alike.
                first, second = (part, self._views[key])[:: -1 if self._rank else 1]
                torch.lerp(first, second, 0.5, out=part)

    def _slotfuls(self, tensors: Sequence[Tensor]) -> Iterator[list[tuple[int, Tensor]]]:
        """The contiguous tensors, cut where need be, each with its place in a slot."""
        parts: list[tuple[int, Tensor]] = []
        at = 0
        for tensor in tensors:
            large = tensor.nbytes > self._slot
            for part in tensor.view(-1).split(self._slot // tensor.itemsize) if large else [tensor]:
                if at + part.nbytes > self._slot:
                    yield parts
                    parts, at = [], 0
                parts.append((at, part))
                at += -(-part.nbytes // 64) * 64
        yield parts


def spans(address: int, sizes: Sequence[int], itemsize: int) -> list[Span]:
    """Of consecutive parts, of `sizes` values each."""
    starts = accumulate(sizes, initial=0)
    return [(address + itemsize * at, itemsize * n) for at, n in zip(starts, sizes, strict=False)]


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. One of a single value may have any stride."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    assert tensor.is_contiguous()
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def connect(
    rank: int, size: int, timeout: float, gather: Callable[[Any], list[Any]]
) -> SharedMemoryTransport | None:
    """Mailboxes between all ranks, or None on all if two cannot connect. Collective."""
    slot = shared_memory_slot_bytes(size)
    if not all(
        gather(hasattr(os, "memfd_create") and os.environ.get("SHARDWRIGHT_SHARED_MEMORY") != "0")
    ):
        return None
    peers = []
    with socket.socket(socket.AF_UNIX) as listener:
        address = f"\0shardwright-{secrets.token_hex(16)}"  # abstract: no file, and this host only
        listener.bind(address)
        listener.listen(size)
        listener.settimeout(timeout)
        addresses = gather(address)
        try:
            for other in range(rank):
                link = socket.socket(socket.AF_UNIX)
                link.connect(addresses[other])
                file = os.memfd_create("shardwright")
                os.ftruncate(file, 4 * slot)
                socket.send_fds(link, [struct.pack("i", rank)], [file])
                peers.append(_Peer(other, link, file, slot, side=0))
        except OSError:
            link.close()
        if not all(gather(len(peers) == rank)):
            for peer in peers:
                peer.link.close()
            return None
        while len(peers) < size - 1:
            link, _ = listener.accept()
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] != os.geteuid():
                link.close()
                continue
            hello, (file,), _, _ = socket.recv_fds(link, 4, 1)
            peers.append(_Peer(struct.unpack("i", hello)[0], link, file, slot, side=1))
    for peer in peers:
        peer.link.settimeout(timeout)
    return SharedMemoryTransport(rank, peers)
