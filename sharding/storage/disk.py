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
from shardwright.sharding.storage.backing import Records
from shardwright.sharding.storage.hash_index import Integers
from shardwright.units import format_size

_MAPPED_BYTES = 2**24


class RowFile:
    """A `Backing`. The file has no name, so it goes with the process, however that ends.

    Only checkpoints outlive a run. So a crash in the middle of a write can spoil nothing.
    """

    def __init__(self, folder: Path, table: str, rows: int, record_bytes: int) -> None:
        self._folder = folder
        self._table = table
        self._rows = rows
        self._record_bytes = record_bytes
        self._file_bytes = rows * record_bytes
        with self._reporting_os_errors("make room for"):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)
            if hasattr(os, "posix_fallocate"):  # a full disk then shows now, and not hours later
                os.posix_fallocate(self._file, 0, self._file_bytes)
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
            os.ftruncate(self._file, self._file_bytes)

    def read(self, rows: Integers, records: Records) -> None:
        with self._reporting_os_errors("read"):
            self._transfer(rows, records, writing=False)

    def write(self, rows: Integers, records: Records) -> None:
        with self._reporting_os_errors("write"):
            self._transfer(rows, records, writing=True)

    def _transfer(self, rows: Integers, records: Records, *, writing: bool) -> None:
        """Move `records` [rows, bytes] to or from these rows of the file."""
        self._check(rows, records)
        library = extension.load("shardwright.sharding.storage._rows")
        if library is None:
            self._transfer_by_mmap(rows, records, writing=writing)
            return
        rows = np.ascontiguousarray(rows, np.int64)
        if writing:
            records = np.ascontiguousarray(records)
        scratch = np.empty(len(rows), np.uint8)
        error = library.transfer(
            ctypes.c_int64(self._file),
            ctypes.c_int64(extension.word(rows)),
            ctypes.c_int64(len(rows)),
            ctypes.c_int64(extension.word(records)),
            ctypes.c_int64(self._record_bytes),
            ctypes.c_int64(writing),
            ctypes.c_int64(extension.word(scratch)),
        )
        if error:
            raise OSError(error, os.strerror(error))

    def _check(self, rows: Integers, records: Records) -> None:
        """The C code trusts that every row lies in the file, and has a whole record in memory."""
        shape = (len(rows), self._record_bytes)
        if rows.ndim != 1 or records.shape != shape or records.dtype != np.uint8:
            raise ShardwrightError(
                f"table '{self._table}' has records of {self._record_bytes} bytes on disk, but "
                f"rows {list(rows.shape)} came with {records.dtype} {list(records.shape)}"
            )
        outside = rows[(rows < 0) | (rows >= self._rows)]
        if len(outside):
            raise ShardwrightError(
                f"row {outside[0]} is out of range for the {self._rows:,} rows that table "
                f"'{self._table}' has on this rank's disk"
            )

    def _transfer_by_mmap(self, rows: Integers, records: Records, *, writing: bool) -> None:
        """A stretch of the file at a time, since mapped pages count as this process's memory."""
        stretches = rows * self._record_bytes // _MAPPED_BYTES
        order = np.argsort(stretches, kind="stable")
        boundaries = np.flatnonzero(np.diff(stretches[order])) + 1
        with mmap.mmap(self._file, self._file_bytes) as pages:
            for positions in np.split(order, boundaries):
                stored = np.frombuffer(pages, np.uint8).reshape(-1, self._record_bytes)
                if writing:
                    stored[rows[positions]] = records[positions]
                else:
                    records[positions] = stored[rows[positions]]
                del stored
                pages.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def _reporting_os_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwrightError(
                f"cannot {verb} the {format_size(self._file_bytes)} of table '{self._table}' in "
                f"{self._folder}: {error.strerror}. Free some space, or set cluster.disk_dir."
            ) from None
