"""The first stage of a lookup: check the batch, bucketize its ids, and send them to their owners.

It reads no weights, so it can run a step early and change no result.
"""

import contextlib
import operator
from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.channel import Awaitable
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.features import Features, check_features
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.protocol import COUNT_COLUMNS, WORDS, Buckets, Router
from shardwright.sharding.lookup.snapshot import BatchSnapshot

# A header has the counts of a message of ids, and then these two columns.
_FAILED = COUNT_COLUMNS
_PREFETCHED = COUNT_COLUMNS + 1  # bit i is set if prefetch number i was of this rank's batch

# The next batch is often prefetched before the present one, itself prefetched, is looked up.
_MOST_PREFETCHES = 2

ReadBatch = Callable[[], Features]


class Delivery:
    """The ids of one batch of every rank, perhaps still on their way to their owners.

    `buckets` is what this rank has asked, and `counts` describes each rank's message to this one.
    """

    def __init__(
        self, router: Router, buckets: Buckets, counts: Numbers, message: Awaitable
    ) -> None:
        self.buckets = buckets
        self.counts = counts
        self._router = router
        self._message = message

    @cached_property
    def bags(self) -> Bags:
        """What this rank has been asked. Waits for it to arrive."""
        bags = self._router.unpack(self._message.wait(), self.counts)
        del self._message
        return bags


class InputDist:
    """Every method is collective. `name` is the module's, for errors.

    Ids stay within a shard group. Headers pass between all ranks, since they say what comes next.
    """

    def __init__(self, name: str, route: Route, router: Router) -> None:
        self._router = router
        self._comm = route.comm.named(f"the lookup of {name}")
        self._prefetch_comm = route.comm.named(f"the prefetch of {name}")
        self._header_comm = self._comm.whole
        self._prefetches: list[tuple[BatchSnapshot, Delivery]] = []
        # Modules of models that were sharded separately can have the same name.
        self._details = f"sharded at call {route.comm.calls}"

    def __call__(self, read_batch: ReadBatch) -> tuple[Features, Delivery]:
        """Deliver the batch, unless all ranks have prefetched theirs. If one is bad, all raise."""
        comm = self._header_comm
        buckets = failure = None
        prefetched = 0
        try:
            features = self._read(read_batch)
            for number, (snapshot, _) in enumerate(self._prefetches):
                if snapshot.matches(features):
                    prefetched |= 1 << number
            if not prefetched:
                buckets = self._router.bucketize(features)
        except ShardwrightError as error:
            failure = error
        headers = self._exchange_headers(comm, buckets, failure is not None, prefetched)
        columns = headers.T.tolist()
        if any(columns[_FAILED]):
            comm.raise_first(failure)
        if any(columns[_PREFETCHED]):
            on_all_ranks = reduce(operator.and_, columns[_PREFETCHED])
            if on_all_ranks:
                return features, self._take_prefetch(on_all_ranks)
            # Some ranks have sent no counts, since they expected to use a prefetch.
            buckets = buckets or self._router.bucketize(features)
            headers = self._exchange_headers(comm, buckets)
        assert buckets is not None
        return features, self._send(self._comm, buckets, headers)

    def prefetch(self, read_batch: ReadBatch) -> Delivery | None:
        """Begin to deliver a batch that a later call may have. A bad one is left for that call."""
        buckets = None
        with contextlib.suppress(ShardwrightError):
            snapshot = BatchSnapshot(self._read(read_batch))
            buckets = self._router.bucketize(snapshot.features)
        headers = self._exchange_headers(self._prefetch_comm.whole, buckets, failed=buckets is None)
        if buckets is None or headers[:, _FAILED].any():
            return None
        delivery = self._send(self._prefetch_comm.for_prefetch(), buckets, headers)
        self._prefetches = [*self._prefetches, (snapshot, delivery)][-_MOST_PREFETCHES:]
        return delivery

    def _take_prefetch(self, candidates: int) -> Delivery:
        """The oldest prefetch whose bit is set. Older ones were of batches that were dropped."""
        number = min(bit for bit in range(_MOST_PREFETCHES) if candidates & (1 << bit))
        _, delivery = self._prefetches[number]
        del self._prefetches[: number + 1]
        return delivery

    def _read(self, read_batch: ReadBatch) -> Features:
        features = read_batch()
        check_features(features, self._comm.device)
        return features

    def _exchange_headers(
        self, comm: Communicator, buckets: Buckets | None, failed: bool = False, prefetched: int = 0
    ) -> Numbers:
        headers = np.zeros((comm.size, COUNT_COLUMNS + 2), np.int64)
        if buckets is not None:
            headers[self._comm.members, :COUNT_COLUMNS] = buckets.counts
        if failed or prefetched:
            headers[:, [_FAILED, _PREFETCHED]] = failed, prefetched
        return comm.agree(self._details, headers)

    def _send(self, comm: Communicator, buckets: Buckets, headers: Numbers) -> Delivery:
        send = buckets.counts[:, WORDS].tolist()
        counts = headers[comm.members, :COUNT_COLUMNS]
        message = comm.all_to_all_announced(buckets.pack(), send, counts[:, WORDS].tolist())
        return Delivery(self._router, buckets, counts, message)
