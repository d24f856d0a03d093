"""Where a kernel writes a flat message that is to go to several ranks."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Outbox(Protocol):
    """A writer calls one of the two methods, once."""

    def put(self, message: Tensor) -> None:
        """Take a message that has been made elsewhere."""

    def spans(self) -> "array[int]":
        """For C code to write fp32 values into: each part's first position, end and address."""


class StagedOutbox:
    """It keeps the message, of `size` values, as a tensor that a transport can then send."""

    message: Tensor

    def __init__(self, size: int) -> None:
        self._size = size

    def put(self, message: Tensor) -> None:
        self.message = message

    def spans(self) -> "array[int]":
        self.message = torch.empty(self._size, dtype=torch.float32, device="cpu")
        return array("q", [0, self._size, self.message.data_ptr()])


class SharedOutbox:
    """The next `sizes[r]` values of fp32 go straight into rank r's memory, at `addresses[r]`."""

    def __init__(self, sizes: Sequence[int], addresses: Sequence[int]) -> None:
        self._spans = array("q")
        self._size = 0
        for size, address in zip(sizes, addresses, strict=True):
            self._spans.extend((self._size, self._size + size, address))
            self._size += size

    def put(self, message: Tensor) -> None:
        assert message.is_cpu and message.dtype == torch.float32 and message.numel() == self._size
        message = message.contiguous()
        for first in range(0, len(self._spans), 3):
            start, stop, address = self._spans[first : first + 3]
            ctypes.memmove(address, message.data_ptr() + 4 * start, 4 * (stop - start))

    def spans(self) -> "array[int]":
        return self._spans
