"""This rank's connections to the other ranks of a process group, and the checks on their use."""

import secrets
import zlib
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import stopwatch
from shardwright.errors import CommunicationError, ShardwrightError, listing
from shardwright.sharding import torch_private
from shardwright.sharding.comm import peers
from shardwright.sharding.comm.hybrid import HybridTransport
from shardwright.sharding.comm.process_group import GlooTransport, GroupTransport
from shardwright.sharding.comm.shared_memory import SharedMemoryTransport
from shardwright.sharding.comm.transport import Finish, Numbers, Transport

HEADER_NUMBERS = 7  # beside the tag, which makes 64 bytes

_MOST_IN_FLIGHT = 8

_channels: WeakKeyDictionary[object, dict[torch.device, "Channel"]] = WeakKeyDictionary()


class Awaitable:
    """A message that may still be on its way."""

    def __init__(self, buffer: Tensor, finish: Finish | None = None) -> None:
        self._buffer = buffer
        self._finish = finish

    def wait(self) -> Tensor:
        if self._finish is not None:
            self._finish()
            self._finish = None
        return self._buffer


class Channel:
    """Every call starts with `agree`: a header of fixed size, exchanged between the hosts' CPUs.

    So ranks that are in different calls find out before any posts a payload, on NCCL too, and with
    no read from the device. They all raise, and can then go on.

    Transports are used within `with channel:`. After a time-out, a lost rank or an interrupt in
    there, nobody knows which bytes are on their way, so the channel is dead and each use raises.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank = group.rank()
        self.size = group.size()
        self.calls = 0  # headers so far, which is the same number on all ranks
        self.backend = GroupTransport(group, device)
        self._device = device
        self._timeout = torch_private.collective_timeout(group, device)
        self._last_call = "connecting"
        self._outgoing_headers = np.zeros((self.size, 1 + HEADER_NUMBERS), np.int64)
        self._failure: str | None = None
        self._in_flight: dict[Finish, Transport] = {}  # oldest first
        with self:
            self.headers, self.payloads = self._connect(self.backend)

    @cached_property
    def prefetch_payloads(self) -> Transport:
        """A second transport, so that no message waits behind a prefetch. Collective at first."""
        with self:
            if self._uses_gloo_on_cpu():
                _, payloads = self._connect(self.backend)
                return payloads
            group = self.backend.group
            if group is dist.group.WORLD:  # only then do all ranks of the job come here
                second = dist.new_group(timeout=timedelta(seconds=self._timeout))
                return GroupTransport(second, self._device)
            return self.backend

    def _uses_gloo_on_cpu(self) -> bool:
        backends = dist.get_backend_config(self.backend.group)
        return self._device.type == "cpu" and "cpu:gloo" in backends

    def _connect(self, backend: GroupTransport) -> tuple[Transport, Transport]:
        """The transports for headers and for payloads. Collective."""

        def gather(value: Any) -> list[Any]:
            return backend.gather_json(value, self.size)

        def gloo() -> Transport:
            name = gather(f"shardwright/{secrets.token_hex(8)}")[0]
            return GlooTransport(backend.group, name, self._timeout)

        local = SharedMemoryTransport(self.rank, *peers.connect(self.rank, self._timeout, gather))
        on_cpu = self._device.type == "cpu"
        if len(local.ranks) == self.size:
            return local, local if on_cpu else backend
        if not on_cpu:
            return gloo(), backend
        if not self._uses_gloo_on_cpu():
            return backend, backend
        upward = gloo()
        return upward, HybridTransport(local, upward, downward=gloo())

    def agree(self, call: str, details: str, numbers: Numbers | None) -> Numbers:
        """Check that all ranks are in `call`, and send each its row of `numbers` [ranks, 0 to 7].

        `details` must be equal on all ranks too. Returns the rows that the ranks sent here.
        """
        tag = zlib.crc32(f"{call}\0{details}".encode(errors="replace"))
        end = 1 if numbers is None else 1 + numbers.shape[1]
        headers = self._outgoing_headers
        headers[:, 0] = tag
        if numbers is not None:
            headers[:, 1:end] = numbers
        with self:
            self._last_call = call
            self.calls += 1
            headers = self.headers.exchange_rows(headers)
            if headers[:, 0].tolist().count(tag) == self.size:
                return headers[:, 1:end]
            calls = self.headers.gather_json([call, details], self.size)
        raise ShardwrightError(_describe_mismatch(calls))

    def start(self, transport: Transport, begin: Callable[[], Finish]) -> Finish:
        """Start an exchange, and keep its buffers alive until somebody has waited for it."""
        if len(self._in_flight) >= _MOST_IN_FLIGHT:
            self._finish(next(iter(self._in_flight)))
        with self:
            finish = begin()
        self._in_flight[finish] = transport
        return lambda: self._finish(finish)

    def _finish(self, finish: Finish) -> None:
        if finish in self._in_flight:
            with self:
                finish()
            del self._in_flight[finish]

    def finish_all(self, transport: Transport) -> None:
        for finish in [finish for finish, own in self._in_flight.items() if own is transport]:
            self._finish(finish)

    def __enter__(self) -> None:
        if self._failure is not None:
            raise CommunicationError(f"the ranks cannot go on after this failure: {self._failure}")
        stopwatch.EXCHANGE.__enter__()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        stopwatch.EXCHANGE.__exit__()
        if error is not None:
            self.note_failure(error)

    def note_failure(self, error: BaseException) -> None:
        """Refuse all further use. If the error means that a rank is lost, raise our own."""
        cause = self._describe_lost_rank(error)
        self._failure = f"{cause or repr(error)}. Rank {self.rank} was in {self._last_call}."
        if cause:
            raise CommunicationError(self._failure) from None

    def _describe_lost_rank(self, error: BaseException) -> str | None:
        """Words for a transport's error, if it means that a rank has stalled or exited."""
        text = str(error)
        from_gloo = isinstance(error, RuntimeError) and "gloo" in text  # only their texts differ
        who = "a rank" if from_gloo else text
        if isinstance(error, TimeoutError) or (from_gloo and "Timed out" in text):
            return (
                f"{who} has stalled, or waits in a collective that this rank has not called: no "
                f"answer in {self._timeout:g} seconds (the process group's timeout, which is "
                "cluster.timeout_seconds in the trainer)"
            )
        if isinstance(error, ConnectionError) or from_gloo:
            return f"{who} has exited, or its host is lost, while the others still need it"
        return None


def channel_of(group: dist.ProcessGroup, device: torch.device) -> Channel:
    """The one channel of a group and a device. Collective, the first time."""
    by_device = _channels.setdefault(group, {})
    if device not in by_device:
        by_device[device] = Channel(group, device)
    return by_device[device]


def _describe_mismatch(calls: list[list[str]]) -> str:
    """The error for ranks that are in different calls, given each rank's call and its details."""
    same_call = len({call for call, _ in calls}) == 1
    ranks_by_call: dict[str, list[str]] = {}
    for rank, (call, details) in enumerate(calls):
        described = f"{call} ({details})" if same_call else call
        ranks_by_call.setdefault(described, []).append(str(rank))
    seen = "; ".join(f"{call} on rank {listing(ranks)}" for call, ranks in ranks_by_call.items())
    return (
        "every rank must call the sharded modules, backward() and our collective functions in the "
        f"same order, but got {seen}"
    )
