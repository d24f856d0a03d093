"""The denominator of a softmax over all rows of a matrix, which may be a sharded table.

Every rank's inputs go to the owners. An owner goes through its rows in blocks, and returns one
number for each input. So neither the table nor the logits travel, and no rank holds more than one
block of logits. Backward computes the blocks again.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.weights.storageless import StoragelessTensor

# The inputs and the rows of a block. On a CPU, its logits stay in the cache.
_CPU_BLOCK = 256, 1024
_DEVICE_BLOCK = 2048, 8192
# Logits and sums are in base 2: on a CPU, torch's exp2 is 4 to 20 times as fast as its exp.
_LOG2_E = math.log2(math.e)


@runs_eagerly
def logsumexp_of_logits(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(inputs, weight, bias).logsumexp(1)` in fp32: [n, dim] and [rows, dim] give [n].

    `bias` [rows] is a constant, and needs a plain `weight`. With a sharded one this is collective.
    """
    with torch.autocast(inputs.device.type, enabled=False):
        if isinstance(weight, StoragelessTensor):
            assert bias is None
            tiles = weight.tiles().with_whole_rows()
            comm, counts_by_rank = tiles.agree("a softmax over the rows", [len(inputs)])
            counts = counts_by_rank[:, 0].tolist()
            stub = tiles.stub
            parts = [tiles.parts[tile] for tile in tiles.layout.local_tiles]
        else:
            comm = Communicator(inputs.device, alone=True)
            counts = [len(inputs)]
            stub = weight.new_empty(0, 0)
            parts = [weight]
        sums: Tensor = _LogSumExp.apply(comm, counts, stub, inputs.float(), bias, *parts)
    return sums


@runs_eagerly
class _LogSumExp(torch.autograd.Function):
    """Rank r of `comm` has `counts[r]` inputs. `stub` keeps a rank with no parts in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        comm: Communicator,
        counts: list[int],
        stub: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        *parts: Tensor,
    ) -> Tensor:
        all_inputs = _from_all_ranks(comm, counts, inputs)
        local_sums = all_inputs.new_full((len(all_inputs), 1), -torch.inf)
        for _, samples, _, _, logits in _blocks(all_inputs, parts, bias):
            highest = logits.amax(1, keepdim=True)
            block_sums = logits.sub_(highest).exp2_().sum(1, keepdim=True).log2_().add_(highest)
            torch.logaddexp2(local_sums[samples], block_sums, out=local_sums[samples])
        sums = _to_sources(comm, counts, local_sums / _LOG2_E).logsumexp(0).view(-1)
        ctx.comm = comm.named("the backward pass of a softmax over a table's rows")
        ctx.call = comm.calls
        ctx.counts = counts
        ctx.save_for_backward(stub, all_inputs, bias, sums, *parts)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stub, all_inputs, bias, sums, *parts = ctx.saved_tensors
        ctx.comm.agree(f"of call {ctx.call}")
        announced = _from_all_ranks(
            ctx.comm, ctx.counts, torch.stack([sums * _LOG2_E, gradient], 1)
        )
        all_sums, factors = announced.split(1, 1)
        scaled_inputs = all_inputs * factors
        grad_all_inputs = torch.zeros_like(all_inputs)
        grad_parts = [torch.zeros_like(part, dtype=torch.float32) for part in parts]
        for part, samples, rows, matrix, logits in _blocks(all_inputs, parts, bias):
            probabilities = logits.sub_(all_sums[samples]).exp2_()
            grad_all_inputs[samples].addmm_(probabilities, matrix)
            grad_parts[part][rows].addmm_(probabilities.t(), scaled_inputs[samples])
        grad_inputs = _to_sources(ctx.comm, ctx.counts, grad_all_inputs.mul_(factors)).sum(0)
        return None, None, torch.zeros_like(stub), grad_inputs, None, *grad_parts


def _blocks(
    inputs: Tensor, parts: Sequence[Tensor], bias: Tensor | None
) -> Iterator[tuple[int, slice, slice, Tensor, Tensor]]:
    """A block's part, inputs and rows, those rows in fp32, and its logits in base 2."""
    input_step, row_step = _CPU_BLOCK if inputs.is_cpu else _DEVICE_BLOCK
    inputs = inputs * _LOG2_E
    for number, part in enumerate(parts):
        for rows in _slices(len(part), row_step):
            matrix = part[rows].float()
            for samples in _slices(len(inputs), input_step):
                logits = inputs[samples] @ matrix.t()
                if bias is not None:
                    logits.add_(bias[rows], alpha=_LOG2_E)
                yield number, samples, rows, matrix, logits


def _slices(size: int, step: int) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([*range(0, size, step), size]))


def _from_all_ranks(comm: Communicator, counts: list[int], values: Tensor) -> Tensor:
    """All ranks' `values` [n, width], one below the other."""
    width = values.shape[1]
    gathered = comm.all_gather_announced(values, [count * width for count in counts])
    return torch.cat(gathered).view(-1, width)


def _to_sources(comm: Communicator, counts: list[int], values: Tensor) -> Tensor:
    """From `values` [all inputs, width] to all owners' for this rank's: [ranks, n, width]."""
    width = values.shape[1]
    send = [count * width for count in counts]
    arrived = comm.all_to_all_announced(values.view(-1), send, [send[comm.rank]] * comm.size)
    return arrived.wait().view(comm.size, counts[comm.rank], width)
