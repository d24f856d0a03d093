"""Linear layers, each followed by a ReLU."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.trainer.models import native


class Mlp(nn.ModuleList):
    """`widths` includes the input and the output."""

    def __init__(self, widths: Sequence[int], *, compiled: bool = True) -> None:
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self._compiled = compiled and len(widths) > 1

    def forward(self, values: Tensor) -> Tensor:
        if self._compiled and native.serves(values) and not torch.is_autocast_enabled("cpu"):
            output: Tensor = _Layers.apply(values, *(p for m in self for p in (m.weight, m.bias)))
            return output
        for layer in self:
            values = layer(values).relu_()
        return values


class _Layers(torch.autograd.Function):
    """In each product, the left factor is the one that a ReLU has filled with zeros."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *parameters: Tensor) -> Tensor:
        # The input has no zeros to skip, and on a full matrix torch is the faster.
        activations = [values, torch.mm(values, parameters[0].t()).add_(parameters[1]).relu_()]
        for weight, bias in zip(parameters[2::2], parameters[3::2], strict=True):
            activations.append(native.product(activations[-1], weight.t(), bias=bias))
        ctx.save_for_backward(*parameters[::2], *activations)
        return activations[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, activations = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        gradient = torch.ops.aten.threshold_backward(gradient, activations[-1], 0)
        result: list[Tensor] = []
        for layer in reversed(range(len(weights))):
            result[:0] = native.product(gradient.t(), activations[layer]), gradient.sum(0)
            if layer:
                gradient = native.product(gradient, weights[layer], gate=activations[layer])
        return native.product(gradient, weights[0]) if ctx.needs_input_grad[0] else None, *result
