"""Linear layers, each followed by a ReLU."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.extension import OperandError
from shardwright.trainer.models.cpu_kernels import dense as cpu_kernels


class Mlp(nn.Sequential):
    """Linear layers, each followed by a ReLU, the last one too.

    >>> sw.Mlp([13, 64, 16])(torch.zeros(2, 13)).shape
    torch.Size([2, 16])

    Args:
        widths: that of the input, and then that of each layer's output.
        use_extension: whether it may run on our C kernels for the CPU, where they are built.
    """

    def __init__(self, widths: Sequence[int], *, use_extension: bool = True) -> None:
        super().__init__(*(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)))
        self.use_extension = use_extension

    def forward(self, values: Tensor) -> Tensor:
        """From [..., widths[0]] to [..., widths[-1]]."""
        if self.use_extension and values.is_cpu and len(self):
            return self._forward_on_cpu(values)
        return self._forward_by_layer(values)

    @runs_eagerly
    def _forward_on_cpu(self, values: Tensor) -> Tensor:
        """With a C kernel, if one serves. The compiler cannot trace a call that takes addresses."""
        kernel = cpu_kernels.mlp_kernel_for(values)
        if kernel is not None and values.dim():
            layers = cast("Iterable[nn.Linear]", self)
            parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
            try:
                return _kernel_forward(kernel, values, parameters)
            except OperandError:
                pass  # nn.Linear takes any layout, and raises torch's usual error for a misfit
        return self._forward_by_layer(values)

    def _forward_by_layer(self, values: Tensor) -> Tensor:
        for layer in self:
            values = layer(values).relu_()
        return values


def _kernel_forward(
    kernel: cpu_kernels.MlpKernel, values: Tensor, parameters: list[Tensor]
) -> Tensor:
    """The kernels take [samples, width], so all leading dimensions count as samples."""
    if values.dim() != 2:
        matrix = _kernel_forward(kernel, values.reshape(-1, values.shape[-1]), parameters)
        return matrix.view(*values.shape[:-1], -1)
    with torch_private.no_torch_functions():
        output: Tensor = _MlpFunction.apply(kernel, values.contiguous(), *parameters)
    return output


@runs_eagerly
class _MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: cpu_kernels.MlpKernel, values: Tensor, *parameters: Tensor
    ) -> Tensor:
        output, hidden = cpu_kernels.mlp(values, parameters, kernel)
        ctx.kernel = kernel
        ctx.save_for_backward(values, output, hidden, *parameters)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, output, hidden, *parameters = ctx.saved_tensors
        grad_values = torch.empty_like(values) if ctx.needs_input_grad[1] else None
        grad_parameters = cpu_kernels.mlp_backward(
            values,
            parameters,
            ctx.kernel,
            hidden=hidden,
            output=output,
            grad_output=gradient.contiguous(),
            grad_inputs=grad_values,
        )
        return None, grad_values, *grad_parameters
