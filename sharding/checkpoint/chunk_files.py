"""Reading the chunks that a manifest lists, each checked against its digest.

A chunk is raw values at a byte offset, in a safetensors file or in a .bin file of format 1.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from shardwright.sharding.checkpoint.local_parts import dense_part
from shardwright.sharding.checkpoint.manifest import damaged, reading
from shardwright.sharding.transfer import as_bytes
from shardwright.sharding.weights.stock_checkpoint import Start
from shardwright.sharding.weights.tensor import ShardedTensor

# A chunk's entry in the manifest: its "file", its byte offset there ("at"), its "digest", the index
# of its first value in the whole tensor ("start"), and its "shape".
Chunk = dict[str, Any]

_Slices = tuple[slice, ...]


def read_into(tensor: Tensor, folder: Path, key: str, stored: dict[str, Any]) -> None:
    """Fill what this rank holds of `tensor` from the chunks that overlap it."""
    if not isinstance(tensor, ShardedTensor):
        for start, part in dense_part(tensor):
            _read_part(part, start, folder, key, stored)
        return
    for placement, matrix in tensor.local_shards.items():
        start = tensor.start_of(placement)
        if isinstance(matrix, Tensor):
            _read_part(matrix, start, folder, key, stored)
            continue
        for chunk, in_chunk, (rows, columns) in _overlaps(stored, start, matrix.shape):
            values = _read_chunk(folder, key, stored, chunk)[in_chunk]
            tensor.write_shard(placement, rows.start, columns.start, values)


def _read_part(part: Tensor, start: Start, folder: Path, key: str, stored: dict[str, Any]) -> None:
    for chunk, in_chunk, in_part in _overlaps(stored, start, part.shape):
        target = part[in_part]
        if list(target.shape) == chunk["shape"] and target.is_contiguous() and target.is_cpu:
            _read_chunk_into(target, folder, key, chunk)
        else:
            target.copy_(_read_chunk(folder, key, stored, chunk)[in_chunk])


def _overlaps(
    stored: dict[str, Any], start: Start, shape: Sequence[int]
) -> Iterator[tuple[Chunk, _Slices, _Slices]]:
    """Each chunk that overlaps a part, and where the overlap lies in the chunk and in the part."""
    for chunk in stored["chunks"]:
        in_chunk = []
        in_part = []
        for axis, chunk_start in enumerate(chunk["start"]):
            low = max(chunk_start, start[axis])
            high = min(chunk_start + chunk["shape"][axis], start[axis] + shape[axis])
            if low >= high:
                break
            in_chunk.append(slice(low - chunk_start, high - chunk_start))
            in_part.append(slice(low - start[axis], high - start[axis]))
        else:
            yield chunk, tuple(in_chunk), tuple(in_part)


def read_chunks(
    folder: Path, key: str, stored: dict[str, Any], rows: tuple[int, int] | None = None
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield ([first row, first column], values [height, width]) for each chunk of a matrix.

    `rows`, a (start, stop) range, limits that to the chunks that overlap it.
    """
    for chunk in sorted(stored["chunks"], key=lambda chunk: chunk["start"]):
        top = chunk["start"][0]
        height = chunk["shape"][0]
        if height and (rows is None or (top < rows[1] and rows[0] < top + height)):
            yield chunk["start"], _read_chunk(folder, key, stored, chunk)


def dtype_of(stored: dict[str, Any]) -> torch.dtype:
    dtype = getattr(torch, stored["dtype"])
    assert isinstance(dtype, torch.dtype)
    return dtype


def raw_bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


def _read_chunk(folder: Path, key: str, stored: dict[str, Any], chunk: Chunk) -> Tensor:
    values = torch.empty(chunk["shape"], dtype=dtype_of(stored), device="cpu")
    _read_chunk_into(values, folder, key, chunk)
    return values


def _read_chunk_into(values: Tensor, folder: Path, key: str, chunk: Chunk) -> None:
    """Fill `values`, a contiguous CPU tensor of the chunk's shape."""
    path = folder / Path(chunk["file"]).name
    raw = raw_bytes(values)
    with reading(path), path.open("rb") as file:
        file.seek(chunk["at"])
        if file.readinto(raw) != len(raw):
            raise damaged(path, "is cut short")
    if xxhash.xxh3_64_hexdigest(raw) != chunk["digest"]:
        raise damaged(path, f"has changed in '{key}'")
