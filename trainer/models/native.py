"""The compiled kernels of kernels.c. An install without a compiler has none, and uses torch's."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.sharding import compiled

MODULE = "shardwright.trainer.models._kernels"


def serves(values: Tensor) -> bool:
    plain = values.dtype == torch.float32 and values.is_cpu
    return plain and values.numel() > 0 and compiled.load(MODULE) is not None


def mlp(inputs: Tensor, parameters: Sequence[Tensor], rounded: bool) -> tuple[Tensor, Tensor]:
    """The output, and the hidden layers' values. `parameters` are each weight and bias in turn.

    With `rounded`, every operand and result is rounded to bf16, as hardware for it would do.
    """
    samples, widths = inputs.shape[0], [bias.shape[0] for bias in parameters[1::2]]
    output, hidden = (
        inputs.new_empty(samples, widths[-1]),
        inputs.new_empty(samples * sum(widths[:-1])),
    )
    _call("mlp_forward", *_layers(inputs, parameters, hidden, output), rounded)
    return output, hidden


def mlp_backward(
    inputs: Tensor,
    parameters: Sequence[Tensor],
    results: tuple[Tensor, Tensor],
    rounded: bool,
    gradient: Tensor,
    of_inputs: Tensor | None,
) -> list[Tensor]:
    """The gradient of each parameter. It fills `of_inputs`."""
    gradients = [torch.empty_like(parameter) for parameter in parameters]
    layers, addresses = _layers(inputs, parameters, *results[::-1]), _addresses(gradients)
    _call("mlp_backward", *layers, rounded, gradient.contiguous(), addresses, of_inputs)
    return gradients


def _layers(
    inputs: Tensor, parameters: Sequence[Tensor], hidden: Tensor, output: Tensor
) -> tuple[compiled.Argument, ...]:
    samples, widths = inputs.shape[0], [inputs.shape[1]]
    for weight in parameters[::2]:
        assert weight.shape[1] == widths[-1] and weight.is_contiguous()
        assert weight.dtype == torch.float32
        widths.append(weight.shape[0])
    starts = accumulate((4 * samples * width for width in widths[1:-1]), initial=hidden.data_ptr())
    values = array("q", [inputs.data_ptr(), *list(starts)[:-1], output.data_ptr()])
    return len(widths) - 1, array("q", widths), _addresses(parameters), values, samples


def _addresses(tensors: Sequence[Tensor]) -> "array[int]":
    return array("q", map(Tensor.data_ptr, tensors))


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


def _call(name: str, *arguments: compiled.Argument) -> None:
    compiled.call(MODULE, name, *arguments, torch.get_num_threads())
