"""Shared memory inside a host, and the network between hosts."""

from collections.abc import Sequence

from torch import Tensor

from shardwright.sharding.comm.shared_memory import SharedMemoryTransport
from shardwright.sharding.comm.transport import Finish, Transport


class HybridTransport(Transport):
    """`local` serves this host's ranks. `upward` sends to higher ranks, and `downward` to lower.

    Each direction has its own connections, since gloo starts to send only on the receiver's notice.
    On a shared connection that notice waits behind the receiver's own message, and the link then
    carries one direction at a time.
    """

    def __init__(
        self, local: SharedMemoryTransport, upward: Transport, downward: Transport
    ) -> None:
        self._local = local
        self._upward = upward
        self._downward = downward

    def all_to_all(
        self, message: Tensor, buffer: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Finish:
        to_lower, to_local, to_higher = self._by_host(message, send)
        from_lower, from_local, from_higher = self._by_host(buffer, receive)
        host = slice(self._local.ranks.start, self._local.ranks.stop)
        finishes = [
            self._upward.all_to_all(
                to_higher, from_lower, self._higher(send), self._lower(receive)
            ),
            self._downward.all_to_all(
                to_lower, from_higher, self._lower(send), self._higher(receive)
            ),
            # Last, since a long message through shared memory does not return until it is sent.
            self._local.all_to_all(to_local, from_local, send[host], receive[host]),
        ]

        def finish_all() -> None:
            for finish in reversed(finishes):
                finish()

        return finish_all

    def all_reduce_(self, tensor: Tensor) -> None:
        self._upward.all_reduce_(tensor)

    def _by_host(self, flat: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """The parts of `flat` for lower ranks, for this host's ranks, and for higher ranks."""
        start = self._local.ranks.start
        stop = self._local.ranks.stop
        return flat.split_with_sizes(
            [sum(sizes[:start]), sum(sizes[start:stop]), sum(sizes[stop:])]
        )

    def _lower(self, sizes: Sequence[int]) -> list[int]:
        """`sizes` for the ranks below this host's, and 0 for the rest."""
        start = self._local.ranks.start
        return [*sizes[:start], *[0] * (len(sizes) - start)]

    def _higher(self, sizes: Sequence[int]) -> list[int]:
        """`sizes` for the ranks above this host's, and 0 for the rest."""
        stop = self._local.ranks.stop
        return [*[0] * stop, *sizes[stop:]]
