"""Loads the C extensions. An install without a compiler has none, and uses portable code."""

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
    if spec is None or not spec.origin:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError:  # built for another system
        return None
    return library if library.usable() else None


def call(module: str, name: str, *arguments: Argument) -> None:
    """Call the C function `name` of the extension `module`, with each argument as a 64-bit word."""
    function = _function(module, name, len(arguments))
    out_of_memory = function(*map(word, arguments))
    if out_of_memory:
        raise MemoryError(f"no memory for the scratch space of the kernel '{name}'")


def word(argument: Argument) -> int:
    """An argument as C receives it: tensors and arrays by their address, and None as NULL."""
    if argument is None:
        return 0
    if isinstance(argument, int):
        return argument
    if isinstance(argument, array):
        address, _ = argument.buffer_info()
        return address
    return argument.data_ptr()


@functools.cache
def _function(module: str, name: str, argument_count: int) -> Any:
    function = getattr(load(module), name)
    function.argtypes = [ctypes.c_int64] * argument_count
    return function
