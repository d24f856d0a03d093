"""Starts this process anew with settings that glibc reads only when a program starts."""

import os
import platform
import sys

# An aligned block leaves scraps on both sides. Kept in a thread's cache or a fast bin, they stop
# freed tensors from merging, and the heap grows for hundreds of steps by an amount that no dry
# run could tell.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def restart_with_compact_heap() -> None:
    """It keeps its process id, and children inherit the settings. The user's own settings win.

    A process that has loaded torch is running another program's code, which must not run twice.
    """
    given = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or _TUNABLES in given or "torch" in sys.modules:
        return
    os.environ["GLIBC_TUNABLES"] = f"{_TUNABLES}:{given}".rstrip(":")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
