"""An exported table: its file, mapped from disk, under the rows that deltas have changed."""

import copy
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor


def decoded(tensors: dict[str, Tensor], places: Tensor | slice) -> Tensor:
    """These rows of a file's `weight` in fp32. In int8, each row has a `scale`."""
    rows = tensors["weight"][places].float()
    return rows * tensors["scale"][places, None] if "scale" in tensors else rows


def find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The places [n] of `wanted` [n] among ascending `keys`, and whether each is there."""
    if not len(keys):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return places, keys[places] == wanted


class TableRows:
    """An id is the number of a row, or in a dynamic table a key. An instance never changes."""

    def __init__(self, path: Path) -> None:
        self._file = load_file(path)  # which maps it
        self._height, self.dim = self._file["weight"].shape
        self.dynamic = "keys" in self._file
        self._changed = torch.empty(0, dtype=torch.int64)  # ascending ids
        self._changed_rows = torch.empty(0, self.dim)
        self._changed_held = torch.empty(0, dtype=torch.bool)  # False: the key was dropped

    def with_delta(self, path: Path) -> Self:
        """The delta's rows are copied into memory."""
        delta = load_file(path)
        dropped = delta["dropped"]
        ids = torch.cat([delta["ids"], dropped])
        rows = torch.cat([decoded(delta, slice(None)), torch.zeros(len(dropped), self.dim)])
        held = torch.arange(len(ids)) < len(delta["ids"])
        unchanged = ~torch.isin(self._changed, ids)
        table = copy.copy(self)
        table._changed, order = torch.cat([self._changed[unchanged], ids]).sort()
        table._changed_rows = torch.cat([self._changed_rows[unchanged], rows])[order]
        table._changed_held = torch.cat([self._changed_held[unchanged], held])[order]
        return table

    def take(self, ids: Tensor) -> Tensor:
        """[n, dim] in fp32 for `ids` [n]. One that has no row gets zeros."""
        if not (self.dynamic or len(self._changed)):
            return decoded(self._file, ids)
        places, in_file = self._in_file(ids)
        rows = torch.zeros(len(ids), self.dim)
        rows[in_file] = decoded(self._file, places[in_file])
        places, is_changed = find(self._changed, ids)
        rows[is_changed] = self._changed_rows[places[is_changed]]
        return rows

    def holds(self, ids: Tensor) -> Tensor:
        """Whether each of `ids` [n] has a row."""
        _, held = self._in_file(ids)
        places, is_changed = find(self._changed, ids)
        held[is_changed] = self._changed_held[places[is_changed]]
        return held

    def ids(self) -> Tensor:
        """All that have a row, in ascending order."""
        ids = self._file["keys"] if self.dynamic else torch.arange(self._height)
        if not len(self._changed):
            return ids
        _, is_changed = find(self._changed, ids)
        return torch.cat([ids[~is_changed], self._changed[self._changed_held]]).sort().values

    def whole(self) -> tuple[Tensor, Tensor | None]:
        """All rows in fp32, and a dynamic table's keys. That ends with zeros, for any other key."""
        if not (self.dynamic or len(self._changed)):
            return decoded(self._file, slice(None)), None
        if not self.dynamic:
            return self.take(self.ids()), None
        keys = self.ids()
        rows = torch.cat([self.take(keys), torch.zeros(1, self.dim)])
        return rows, torch.cat([keys, torch.tensor([2**63 - 1])])

    def _in_file(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return find(self._file["keys"], ids) if self.dynamic else (ids, ids < self._height)
