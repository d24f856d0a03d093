"""A POSIX semaphore in memory that two processes share.

Posting to one, or taking from it, needs no system call unless a process sleeps on it.
"""

import ctypes
import functools
import time

SEMAPHORE_BYTES = 128  # more than a `sem_t`, so that two of them share no pair of cache lines


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Semaphore:
    """What a process wrote before a `post` is there for the one that takes that post."""

    def __init__(self, address: int, *, is_new: bool) -> None:
        self._pointer = ctypes.c_void_p(address)
        if is_new and _libc().sem_init(self._pointer, True, 0):
            raise OSError("this system cannot share a semaphore between processes")
        self._post = _libc().sem_post
        self._try_wait = _libc().sem_trywait

    def post(self) -> None:
        self._post(self._pointer)

    def take(self) -> bool:
        """Take one post, if there is one."""
        return not self._try_wait(self._pointer)

    def take_within(self, seconds: float) -> bool:
        """As `take`, but sleep until there is one. A signal's handler cuts the wait short."""
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _libc().sem_timedwait(self._pointer, deadline)
