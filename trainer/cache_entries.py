"""The folders in a cache, and which of them a live process uses.

`.uses/NAME` says what the entry NAME was made from, and its time is that of the last use. A process
holds a shared lock on it until it ends, and pruning needs the lock for itself.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from shardwright.host import cache_home

_NAME = re.compile(r"((?:[0-9a-f]{16}|download|tuning)-[0-9a-f]{16})(\.partial|\.removed)?")
_held: deque[BinaryIO] = deque(maxlen=256)  # the locks of this process's latest entries


class CacheEntry(NamedTuple):
    folder: Path
    source: str
    size: int
    last_used: float
    in_use: bool


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or cache_home()).expanduser()


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def hold(folder: Path, source: str) -> None:
    """Keep the entry, which need not exist yet, from being pruned while this process lives."""
    path = _use_file(folder)
    with suppress(OSError):  # a cache that is read-only, or that has no locks, still serves
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(source))
        file = path.open("rb")
        _held.append(file)
        fcntl.flock(file, fcntl.LOCK_SH)
        if not os.fstat(file.fileno()).st_nlink:  # it was pruned while we waited
            hold(folder, source)


def entries(cache: Path) -> list[CacheEntry]:
    """From the longest unused on. The cache may hold other things, which are no entries."""
    found = []
    for folder in cache.iterdir() if cache.is_dir() else ():
        if _NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(FileNotFoundError):  # a preparation has just ended
                found.append(_describe(folder))
    return sorted(found, key=lambda entry: entry.last_used)


def _describe(folder: Path) -> CacheEntry:
    use = _use_file(folder)
    size = sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
    if not use.exists():
        return CacheEntry(folder, "", size, folder.stat().st_mtime, in_use=False)
    with _locked(use, "r+b" if os.access(use, os.W_OK) else "rb") as is_free:
        source = os.fsdecode(use.read_bytes())
        return CacheEntry(folder, source, size, use.stat().st_mtime, in_use=not is_free)


def remove(folder: Path) -> bool:
    """Returns False, and leaves the entry, if it is in use."""
    use = _use_file(folder)
    use.parent.mkdir(exist_ok=True)
    with _locked(use, "ab") as is_free:
        if is_free:
            removed = folder.with_suffix(".removed")  # so that no half of it is taken for whole
            if removed != folder:
                shutil.rmtree(removed, ignore_errors=True)
                folder.rename(removed)
            shutil.rmtree(removed)
            use.unlink()
    return is_free


@contextmanager
def _locked(path: Path, mode: str) -> Iterator[bool]:
    """Whether no process holds the file. If so, none can until the body ends."""
    with path.open(mode) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            is_free = False
        yield is_free


def _use_file(folder: Path) -> Path:
    return folder.parent / ".uses" / folder.stem
