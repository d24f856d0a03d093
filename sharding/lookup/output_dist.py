"""The last stage of a lookup: vectors go back to the ranks that asked, and gradients return."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import listing
from shardwright.sharding import torch_private
from shardwright.sharding.comm.channel import Awaitable
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.outbox import Outbox, StagedOutbox
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.input_dist import Delivery
from shardwright.sharding.lookup.routers.protocol import VALUES

Receive = Callable[[], Tensor]  # waits for a flat message, and returns it in the dtype of the sums
Write = Callable[[Outbox], None]  # makes a flat message, in the dtype of the sums


class _Outgoing(NamedTuple):
    """A flat message in the dtype that it travels in."""

    values: Tensor
    send: list[int]
    receive: list[int]


class OutputDist:
    """Sums are in `dtype`, and travel in `wire_dtype`. Those of replicated tables do not travel.

    With `gradients_wait`, gradients leave at the end of the backward pass, in one message with
    those of all other such modules. That suits modules of one table, of which a model has many.
    """

    def __init__(
        self,
        name: str,
        comm: Communicator,
        dtype: torch.dtype,
        wire_dtype: torch.dtype,
        *,
        gradients_wait: bool,
    ) -> None:
        self._name = name
        self._comm = comm
        self._backward_comm = comm.named(f"the backward pass of {name}")
        self._dtype = dtype
        self._wire_dtype = wire_dtype
        self._gradients_wait = gradients_wait and comm.whole.size > 1
        # Writing in place saves copies, but takes one more exchange. Modules whose gradients wait
        # have one table each, and so messages that are too small to repay it.
        in_fp32 = dtype == wire_dtype == torch.float32
        self._writes_in_place = comm.shares_memory and in_fp32 and not gradients_wait

    def send_vectors(self, delivery: Delivery, write: Write) -> Receive:
        """Begin to send the sums of `delivery.bags`. The header of `input_dist` announced them."""
        send = delivery.counts[:, VALUES].tolist()
        receive = delivery.buckets.counts[:, VALUES].tolist()
        if self._writes_in_place:
            return self._comm.write_announced(write, send, receive).wait
        outgoing, widen = self._stage(delivery, write, send, receive)
        awaitable = self._comm.all_to_all_announced(*outgoing)
        return lambda: widen(awaitable.wait())

    def send_gradient(
        self,
        delivery: Delivery,
        write: Write,
        details: str,
        on_sent: Callable[[Receive], None],
    ) -> None:
        """Send the gradient of those sums to the owners, and then call `on_sent`. Collective.

        `details` must tell the lookup from all others, and be the same on all ranks.
        """
        send = delivery.buckets.counts[:, VALUES].tolist()
        receive = delivery.counts[:, VALUES].tolist()
        if self._writes_in_place:
            self._backward_comm.agree(details)
            on_sent(self._comm.write_announced(write, send, receive).wait)
            return
        outgoing, widen = self._stage(delivery, write, send, receive)

        def sent(receive: Receive) -> None:
            on_sent(lambda: widen(receive()))

        if self._gradients_wait:
            bundle = _bundle_of_this_pass(self._comm, self._wire_dtype)
            bundle.gradients.append(_WaitingGradient(details, self._name, outgoing, sent))
        else:
            self._backward_comm.agree(details)
            sent(self._comm.all_to_all_announced(*outgoing).wait)

    def _stage(
        self, delivery: Delivery, write: Write, send: list[int], receive: list[int]
    ) -> tuple[_Outgoing, Callable[[Tensor], Tensor]]:
        """The message as it travels, and a function that restores what arrives in return."""
        outbox = StagedOutbox(sum(send))
        write(outbox)
        message = outbox.message
        if self._wire_dtype == self._dtype:
            return _Outgoing(message, send, receive), lambda arrived: arrived
        through_own = self._comm.rank + 1
        count = delivery.buckets.replicated_values
        replicated = message.narrow(0, sum(send[:through_own]) - count, count).clone()

        def widen(arrived: Tensor) -> Tensor:
            widened = arrived.to(self._dtype)
            widened.narrow(0, sum(receive[:through_own]) - count, count).copy_(replicated)
            return widened

        return _Outgoing(message.to(self._wire_dtype), send, receive), widen


class _WaitingGradient(NamedTuple):
    details: str
    name: str
    outgoing: _Outgoing
    on_sent: Callable[[Receive], None]


class _Bundle:
    """The gradients of one backward pass that will travel together."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.gradients: list[_WaitingGradient] = []

    @runs_eagerly
    def send(self) -> None:
        """Collective. The order in which a rank's backward pass met the lookups does not matter."""
        gradients = sorted(self.gradients, key=lambda gradient: gradient.details)
        self.gradients = []
        names = listing(dict.fromkeys(gradient.name for gradient in gradients))
        details = "; ".join(gradient.details for gradient in gradients)
        self._comm.named(f"the backward pass of {names}").agree(details)
        messages, sends, receives = zip(*(g.outgoing for g in gradients), strict=True)
        message = messages[0]
        if len(messages) > 1:
            by_lookup = map(Tensor.split_with_sizes, messages, sends)
            message = torch.cat(list(chain.from_iterable(zip(*by_lookup, strict=True))))
        send = np.sum(sends, 0).tolist()
        awaitable = self._comm.all_to_all_announced(message, send, np.sum(receives, 0).tolist())
        arrival = _BundleArrival(awaitable, np.array(receives))
        for number, gradient in enumerate(gradients):
            gradient.on_sent(partial(arrival.message_of, number))


class _BundleArrival:
    """Takes a bundle apart. `sizes` [lookups, ranks] is what each lookup gets from each rank."""

    def __init__(self, awaitable: Awaitable, sizes: Numbers) -> None:
        self._awaitable = awaitable
        self._sizes = sizes

    @cached_property
    def _parts(self) -> tuple[Tensor, ...]:
        """Rank after rank, and from each rank lookup after lookup."""
        return self._awaitable.wait().split_with_sizes(self._sizes.T.flatten().tolist())

    def message_of(self, lookup: int) -> Tensor:
        lookups = len(self._sizes)
        return self._awaitable.wait() if lookups == 1 else torch.cat(self._parts[lookup::lookups])


# A backward pass holds its bundles, so those of a pass that fails go with it.
_bundles: WeakValueDictionary[tuple[int, Communicator, torch.dtype], _Bundle] = (
    WeakValueDictionary()
)


def _bundle_of_this_pass(comm: Communicator, dtype: torch.dtype) -> _Bundle:
    key = (torch_private.backward_pass_id(), comm, dtype)
    bundle = _bundles.get(key)
    if bundle is None:
        bundle = _bundles[key] = _Bundle(comm)
        torch_private.after_backward(bundle.send)
    return bundle
