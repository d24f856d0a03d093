"""Calls kernels.c and narrow.c. An install without a compiler has neither, and uses torch's ops."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding import extension, torch_private

MODULE = "shardwright.trainer.models.cpu_kernels._dense_fp32"


class MlpKernel(NamedTuple):
    """A way to compute an MLP. Its input, output, parameters and gradients are always in fp32."""

    module: str
    rounded: bool  # whether every operand and result is rounded to bf16
    hidden: torch.dtype


FP32 = MlpKernel(MODULE, False, torch.float32)
EMULATED_BF16 = MlpKernel(MODULE, True, torch.float32)
BF16 = MlpKernel("shardwright.trainer.models.cpu_kernels._mlp_bf16", True, torch.bfloat16)


def serves(values: Tensor) -> bool:
    plain = values.dtype == torch.float32 and values.is_cpu
    return plain and values.numel() > 0 and extension.load(MODULE) is not None


def mlp_kernel_for(values: Tensor) -> MlpKernel | None:
    """The route for this CPU and the current autocast, or None where torch's ops are to be used."""
    if not serves(values):
        return None
    if not torch.is_autocast_enabled("cpu"):
        return FP32
    if torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return None
    if not torch_private.cpu_has_fast_matmul(torch.bfloat16):
        return EMULATED_BF16
    return BF16 if extension.load(BF16.module) else None


def mlp(inputs: Tensor, parameters: Sequence[Tensor], kernel: MlpKernel) -> tuple[Tensor, Tensor]:
    """The output, and the hidden layers' values. `parameters` are each weight and bias in turn."""
    samples, widths = inputs.shape[0], [bias.shape[0] for bias in parameters[1::2]]
    output = inputs.new_empty(samples, widths[-1])
    hidden = inputs.new_empty(samples * sum(widths[:-1]), dtype=kernel.hidden)
    _call(
        kernel.module, "mlp_forward", *_layers(inputs, parameters, hidden, output), kernel.rounded
    )
    return output, hidden


def mlp_backward(
    inputs: Tensor,
    parameters: Sequence[Tensor],
    results: tuple[Tensor, Tensor],
    kernel: MlpKernel,
    gradient: Tensor,
    of_inputs: Tensor | None,
) -> list[Tensor]:
    """The gradient of each parameter. It fills `of_inputs`."""
    gradients = [torch.empty_like(parameter) for parameter in parameters]
    layers = _layers(inputs, parameters, *results[::-1])
    rest = gradient.contiguous(), _addresses(gradients), of_inputs
    _call(kernel.module, "mlp_backward", *layers, kernel.rounded, *rest)
    return gradients


def _layers(
    inputs: Tensor, parameters: Sequence[Tensor], hidden: Tensor, output: Tensor
) -> tuple[extension.Argument, ...]:
    samples, widths = inputs.shape[0], [inputs.shape[1]]
    for weight in parameters[::2]:
        assert weight.shape[1] == widths[-1] and weight.is_contiguous()
        assert weight.dtype == torch.float32
        widths.append(weight.shape[0])
    sizes = (hidden.itemsize * samples * width for width in widths[1:-1])
    starts = accumulate(sizes, initial=hidden.data_ptr())
    values = array("q", [inputs.data_ptr(), *list(starts)[:-1], output.data_ptr()])
    return len(widths) - 1, array("q", widths), _addresses(parameters), values, samples


def _addresses(tensors: Sequence[Tensor]) -> "array[int]":
    return array("q", map(Tensor.data_ptr, tensors))


def interact(dense: Tensor, pooled: Tensor) -> Tensor:
    """See `DotInteraction`."""
    samples, count, dim = _sizes(dense, pooled)
    output = dense.new_empty(samples, dim + count * (count - 1) // 2)
    _call(MODULE, "interact", dense, pooled, samples, count, dim, output, None, None, None)
    return output


def interact_backward(dense: Tensor, pooled: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(dense), torch.empty_like(pooled)
    sizes = _sizes(dense, pooled)
    _call(MODULE, "interact", dense, pooled, *sizes, None, gradient.contiguous(), *results)
    return results


def _sizes(dense: Tensor, pooled: Tensor) -> tuple[int, int, int]:
    samples, dim = dense.shape
    assert dense.is_contiguous() and pooled.is_contiguous()
    assert len(pooled) == samples and pooled.shape[1] % dim == 0
    return samples, 1 + pooled.shape[1] // dim, dim


def _call(module: str, name: str, *arguments: extension.Argument) -> None:
    extension.call(module, name, *arguments, torch.get_num_threads())
