"""Which kernels serve a table: ours if they were built, else FBGEMM's, else plain torch ops."""

from types import ModuleType

import torch

from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding import extension
from shardwright.sharding.kernels import cpu, fbgemm

KERNELS = ("auto", "fbgemm", "portable")


def fused_kernel(kernel: str, device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """The module with `pool` and `update` that the setting means, or None for the portable path."""
    if kernel not in KERNELS:
        raise ShardwrightError(f"unknown kernel '{kernel}'. {suggest(kernel, KERNELS)}")
    if kernel == "portable":
        return None
    if device.type != "cpu" or dtype != torch.float32:
        obstacle = f"it serves fp32 tables on the CPU, not {dtype} on {device.type}"
    elif kernel == "auto" and extension.load(extension.TABLES):
        return cpu
    elif failure := fbgemm.load_failure():
        obstacle = f"FBGEMM does not load ({failure}); `shardwright doctor` gives the fix"
    else:
        return fbgemm
    if kernel == "fbgemm":
        raise ShardwrightError(f"kernel=fbgemm cannot be used: {obstacle}. Or set kernel=auto.")
    return None
