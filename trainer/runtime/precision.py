"""The precision of dense compute."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright.sharding import torch_private

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def allow_tf32(allowed: bool) -> None:
    """Whether a GPU may round the inputs of fp32 products to 10 bits. cuDNN's default is to."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Autocast to `dtype`, at a tolerable speed even on a CPU that has no instructions for it."""
    if dtype == torch.float32:
        yield
        return
    emulate = device.type == "cpu" and not torch_private.cpu_has_fast_matmul(dtype)
    with torch.autocast(device.type, dtype), _WideProducts(dtype) if emulate else nullcontext():
        yield


class _WideProducts(TorchFunctionMode):
    """Rounds the inputs and results of matrix products to `dtype`, but multiplies in fp32.

    Hardware for narrow types also sums in fp32, so the numbers agree. Torch's own fallback is 8 to
    30 times slower than this.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.linear, F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            options = {key: self._rounded(value) for key, value in (kwargs or {}).items()}
            return func(*map(self._rounded, args), **options).to(self._dtype)

    def _rounded(self, value: Any) -> Any:
        is_float_tensor = type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point()
        return value.to(self._dtype).float() if is_float_tensor else value
