"""This rank's connections to the other ranks of its Linux host.

Each pair of ranks shares an anonymous memory file and a Unix socket. Data goes through the file,
and a semaphore in it says that it is there. The socket's end says that the peer has died.
A silent peer raises TimeoutError and a dead one ConnectionError, each with the peer's name.
"""

import contextlib
import math
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.planner.specs.cluster import shared_memory_slot_bytes
from shardwright.sharding.comm.inboxes import MemoryFile
from shardwright.sharding.comm.semaphore import SEMAPHORE_BYTES, Semaphore

_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.05  # a rank that sleeps looks this often whether its peer is alive


class Slot(NamedTuple):
    """Some bytes of a pair's file, in the forms that their users need."""

    memory: memoryview
    tensor: Tensor
    address: int


class Peer:
    """The connection to one other rank. A turn is: fill `outbox`, `signal`, then `collect`.

    Turns alternate between two slots each way. A slot is reused two turns later, by when the
    peer's signal for the turn between has shown that it has read it.
    If the peer `is_lower`, this rank has made the file, and prepares its semaphores.
    """

    memory_file: MemoryFile  # that of the peer's `Inboxes`

    def __init__(
        self, rank: int, ranks: range, link: socket.socket, file: int, *, is_lower: bool
    ) -> None:
        self.rank = rank
        self.index = ranks.index(rank)
        self.link = link
        self._link_events = select.poll()
        self._link_events.register(link, select.POLLIN)
        pages = memoryview(mmap.mmap(file, _file_bytes(ranks)))
        size = shared_memory_slot_bytes(len(ranks))
        slots = [_slot(pages[number * size : (number + 1) * size]) for number in range(4)]
        semaphores = [
            Semaphore(slots[0].address + 4 * size + side * SEMAPHORE_BYTES, is_new=is_lower)
            for side in range(2)
        ]
        self._sent, self._arrived = semaphores if is_lower else reversed(semaphores)
        self.outbox, self._next_outbox, self._inbox, self._next_inbox = (
            slots if is_lower else slots[2:] + slots[:2]
        )

    def signal(self) -> None:
        self._sent.post()

    def collect(self) -> Slot:
        """The slot that the peer has filled. It is ours until we `signal`."""
        if not self._arrived.take():
            self._wait()
        self.outbox, self._next_outbox = self._next_outbox, self.outbox
        self._inbox, self._next_inbox = self._next_inbox, self._inbox
        return self._next_inbox

    def _wait(self) -> None:
        started = time.monotonic()
        # A core that has gone to sleep is slow to wake, so short waits are spent awake.
        while time.monotonic() - started < _SPIN_SECONDS:
            os.sched_yield()
            if self._arrived.take():
                return
        while not self._arrived.take_within(_NAP_SECONDS):
            if self._link_events.poll(0):  # nothing more is sent there, so it has ended
                if self._arrived.take():  # the peer's last act
                    return
                raise self._exited_error()
            if time.monotonic() - started > (self.link.gettimeout() or math.inf):
                raise TimeoutError(f"rank {self.rank}")

    def receive_memory_file(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self.link, 1, 1)
        if not descriptors:
            raise self._exited_error()
        self.memory_file = MemoryFile(descriptors[0])

    def _exited_error(self) -> ConnectionError:
        return ConnectionError(f"rank {self.rank}")


def _slot(memory: memoryview) -> Slot:
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    return Slot(memory, tensor, tensor.data_ptr())


def _file_bytes(ranks: range) -> int:
    """Two slots and a semaphore each way."""
    return 4 * shared_memory_slot_bytes(len(ranks)) + 2 * SEMAPHORE_BYTES


def connect(
    rank: int, timeout: float, gather: Callable[[Any], list[Any]]
) -> tuple[range, list[Peer]]:
    """The neighbouring ranks on this host with this one, and the others. Collective over all hosts.

    If any two ranks cannot connect, every rank is alone.
    """
    alone: tuple[range, list[Peer]] = range(rank, rank + 1), []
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
    return ranks, peers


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


def _call_peer(rank: int, other: int, ranks: range, address: str) -> Peer:
    """Connect to the lower rank `other`, and hand it the memory file of the pair."""
    with open(os.memfd_create("shardwright"), "wb") as file, socket.socket(socket.AF_UNIX) as link:
        file.truncate(_file_bytes(ranks))
        link.connect(address)
        peer = Peer(other, ranks, link.dup(), file.fileno(), is_lower=True)
        socket.send_fds(link, [struct.pack("i", rank)], [file.fileno()])
        return peer


def _accept_peer(listener: socket.socket, ranks: range) -> Peer:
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
        return Peer(peer_rank, ranks, link, file.fileno(), is_lower=False)
