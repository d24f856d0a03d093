"""Copies between the host and a device that do not make the host wait for the device's queue."""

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
