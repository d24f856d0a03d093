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
    """Yield a table's `rows` a block at a time, as (first row, fp32 values [height, dim])."""
    height = max(1, _BLOCK_VALUES // dim)
    for top in range(rows[0] // height * height, rows[1], height):
        count = min(height, rows[1] - top)
        block = _draw(distribution, np.random.SFC64([seed, top // height]), count * dim)
        start = max(top, rows[0])
        yield start, block.view(count, dim)[start - top :]


def _draw(distribution: Distribution, bit_generator: np.random.SFC64, count: int) -> Tensor:
    """[count] values in fp32. The C kernel gives the same ones as NumPy, but is quicker."""
    if distribution.shape == "uniform" and extension.load(extension.TABLES):
        values = torch.empty(count + 1, dtype=torch.float32, device="cpu")
        state = array("Q", bit_generator.state["state"]["state"].tobytes())
        scale_and_shift = array("d", (distribution.scale, distribution.shift))
        extension.call(extension.TABLES, "draw_uniform", state, values, count, scale_and_shift)
        return values[:count]
    stream = np.random.Generator(bit_generator)
    draw = stream.standard_normal if distribution.shape == "normal" else stream.random
    block = draw(count, dtype=np.float32)
    block *= distribution.scale
    block += distribution.shift
    return torch.from_numpy(block)


def draw_for_keys(
    distribution: Distribution, seed: int, keys: NDArray[np.int64], dim: int
) -> Tensor:
    """A uniform row in fp32 for each of `keys` [n]: [n, dim]. 64 random bits make two values."""
    assert distribution.shape == "uniform"
    starts = splitmix_(splitmix(keys) + np.uint64(seed))
    counters = np.arange(1, (dim + 1) // 2 + 1, dtype=np.uint64)
    bits = splitmix_(starts[:, None] + counters * GOLDEN)
    upper_24_bits = bits.view(np.uint32)[:, :dim] >> np.uint32(8)
    values = upper_24_bits.view(np.int32).astype(np.float32)
    values *= distribution.scale / 2**24
    values += distribution.shift
    return torch.from_numpy(values)
