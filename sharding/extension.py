"""Loads the C extensions. An install without a compiler has none, and uses portable code."""

import ctypes
import functools
from array import array
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.errors import ShardwrightError

Argument: TypeAlias = "Tensor | NDArray[Any] | array[Any] | int | None"


class OperandError(ShardwrightError):
    """A tensor is not laid out as a C function would read it, so the function was not called."""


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


def widest(module: str) -> str:
    """The extension's build for AVX-512, if this CPU can run that, and else the extension."""
    return f"{module}_avx512" if load(f"{module}_avx512") else module


def describe(module: str) -> str:
    """Which build the extension is, or why it cannot be used."""
    if load(module):
        instructions = "AVX-512" if module.endswith("_avx512") else "AVX2"
        return f"the build for {instructions} loads"
    if find_spec(module) is None:
        return "not built, so slower kernels run. To build them, install gcc and reinstall"
    return "built, but not for this system, so slower kernels run. They need x86-64 with AVX2"


TABLES = widest("shardwright.sharding.kernels._tables")
ROUTING = widest("shardwright.sharding.lookup._routing")


def call(module: str, name: str, *arguments: Argument) -> None:
    """Call the C function `name` of the extension `module`, with each argument as a 64-bit word."""
    function = _function(module, name, len(arguments))
    out_of_memory = function(*_words(arguments))
    if out_of_memory:
        raise MemoryError(f"no memory for the scratch space of the kernel '{name}'")


def struct(*fields: Argument) -> "array[int]":
    """A C struct of 64-bit fields. The caller keeps alive whatever they point to."""
    return array("q", _words(fields))


def _words(arguments: tuple[Argument, ...]) -> list[int]:
    """Most arguments are numbers, and a step has hundreds, so those are spared a call."""
    return [argument if type(argument) is int else word(argument) for argument in arguments]


def word(argument: Argument) -> int:
    """An argument as C receives it: tensors and arrays by their address, and None as NULL."""
    if argument is None:
        return 0
    if isinstance(argument, int):
        return argument
    if isinstance(argument, array):
        address, _ = argument.buffer_info()
        return address
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        address, _ = argument.__array_interface__["data"]
        return int(address)
    return _address(argument)


def checked_address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """The address of `tensor`, for a C function that will take it to have this dtype and shape."""
    if tensor is None or tensor.dtype != dtype or tensor.shape != shape:
        actual = None if tensor is None else _describe(tensor)
        raise OperandError(f"a C kernel needs {dtype} of shape {list(shape)}, not {actual}")
    return _address(tensor)


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise OperandError(f"a C kernel needs contiguous CPU memory, not {_describe(tensor)}")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise OperandError(f"a C kernel was given {_describe(tensor)}, which has no memory")
    return address


def _describe(tensor: Tensor) -> str:
    kind = "contiguous" if tensor.is_contiguous() else "non-contiguous"
    return (
        f"a {kind} {type(tensor).__name__} of {tensor.dtype} and shape {list(tensor.shape)} "
        f"on {tensor.device}"
    )


@functools.cache
def _function(module: str, name: str, argument_count: int) -> Any:
    function = getattr(load(module), name)
    function.argtypes = [ctypes.c_int64] * argument_count
    return function
