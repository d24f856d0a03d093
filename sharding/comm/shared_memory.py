"""All-to-all between the ranks of one Linux host, through shared memory instead of TCP.

Each pair of ranks shares an anonymous memory file and a Unix socket. Data goes through the file.
One byte on the socket says that it is there, and the socket's end says that the peer has died.
A lookup's vectors skip that file: see inboxes.py.
A silent peer raises TimeoutError and a dead one ConnectionError, each with the peer's name.
"""

import contextlib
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

import numpy as np
import torch
from torch import Tensor

from shardwright.planner.specs.cluster import shared_memory_slot_bytes
from shardwright.sharding.comm.inboxes import Inboxes, MemoryFile
from shardwright.sharding.comm.outbox import SharedOutbox
from shardwright.sharding.comm.transport import Finish, Numbers, Transport

_SPIN_SECONDS = 0.02
_SLOTS_PER_PAIR = 4  # two each way
_ALIGNMENT = 64  # in bytes, of tensors that share a slot
_SMALL_VALUES = 2**12  # a sum of fewer is bound by latency, and takes one exchange instead of two

Span = tuple[int, int]  # an address, and a number of bytes


class _Peer:
    """The connection to one other rank. A turn is `write`, `signal`, then `collect`.

    Turns alternate between two slots each way. A slot is reused two turns later, by when the
    peer's signal for the turn between has shown that it has read it.
    """

    memory_file: MemoryFile  # that of the peer's `Inboxes`

    def __init__(self, rank: int, ranks: range, link: socket.socket, file: int, side: int) -> None:
        slot_bytes = shared_memory_slot_bytes(len(ranks))
        self.rank = rank
        self.index = ranks.index(rank)
        self.link = link
        self.turn = 0
        pages = mmap.mmap(file, _SLOTS_PER_PAIR * slot_bytes)
        # [the side that writes, the parity of the turn, bytes]
        self._slots = torch.frombuffer(pages, dtype=torch.uint8).view(2, 2, slot_bytes)
        self._signals = select.poll()
        self._signals.register(link, select.POLLIN)
        self.inbox = self._slots[1 - side].unbind()
        self._inbox_addresses = [slot.data_ptr() for slot in self.inbox]
        self._outbox = [slot.data_ptr() for slot in self._slots[side]]

    def write(self, address: int, size: int, offset: int = 0) -> None:
        ctypes.memmove(self._outbox[self.turn % 2] + offset, address, size)

    def write_bytes(self, data: bytes | bytearray) -> None:
        ctypes.memmove(self._outbox[self.turn % 2], bytes(data), len(data))

    def signal(self) -> None:
        try:
            self.link.send(b".", socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise self._exited_error() from None

    def collect(self) -> int:
        """The address of the slot that the peer has filled. It is ours until we `signal`."""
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
            raise TimeoutError(f"rank {self.rank}") from None
        self.turn += 1
        return self._inbox_addresses[(self.turn - 1) % 2]

    def receive_memory_file(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self.link, 1, 1)
        if not descriptors:
            raise self._exited_error()
        self.memory_file = MemoryFile(descriptors[0])

    def _exited_error(self) -> ConnectionError:
        return ConnectionError(f"rank {self.rank}")


class SharedMemoryTransport(Transport):
    """This rank's connections to `ranks`, which are on its host and include itself.

    Sizes are listed for those ranks alone. One exchange at most is under way at a time: `_start`
    finishes the one before, and sends the first slot's worth. `_finish` does what is left.
    """

    asynchronous = False

    def __init__(self, rank: int, ranks: range, peers: list[_Peer]) -> None:
        self.ranks = ranks
        self._index = ranks.index(rank)
        self._peers = peers
        self._slot_bytes = shared_memory_slot_bytes(len(ranks))
        self._unfinished: Iterator[object] = iter(())
        self._views: dict[object, Tensor] = {}
        if peers:
            self._inboxes = Inboxes()
            for peer in peers:
                socket.send_fds(peer.link, [b"."], [self._inboxes.file.descriptor])
            for peer in peers:
                peer.receive_memory_file()

    def all_to_all(
        self, message: Tensor, buffer: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Finish:
        assert message.is_contiguous() and message.numel() == sum(send)
        assert buffer.numel() == sum(receive) and send[self._index] == receive[self._index]
        outgoing = _spans(_address(message), send, message.itemsize)
        incoming = _spans(_address(buffer), receive, buffer.itemsize)
        self._start(outgoing, incoming, message, buffer)
        return self._finish

    def open_boxes(
        self, send: Sequence[int], receive: Sequence[int]
    ) -> tuple[Tensor, SharedOutbox]:
        """The fp32 tensor that all ranks' messages will fill, and where to write this rank's.

        The caller keeps the tensor until the exchange has finished, or drops it unread. Its block
        is not offered again before the next call, which first finishes this one.
        """
        self._finish()
        inbox, offset = self._inboxes.take(sum(receive))
        starts = [offset + 4 * start for start in accumulate(receive[:-1], initial=0)]
        addresses = [inbox.data_ptr() + starts[self._index] - offset] * len(self.ranks)
        for peer in self._peers:
            peer.write_bytes(starts[peer.index].to_bytes(8))
            peer.signal()
        for peer in self._peers:
            start = int.from_bytes(ctypes.string_at(peer.collect(), 8))
            addresses[peer.index] = peer.memory_file.address_of(start, 4 * send[peer.index])
        return inbox, SharedOutbox(send, addresses)

    def close_outbox(self) -> Finish:
        """Tell the peers that the outbox of `open_boxes` has been written."""
        for peer in self._peers:
            peer.signal()
        self._unfinished = (peer.collect() for peer in self._peers)
        return self._finish

    def exchange_rows(self, rows: Numbers) -> Numbers:
        """Headers come several times a step, so a row that fits a slot takes the shortest way."""
        row_bytes = rows.nbytes // len(rows)
        if row_bytes > self._slot_bytes:
            return super().exchange_rows(rows)
        self._finish()
        data = bytearray(rows)
        spans = [
            slice(peer.index * row_bytes, (peer.index + 1) * row_bytes) for peer in self._peers
        ]
        for peer, span in zip(self._peers, spans, strict=True):
            peer.write_bytes(data[span])
            peer.signal()
        for peer, span in zip(self._peers, spans, strict=True):
            data[span] = ctypes.string_at(peer.collect(), row_bytes)
        return np.ndarray(rows.shape, np.int64, data)

    def all_reduce_(self, tensor: Tensor) -> None:
        assert tensor.is_contiguous()
        size = len(self.ranks)
        flat = tensor.view(-1)
        small = tensor.numel() < _SMALL_VALUES
        # Every rank sums all of a small tensor. A large one is reduce-scattered, then gathered.
        chunks = [flat] * size if small else flat.tensor_split(size)
        local_chunk = chunks[self._index]
        terms = local_chunk.new_empty(size, local_chunk.numel()).unbind()
        self._all_to_all_into(chunks, terms)
        torch.add(terms[0], terms[1], out=local_chunk)
        for term in terms[2:]:
            local_chunk += term
        if not small:
            self._all_to_all_into([local_chunk] * size, chunks)

    def _all_to_all_into(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Send `outgoing[r]` to rank r, and fill `incoming[r]` from it. All are contiguous."""
        sent = [(_address(tensor), tensor.nbytes) for tensor in outgoing]
        received = [(_address(tensor), tensor.nbytes) for tensor in incoming]
        self._start(sent, received)
        self._finish()

    def _start(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], *keep_alive: object
    ) -> None:
        """Begin to send `outgoing[r]` to rank r and to fill `incoming[r]` from it.

        It takes spans, since a tensor's view costs more than copying a small message. `keep_alive`
        are the objects whose memory the spans point into.
        """
        self._finish()
        self._unfinished = self._turns(outgoing, incoming, keep_alive)
        next(self._unfinished)
        # A later turn needs both ranks, and one of them may go on to wait in another collective.
        if self._peers_with_more(outgoing, incoming, self._slot_bytes):
            self._finish()

    def _finish(self) -> None:
        for _ in self._unfinished:
            pass

    def _turns(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], keep_alive: object
    ) -> Iterator[None]:
        """Exchange one slot's worth with each peer in a turn, and pause before receiving it."""
        peers = self._peers
        moved = 0  # bytes of each span
        while peers or moved == 0:
            for peer in peers:
                address, size = self._span_of_turn(outgoing[peer.index], moved)
                peer.write(address, size)
                peer.signal()
            if moved == 0 and incoming[self._index] != outgoing[self._index]:
                source, size = outgoing[self._index]
                destination, _ = incoming[self._index]
                ctypes.memmove(destination, source, size)
            yield
            for peer in peers:
                address, size = self._span_of_turn(incoming[peer.index], moved)
                ctypes.memmove(address, peer.collect(), size)
            moved += self._slot_bytes
            peers = self._peers_with_more(outgoing, incoming, moved)

    def _peers_with_more(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], moved: int
    ) -> list[_Peer]:
        """The peers with which more than `moved` bytes pass, in either direction."""
        return [
            peer
            for peer in self._peers
            if outgoing[peer.index][1] > moved or incoming[peer.index][1] > moved
        ]

    def _span_of_turn(self, span: Span, moved: int) -> Span:
        """What fits a slot of `span`, after its first `moved` bytes."""
        address, size = span
        return address + moved, max(0, min(self._slot_bytes, size - moved))

    def average_(self, tensors: Sequence[Tensor], ranks: int) -> None:
        """Two ranks average with one copy, and no flat buffer on either side."""
        if ranks > 2:
            super().average_(tensors, ranks)
            return
        self._finish()
        (peer,) = self._peers
        for chunks in self._pack_into_slots(tensors):
            for offset, chunk in chunks:
                peer.write(_address(chunk), chunk.nbytes, offset)
            peer.signal()
            peer.collect()
            slot = peer.inbox[(peer.turn - 1) % 2]
            for offset, chunk in chunks:
                key = (peer.turn % 2, offset, chunk.shape, chunk.dtype)
                if key not in self._views:
                    raw = slot[offset : offset + chunk.nbytes]
                    self._views[key] = raw.view(chunk.dtype).view(chunk.shape)
                # Rank 0's values come first on both ranks, so that they round alike.
                if self._index == 0:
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


def _address(tensor: Tensor) -> int:
    assert tensor.is_cpu, f"shared memory carries CPU tensors, not one on {tensor.device}"
    return tensor.data_ptr()


def _spans(address: int, sizes: Sequence[int], itemsize: int) -> list[Span]:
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


def connect(rank: int, timeout: float, gather: Callable[[Any], list[Any]]) -> SharedMemoryTransport:
    """A transport to the neighbouring ranks on this host. Collective over all hosts.

    If any two ranks cannot connect, every rank gets a transport to itself alone.
    """
    alone = SharedMemoryTransport(rank, range(rank, rank + 1), [])
    enabled = hasattr(os, "memfd_create") and os.environ.get("SHARDWRIGHT_SHARED_MEMORY") != "0"
    hosts = gather(_host_identity() if enabled else None)
    if None in hosts:
        return alone
    ranks = _neighbours(rank, hosts)
    with socket.socket(socket.AF_UNIX) as listener:
        address = f"\0shardwright-{secrets.token_hex(16)}"  # abstract: no file, and this host only
        listener.bind(address)
        listener.listen(len(ranks))
        listener.settimeout(timeout)
        addresses = gather(address)
        lower_ranks = range(ranks.start, rank)
        peers = []
        with contextlib.suppress(OSError):
            for other in lower_ranks:
                peers.append(_call_peer(rank, other, ranks, addresses[other]))
        if not all(gather(len(peers) == len(lower_ranks))):
            for peer in peers:
                peer.link.close()
            return alone
        while len(peers) < len(ranks) - 1:
            peers.append(_accept_peer(listener, ranks))
    for peer in peers:
        peer.link.settimeout(timeout)
    return SharedMemoryTransport(rank, ranks, peers)


def _host_identity() -> list[Any]:
    """Equal for processes that can reach each other's abstract sockets."""
    network_namespace = None
    with contextlib.suppress(OSError):
        network_namespace = os.readlink("/proc/self/ns/net")
    return [socket.gethostname(), network_namespace, os.geteuid()]


def _neighbours(rank: int, hosts: list[Any]) -> range:
    """The longest run of consecutive ranks that has `rank` and lies on one host."""
    start = rank
    while start > 0 and hosts[start - 1] == hosts[rank]:
        start -= 1
    stop = rank + 1
    while stop < len(hosts) and hosts[stop] == hosts[rank]:
        stop += 1
    return range(start, stop)


def _call_peer(rank: int, other: int, ranks: range, address: str) -> _Peer:
    """Connect to the lower rank `other`, and hand it the memory file of the pair."""
    with open(os.memfd_create("shardwright"), "wb") as file, socket.socket(socket.AF_UNIX) as link:
        file.truncate(_SLOTS_PER_PAIR * shared_memory_slot_bytes(len(ranks)))
        link.connect(address)
        socket.send_fds(link, [struct.pack("i", rank)], [file.fileno()])
        return _Peer(other, ranks, link.dup(), file.fileno(), side=0)


def _accept_peer(listener: socket.socket, ranks: range) -> _Peer:
    """Wait for the call of a higher rank. Other users' processes are turned away."""
    while True:
        link, _ = listener.accept()
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, peer_uid, _ = struct.unpack("iII", credentials)
        if peer_uid == os.geteuid():
            break
        link.close()
    hello, (descriptor,), _, _ = socket.recv_fds(link, 4, 1)
    (peer_rank,) = struct.unpack("i", hello)
    with open(descriptor, "wb") as file:
        return _Peer(peer_rank, ranks, link, file.fileno(), side=1)
