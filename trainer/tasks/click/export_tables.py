"""A table of an export in a precision, whole or as its change, and a block of rows at a time."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.checkpoint.chunk_files import raw_bytes
from shardwright.sharding.checkpoint.safetensors_files import encode_header
from shardwright.trainer.tasks.click.standalone.table_rows import TableRows, decoded, find

_INT8_LIMIT = 127
_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.int64: "I64"}


class Change(NamedTuple):
    """Of one table, in rows."""

    rows: int
    written: int
    dropped: int


def encoded(rows: Tensor, precision: str) -> dict[str, Tensor]:
    """The tensors that a file has for `rows` [n, dim]. `decoded` reads them."""
    if precision != "int8":
        return {"weight": rows.bfloat16() if precision == "bf16" else rows}
    scale = rows.abs().amax(1) / _INT8_LIMIT
    steps = (rows / scale[:, None]).nan_to_num_(0).round_().clamp_(-_INT8_LIMIT, _INT8_LIMIT)
    return {"scale": scale, "weight": steps.to(torch.int8)}


class SourceTable:
    """A table's file in fp32, mapped from disk, and read in the order of its ids."""

    def __init__(self, path: Path) -> None:
        tensors = load_file(path)
        self._weight = tensors["weight"]
        self.dim = self._weight.shape[1]
        self.dynamic = "keys" in tensors
        self.ids = self._places = torch.arange(0 if self.dynamic else len(self._weight))
        if self.dynamic:
            self.ids, self._places = tensors["keys"].sort()

    def write_whole(self, path: Path, precision: str) -> None:
        self._write(path, precision, self._places, {"keys": self.ids} if self.dynamic else {})

    def write_change(self, path: Path, precision: str, base: TableRows) -> Change:
        """The rows that differ from those of `base` once they are encoded, and the dropped keys."""
        differs = torch.empty(len(self.ids), dtype=torch.bool)
        for block, tensors in self._blocks(self._places, precision):
            ids = self.ids[block]
            held = base.holds(ids)
            rows = decoded(tensors, held).view(torch.int32)
            differs[block] = True
            differs[block][held] = (rows != base.take(ids[held]).view(torch.int32)).any(1)
        earlier = base.ids()
        dropped = earlier[~find(self.ids, earlier)[1]]
        changed = self.ids[differs]
        self._write(path, precision, self._places[differs], {"ids": changed, "dropped": dropped})
        return Change(len(self.ids), len(changed), len(dropped))

    def _blocks(self, places: Tensor, precision: str) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        for block in row_blocks(len(places), self.dim):
            yield block, encoded(self._weight[places[block]], precision)

    def _write(self, path: Path, precision: str, places: Tensor, ids: dict[str, Tensor]) -> None:
        """Wider types come first in the file, so that each tensor is aligned when it is mapped."""
        layout = {}
        starts = {}
        end = 0
        for name, tensor in (ids | encoded(self._weight[:0], precision)).items():
            shape = list(tensor.shape) if name in ids else [len(places), *tensor.shape[1:]]
            starts[name] = end
            end += math.prod(shape) * tensor.element_size()
            span = [starts[name], end]
            layout[name] = {
                "dtype": _TYPE_NAMES[tensor.dtype],
                "shape": shape,
                "data_offsets": span,
            }
        with path.open("wb") as file:
            header_bytes = file.write(encode_header(layout))
            for tensors in chain([ids], (each for _, each in self._blocks(places, precision))):
                for name, tensor in tensors.items():
                    file.seek(header_bytes + starts[name])
                    starts[name] += file.write(raw_bytes(tensor.contiguous()))
