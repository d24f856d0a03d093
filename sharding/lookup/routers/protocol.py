"""What a router does, and the format of its messages, which is the same for all routers.

`route.py` explains the words. The ids that one rank sends to one owner are int32 words:

1. for each of the owner's feature shards, its number of requests;
2. for each request, its number of ids; or for one distinct id, minus its number of occurrences;
3. the ids, from the top of their shard, in `Route.id_words` each;
4. if the sender's batch has weights, one for each id, in the dtype of the sums.

The vectors that come back are flat, request after request, and so are their gradients.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.route import Route

# The columns of an array of counts, which has a row for each rank. They describe one message of
# ids: its requests, its ids, its words, the values of its vectors, and whether it has weights.
REQUESTS, IDS, WORDS, VALUES, WEIGHTED = range(5)
COUNT_COLUMNS = 5


class Buckets(Protocol):
    """One rank's batch, cut into requests.

    A feature with remote shards asks for its distinct ids if they are fewer than the parts of its
    bags. It then pools at the source, and sums each id's gradient before it travels.
    """

    counts: Numbers  # of the message to each owner
    replicated_values: int  # the last so many values that this rank sends itself

    @property
    def id_counts(self) -> list[int]:
        """The number of ids of each feature."""

    def pack(self) -> Tensor:
        """The messages of ids, owner after owner."""

    def assemble(self, vectors: Tensor) -> Tensor:
        """The output, from all owners' messages of vectors.

        It is [samples, all features' dims] if pooled. Else it is flat: [ids, dim] for each feature.
        """

    def scatter_gradient(self, gradient: Tensor, scale: float, outbox: Outbox) -> None:
        """Write the gradient of those messages, times `scale`, from that of the output."""


class FetchedBuckets(Buckets, Protocol):
    """Those of a batch whose weights learn. All its features ask for distinct ids."""

    def weights_gradient(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        """The gradient [ids] of the batch's weights, from the fetched rows and the output's."""


class Router(Protocol):
    """Serves one route, with a number of calls that depends on neither tables nor ranks."""

    def bucketize(self, features: Features) -> Buckets:
        """Check the batch's lengths and ids, and cut it up. This reads the device once."""

    def unpack(self, message: Tensor, counts: Numbers) -> Bags:
        """The requests in all ranks' messages to this one, as bags for the kernel."""


def section_sizes(
    route: Route, dtype: torch.dtype, feature_shards: Numbers, counts: Numbers
) -> Numbers:
    """[ranks, 4]: the words in each section of each rank's message, for sums in `dtype`."""
    id_words = counts[:, IDS] * route.id_words
    weight_words = counts[:, IDS] * counts[:, WEIGHTED] * (dtype.itemsize // 4)
    return np.stack([feature_shards, counts[:, REQUESTS], id_words, weight_words], 1)


def message_counts(
    route: Route, dtype: torch.dtype, by_owner: Numbers, *, weighted: bool
) -> Numbers:
    """The counts of each owner's message, from its requests, ids and values: [3, ranks]."""
    counts = np.zeros((by_owner.shape[1], COUNT_COLUMNS), np.int64)
    counts[:, [REQUESTS, IDS, VALUES]] = by_owner.T
    counts[:, WEIGHTED] = weighted
    counts[:, WORDS] = section_sizes(route, dtype, np.diff(route.owner_starts), counts).sum(1)
    return counts
