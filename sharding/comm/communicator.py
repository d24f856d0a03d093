"""The collectives, over one process group."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import ShardwrightError, error_from_json, error_to_json
from shardwright.sharding.comm.channel import HEADER_NUMBERS, Awaitable, channel_of
from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.transfer import as_bytes
from shardwright.splitmix import splitmix


class Communicator:
    """The ranks of `group`: by default of the default group, or this process alone if it has none.

    Every method is collective, and so is making the first `Communicator` of a group. If the ranks
    are in different calls, all raise a ShardwrightError that names them. If one has stalled or
    exited, the others raise a CommunicationError, at this call and at every later one.

    On a 2-D mesh a table's communicator is that of its shard group: see mesh.py.
    """

    members = slice(None)  # these ranks, among those of `whole`
    replicas: "Communicator | None" = None  # this rank, and those that hold the same shards

    def __init__(
        self, device: torch.device, group: dist.ProcessGroup | None = None, *, alone: bool = False
    ) -> None:
        if group is None and dist.is_initialized() and not alone:
            group = dist.group.WORLD
        self.device = device
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._name: str | None = None
        if group is not None and self.size > 1:
            self._channel = channel_of(group, device)
            self._payloads = self._channel.payloads

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The process group, if there is more than one rank."""
        return self._channel.backend.group if self.size > 1 else None

    @property
    def whole(self) -> "Communicator":
        """All ranks that train the model: these, and those of the other replicas."""
        return self

    @property
    def asynchronous(self) -> bool:
        """Whether messages travel while this rank computes, so that it pays to send them early."""
        return self.size > 1 and self._payloads.asynchronous

    @property
    def shares_memory(self) -> bool:
        """Whether there are several ranks, and each can write into the others' memory."""
        return self.size > 1 and self._payloads.shares_memory

    @property
    def calls(self) -> int:
        """The number of calls that the group has begun, which is the same on all ranks."""
        return self._channel.calls if self.size > 1 else 0

    def named(self, name: str) -> Self:
        """The same ranks, for the collectives of one call, such as "the lookup of 'items'"."""
        renamed = object.__new__(type(self))  # a step does this, and `copy` takes far longer
        vars(renamed).update(vars(self), _name=name)
        return renamed

    def for_prefetch(self) -> Self:
        """The same ranks, with other connections for `all_to_all_announced`."""
        aside = copy.copy(self)
        if self.size > 1:
            aside._payloads = self._channel.prefetch_payloads
        return aside

    def agree(self, details: str, numbers: Numbers | None = None) -> Numbers:
        """Check that all ranks are in this call, with the same `details`.

        Each rank is sent its row of `numbers` [ranks, up to 7]. Returns the rows sent here.
        """
        if self.size == 1:
            return np.empty((1, 0), np.int64) if numbers is None else numbers
        return self._channel.agree(self._name or details, details, numbers)

    def all_to_all_announced(
        self, message: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Awaitable:
        """Begin to send `send[r]` values of the flat `message` to rank r, and to get `receive[r]`.

        Nothing is checked, so an `agree` must have shown that all ranks come here with these sizes.
        """
        if self.size == 1:
            return Awaitable(message)
        buffer = message.new_empty(sum(receive))
        begin = partial(self._payloads.all_to_all, message.contiguous(), buffer, send, receive)
        return Awaitable(buffer, self._channel.start(self._payloads, begin))

    def write_announced(
        self, write: Callable[[Outbox], None], send: Sequence[int], receive: Sequence[int]
    ) -> Awaitable:
        """As `all_to_all_announced`, with `shares_memory`, for a message that `write` makes.

        Its values are fp32, and are written where their receivers will read them.
        """
        transport = self._payloads
        with self._channel:
            inbox, outbox = transport.open_boxes(send, receive)
        try:
            write(outbox)
        except BaseException as error:  # the others would take our next signal for this one
            self._channel.note_failure(error)
            raise
        return Awaitable(inbox, self._channel.start(transport, transport.close_outbox))

    def all_to_all(self, message: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send `send[r]` values of the flat `message` to each rank r, and get `receive[r]`."""
        if self.size == 1:
            return message
        if not self._is_balanced(f"an all-to-all of {message.dtype}", send, receive):
            raise ShardwrightError(
                f"the ranks disagree on the sizes of their messages in {self._name or 'a call'}: "
                "all must have the same settings, and clear their gradients together"
            )
        return self.all_to_all_announced(message, send, receive).wait()

    def _is_balanced(self, details: str, send: Sequence[int], receive: Sequence[int]) -> bool:
        """Whether each rank expects what it is sent. The ranks' checksums then sum to 0."""
        others = np.arange(self.size)
        to_others = splitmix(1 + self.rank * self.size + others)
        from_others = splitmix(1 + others * self.size + self.rank)
        terms = to_others * np.array(send, np.uint64) - from_others * np.array(receive, np.uint64)
        return not self.agree(details, np.full((self.size, 1), terms.view(np.int64).sum())).sum()

    def finish_messages(self) -> None:
        """Wait for the messages on their way, but for prefetches, and let go of their buffers."""
        if self.size > 1:
            self._channel.finish_all(self._payloads)

    def all_gather_ints(self, numbers: Sequence[int]) -> Numbers:
        """Every rank's `numbers`, of which all have equally many: [ranks, numbers]."""
        details = f"an all-gather of {len(numbers)} numbers"
        rows = np.array([numbers] * self.size, np.int64)
        if len(numbers) <= HEADER_NUMBERS or self.size == 1:
            return self.agree(details, rows)
        self.agree(details)
        with self._channel:
            return self._channel.headers.exchange_rows(rows)

    def all_gather_int_lists(self, numbers: Sequence[int] | Numbers) -> list[Numbers]:
        """Every rank's `numbers`, which may differ in length. They stay on the hosts."""
        own = np.asarray(numbers, np.int64)
        lengths = self.agree("an all-gather of lists", np.full((self.size, 1), len(own)))[:, 0]
        if self.size == 1 or not lengths.any():
            return [own] * self.size
        message = torch.from_numpy(np.tile(own, self.size))
        with self._channel:
            gathered = self._channel.headers.exchange_on_host(
                message, [len(own)] * self.size, lengths.tolist()
            )
        return np.split(gathered.numpy(), lengths.cumsum()[:-1])

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each of `flags`, whether any rank has it set."""
        return list(map(any, self.all_gather_ints(flags).T.tolist()))

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, flattened. Their lengths may differ."""
        lengths = np.full((self.size, 1), tensor.numel())
        receive = self.agree(f"an all-gather of {tensor.dtype}", lengths)[:, 0].tolist()
        return self.all_gather_announced(tensor, receive)

    def all_gather_announced(self, tensor: Tensor, receive: list[int]) -> list[Tensor]:
        """As `all_gather`, where all ranks know that rank r has `receive[r]` values."""
        message = tensor.reshape(-1).repeat(self.size)
        gathered = self.all_to_all_announced(message, [tensor.numel()] * self.size, receive)
        return list(gathered.wait().split_with_sizes(receive))

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, as JSON gives it back."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        self.agree("an all-gather of JSON")
        with self._channel:
            return self._channel.headers.gather_json(value, self.size)

    def broadcast_text(self, text: str) -> str:
        """The `text` of rank 0."""
        encoded = np.frombuffer(text.encode(), np.uint8)
        length = int(self.all_gather_ints([len(encoded)])[0, 0])
        buffer = torch.from_numpy(np.resize(encoded, length)).to(self.device)
        return self.broadcast_(buffer).cpu().numpy().tobytes().decode()

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Replace the contiguous `tensor` by its sum over ranks, with the same bits on all."""
        if self.size > 1:
            self.agree(f"a sum of {tensor.numel()} values of {tensor.dtype}")
            with self._channel:
                self._payloads.all_reduce_(tensor)
        return tensor

    def all_reduce_announced_(self, tensor: Tensor) -> None:
        """As `all_reduce_`, where an `agree` has shown that all ranks come here with this size."""
        if self.size > 1:
            with self._channel:
                self._payloads.all_reduce_(tensor)

    def all_reduce_floats(self, numbers: Sequence[float]) -> list[float]:
        """The sum over ranks of each of `numbers`, with the same bits on all."""
        bits = np.array(numbers, np.float64).view(np.int64).tolist()
        by_number = self.all_gather_ints(bits).view(np.float64).T.tolist()
        return [float(sum(terms)) for terms in by_number]

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each contiguous tensor by its mean over ranks, with the same bits on all."""
        if self.size > 1:
            values = sum(map(Tensor.numel, tensors))
            self.agree(f"a mean of {values} values in {len(tensors)} tensors")
            with self._channel:
                self._payloads.average_(tensors, self.size)

    def all_reduce_max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.agree(f"a maximum of {tensor.numel()} values of {tensor.dtype}")
            with self._channel:
                self._channel.backend.all_reduce_max_(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite the contiguous `tensor`, of any dtype, with that of rank `source`."""
        self.agree(f"a broadcast of {tensor.nbytes} bytes from rank {source}")
        if self.size > 1 and tensor.numel():
            with self._channel:
                self._channel.backend.broadcast_(as_bytes(tensor), source)
        return tensor

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        """If the body, which holds no collective, raises our error on one rank, raise it on all."""
        failure = None
        try:
            yield
        except ShardwrightError as error:
            failure = error
        self.raise_first(failure)

    def raise_first(self, failure: ShardwrightError | None) -> None:
        """Raise on all ranks the `failure` of the lowest rank that has one."""
        for reported in self.all_gather_json(failure and error_to_json(failure)):
            if reported is not None:
                raise error_from_json(reported)


def default_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """The accelerator if the process group runs on its backend, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not dist.is_initialized():
        return torch.device("cpu")
    if dist.get_default_backend_for_device(accelerator) not in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
