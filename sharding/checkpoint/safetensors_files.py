"""Writing a rank's parts as safetensors files that torch's HuggingFaceStorageReader puts together.

That reader takes one part of a tensor from each file, so a rank's n-th file has its n-th parts.
The safetensors library would need a whole file in memory, and torch's writer drops all parts of a
tensor but a rank's last.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from shardwright.sharding.checkpoint.chunk_files import Chunk, raw_bytes
from shardwright.sharding.checkpoint.local_parts import LocalParts, Part

HEADER_METADATA = "__metadata__"  # the one name that no tensor may have

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Written(NamedTuple):
    """What a rank has written, for the manifest."""

    chunks: dict[str, list[Chunk]]  # by tensor
    files: dict[str, dict[str, Any]]  # by name: its "size", "header_size" and "header_digest"


def write_files(tensors: Mapping[str, LocalParts], folder: Path, rank: int) -> Written:
    written = Written({}, {})
    widest_first = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # keeps alignment
    for number in range(max(len(tensor.parts) for tensor in tensors.values())):
        name = f"rank_{rank}_{number}.safetensors" if number else f"rank_{rank}.safetensors"
        parts = {
            key: tensors[key].parts[number]
            for key in widest_first
            if number < len(tensors[key].parts)
        }
        header = _header(parts, tensors)
        with (folder / name).open("wb") as file:
            file.write(header)
            for key, part in parts.items():
                written.chunks.setdefault(key, []).extend(_write_part(part, file, name))
            file.flush()
            os.fsync(file.fileno())
            written.files[name] = {
                "size": file.tell(),
                "header_size": len(header),
                "header_digest": xxhash.xxh3_64_hexdigest(header),
            }
    return written


def _header(parts: Mapping[str, Part], tensors: Mapping[str, LocalParts]) -> bytes:
    """A dtype that safetensors lacks is stored as bytes, along one more axis."""
    layout: dict[str, Any] = {}
    starts = {}
    offset = 0
    for key, part in parts.items():
        dtype = tensors[key].dtype
        byte_axis = [] if dtype in _DTYPES else [dtype.itemsize]
        end = offset + math.prod(part.shape) * dtype.itemsize
        layout[key] = {
            "dtype": _DTYPES.get(dtype, "U8"),
            "shape": [*part.shape, *byte_axis],
            "data_offsets": [offset, end],
        }
        starts[key] = {"saved_offsets": [*part.start, *(0 for _ in byte_axis)]}
        offset = end
    layout[HEADER_METADATA] = {
        "format": "pt",
        "DCP_VERSION": "1.0",
        "DCP_SHARDING_INFO": json.dumps(starts),
    }
    return encode_header(layout)


def encode_header(layout: dict[str, Any]) -> bytes:
    """All that comes before the data in a safetensors file."""
    text = json.dumps(layout).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text


def _write_part(part: Part, file: BinaryIO, name: str) -> list[Chunk]:
    entries = []
    start = list(part.start)
    for chunk in part.chunks:
        values = chunk.fetch()
        raw = raw_bytes(values.cpu().contiguous())
        entry = {
            "file": name,
            "at": file.tell(),
            "digest": xxhash.xxh3_64_hexdigest(raw),
            "start": start,
            "shape": list(values.shape),
        }
        entries.append(entry | chunk.metadata)
        file.write(raw)
        if start:
            start = [start[0] + len(values), *start[1:]]
    return entries
