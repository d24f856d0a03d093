"""A table of a checkpoint as a safetensors file, a chunk at a time: it may not fit in memory."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.sharding.checkpoint.chunk_files import read_chunks
from shardwright.sharding.checkpoint.safetensors_files import encode_header


def write_table(checkpoint: Path, stored: dict[str, Any], key: str, path: Path) -> None:
    """Write `weight` [rows, dim] in fp32, and for a dynamic table the `keys` [rows] of its rows.

    `stored` is the manifest's "tensors", and `key` the table's name in it.
    """
    rows, dim = stored[key]["shape"]
    keys_name = stored[key].get("keys")
    key_bytes = 8 * rows if keys_name else 0
    row_bytes = 4 * dim
    end = key_bytes + rows * row_bytes
    layout = {"weight": {"dtype": "F32", "shape": [rows, dim], "data_offsets": [key_bytes, end]}}
    if keys_name:
        layout["keys"] = {"dtype": "I64", "shape": [rows], "data_offsets": [0, key_bytes]}
    with path.open("w+b") as file:
        file.write(encode_header(layout))
        if keys_name:
            for _, entries in read_chunks(checkpoint, keys_name, stored[keys_name]):
                file.write(entries[:, 0].contiguous().numpy().data)
        start = file.tell()
        file.truncate(start + rows * row_bytes)
        for (top, left), values in read_chunks(checkpoint, key, stored[key]):
            # Read the rows first, since other chunks may have written other columns of them.
            block = np.empty((len(values), dim), "<f4")
            file.seek(start + top * row_bytes)
            bytes_read = file.readinto(block.data)
            file.seek(-bytes_read, os.SEEK_CUR)
            block[:, left : left + values.shape[1]] = values.float().numpy()
            file.write(block.data)
