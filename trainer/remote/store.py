"""Files under a URL, through `pyarrow.fs`. A request that fails is tried again, within a bound."""

import itertools
import os
import posixpath
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shardwright.errors import ShardwrightError, counted
from shardwright.file_io import explain, fsync, replacing
from shardwright.urls import is_url, split_options

RETRY_SECONDS = 60  # after the first failure, no attempt starts later than this
SILENCE_SECONDS = 10  # after which a request to S3 has failed

_LONGEST_PAUSE = 8
_BLOCK_BYTES = 2**23
# Arrow tells these from a failed connection only in its text.
_REFUSALS = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES|NO_SUCH_BUCKET|PERMISSION")

_Result = TypeVar("_Result")


class StoredFile(NamedTuple):
    size: int
    modified_ns: int


class Store:
    """Names are relative to `url`, which may also be a plain path. `key` is its setting."""

    def __init__(self, url: str, key: str) -> None:
        from pyarrow import fs  # a run that uses no store does not load it

        self.url, _ = split_options(url)
        self._key = key
        self._fs = fs
        address = url if is_url(url) else str(Path(url).expanduser().absolute())
        try:
            self._files, root = self._retrying("open", "", lambda: fs.FileSystem.from_uri(address))
        except (NotImplementedError, ImportError, ValueError) as error:
            if isinstance(error, ShardwrightError):
                raise
            raise ShardwrightError(f"{key}: cannot open {self.url}: {error}") from None
        if self._files.type_name == "s3":
            self._files = _with_request_timeout(self._files)
        self._root: str = root.rstrip("/")
        self._has_folders = self._files.type_name in ("local", "hdfs")

    def file(self, name: str = "") -> StoredFile | None:
        info = self._retrying("read", name, partial(self._files.get_file_info, self._path(name)))
        return StoredFile(info.size, info.mtime_ns) if info.is_file else None

    def files(self, folder: str = "") -> dict[str, StoredFile]:
        """All that are in `folder`, at any depth, by their names within it."""
        root = self._path(folder)
        selector = self._fs.FileSelector(root, allow_not_found=True, recursive=True)
        found = self._retrying("list", folder, partial(self._files.get_file_info, selector))
        named = {info.path[len(root) + 1 :]: info for info in found if info.is_file}
        return {
            name: StoredFile(info.size, info.mtime_ns)
            for name, info in named.items()
            if not {"", ".", ".."} & set(name.split("/"))  # a key may be any text
        }

    def download(self, name: str, path: Path) -> None:
        """`path` appears whole or not at all."""

        def copy() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                replacing(path) as unfinished,
                self._files.open_input_stream(self._path(name), compression=None) as source,
                unfinished.open("wb") as target,
            ):
                shutil.copyfileobj(source, target, _BLOCK_BYTES)

        self._retrying("download", name, copy)

    def upload(self, path: Path, name: str = "") -> None:
        """The file appears whole or not at all. An object store sees to that by itself."""
        final = self._path(name)
        folder, base = posixpath.split(final)
        written = f"{folder}/.{base}.partial" if self._has_folders else final

        def copy() -> None:
            if self._has_folders:
                self._files.create_dir(folder)
            with (
                path.open("rb") as source,
                self._files.open_output_stream(written, compression=None) as target,
            ):
                shutil.copyfileobj(source, target, _BLOCK_BYTES)
            if self._files.type_name == "local":
                fsync(Path(written))
            if written != final:
                self._files.move(written, final)

        self._retrying("upload", name, copy)

    def remove_file(self, name: str) -> None:
        self._remove(self._files.delete_file, name)

    def remove_folder(self, name: str) -> None:
        self._remove(self._files.delete_dir, name)

    def _remove(self, delete: Callable[[str], Any], name: str) -> None:
        def attempt() -> None:
            with suppress(FileNotFoundError):  # the answer to an earlier attempt may have been lost
                delete(self._path(name))

        self._retrying("remove", name, attempt)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _retrying(self, verb: str, name: str, request: Callable[[], _Result]) -> _Result:
        deadline = None
        for attempt in itertools.count():
            try:
                return request()
            except OSError as error:
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                pause = min(_LONGEST_PAUSE, 0.25 * 2**attempt)
                action = f"{self._key}: cannot {verb} {posixpath.join(self.url, name)}".rstrip("/")
                if _is_lasting(error):
                    raise explain(error, action) from None
                if time.monotonic() + pause > deadline:
                    raise explain(error, f"{action} in {counted(attempt + 1, 'attempt')}") from None
                time.sleep(pause)
        raise AssertionError


def _with_request_timeout(s3: Any) -> Any:
    """A copy of an `S3FileSystem` whose requests time out, which by default they never do.

    A URL has no option for that. Arrow shows the options that it has read from one only in the
    file system's pickled form, so the copy is built from that.
    """
    rebuild, (options,) = s3.__reduce__()
    return rebuild(options | {"request_timeout": SILENCE_SECONDS})


def _is_lasting(error: OSError) -> bool:
    """A refusal, a missing file, or an error of a disk, which has a number."""
    return bool(error.errno or isinstance(error, FileNotFoundError) or _REFUSALS.search(str(error)))


def download_changed(store: Store, files: dict[str, StoredFile], folder: Path) -> None:
    """Give `folder` these files. A copy has its source's time, by which it is known again."""
    for name, (size, modified_ns) in files.items():
        path = folder / name
        present = path.stat() if path.is_file() else None
        if not present or (present.st_size, present.st_mtime_ns) != (size, modified_ns):
            store.download(name, path)
            os.utime(path, ns=(modified_ns, modified_ns))
