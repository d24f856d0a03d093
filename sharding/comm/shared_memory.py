"""Collectives between the ranks of one Linux host, through shared memory instead of TCP.

Data passes through the slots of peers.py. A lookup's vectors skip those: see inboxes.py.
"""

import ctypes
import socket
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardwright.planner.specs.cluster import shared_memory_slot_bytes
from shardwright.sharding.comm.inboxes import Inboxes
from shardwright.sharding.comm.outbox import SharedOutbox
from shardwright.sharding.comm.peers import Peer
from shardwright.sharding.comm.transport import Finish, Numbers, Transport

_ALIGNMENT = 64  # in bytes, of tensors that share a slot
_SMALL_VALUES = 2**12  # a sum of fewer is bound by latency, and takes one exchange instead of two

Span = tuple[int, int]  # an address, and a number of bytes


class SharedMemoryTransport(Transport):
    """This rank's connections to `ranks`, which are on its host and include itself.

    Sizes are listed for those ranks alone. One exchange at most is under way at a time: `_start`
    finishes the one before, and sends the first slot's worth. `_finish` does what is left.
    """

    asynchronous = False
    shares_memory = True

    def __init__(self, rank: int, ranks: range, peers: list[Peer]) -> None:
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
        """A block is not offered again before the next call, which first finishes this one."""
        self._finish()
        inbox, offset = self._inboxes.take(sum(receive))
        starts = [offset + 4 * start for start in accumulate(receive[:-1], initial=0)]
        addresses = [inbox.data_ptr() + starts[self._index] - offset] * len(self.ranks)
        for peer in self._peers:
            peer.outbox.memory[:8] = starts[peer.index].to_bytes(8)
            peer.signal()
        for peer in self._peers:
            start = int.from_bytes(peer.collect().memory[:8])
            addresses[peer.index] = peer.memory_file.address_of(start, 4 * send[peer.index])
        return inbox, SharedOutbox(send, addresses)

    def close_outbox(self) -> Finish:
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
        for peer in self._peers:
            start = peer.index * row_bytes
            peer.outbox.memory[:row_bytes] = data[start : start + row_bytes]
            peer.signal()
        for peer in self._peers:
            start = peer.index * row_bytes
            data[start : start + row_bytes] = peer.collect().memory[:row_bytes]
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
                ctypes.memmove(peer.outbox.address, address, size)
                peer.signal()
            if moved == 0 and incoming[self._index] != outgoing[self._index]:
                source, size = outgoing[self._index]
                destination, _ = incoming[self._index]
                ctypes.memmove(destination, source, size)
            yield
            for peer in peers:
                address, size = self._span_of_turn(incoming[peer.index], moved)
                ctypes.memmove(address, peer.collect().address, size)
            moved += self._slot_bytes
            peers = self._peers_with_more(outgoing, incoming, moved)

    def _peers_with_more(
        self, outgoing: Sequence[Span], incoming: Sequence[Span], moved: int
    ) -> list[Peer]:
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
                ctypes.memmove(peer.outbox.address + offset, _address(chunk), chunk.nbytes)
            peer.signal()
            slot = peer.collect()
            for offset, chunk in chunks:
                key = (slot.address + offset, chunk.shape, chunk.dtype)
                if key not in self._views:
                    raw = slot.tensor[offset : offset + chunk.nbytes]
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
