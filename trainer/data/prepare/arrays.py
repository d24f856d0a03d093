"""Named arrays in a scratch file, from which one can be mapped at little cost."""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


def save_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """Each is a flat NumPy array, or an Arrow array of text."""
    flat = {}
    for name, array in arrays.items():
        if isinstance(array, pa.Array):
            _, edges, text = pa.concat_arrays([array]).buffers()
            flat[f"{name}/edges"] = np.frombuffer(edges, np.int32, len(array) + 1)
            flat[f"{name}/text"] = np.frombuffer(text or b"", np.uint8)
        else:
            flat[name] = np.ascontiguousarray(array)
    places = {}
    with path.open("wb") as file:
        for name, array in flat.items():
            places[name] = array.dtype.str, len(array), file.tell()
            file.write(array.data)
            file.write(bytes(-file.tell() % 8))
        index = json.dumps(places).encode()
        file.write(index + len(index).to_bytes(8))


class SavedArrays:
    """Maps the file for as long as this or one of its arrays is alive."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._places = json.loads(self._pages[-8 - int.from_bytes(self._pages[-8:]) : -8])

    def __getitem__(self, name: str) -> Any:
        if name in self._places:
            return np.frombuffer(self._pages, *self._places[name])
        edges, text = self[f"{name}/edges"], self[f"{name}/text"]
        return pa.StringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(text))
