"""Vectors of mixed widths in one flat tensor, each known by the position of its first value."""

from torch import Tensor


def take_vectors(flat: Tensor, positions: Tensor, width: int) -> Tensor:
    """A copy [n, width] of the vectors at `positions` [n]."""
    if not len(positions):
        return flat.new_empty(0, width)
    return flat.unfold(0, width, 1).index_select(0, positions)


def put_vectors_(flat: Tensor, positions: Tensor, vectors: Tensor) -> None:
    """Write `vectors` [n, width] at `positions` [n], where they must not overlap."""
    if len(positions):
        flat.unfold(0, vectors.shape[1], 1).index_copy_(0, positions, vectors)
