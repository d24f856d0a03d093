"""Initial values that depend on a seed and a position alone, so any rank can draw any part."""

from array import array
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.planner.plan import Range
from shardwright.sharding import extension
from shardwright.splitmix import GOLDEN, splitmix, splitmix_

_BLOCK_VALUES = 2**16  # each block of rows has a random stream of its own


class Distribution(NamedTuple):
    """`shift + scale * x`, for x standard normal or uniform on [0, 1)."""

    shape: Literal["normal", "uniform"]
    shift: float
    scale: float


def draw_seed() -> int:
    """A seed from torch's global generator, also under a meta device."""
    return int(torch.randint(2**62, (), device="cpu"))


def draw_rows(
    distribution: Distribution, seed: int, rows: Range, dim: int
) -> Iterator[tuple[int, Tensor]]:
    """The given rows of a table, as (first row, whole rows in fp32), a block at a time."""
    height = max(1, _BLOCK_VALUES // dim)
    for top in range(rows[0] // height * height, rows[1], height):
        count = min(height, rows[1] - top)
        block = _draw(distribution, np.random.SFC64([seed, top // height]), count * dim)
        start = max(top, rows[0])
        yield start, block.view(count, dim)[start - top :]


def _draw(distribution: Distribution, bits: np.random.SFC64, count: int) -> Tensor:
    if distribution.shape == "uniform" and extension.load(
        extension.TABLES
    ):  # the same, but quicker
        values = torch.empty(count + 1, dtype=torch.float32, device="cpu")
        state = array("Q", bits.state["state"]["state"].tobytes())
        moves = array("d", (distribution.scale, distribution.shift))
        extension.call(extension.TABLES, "draw_uniform", state, values, count, moves)
        return values[:count]
    stream = np.random.Generator(bits)
    draw = stream.standard_normal if distribution.shape == "normal" else stream.random
    block = draw(count, dtype=np.float32)
    block *= distribution.scale
    block += distribution.shift
    return torch.from_numpy(block)


def draw_for_keys(
    distribution: Distribution, seed: int, keys: NDArray[np.int64], dim: int
) -> Tensor:
    """A row in fp32 for each key, from a uniform distribution. 64 random bits make two values."""
    assert distribution.shape == "uniform"
    starts = splitmix_(splitmix(keys) + np.uint64(seed))
    bits = splitmix_(starts[:, None] + np.arange(1, (dim + 3) // 2, dtype=np.uint64) * GOLDEN)
    values = (bits.view(np.uint32)[:, :dim] >> np.uint32(8)).view(np.int32).astype(np.float32)
    values *= distribution.scale / 2**24
    values += distribution.shift
    return torch.from_numpy(values)
