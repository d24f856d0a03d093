"""Which kernels serve a table: ours if they were built, else FBGEMM's, else plain torch ops."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding import extension
from shardwright.sharding.kernels import fbgemm
from shardwright.sharding.kernels.auto import TRITON_DTYPES
from shardwright.sharding.kernels.bags import TableKernel
from shardwright.sharding.kernels.cpu import CpuKernel
from shardwright.sharding.kernels.portable import PortableKernel
from shardwright.sharding.tables.table import Shard, Table

KERNELS = ("auto", "fbgemm", "portable", "triton")
_MOST_TRITON_WIDTH = 8192  # an update holds a whole row in registers


def make_kernel(
    kernel: str, tables: Sequence[Table], shards: Sequence[Shard], dtype: torch.dtype
) -> TableKernel:
    """The kernel that the setting means for this rank's `shards` of a module's `tables`.

    Sums are taken in `dtype`.
    """
    if kernel == "triton" and not _suit_triton(tables):
        return PortableKernel(shards, dtype)
    classes = {kernel_class(kernel, shard.weight.device, shard.weight.dtype) for shard in shards}
    # All ranks' tables count, or the copies of a replicated one would round differently.
    one_dtype = len({table.dtype for table in tables}) == 1
    chosen = classes.pop() if classes and one_dtype and dtype == torch.float32 else PortableKernel
    if chosen is fbgemm.FbgemmKernel and not fbgemm.fits(shards):
        chosen = PortableKernel
    return chosen(shards, dtype)


def _suit_triton(tables: Sequence[Table]) -> bool:
    widest = max(place.width for table in tables for place in table.stripes[0])
    return widest <= _MOST_TRITON_WIDTH


def kernel_class(kernel: str, device: torch.device, dtype: torch.dtype) -> type[PortableKernel]:
    """The kernel that the setting means for a table. Raises if it names one that cannot serve."""
    if kernel not in KERNELS:
        raise ShardwrightError(f"unknown kernel '{kernel}'. {suggest(kernel, KERNELS)}")
    if kernel == "portable":
        return PortableKernel
    if kernel == "triton":
        return _triton_class(device, dtype)
    if device.type != "cpu" or dtype != torch.float32:
        obstacle = f"it serves fp32 tables on the CPU, not {dtype} on {device.type}"
    elif kernel == "auto" and extension.load(extension.TABLES):
        return CpuKernel
    elif failure := fbgemm.load_failure():
        obstacle = f"FBGEMM does not load ({failure}); `shardwright doctor` gives the fix"
    else:
        return fbgemm.FbgemmKernel
    if kernel == "fbgemm":
        raise ShardwrightError(f"kernel=fbgemm cannot be used: {obstacle}. Or set kernel=auto.")
    return PortableKernel


def _triton_class(device: torch.device, dtype: torch.dtype) -> type[PortableKernel]:
    if dtype not in TRITON_DTYPES:
        obstacle = f"it serves fp32 and bf16 tables, not {dtype}"
    elif find_spec("triton") is None:
        obstacle = "Triton is not installed. In a checkout, run `pip install '.[triton]'`"
    elif device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        obstacle = "on the CPU it runs only in Triton's interpreter, under TRITON_INTERPRET=1"
    else:
        from shardwright.sharding.kernels.triton.kernel import TritonKernel

        return TritonKernel
    raise ShardwrightError(f"kernel=triton cannot be used: {obstacle}. Or set kernel=auto.")
