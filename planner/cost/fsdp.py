"""The sizes of a dense model that FSDP2 shards, in values.

FSDP2 splits each parameter by rows, and pads it until all ranks have equally many. A block is
gathered for its forward pass and again for its backward pass. The root, which has all other
parameters, is gathered once.
"""

import math
from collections.abc import Iterable

from shardwright.planner.specs.job import DenseModel, Shape


def linear_shapes(layers: Iterable[tuple[int, int]]) -> tuple[Shape, ...]:
    """Of the weights and biases of linear layers, given each one's input and output width."""
    return tuple(shape for inputs, outputs in layers for shape in ((outputs, inputs), (outputs, 1)))


def padded_values(shapes: Iterable[Shape], world_size: int) -> int:
    return sum(world_size * math.ceil(rows / world_size) * columns for rows, columns in shapes)


def local_values(dense: DenseModel, world_size: int) -> int:
    """The dense parameters that a rank keeps between steps: all, unless they are sharded."""
    if not dense.sharded:
        return dense.parameters
    units = (dense.root, *dense.blocks)
    return sum(padded_values(unit, world_size) for unit in units) // world_size


def backward_values(dense: DenseModel, world_size: int, *, first_pass: bool) -> int:
    """The most that a rank holds of gathered weights and of gradients, its own part included.

    A block in its backward pass has whole weights and gradients, and so has the root. The weights
    of the block before it are arriving, and the gradients of the block after it are leaving. In a
    step's first pass, a rank has its part of the later blocks' gradients alone.
    """
    root = padded_values(dense.root, world_size)
    blocks = [0, *(padded_values(block, world_size) for block in dense.blocks), 0]
    most = 0
    for index in range(1, len(blocks) - 1):
        before, own, after = blocks[index - 1 : index + 2]
        reduced = sum(blocks[index + 1 :]) if first_pass else root + sum(blocks)
        most = max(most, before + 2 * own + after + reduced // world_size)
    return 2 * root + most


def largest_unit_values(dense: DenseModel, world_size: int) -> int:
    """Of the root or of one block: the most that one collective carries."""
    return max(padded_values(unit, world_size) for unit in (dense.root, *dense.blocks))
