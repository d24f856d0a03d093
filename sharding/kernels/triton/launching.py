"""What every launch needs on the host. Tile sizes are reasoned, and not yet tuned on a GPU."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import triton
from torch import Tensor

LANES = 256  # of a program that works on integers, one in each lane
MOST_TILE_COLUMNS = 256  # where a program need not see a whole row
_TILE_VALUES = 1024  # 8 for each thread of four warps
_MOST_TILE_ROWS = 128
_VECTOR_BYTES = 16


class Tile(NamedTuple):
    rows: int
    columns: int

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The programs that cover a matrix."""
        return programs(height, self.rows), programs(width, self.columns)


def whole_row_tile(width: int, values: int) -> Tile:
    columns = triton.next_power_of_2(width)
    return Tile(min(max(1, values // columns), _MOST_TILE_ROWS), columns)


def tile_for(width: int, most_columns: int = MOST_TILE_COLUMNS) -> Tile:
    return whole_row_tile(min(width, most_columns), _TILE_VALUES)


def programs(count: int, each: int = LANES) -> int:
    return -(-count // each)


def first_value(tensor: Tensor) -> int:
    """A tensor's address, counted in values of its dtype."""
    return tensor.data_ptr() // tensor.itemsize


def vector_width(dtype: torch.dtype, counts: Iterable[int]) -> int:
    """The values that one load can take, if rows start at sums of `counts` values."""
    return math.gcd(_VECTOR_BYTES // dtype.itemsize, *counts)


def key_dtype(largest: int) -> torch.dtype:
    """Narrow keys take half the passes to sort."""
    return torch.int32 if largest < 2**31 else torch.int64


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
