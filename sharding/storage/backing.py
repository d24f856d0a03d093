"""What lies behind a cache, and the thread that moves rows to and from it."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.sharding import transfer
from shardwright.sharding.storage.hash_index import Integers

Records = NDArray[np.uint8]  # [rows, bytes]: a row's weights and optimizer state, side by side

_THREAD_NAME = "shardwright-tier"


class Backing(Protocol):
    """Where all rows are kept. It sees host memory alone, and is called from one thread."""

    def read(self, rows: Integers, records: Records) -> None:
        """Fill the contiguous `records` with these rows."""

    def write(self, rows: Integers, records: Records) -> None: ...


@functools.cache
def _shared_thread(pid: int) -> ThreadPoolExecutor:
    """It is cached by `pid`, since a forked process does not inherit threads."""
    return ThreadPoolExecutor(1, _THREAD_NAME)


class BackingQueue:
    """Reads and writes `backing` in turn on a thread, so a read sees the writes before it.

    Records are uint8 tensors [rows, `record_bytes`]. Every read has a new buffer, which suits an
    upload to `device`, so none is written to while the device may still be copying it.
    """

    def __init__(self, backing: Backing, record_bytes: int, device: torch.device) -> None:
        self._backing = backing
        self._record_bytes = record_bytes
        self._device = device
        self._writes: list[Future[None]] = []
        # On the CPU, where the step needs the cores, all tables share a thread. On a device a write
        # waits for its download, and another table's read must not queue behind that.
        self._own_thread = None
        if device.type != "cpu":
            self._own_thread = ThreadPoolExecutor(
                1, _THREAD_NAME, torch.accelerator.set_device_index, (device.index,)
            )

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        return (self._own_thread or _shared_thread(os.getpid())).submit(work)

    def new_records(self, count: int) -> Tensor:
        return transfer.staging((count, self._record_bytes), torch.uint8, self._device)

    def start_read(self, rows: Integers) -> Callable[[], Tensor]:
        """Start to read `rows`. The result waits for their records, and returns them."""
        records = self.new_records(len(rows))
        read = self._submit(functools.partial(self._backing.read, rows, records.numpy()))

        def finish() -> Tensor:
            read.result()
            self._check_writes()
            return records

        return finish

    def read(self, rows: Integers) -> Tensor:
        return self.start_read(rows)()

    def start_write(self, rows: Integers, records: Tensor) -> None:
        """Start to write `records`, which may be on the device, and which nobody else may keep."""
        downloaded = transfer.download(records)
        self._writes.append(self._submit(lambda: self._backing.write(rows, downloaded().numpy())))

    def write(self, rows: Integers, records: Tensor) -> None:
        self.start_write(rows, records)
        self._writes[-1].result()

    def _check_writes(self) -> None:
        """A write that failed has lost rows, so it fails every later read too."""
        while self._writes and self._writes[0].done():
            self._writes[0].result()
            del self._writes[0]
