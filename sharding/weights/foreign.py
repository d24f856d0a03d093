"""Refuses what would train a table behind its own optimizer's back, or lose its gradient."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.storageless import Call, rule
from shardwright.sharding.weights.tensor import ShardedTensor

_autograds_gradient = Tensor.grad.__get__  # type: ignore[union-attr]


class StepsTables:
    """Marks an optimizer whose groups are the tables' own, so that they need no check."""


def refuse_foreign_gradient(table: Table, gradient: Tensor | None = None) -> NoReturn:
    raise ShardwrightError(
        f"table '{table.name}' is sharded, so a custom autograd.Function cannot give it a "
        "gradient. Look its rows up, or take the product, outside that function."
    )


@rule("grad")
def _refuse_returning_a_gradient(call: Call) -> Any:
    """A table's gradient bypasses autograd, which would report the weight as unused."""
    if call.function is torch.autograd.grad:
        call.subject.refuse(
            "torch.autograd.grad for it",
            "Call backward() and read its .grad, or differentiate by the rows that were looked up.",
        )
    return NotImplemented


def check_no_foreign_gradient(parameters: Sequence[ShardedTensor]) -> None:
    """Our ops give autograd no gradient for a table, so one that it has would be lost."""
    with torch_private.plain_torch_functions():
        # Every step checks all tables, and this form makes no Python call for each.
        if set(map(type, map(_autograds_gradient, parameters))) - {type(None)}:
            refuse_foreign_gradient(
                next(p.table for p in parameters if _autograds_gradient(p) is not None)
            )


@functools.cache
def refuse_foreign_optimizers() -> None:
    """From now on, raise at the step of any other optimizer that would move a table."""
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling() or isinstance(optimizer, StepsTables):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if ShardedTensor in type(parameter).__mro__:
                table = parameter.table
                if table.has_gradient and group is not table.group:
                    raise ShardwrightError(
                        f"table '{table.name}' is sharded, so {type(optimizer).__name__} cannot "
                        "step it. Give torch's optimizers dense_parameters(model), and step tables "
                        "with get_fused_optimizers(model). Under transformers, our "
                        "TransformersTrainer does both."
                    )
