"""Loads our C code. An install without a compiler has none, and takes the portable paths."""

import ctypes
import functools
from array import array
from importlib.util import find_spec
from typing import Any, TypeAlias

from torch import Tensor

TABLES = "shardwright.sharding.kernels._tables"

Argument: TypeAlias = "Tensor | array[Any] | int | None"


@functools.cache
def load(module: str) -> ctypes.CDLL | None:
    """The extension's functions, if it was built and this CPU can run it."""
    spec = find_spec(module)
    try:
        library = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None
    return library if library and library.usable() else None


def call(module: str, name: str, *arguments: Argument) -> None:
    """Every argument is a 64-bit word. Tensors and arrays go by their address."""
    if _function(module, name, len(arguments))(*map(word, arguments)):
        raise MemoryError(f"no memory for the scratch space of the kernel '{name}'")


def word(argument: Argument) -> int:
    if argument is None or isinstance(argument, int):
        return argument or 0
    return argument.buffer_info()[0] if isinstance(argument, array) else argument.data_ptr()


@functools.cache
def _function(module: str, name: str, arguments: int) -> Any:
    function = getattr(load(module), name)
    function.argtypes = [ctypes.c_int64] * arguments
    return function
