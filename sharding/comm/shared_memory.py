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

_SPIN_SECONDS = 0.02
_SLOTS_PER_PAIR = 4  # two each way
_ALIGNMENT = 64  # in bytes, of tensors that share a slot

Span = tuple[int, int]  # an address, and a number of bytes


class _Peer:
    """The connection to one other rank. A turn is `write`, `signal`, then `collect`.

    Turns alternate between two slots each way. A slot is reused two turns later, by when the
    peer's signal for the turn between has shown that it has read it.
    """

    def __init__(
        self, rank: int, link: socket.socket, file: int, slot_bytes: int, side: int
    ) -> None:
        self.rank = rank
        self.link = link
        self.turn = 0
        pages = mmap.mmap(file, _SLOTS_PER_PAIR * slot_bytes)
        # [the side that writes, the parity of the turn, bytes]
        self._slots = torch.frombuffer(pages, dtype=torch.uint8).view(2, 2, slot_bytes)
        os.close(file)
        self._signals = select.poll()
        self._signals.register(link, select.POLLIN)
        self.inbox = self._slots[1 - side].unbind()
        self._outbox = [slot.data_ptr() for slot in self._slots[side]]

    def write(self, address: int, size: int, offset: int = 0) -> None:
        ctypes.memmove(self._outbox[self.turn % 2] + offset, address, size)

    def signal(self) -> None:
        try:
            self.link.send(b".", socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise self._exited_error() from None

    def collect(self) -> Tensor:
        """The slot that the peer has filled, which is ours until the next `signal`."""
        # A core that has gone to sleep is slow to wake, so short waits are spent awake.
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while not self._signals.poll(0) and time.perf_counter() < spin_until:
            os.sched_yield()
        try:
            if not self.link.recv(1):
                raise self._exited_error()
        except ConnectionError:
            raise self._exited_error() from None
        except TimeoutError:
            raise ShardwrightError(
                f"rank {self.rank} has stalled: no answer in {self.link.gettimeout():g} seconds "
                "(the process group's timeout, which is cluster.timeout_seconds in the trainer)"
            ) from None
        self.turn += 1
        return self.inbox[(self.turn - 1) % 2]

    def _exited_error(self) -> ShardwrightError:
        return ShardwrightError(f"rank {self.rank} has exited while the others still need it")


class SharedMemoryTransport:
    """This rank's connections to all others. One exchange at most is under way at a time.

    `start` finishes the one before, and sends the first slot's worth. `finish` does what is left.
    """

    def __init__(self, rank: int, peers: list[_Peer]) -> None:
        self._rank = rank
        self._peers = peers
        self._slot_bytes = peers[0].inbox[0].numel()
        self._unfinished: Iterator[None] = iter(())
        self._views: dict[object, Tensor] = {}

    def start(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], *keep_alive: object
    ) -> None:
        """Begin to send `outgoing[r]` to rank r and to fill `incoming[r]` from it.

        It takes spans, since a tensor's view costs more than copying a small message. `keep_alive`
        are the objects whose memory the spans point into.
        """
        self.finish()
        self._unfinished = self._turns(outgoing, incoming, keep_alive)
        next(self._unfinished)
        # A later turn needs both ranks, and one of them may go on to wait in another collective.
        if any(
            max(outgoing[p.rank][1], incoming[p.rank][1]) > self._slot_bytes for p in self._peers
        ):
            self.finish()

    def finish(self) -> None:
        for _ in self._unfinished:
            pass

    def _turns(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], keep_alive: object
    ) -> Iterator[None]:
        """Exchange one slot's worth with each peer in a turn, and pause before receiving it."""
        peers = self._peers
        moved = 0  # bytes of each span
        while peers:
            for peer in peers:
                address, size = self._span_of_turn(outgoing[peer.rank], moved)
                peer.write(address, size)
                peer.signal()
            if moved == 0 and incoming[self._rank] != outgoing[self._rank]:
                source, size = outgoing[self._rank]
                destination, _ = incoming[self._rank]
                ctypes.memmove(destination, source, size)
            yield
            for peer in peers:
                address, size = self._span_of_turn(incoming[peer.rank], moved)
                ctypes.memmove(address, peer.collect().data_ptr(), size)
            moved += self._slot_bytes
            peers = [p for p in peers if max(outgoing[p.rank][1], incoming[p.rank][1]) > moved]

    def _span_of_turn(self, span: Span, moved: int) -> Span:
        """What fits a slot of `span`, after its first `moved` bytes."""
        address, size = span
        return address + moved, max(0, min(self._slot_bytes, size - moved))

    def average_pair_(self, tensors: Sequence[Tensor]) -> None:
        """Average over two ranks, in place, with one copy and no flat buffer on either side."""
        self.finish()
        (peer,) = self._peers
        for chunks in self._pack_into_slots(tensors):
            for offset, chunk in chunks:
                peer.write(chunk.data_ptr(), chunk.nbytes, offset)
            peer.signal()
            slot = peer.collect()
            for offset, chunk in chunks:
                key = (peer.turn % 2, offset, chunk.shape, chunk.dtype)
                if key not in self._views:
                    raw = slot[offset : offset + chunk.nbytes]
                    self._views[key] = raw.view(chunk.dtype).view(chunk.shape)
                # Rank 0's values come first on both ranks, so that they round alike.
                if self._rank == 0:
                    torch.lerp(chunk, self._views[key], 0.5, out=chunk)
                else:
                    torch.lerp(self._views[key], chunk, 0.5, out=chunk)

    def _pack_into_slots(self, tensors: Sequence[Tensor]) -> Iterator[list[tuple[int, Tensor]]]:
        """Yield a slot's worth of (byte offset, contiguous tensor), cutting large tensors."""
        chunks: list[tuple[int, Tensor]] = []
        offset = 0
        for tensor in tensors:
            splits: Sequence[Tensor] = [tensor]
            if tensor.nbytes > self._slot_bytes:
                splits = tensor.view(-1).split(self._slot_bytes // tensor.itemsize)
            for chunk in splits:
                if offset + chunk.nbytes > self._slot_bytes:
                    yield chunks
                    chunks = []
                    offset = 0
                chunks.append((offset, chunk))
                offset += (chunk.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        yield chunks


def spans(address: int, sizes: Sequence[int], itemsize: int) -> list[Span]:
    """The spans of consecutive chunks from `address` on, of `sizes` values each."""
    starts = accumulate(sizes, initial=0)
    return [
        (address + itemsize * offset, itemsize * n)
        for offset, n in zip(starts, sizes, strict=False)
    ]


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. One of a single value may have any stride."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    assert tensor.is_contiguous()
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def connect(
    rank: int, size: int, timeout: float, gather: Callable[[Any], list[Any]]
) -> SharedMemoryTransport | None:
    """A transport between all ranks, or None on all if two cannot connect. Collective."""
    slot_bytes = shared_memory_slot_bytes(size)
    enabled = hasattr(os, "memfd_create") and os.environ.get("SHARDWRIGHT_SHARED_MEMORY") != "0"
    if not all(gather(enabled)):
        return None
    peers = []
    with socket.socket(socket.AF_UNIX) as listener:
        address = f"\0shardwright-{secrets.token_hex(16)}"  # abstract: no file, and this host only
        listener.bind(address)
        listener.listen(size)
        listener.settimeout(timeout)
        addresses = gather(address)
        try:
            for other in range(rank):  # connect to lower ranks here, and accept higher ones below
                link = socket.socket(socket.AF_UNIX)
                link.connect(addresses[other])
                file = os.memfd_create("shardwright")
                os.ftruncate(file, _SLOTS_PER_PAIR * slot_bytes)
                socket.send_fds(link, [struct.pack("i", rank)], [file])
                peers.append(_Peer(other, link, file, slot_bytes, side=0))
        except OSError:
            link.close()
        if not all(gather(len(peers) == rank)):
            for peer in peers:
                peer.link.close()
            return None
        while len(peers) < size - 1:
            link, _ = listener.accept()
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, peer_uid, _ = struct.unpack("iII", credentials)
            if peer_uid != os.geteuid():
                link.close()
                continue
            hello, (file,), _, _ = socket.recv_fds(link, 4, 1)
            (peer_rank,) = struct.unpack("i", hello)
            peers.append(_Peer(peer_rank, link, file, slot_bytes, side=1))
    for peer in peers:
        peer.link.settimeout(timeout)
    return SharedMemoryTransport(rank, peers)
