"""Index arithmetic on ranges that lie end to end. None of it reads the device."""

import torch
from torch import Tensor


def cumulative(counts: Tensor) -> Tensor:
    """[n + 1]: where each of the ranges of `counts` [n] starts, and where the last one ends."""
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def sums_between(values: Tensor, edges: Tensor) -> Tensor:
    """[n]: the sum of `values` between each two neighbours in `edges` [n + 1]."""
    return cumulative(values)[edges].diff()


def enumerate_ranges(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of the `total` members of the ranges: its range's number, and its place there."""
    number = torch.repeat_interleave(counts, output_size=total)
    return number, torch.arange(total, device=counts.device) - cumulative(counts)[number]


def concatenated_ranges(starts: Tensor, counts: Tensor, total: int) -> Tensor:
    """[total]: `counts[i]` consecutive numbers from `starts[i]` on, for each i in turn."""
    number, place = enumerate_ranges(counts, total)
    return starts[number] + place


def transposed(counts: Tensor, total: int) -> Tensor:
    """An index [total] that lists column by column the ranges of `counts`, which lie row by row."""
    starts = cumulative(counts.flatten())[:-1].view(counts.shape)
    return concatenated_ranges(starts.t().flatten(), counts.t().flatten(), total)


def differs_from_last(values: Tensor) -> Tensor:
    """A mask [n] of the `values` [n] that start a run of equal ones."""
    return torch.cat([torch.ones_like(values[:1], dtype=torch.bool), values[1:] != values[:-1]])


def positions_of(mask: Tensor, count: int) -> Tensor:
    """[count]: where `mask` is set, which is in just so many places."""
    return torch.nonzero_static(mask, size=count).view(-1)
