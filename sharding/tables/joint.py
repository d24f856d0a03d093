"""Gradients that a kernel works on for many shards at once, without reading the device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Protocol, cast

from torch import Tensor

from shardwright.sharding.tables.gradient import Deferred, Holder, sum_into_dense
from shardwright.sharding.tables.table import Shard

# A launch's widest shard sets its order of sums, which must be the same for all copies of a table.
# So replicated tables have launches of their own, which are alike on all ranks.
_what_a_launch_shares = attrgetter(
    "gradient.holder", "gradient.deferred", "table.moves_all_rows", "table.is_copied_whole"
)


class JointGradient(Protocol):
    """The gradients of `shards`, until one of them changes. Results are [shards], in fp64."""

    @property
    def shards(self) -> Sequence[Shard]: ...

    def norm_terms(self, order: float) -> Tensor:
        """Each shard's sum of `|value| ** order` over its gradient.

        With `order=inf` it is the largest `|value|`, and a NaN counts as infinity.
        """

    def update(self, whole_row_squares: Mapping[Shard, Tensor] | None = None) -> None:
        """Apply each table's rule, which is not LAMB.

        Row-wise Adagrad on split rows needs `row_squares`, summed over each stripe.
        """

    def row_squares(self) -> dict[Shard, Tensor]:
        """[rows that the step moves]: the squared gradient, summed. This reads the device once."""

    def update_moments(self) -> Tensor:
        """LAMB's first half. Returns the squared norm of the direction."""

    def update_weights(self, trust_ratios: Tensor) -> Tensor:
        """LAMB's second half, with a ratio for each shard. Returns the squared norm's change."""


class JointKernel(Holder, Protocol):
    def joint_gradient(self, shards: Sequence[Shard], *, every_row: bool) -> JointGradient:
        """`shards` all hold the same passes, or all have dense buffers alone."""


def joint_gradients(
    shards: Sequence[Shard], *, for_step: bool = True
) -> tuple[list[JointGradient], list[Shard]]:
    """The gradients of `shards` in as few groups as can be, and the shards that are in none."""
    held = [shard for shard in shards if shard.gradient.is_held]
    others = [shard for shard in shards if not shard.gradient.is_held]
    sum_into_dense([shard.gradient for shard in held if shard.gradient.dense])

    groups: dict[tuple[Holder, tuple[Deferred, ...], bool, bool], list[Shard]] = defaultdict(list)
    for (kernel, passes, all_rows, has_copies), alike in groupby(held, _what_a_launch_shares):
        groups[kernel, passes, for_step and all_rows, has_copies] += alike
    joints = [
        cast(JointKernel, kernel).joint_gradient(members, every_row=every_row)
        for (kernel, _, every_row, _), members in groups.items()
    ]
    return joints, others
