"""Rows in a file on local disk."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.sharding import extension
from shardwright.sharding.storage.cache import Records
from shardwright.sharding.storage.hash_index import Integers
from shardwright.units import format_size

_MAPPED_BYTES = 2**24


class RowFile:
    """A `Backing`. The file has no name, so it goes with the process, however that ends.

    Only checkpoints outlive a run. So a crash in the middle of a write can spoil nothing.
    """

    def __init__(self, folder: Path, table: str, rows: int, record_bytes: int) -> None:
        self._folder, self._table, self._record = folder, table, record_bytes
        self._bytes = rows * record_bytes
        with self._failing("make room for"):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)
            if hasattr(os, "posix_fallocate"):  # a full disk then shows now, and not hours later
                os.posix_fallocate(self._file, 0, self._bytes)
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
            os.ftruncate(self._file, self._bytes)

    def read(self, rows: Integers) -> Records:
        records = np.empty((len(rows), self._record), np.uint8)
        with self._failing("read"):
            self._transfer(rows, records, writing=False)
        return records

    def write(self, rows: Integers, records: Records) -> None:
        with self._failing("write"):
            self._transfer(rows, np.ascontiguousarray(records), writing=True)

    def _transfer(self, rows: Integers, records: Records, *, writing: bool) -> None:
        if (library := extension.load("shardwright.sharding.storage._rows")) is None:
            self._through_maps(rows, records, writing)
            return
        rows, done = np.ascontiguousarray(rows, np.int64), np.empty(len(rows), np.uint8)
        words = rows.ctypes.data, len(rows), records.ctypes.data, self._record, writing
        if error := library.transfer(*map(ctypes.c_int64, (self._file, *words, done.ctypes.data))):
            raise OSError(error, os.strerror(error))

    def _through_maps(self, rows: Integers, records: Records, writing: bool) -> None:
        """A stretch of the file at a time, since mapped pages count as this process's memory."""
        stretches = rows * self._record // _MAPPED_BYTES
        order = np.argsort(stretches, kind="stable")
        with mmap.mmap(self._file, self._bytes) as pages:
            for own in np.split(order, np.flatnonzero(np.diff(stretches[order])) + 1):
                stored = np.frombuffer(pages, np.uint8).reshape(-1, self._record)
                if writing:
                    stored[rows[own]] = records[own]
                else:
                    records[own] = stored[rows[own]]
                del stored
                pages.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwrightError(
                f"cannot {verb} the {format_size(self._bytes)} of table '{self._table}' in "
                f"{self._folder}: {error.strerror}. Free some space, or set cluster.disk_dir."
            ) from None
