"""Loads our C code. An install without a compiler has none, and takes the portable paths."""

import ctypes
import functools
from importlib.util import find_spec


@functools.cache
def load(module: str) -> ctypes.CDLL | None:
    """The extension's functions, if it was built and this CPU can run it."""
    spec = find_spec(module)
    try:
        library = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None
    return library if library and library.usable() else None
