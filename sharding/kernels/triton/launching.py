"""What every launch needs on the host. Tile sizes are reasoned, and not yet tuned on a GPU."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

THREADS = 128  # of a program
LANES = 256  # of a program that works on integers, one in each lane
MOST_TILE_COLUMNS = 256  # where a program need not see a whole row
_TILE_VALUES = 1024  # 8 for each thread
_MOST_TILE_ROWS = 128
_VECTOR_BYTES = 16
_AMD = torch.version.hip is not None


class Tile(NamedTuple):
    rows: int
    columns: int

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The programs that cover a matrix."""
        return triton.cdiv(height, self.rows), triton.cdiv(width, self.columns)


def whole_row_tile(width: int, values: int) -> Tile:
    columns = triton.next_power_of_2(width)
    return Tile(min(max(1, values // columns), _MOST_TILE_ROWS), columns)


def tile_for(width: int, most_columns: int = MOST_TILE_COLUMNS) -> Tile:
    return whole_row_tile(min(width, most_columns), _TILE_VALUES)


def first_value(tensor: Tensor) -> int:
    """A tensor's address, counted in values of its dtype."""
    return tensor.data_ptr() // tensor.itemsize


def vector_width(dtype: torch.dtype, counts: Iterable[int]) -> int:
    """The values that one load can take, if rows start at sums of `counts` values."""
    return math.gcd(_VECTOR_BYTES // dtype.itemsize, *counts)


def key_dtype(largest: int) -> torch.dtype:
    """Narrow keys take half the passes to sort."""
    return torch.int32 if largest < 2**31 else torch.int64


def options(threads: int, *, amd: bool) -> dict[str, int]:
    """Left to itself, NVIDIA's assembler spills to save a few registers. AMD's warps are wider."""
    return {"num_warps": threads // 64} if amd else {"num_warps": threads // 32, "maxnreg": 128}


def launch(
    program: Any,
    grid: Sequence[int],
    *arguments: object,
    threads: int = THREADS,
    **constants: object,
) -> None:
    """Triton launches on the current device, so this makes that of the tensors current."""
    device = next(value for value in arguments if isinstance(value, Tensor)).device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        program[tuple(grid)](*arguments, **constants, **options(threads, amd=_AMD))


def launch_lanes(program: Any, lanes: int, *arguments: object, **constants: Any) -> None:
    """Launch a program that works on integers, with at least so many lanes."""
    launch(program, [triton.cdiv(lanes, LANES)], *arguments, **constants, LANES=LANES)
