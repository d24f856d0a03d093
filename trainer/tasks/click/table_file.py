"""A table of a checkpoint as a safetensors file, a chunk at a time: it may not fit in memory."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.sharding.checkpoint.chunk_files import read_chunks


def write_table(checkpoint: Path, stored: dict[str, Any], key: str, path: Path) -> None:
    """`weight` in fp32, and for a dynamic table the `keys` of its rows."""
    (rows, dim), keys = stored[key]["shape"], stored[key].get("keys")
    key_bytes, row_bytes = 8 * rows * bool(keys), 4 * dim
    end = key_bytes + rows * row_bytes
    layout = {"weight": {"dtype": "F32", "shape": [rows, dim], "data_offsets": [key_bytes, end]}}
    if keys:
        layout["keys"] = {"dtype": "I64", "shape": [rows], "data_offsets": [0, key_bytes]}
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    with path.open("w+b") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, entries in read_chunks(checkpoint, keys, stored[keys]) if keys else ():
            file.write(entries[:, 0].contiguous().numpy().data)
        start = file.tell()
        file.truncate(start + rows * row_bytes)
        for (top, left), values in read_chunks(checkpoint, key, stored[key]):
            block = np.empty((len(values), dim), "<f4")
            file.seek(start + top * row_bytes)
            file.seek(-file.readinto(block.data), os.SEEK_CUR)  # other chunks may have columns
            block[:, left : left + values.shape[1]] = values.float().numpy()
            file.write(block.data)
