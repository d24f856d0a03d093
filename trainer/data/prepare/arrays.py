"""Named arrays in a scratch file, from which one can be mapped at little cost; and Arrow files.

A scratch file holds the arrays, each padded to 8 bytes, then a JSON index with the dtype, length
and offset of each, and last the size of that index in 8 bytes.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


def save_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """Each array is a flat NumPy array, or an Arrow array of text."""
    flat = {}
    for name, array in arrays.items():
        if isinstance(array, pa.Array):
            _, offsets, text = pa.concat_arrays([array]).buffers()
            flat[f"{name}/edges"] = np.frombuffer(offsets, np.int32, len(array) + 1)
            flat[f"{name}/text"] = np.frombuffer(text or b"", np.uint8)
        else:
            flat[name] = np.ascontiguousarray(array)
    index = {}
    with path.open("wb") as file:
        for name, array in flat.items():
            index[name] = array.dtype.str, len(array), file.tell()
            file.write(array.data)
            file.write(bytes(-file.tell() % 8))
        index_json = json.dumps(index).encode()
        file.write(index_json + len(index_json).to_bytes(8))


class SavedArrays:
    """Maps the file for as long as this or one of its arrays is alive."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        index_bytes = int.from_bytes(self._map[-8:])
        self._index = json.loads(self._map[-8 - index_bytes : -8])

    def __getitem__(self, name: str) -> Any:
        if name in self._index:
            dtype, count, offset = self._index[name]
            return np.frombuffer(self._map, dtype, count, offset)
        offsets = self[f"{name}/edges"]
        text = self[f"{name}/text"]
        return pa.StringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text)
        )


def write_arrow(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


def read_arrow(path: Path) -> pa.Table:
    with pa.ipc.open_file(path) as file:
        return file.read_all()
