"""The collectives. Nothing else in this package talks to torch.distributed."""

import json
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import ShardwrightError, error_from_json, error_to_json
from shardwright.sharding import torch_private
from shardwright.sharding.comm import shared_memory
from shardwright.sharding.comm.shared_memory import spans

_SMALL_VALUES = 2**12  # a sum of fewer is bound by latency, and takes one exchange instead of two

_transports: WeakKeyDictionary[object, shared_memory.SharedMemoryTransport | None] = (
    WeakKeyDictionary()
)


class Awaitable:
    """A message that may still be on its way."""

    def __init__(self, buffer: Tensor, finish: Callable[[], object] | None = None) -> None:
        self._buffer = buffer
        self._finish = finish

    def wait(self) -> Tensor:
        if self._finish is not None:
            self._finish()
            self._finish = None
        return self._buffer


class Communicator:
    """The default process group, or this process alone if there is none or `alone` is set.

    CPU ranks that are all on one host exchange and sum through shared memory. Making the first
    `Communicator` of a group finds that out, and is collective.
    """

    def __init__(self, device: torch.device, *, alone: bool = False) -> None:
        grouped = dist.is_initialized() and not alone
        self.device = device
        self.rank = dist.get_rank() if grouped else 0
        self.size = dist.get_world_size() if grouped else 1
        self.shared_memory: shared_memory.SharedMemoryTransport | None = None
        if self.size > 1 and device.type == "cpu":
            group = dist.group.WORLD
            if group not in _transports:
                timeout = torch_private.collective_timeout(group)
                _transports[group] = shared_memory.connect(
                    self.rank, self.size, timeout, self.all_gather_json
                )
            self.shared_memory = _transports[group]

    def all_to_all_async(
        self, message: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Awaitable:
        """Send `send[r]` values of the flat `message` to each rank r, and get `receive[r]`."""
        if self.size == 1:
            return Awaitable(message)
        buffer = message.new_empty(sum(receive))
        if self.shared_memory:
            message = message.contiguous()
            assert message.numel() == sum(send) and send[self.rank] == receive[self.rank]
            outgoing = spans(message.data_ptr(), send, message.itemsize)
            incoming = spans(buffer.data_ptr(), receive, buffer.itemsize)
            self.shared_memory.start(outgoing, incoming, message, buffer)
            return Awaitable(buffer, self.shared_memory.finish)
        work = dist.all_to_all_single(buffer, message, list(receive), list(send), async_op=True)
        return Awaitable(buffer, work.wait)

    def all_to_all(self, message: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return self.all_to_all_async(message, send, receive).wait()

    def all_to_all_ints(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Send `rows[r]`, all of one length, to rank r. Returns what each rank sent here."""
        if self.size == 1:
            return [list(rows[0])]
        sizes = [len(rows[0])] * self.size
        if self.shared_memory:
            sent = array("q", chain.from_iterable(rows))
            received = sent[:]  # of the same length, to be overwritten
            outgoing = spans(sent.buffer_info()[0], sizes, sent.itemsize)
            incoming = spans(received.buffer_info()[0], sizes, received.itemsize)
            self.shared_memory.start(outgoing, incoming, sent, received)
            self.shared_memory.finish()
            width = len(rows[0])
            return [
                received[rank * width : (rank + 1) * width].tolist() for rank in range(self.size)
            ]
        message = torch.tensor(rows, dtype=torch.int64, device=self.device)
        return self.all_to_all(message.view(-1), sizes, sizes).view(self.size, -1).tolist()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, flattened. Their lengths may differ."""
        send = [tensor.numel()] * self.size
        receive = [row[0] for row in self.all_to_all_ints([[size] for size in send])]
        message = tensor.reshape(-1).repeat(self.size)
        return list(self.all_to_all(message, send, receive).split_with_sizes(receive))

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value. JSON, so that no rank unpickles what another sent."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        parts = self.all_gather(text.to(self.device))
        return [json.loads(part.cpu().numpy().tobytes()) for part in parts]

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Replace the contiguous `tensor` by its sum over ranks, with the same bits on all."""
        if self.shared_memory is None:
            if self.size > 1:
                dist.all_reduce(tensor)
            return tensor
        assert tensor.is_contiguous()
        flat = tensor.view(-1)
        small = tensor.numel() < _SMALL_VALUES
        # Every rank sums all of a small tensor. A large one is reduce-scattered, then gathered.
        chunks = [flat] * self.size if small else flat.tensor_split(self.size)
        local_chunk = chunks[self.rank]
        terms = local_chunk.new_empty(self.size, local_chunk.numel()).unbind()
        _all_to_all_into(self.shared_memory, chunks, terms)
        torch.add(terms[0], terms[1], out=local_chunk)
        for term in terms[2:]:
            local_chunk += term
        if not small:
            _all_to_all_into(self.shared_memory, [local_chunk] * self.size, chunks)
        return tensor

    def all_reduce_float(self, number: float) -> float:
        """The sum over ranks, with the same bits on all."""
        if self.shared_memory is None:
            return float(self.all_reduce_(torch.tensor([number], device=self.device)))
        (bits,) = struct.unpack("q", struct.pack("d", number))
        bits_by_rank = self.all_to_all_ints([[bits]] * self.size)
        terms = [struct.unpack("d", struct.pack("q", row[0]))[0] for row in bits_by_rank]
        return float(sum(terms))

    def all_reduce_max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite the contiguous `tensor`, of any dtype, with that of rank `source`."""
        if self.size > 1 and tensor.numel():
            dist.broadcast(shared_memory.as_bytes(tensor), source)
        return tensor

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        """If the body, which holds no collective, raises our error on one rank, raise it on all."""
        failure = None
        try:
            yield
        except ShardwrightError as error:
            failure = error_to_json(error)
        for reported in self.all_gather_json(failure):
            if reported is not None:
                raise error_from_json(reported)


def _all_to_all_into(
    transport: shared_memory.SharedMemoryTransport,
    outgoing: Sequence[Tensor],
    incoming: Sequence[Tensor],
) -> None:
    """Send `outgoing[r]` to rank r, and fill `incoming[r]` from it. All are contiguous."""
    sent = [(tensor.data_ptr(), tensor.nbytes) for tensor in outgoing]
    received = [(tensor.data_ptr(), tensor.nbytes) for tensor in incoming]
    transport.start(sent, received, outgoing, incoming)
    transport.finish()


def default_device() -> torch.device:
    """The accelerator if the process group runs on its backend, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not dist.is_initialized():
        return torch.device("cpu")
    if dist.get_default_backend_for_device(accelerator) not in dist.get_backend_config():
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
