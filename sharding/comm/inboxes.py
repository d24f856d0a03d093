"""Memory of this rank that the other ranks of its host write their messages into.

Each rank has one anonymous memory file, which the others map. Its untouched pages cost nothing.
"""

import contextlib
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_IDLE_MESSAGES = 256  # a block that so many messages have not needed gives its pages back


class MemoryFile:
    """A memory file that its owner may lengthen. It takes the descriptor over."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._pages: mmap.mmap | None = None
        self._address = 0

    def mapped(self, end: int) -> mmap.mmap:
        """The file's pages. They are mapped anew if they stop short of byte `end`."""
        if self._pages is None or end > len(self._pages):
            self._pages = mmap.mmap(self.descriptor, 0)
            self._address = np.frombuffer(self._pages, np.uint8).ctypes.data
        return self._pages

    def address_of(self, offset: int, nbytes: int) -> int:
        """The address of `nbytes` bytes from `offset` on. It holds until the next call."""
        if nbytes:
            self.mapped(offset + nbytes)
        return self._address + offset


class _Block(NamedTuple):
    offset: int
    capacity: int  # in bytes, a power of two
    last_message: int | None  # the number of the last that it held. None: it has no pages


class Inboxes:
    """Hands out blocks of this rank's file. A block is free again once its tensor has gone."""

    def __init__(self) -> None:
        self.file = MemoryFile(os.memfd_create("shardwright"))
        self._end = 0
        self._messages = 0
        self._free: list[_Block] = []  # the one that was freed last comes last

    def take(self, size: int) -> tuple[Tensor, int]:
        """An uninitialised tensor of `size` fp32 values, and its offset in the file."""
        if not size:
            return torch.empty(0, dtype=torch.float32, device="cpu"), 0
        self._messages += 1
        offset, capacity, _ = self._block_for(4 * size)
        values = np.frombuffer(self.file.mapped(offset + capacity), np.float32, size, offset)
        weakref.finalize(values, self._free.append, _Block(offset, capacity, self._messages))
        self._release_idle()
        return torch.from_numpy(values), offset

    def _block_for(self, nbytes: int) -> _Block:
        """Sizes vary from step to step, so a block of twice the capacity serves too."""
        capacity = max(mmap.PAGESIZE, 1 << (nbytes - 1).bit_length())
        for number in reversed(range(len(self._free))):
            if capacity <= self._free[number].capacity <= 2 * capacity:
                return self._free.pop(number)
        block = _Block(self._end, capacity, None)
        self._end += capacity
        if self._end > os.fstat(self.file.descriptor).st_size:
            os.ftruncate(self.file.descriptor, 2 * self._end)  # so that it is seldom mapped anew
        return block

    def _release_idle(self) -> None:
        for number, block in enumerate(self._free):
            if block.last_message and self._messages - block.last_message > _IDLE_MESSAGES:
                pages = self.file.mapped(block.offset + block.capacity)
                with contextlib.suppress(OSError):  # a sandbox may not offer this
                    pages.madvise(mmap.MADV_REMOVE, block.offset, block.capacity)
                self._free[number] = block._replace(last_message=None)
