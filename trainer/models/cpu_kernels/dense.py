"""Calls the kernels in csrc/. An install without a compiler uses torch's ops instead.

Each function checks its tensors before C sees an address, and raises `OperandError` for a misfit.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding import extension, torch_private
from shardwright.sharding.extension import OperandError, checked_address

AVX2 = "shardwright.trainer.models.cpu_kernels._dense_fp32"
AVX512 = f"{AVX2}_avx512"
_BF16 = "shardwright.trainer.models.cpu_kernels._mlp_bf16"

_fp32_build = extension.widest(AVX2)  # both builds give the same bits


class MlpKernel(NamedTuple):
    """A way to compute an MLP. Its input, output, parameters and gradients are always in fp32."""

    rounded: bool  # whether every operand and result is rounded to bf16
    hidden: torch.dtype  # of the hidden layers' values

    @property
    def module(self) -> str:
        return _BF16 if self.hidden == torch.bfloat16 else _fp32_build


FP32 = MlpKernel(rounded=False, hidden=torch.float32)
EMULATED_BF16 = MlpKernel(rounded=True, hidden=torch.float32)
BF16 = MlpKernel(rounded=True, hidden=torch.bfloat16)


def use_build(*, wide: bool) -> None:
    """Choose this process's fp32 kernels: with `wide` those for AVX-512, if it has them."""
    global _fp32_build
    _fp32_build = extension.widest(AVX2) if wide else AVX2


def serves(values: Tensor) -> bool:
    """Whether the C kernels are built, and can take this input."""
    is_cpu_fp32 = values.dtype == torch.float32 and values.is_cpu
    return is_cpu_fp32 and values.numel() > 0 and extension.load(_fp32_build) is not None


def mlp_kernel_for(values: Tensor) -> MlpKernel | None:
    """The kernel for this CPU and autocast state, or None where torch's ops are to be used."""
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
    """From [B, in]: the [B, out] output, and the hidden layers' [B, width] values, end to end.

    `parameters` are each layer's weight and bias in turn.
    """
    widths = _widths(inputs, parameters)
    samples = inputs.shape[0]
    output = inputs.new_empty(samples, widths[-1])
    hidden = inputs.new_empty(samples * sum(widths[1:-1]), dtype=kernel.hidden)
    layers = _layer_arguments(kernel, widths, parameters, inputs, hidden, output)
    _call(kernel.module, "mlp_forward", *layers)
    return output, hidden


def mlp_backward(
    inputs: Tensor,
    parameters: Sequence[Tensor],
    kernel: MlpKernel,
    *,
    hidden: Tensor,
    output: Tensor,
    grad_output: Tensor,
    grad_inputs: Tensor | None,
) -> list[Tensor]:
    """Each parameter's gradient, from `grad_output` [B, out]. It fills `grad_inputs` [B, in].

    `output` and `hidden` are what `mlp` returned.
    """
    widths = _widths(inputs, parameters)
    layers = _layer_arguments(kernel, widths, parameters, inputs, hidden, output)
    gradients = [torch.empty_like(parameter) for parameter in parameters]
    _call(
        kernel.module,
        "mlp_backward",
        *layers,
        checked_address(grad_output, torch.float32, *output.shape),
        array("q", map(Tensor.data_ptr, gradients)),
        None if grad_inputs is None else checked_address(grad_inputs, torch.float32, *inputs.shape),
    )
    return gradients


def _widths(inputs: Tensor, parameters: Sequence[Tensor]) -> list[int]:
    """The width of the input, and of each layer's output."""
    shapes = [weight.shape for weight in parameters[::2]]  # each is followed by its bias
    if not shapes or len(parameters) % 2:
        raise OperandError("the MLP kernels need layers that each have a weight and a bias")
    for shape in (inputs.shape, *shapes):
        if len(shape) != 2 or 0 in shape:
            raise OperandError(f"the MLP kernels need matrices with values, not {list(shape)}")
    return [inputs.shape[1], *[shape[0] for shape in shapes]]


def _layer_arguments(
    kernel: MlpKernel,
    widths: list[int],
    parameters: Sequence[Tensor],
    inputs: Tensor,
    hidden: Tensor,
    output: Tensor,
) -> tuple[extension.Argument, ...]:
    """What both C functions take first: layers, widths, parameters, values, samples, rounded."""
    samples = inputs.shape[0]
    addresses = array("q")
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        addresses.append(checked_address(parameters[2 * layer], torch.float32, fan_out, fan_in))
        addresses.append(checked_address(parameters[2 * layer + 1], torch.float32, fan_out))
    values = array("q", [checked_address(inputs, torch.float32, samples, widths[0])])
    address = checked_address(hidden, kernel.hidden, samples * sum(widths[1:-1]))
    for width in widths[1:-1]:
        values.append(address)
        address += hidden.itemsize * samples * width
    values.append(checked_address(output, torch.float32, samples, widths[-1]))
    return len(widths) - 1, array("q", widths), addresses, values, samples, kernel.rounded


def interact(dense: Tensor, pooled: Tensor) -> Tensor:
    """`DotInteraction`: from [B, dim] and [B, features * dim] to [B, dim + pairs of vectors]."""
    samples, count, dim = _sizes(dense, pooled)
    output = dense.new_empty(samples, dim + count * (count - 1) // 2)
    _call(_fp32_build, "interact", dense, pooled, samples, count, dim, output)
    return output


def interact_backward(dense: Tensor, pooled: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `dense` and `pooled`, in their shapes, from that of `interact`'s output."""
    samples, count, dim = _sizes(dense, pooled)
    grad_dense = torch.empty_like(dense)
    grad_pooled = torch.empty_like(pooled)
    _call(
        _fp32_build,
        "interact_backward",
        dense,
        pooled,
        samples,
        count,
        dim,
        checked_address(gradient, torch.float32, samples, dim + count * (count - 1) // 2),
        grad_dense,
        grad_pooled,
    )
    return grad_dense, grad_pooled


def _sizes(dense: Tensor, pooled: Tensor) -> tuple[int, int, int]:
    """The samples, the vectors of a sample with the dense one, and their width."""
    if dense.dim() != 2 or pooled.dim() != 2 or not dense.numel():
        raise OperandError(
            f"the interaction needs two matrices, not {list(dense.shape)} and {list(pooled.shape)}"
        )
    samples, dim = dense.shape
    features = pooled.shape[1] // dim
    checked_address(dense, torch.float32, samples, dim)
    checked_address(pooled, torch.float32, samples, features * dim)
    return samples, 1 + features, dim


def _call(module: str, name: str, *arguments: extension.Argument) -> None:
    extension.call(module, name, *arguments, torch.get_num_threads())
