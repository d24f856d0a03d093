"""Initial values that depend on a seed and a position alone, so any rank can draw any part."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.planner.plan import Range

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
        stream = np.random.Generator(np.random.SFC64([seed, top // height]))
        draw = stream.standard_normal if distribution.shape == "normal" else stream.random
        block = draw((min(height, rows[1] - top), dim), dtype=np.float32)
        block *= distribution.scale
        block += distribution.shift
        start = max(top, rows[0])
        yield start, torch.from_numpy(block[start - top :])
