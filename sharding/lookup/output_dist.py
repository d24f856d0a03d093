"""Between a lookup's output and the message that holds each owner's part of it."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.lookup.input_dist import Route


class _Segment(NamedTuple):
    """Columns of an owner's results, and where they go in the output."""

    later_stripe: bool  # the first stripe is copied and later ones are added
    owner: int
    start: int
    target: int
    width: int


class OutputLayout:
    """A message is flat: for each owner in turn, [bags, the columns of its lanes]."""

    def __init__(self, route: Route, edges: list[int], *, compiled: bool) -> None:
        self.widths = [sum(lane.place.width for lane in lanes) for lanes in route.lanes]
        self._segments, self._compiled = _segments(route, edges), compiled
        before, self._words = [0, *accumulate(self.widths)], array("q")
        for later_stripe, owner, *columns in self._segments:
            self._words.extend((later_stripe, before[owner], self.widths[owner], *columns))

    def unpack(self, message: Tensor, output: Tensor) -> None:
        if not self._in_one_call(message, output, None):
            parts = self._by_owner(message, len(output))
            for later_stripe, owner, start, target, width in self._segments:
                columns, part = (
                    output.narrow(1, target, width),
                    parts[owner].narrow(1, start, width),
                )
                (columns.add_ if later_stripe else columns.copy_)(part)

    def pack(self, gradient: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        """The message that gives each owner its columns of the output's gradient, scaled."""
        message = gradient.new_empty(gradient.shape[0] * sum(self.widths), dtype=dtype)
        if not self._in_one_call(message, gradient, array("d", [scale])):
            parts = self._by_owner(message, len(gradient))
            for _, owner, start, target, width in self._segments:
                columns = parts[owner].narrow(1, start, width)
                torch.mul(gradient.narrow(1, target, width), scale, out=columns)
        return message

    def _in_one_call(self, message: Tensor, matrix: Tensor, scale: extension.Argument) -> bool:
        plain = message.dtype == matrix.dtype == torch.float32 and matrix.stride(1) == 1
        if self._compiled and plain:
            sizes = matrix.shape[0], matrix.stride(0)
            segments = self._words, len(self._segments)
            extension.call(
                extension.TABLES, "move_columns", *segments, message, matrix, *sizes, scale
            )
        return self._compiled and plain

    def _by_owner(self, message: Tensor, count: int) -> list[Tensor]:
        parts = message.split_with_sizes([count * width for width in self.widths])
        return [part.view(count, width) for part, width in zip(parts, self.widths, strict=True)]


def _segments(route: Route, edges: list[int]) -> list[_Segment]:
    segments: list[_Segment] = []
    for owner, lanes in enumerate(route.lanes):
        start = 0
        for feature, stripe, place in lanes:
            new = _Segment(stripe > 0, owner, start, edges[feature] + place.columns[0], place.width)
            start += place.width
            last = segments[-1] if segments else None
            if last and last[:2] == new[:2] and last.target + last.width == new.target:
                segments[-1] = last._replace(width=last.width + new.width)
            else:
                segments.append(new)
    return sorted(segments, key=lambda segment: segment.later_stripe)
