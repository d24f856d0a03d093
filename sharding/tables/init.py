"""Initial values that depend on a seed and a position alone, so any rank can draw any part."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, starmap
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.host import own_cores
from shardwright.planner.plan import Range
from shardwright.sharding import extension, transfer
from shardwright.splitmix import GOLDEN, splitmix, splitmix_

_BLOCK_VALUES = 2**16  # each block of rows has a random stream of its own
_CHUNK_BLOCKS = 8  # a thread's task, and one upload: 2 MiB
_MOST_THREADS = 8  # each has a chunk of pinned memory
_MOST_UPLOADS = 2
_CPU = torch.device("cpu")


class Distribution(NamedTuple):
    """`shift + scale * x`, for x standard normal or uniform on [0, 1)."""

    shape: Literal["normal", "uniform"]
    shift: float
    scale: float


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from `generator`, or from the CPU's global one, whatever the default device."""
    device = _CPU if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def draw_rows(
    distribution: Distribution, seed: int, rows: Range, dim: int, device: torch.device = _CPU
) -> Iterator[tuple[int, Tensor]]:
    """Yield a table's `rows` a chunk at a time, as (first row, fp32 values [height, dim]).

    The host draws them, so every device gets the same bits. While a chunk travels to `device`,
    threads draw the next ones.
    """
    chunk_height = _block_height(dim) * _CHUNK_BLOCKS
    tops = range(rows[0] // chunk_height * chunk_height, rows[1], chunk_height)
    chunks = [(max(top, rows[0]), min(top + chunk_height, rows[1])) for top in tops]
    threads = min(own_cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "shardwright-init") as pool:

        def start(top: int, bottom: int) -> tuple[Tensor, Future[None]]:
            values = transfer.staging((bottom - top, dim), torch.float32, device)
            return values, pool.submit(_draw_into, values.numpy(), distribution, seed, top)

        started = starmap(start, chunks)
        under_way = deque(islice(started, threads))
        uploads: deque[Callable[[], None]] = deque()
        for top, _ in chunks:
            values, drawn = under_way.popleft()
            drawn.result()
            if len(uploads) == _MOST_UPLOADS:  # each holds its pinned memory until it has run
                wait_for_oldest_upload = uploads.popleft()
                wait_for_oldest_upload()
            under_way.extend(islice(started, 1))
            values = transfer.upload(values, device)
            uploads.append(transfer.fence(device))
            yield top, values


def _block_height(dim: int) -> int:
    return max(1, _BLOCK_VALUES // dim)


def _draw_into(
    values: NDArray[np.float32], distribution: Distribution, seed: int, top: int
) -> None:
    """Fill `values` [n, dim] with the n rows from `top` on."""
    bottom = top + len(values)
    dim = values.shape[1]
    height = _block_height(dim)
    for block_top in range(top // height * height, bottom, height):
        start = max(block_top, top)
        stop = min(block_top + height, bottom)
        bit_generator = np.random.SFC64([seed, block_top // height])
        block = _draw(distribution, bit_generator, (stop - block_top) * dim).reshape(-1, dim)
        values[start - top : stop - top] = block[start - block_top :]


def _draw(
    distribution: Distribution, bit_generator: np.random.SFC64, count: int
) -> NDArray[np.float32]:
    """[count] values. The C kernel gives the same ones as NumPy, but is quicker."""
    if distribution.shape == "uniform" and extension.load(extension.TABLES):
        values = np.empty(count + 1, np.float32)
        state = array("Q", bit_generator.state["state"]["state"].tobytes())
        scale_and_shift = array("d", (distribution.scale, distribution.shift))
        extension.call(extension.TABLES, "draw_uniform", state, values, count, scale_and_shift)
        return values[:count]
    stream = np.random.Generator(bit_generator)
    draw = stream.standard_normal if distribution.shape == "normal" else stream.random
    block = draw(count, dtype=np.float32)
    block *= distribution.scale
    block += distribution.shift
    return block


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
