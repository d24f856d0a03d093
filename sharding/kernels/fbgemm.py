"""FBGEMM's table-batched CPU kernels, through its raw ops.

Unlike its modules, the raw ops take any width, work on our memory, and update only when called.
They trust their ids, so the caller must have checked them.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, FusedUpdate
from shardwright.sharding.kernels.flat import take_vectors
from shardwright.sharding.kernels.portable import (
    PortableKernel,
    Stack,
    StackedBags,
    stacked_bags,
    stacks_of,
)
from shardwright.sharding.tables.table import Shard, Table

# Values of FBGEMM's enums.
_SUM_POOLING = 0
_FP32_OUTPUT = 0
_ON_HOST = 3

_FUSED_RULES = ("sgd", "adagrad", "rowwise_adagrad")  # without weight decay or momentum
_MOST_ROWS = 2**31 - 1  # the update sorts ids as 32-bit integers


@functools.cache
def load_failure() -> str | None:
    """Why FBGEMM cannot be loaded, or None once it is."""
    level = logging.root.manager.disable
    handlers = list(logging.root.handlers)
    logging.disable(logging.ERROR)  # it logs pages before it raises, and configures the root logger
    try:
        import fbgemm_gpu  # noqa: F401
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers
    return None


class FbgemmKernel(PortableKernel):
    """To FBGEMM, each stack of shards is one table."""

    def _pool_stack(self, stack: Stack, bags: StackedBags) -> Tensor:
        rows, width = stack.weights.shape
        pooled: Tensor = torch.ops.fbgemm.split_embedding_codegen_forward_cpu(
            stack.weights.view(-1),
            _ints(0),
            _ints(0, width).int(),
            width,
            _ints(0, rows),
            bags.rows,
            bags.offsets,
            _SUM_POOLING,
            bags.weights,
            _FP32_OUTPUT,
        )
        return pooled

    def fused_update(self, table: Table) -> FusedUpdate | None:
        group = table.group
        plain = not group["weight_decay"] and "momentum_buffer" not in table.state_names
        if table.rule not in _FUSED_RULES or not plain or table.needs_whole_rows:
            return None
        eps = 0.0 if table.rule == "sgd" else group["eps"]
        return table.rule, table.rate, eps

    def update(self, bags: Bags, gradient: Tensor, updates: Mapping[Shard, FusedUpdate]) -> None:
        by_shard = list(map(updates.get, self.shards))
        for stack in self._stacks:
            # Neighbours with the same settings share a call.
            for update, run in groupby(stack.shards, by_shard.__getitem__):
                numbers = list(run)
                if update is not None:
                    stacked = stacked_bags(bags, stack, range(numbers[0], numbers[-1] + 1))
                    _update_stack(stack, stacked, gradient, update)


def fits(shards: Sequence[Shard]) -> bool:
    """Whether FBGEMM can serve these shards."""
    return all(len(stack.weights) <= _MOST_ROWS for stack in stacks_of(shards))


def _update_stack(stack: Stack, bags: StackedBags, gradient: Tensor, update: FusedUpdate) -> None:
    if not len(bags.rows):
        return
    rule, lr, eps = update
    rows, width = stack.weights.shape
    placement = _ints(_ON_HOST).int()
    rate = torch.tensor(lr, dtype=torch.float32, device="cpu")
    optimizer_arguments: tuple[object, ...] = (rate,)
    if rule != "sgd":
        # Its Adagrad finds the state at the offset of the weights, so both offsets are made 0.
        state = stack.top.views["sum"]
        optimizer_arguments = (state.buffer[state.offset :], placement, _ints(0), rate, eps)
    backward = getattr(torch.ops.fbgemm, f"split_embedding_backward_codegen_{rule}_cpu")
    backward(
        take_vectors(gradient, bags.positions, width),
        stack.weights.view(-1),
        placement,
        _ints(0),
        _ints(0, width).int(),
        width,
        _ints(0, rows),
        rows.bit_length(),
        bags.rows,
        bags.offsets,
        _SUM_POOLING,
        bags.weights,
        False,  # no stochastic rounding
        *optimizer_arguments,
    )


def _ints(*numbers: int) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
