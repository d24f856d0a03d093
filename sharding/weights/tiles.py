"""A matrix in tiles, and the collectives that move it. All of it is differentiable.

A tile is a plain tensor, so torch's autograd does the work on each rank. The gradient of a tile is
that of the sum of all ranks' losses.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Range, ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.tables.layout import Layout, overlap
from shardwright.sharding.transfer import as_bytes


class Window(NamedTuple):
    """A rectangle of a matrix."""

    rows: Range
    columns: Range

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows[1] - self.rows[0], self.columns[1] - self.columns[0]

    def transposed(self) -> "Window":
        return Window(self.columns, self.rows)

    def overlap(self, other: "Window | ShardPlan") -> "Window | None":
        rows = overlap(self.rows, other.rows)
        columns = overlap(self.columns, other.columns)
        return Window(rows, columns) if rows and columns else None

    def moved(self, down: int, right: int) -> "Window":
        (top, bottom), (left, end) = self
        return Window((top + down, bottom + down), (left + right, end + right))

    def within(self, outer: "Window | ShardPlan") -> "Window":
        """The same rectangle, counted from the corner of `outer`."""
        return self.moved(-outer.rows[0], -outer.columns[0])

    def of(self, matrix: Tensor) -> Tensor:
        """The view. A matrix of one row or column is broadcast to any."""
        if matrix.shape == self.shape:
            return matrix
        rows, columns = (
            slice(min(1, stop - start)) if size == 1 else slice(start, stop)
            for size, (start, stop) in zip(matrix.shape, self, strict=True)
        )
        return matrix[rows, columns]


def window_of(tile: ShardPlan) -> Window:
    return Window(tile.rows, tile.columns)


def all_of(shape: Sequence[int]) -> Window:
    return Window((0, shape[0]), (0, shape[1]))


@dataclass(frozen=True, eq=False)
class Tiles:
    """This rank's `parts` of a matrix that was computed from the table `name`.

    `stub` is a tile of shape [0, 0] that every rank has, and takes through every op. It gives the
    dtype, and keeps a rank with no parts in the same autograd graph as the others.

    An owner computes its tiles for all ranks, with its own arguments. So `digest` sums up those
    arguments, and each collective checks that the ranks agree on it.
    """

    name: str
    layout: Layout
    parts: dict[ShardPlan, Tensor]
    stub: Tensor
    digest: int = 0

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        parts = {tile: function(part) for tile, part in self.parts.items()}
        return replace(self, parts=parts, stub=function(self.stub))

    def noting(self, *arguments: object) -> Self:
        """With `arguments` in the digest. Parameters are taken to be the same on all ranks."""
        if self.layout.comm.size == 1:
            return self
        digest = xxhash.xxh3_64(seed=self.digest)
        for argument in arguments:
            if not isinstance(argument, Tensor):
                digest.update(repr(argument).encode())
            elif not isinstance(argument, nn.Parameter):
                values = argument.detach().to("cpu", memory_format=torch.contiguous_format)
                digest.update(as_bytes(values.contiguous()).numpy().data)
        return replace(self, digest=digest.intdigest() >> 1)

    def transposed(self) -> Self:
        parts = {ShardPlan(t.rank, t.columns, t.rows): part.t() for t, part in self.parts.items()}
        return replace(self, layout=self.layout.transposed(), parts=parts)

    def window(self, window: Window) -> Self:
        if window == all_of(self.layout.shape):
            return self
        parts = {
            ShardPlan(self.layout.comm.rank, *inner.within(window)): values
            for inner, values in self.pieces(window)
        }
        return replace(self, layout=self.layout.window(*window), parts=parts).noting(window)

    def pieces(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        """Views of what this rank has of `window`, stripe after stripe, and where each lies."""
        for tile in self.layout.local_tiles:
            if inner := window.overlap(tile):
                yield inner, inner.within(tile).of(self.parts[tile])

    def agree(self, what: str, numbers: Sequence[int] = ()) -> tuple[Communicator, Numbers]:
        """Begin the collective `what`. Returns its communicator, and all ranks' `numbers`."""
        name = f"{what} of table '{self.name}'"
        comm = self.layout.comm.named(name)
        details = f"in {self.stub.dtype}, {'with' if self.learns else 'without'} a gradient"
        whole = comm.whole
        rows = whole.agree(details, np.array([[self.digest, *numbers]] * whole.size, np.int64))
        if (rows[:, 0] != self.digest).any():
            raise ShardwrightError(
                f"the ranks gave different values to an op on table '{self.name}', before {what}. "
                "Each rank computes its own rows for all, so all must give the same. For values "
                "from a rank's batch, look rows up first, or take a product such as h @ weight.T."
            )
        return comm, rows[comm.members, 1:]

    @property
    def learns(self) -> bool:
        return self.stub.requires_grad and torch.is_grad_enabled()

    def exchange(
        self, comm: Communicator, outgoing: Sequence[Sequence[Tensor]], receive: Sequence[int]
    ) -> Tensor:
        """Send rank r the tensors `outgoing[r]`. Returns the flat message that arrives."""
        send = [sum(map(Tensor.numel, tensors)) for tensors in outgoing]
        flat = [tensor.reshape(-1) for tensors in outgoing for tensor in tensors]
        message = torch.cat([self.stub.reshape(-1), *flat])
        arrived: Tensor = _AllToAll.apply(message, comm, self.name, send, list(receive))
        return arrived

    def gather(self, window: Window | None = None) -> Tensor:
        """The plain matrix, or a `window` of it that each rank chooses for itself. Collective."""
        window = window or all_of(self.layout.shape)
        comm, bounds = self.agree("gathering values", [*window.rows, *window.columns])
        wanted = [
            [Window((top, bottom), (left, end))] for top, bottom, left, end in bounds.tolist()
        ]
        (matrix,), _ = self._fetch(comm, wanted)
        return matrix

    def moved_to(self, layout: Layout) -> Self:
        """The same matrix in other tiles. Collective, unless all that a rank needs is its own."""
        own = self.layout.comm
        if own.size == 1 or layout.comm.size == 1:
            if layout == self.layout and own.size == layout.comm.size:
                return self
            whole = self.gather()
            parts = {tile: window_of(tile).of(whole) for tile in layout.local_tiles}
            return replace(self, layout=layout, parts=parts, stub=whole[:0, :0])
        if own.group is not layout.comm.group:
            raise ShardwrightError(
                f"table '{self.name}' meets one that is sharded over another process group"
            )
        if layout == self.layout:
            return self
        comm, _ = self.agree("moving values")
        wanted = [list(map(window_of, tiles)) for tiles in layout.tiles_by_rank]
        matrices, stub = self._fetch(comm, wanted)
        parts = dict(zip(layout.local_tiles, matrices, strict=True))
        return replace(self, layout=layout, parts=parts, stub=stub)

    def with_whole_rows(self) -> Self:
        """Collective if its columns are cut."""
        return self.moved_to(self.layout.with_whole_rows(self.layout.shape[1]))

    def _fetch(
        self, comm: Communicator, wanted: Sequence[Sequence[Window]]
    ) -> tuple[list[Tensor], Tensor]:
        """A matrix for each window that this rank wants, and a stub."""
        outgoing = [
            [values for window in windows for _, values in self.pieces(window)]
            for windows in wanted
        ]
        grids = [self.layout.window(*window).stripes for window in wanted[comm.rank]]
        sizes: list[list[int]] = [[] for _ in range(comm.size)]
        for tile in (tile for grid in grids for stripe in grid for tile in stripe):
            sizes[tile.rank].append(tile.height * tile.width)
        arrived = self.exchange(comm, outgoing, list(map(sum, sizes)))
        pieces = pieces_by_rank(arrived, sizes)
        matrices = []
        for window, grid in zip(wanted[comm.rank], grids, strict=True):
            stripes = [
                _join([next(pieces[t.rank]).view(t.height, t.width) for t in stripe], 1)
                for stripe in grid
                if stripe
            ]
            matrices.append(_join(stripes, 0) if stripes else arrived[:0].view(window.shape))
        return matrices, arrived[:0].view(0, 0)


def pieces_by_rank(message: Tensor, sizes: Sequence[Sequence[int]]) -> list[Iterator[Tensor]]:
    """The flat pieces of a message, in which rank r has sent some of `sizes[r]` values."""
    pieces = iter(torch.unsafe_split_with_sizes(message, [n for own in sizes for n in own] or [0]))
    return [iter([next(pieces) for _ in own]) for own in sizes]


def _join(matrices: list[Tensor], dim: int) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim)


@runs_eagerly
class _AllToAll(torch.autograd.Function):
    """After an `agree`. In backward the gradients go the other way."""

    @staticmethod
    def forward(
        ctx: Any,
        message: Tensor,
        comm: Communicator,
        name: str,
        send: list[int],
        receive: list[int],
    ) -> Tensor:
        ctx.comm = comm.named(f"the backward pass of an op on table '{name}'")
        ctx.call = comm.calls
        ctx.sizes = receive, send
        if comm.size == 1:  # an input that is returned as it is could not be changed in place
            ctx.mark_dirty(message)
        return comm.all_to_all_announced(message, send, receive).wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.comm.agree(f"of call {ctx.call}")
        return ctx.comm.all_to_all_announced(gradient, *ctx.sizes).wait(), None, None, None, None
