"""Copies between the host and a device that do not make the host wait for the device's queue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_PINNING_DEVICES = ("cuda", "xpu")  # ROCm calls itself cuda


def pins_memory(device: torch.device) -> bool:
    """Whether `device` copies in the background, which it does from page-locked memory alone."""
    return device.type in _PINNING_DEVICES


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Host `values` on `device`, for ops on the current stream. On the CPU they are not copied."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if pins_memory(device):
        tensor = tensor.pin_memory()  # torch reuses the pinned block once the copy has run
    return tensor.to(device, non_blocking=True)


def staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised host memory for one copy to or from `device`. Never write to it after that.

    Torch rounds a pinned block up to a power of two, and keeps it for reuse once the tensor is
    dropped and its copy has run. So this is for a step's data, and not for a whole table.
    """
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pins_memory(device))


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for what is now queued on `device`'s current stream, on any thread."""
    if device.type == "cpu":
        return lambda: None
    return torch.accelerator.current_stream(device).record_event().synchronize


def download(values: Tensor) -> Callable[[], Tensor]:
    """Start to copy `values` to the host. The result waits for the copy, and returns it.

    Later ops on the current stream may change `values`. On the CPU they are not copied.
    """
    if values.is_cpu:
        return lambda: values
    copy = staging(values.shape, values.dtype, values.device).copy_(values, non_blocking=True)
    wait = fence(values.device)

    def finish() -> Tensor:
        wait()
        return copy

    return finish


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. One of a single value may have any stride."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    assert tensor.is_contiguous()
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
