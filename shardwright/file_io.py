"""File operations that fail with one clear error, and leave a file whole or as it was."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.errors import ShardwrightError

_REMEDIES = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
}


def explain(error: OSError, action: str, advice: str = "") -> ShardwrightError:
    """As in `cannot write a.csv: No space left on device. Free some space.`, and then `advice`."""
    reason = os.strerror(error.errno) if error.errno else str(error)  # Arrow's strerror is long
    sentences = [f"{action}: {reason}.", _REMEDIES.get(error.errno or 0), advice]
    return ShardwrightError(" ".join(filter(None, sentences)))


@contextmanager
def file_errors(action: str, advice: str = "") -> Iterator[None]:
    """Raise an OSError of the body as our error.

    `action` names the file, as in "cannot write a.csv". `advice` says what can still be done.
    """
    try:
        yield
    except OSError as error:
        raise explain(error, action, advice) from None


def fsync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden path to write a file at, which becomes `path` once the body has succeeded.

    If `path` is a link, the file behind it is replaced. An earlier file keeps its permissions.
    """
    check_writable(path)  # a rename would pass over a file's own permissions
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        fsync(partial)
        with suppress(OSError):  # there is no earlier file, or its file system has no permissions
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def check_writable(path: Path) -> None:
    """Raise the OSError that writing to `path`, or making it, would meet for lack of the right."""
    nearest = next(filter(os.path.exists, (path, *path.absolute().parents)))
    if not os.access(nearest, os.W_OK):
        read_only = os.statvfs(nearest).f_flag & os.ST_RDONLY
        code = errno.EROFS if read_only else errno.EACCES
        raise OSError(code, os.strerror(code), str(nearest))
