"""The compiled kernels of kernels.c. An install without a compiler has none, and uses torch's."""

import ctypes

import torch
from torch import Tensor

from shardwright.sharding import compiled


def library() -> ctypes.CDLL | None:
    return compiled.load("shardwright.trainer.models._kernels")


def serves(values: Tensor) -> bool:
    plain = values.dtype == torch.float32 and values.device.type == "cpu"
    return plain and values.numel() > 0 and library() is not None


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """`a @ b`, the faster the more zeros `a` has.

    With `bias` it is `relu(a @ b + bias)`. With `gate`, it is 0 wherever the gate is not above 0.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    assert depth == len(b) and (gate is None or gate.shape == (rows, columns))
    result = a.new_empty(rows, columns)
    bias, gate = (None if extra is None else extra.contiguous() for extra in (bias, gate))
    _call("product", a, *a.stride(), b, *b.stride(), result, rows, depth, columns, bias, gate)
    return result


def interact(dense: Tensor, pooled: Tensor) -> Tensor:
    """See `DotInteraction`."""
    samples, count, dim = _sizes(dense, pooled)
    output = dense.new_empty(samples, dim + count * (count - 1) // 2)
    _call("interact", dense, pooled, samples, count, dim, output, None, None, None)
    return output


def interact_backward(dense: Tensor, pooled: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(dense), torch.empty_like(pooled)
    _call("interact", dense, pooled, *_sizes(dense, pooled), None, gradient.contiguous(), *results)
    return results


def _sizes(dense: Tensor, pooled: Tensor) -> tuple[int, int, int]:
    samples, dim = dense.shape
    assert dense.is_contiguous() and pooled.is_contiguous()
    assert len(pooled) == samples and pooled.shape[1] % dim == 0
    return samples, 1 + pooled.shape[1] // dim, dim


def _call(name: str, *arguments: Tensor | int | None) -> None:
    assert all(a.dtype == torch.float32 for a in arguments if isinstance(a, Tensor))
    words = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    if getattr(library(), name)(*map(ctypes.c_int64, [*words, torch.get_num_threads()])):
        raise MemoryError(f"no memory for the scratch space of the {name} kernel")
