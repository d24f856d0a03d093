"""Starts this process anew with settings that glibc reads only when a program starts."""

import os
import platform
import sys
from pathlib import Path

# An aligned block leaves scraps on both sides. Kept in a thread's cache or a fast bin, they stop
# freed tensors from merging, and the heap grows for hundreds of steps by an amount that no dry
# run could tell.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def restart_with_compact_heap() -> None:
    """It keeps its process id, and children inherit the settings. The user's own settings win."""
    given = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or _TUNABLES in given or not _is_our_program():
        return
    os.environ["GLIBC_TUNABLES"] = f"{_TUNABLES}:{given}".rstrip(":")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _is_our_program() -> bool:
    """Another program's code must not run twice. One that wraps our script has loaded torch."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    name = spec.name if spec else Path(getattr(main, "__file__", "")).name
    is_ours = name == "shardwright" or name.startswith(f"{__package__}.")
    return is_ours and "torch" not in sys.modules
