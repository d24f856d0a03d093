"""Refuses the modules and weights whose behaviour a sharded form could not keep."""

from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.modules.sharded import Sharded, TableUse

_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def check_module(module: nn.Module, path: str) -> None:
    """Refuse what no model may hold, be it an embedding module or not."""
    problem = None
    if isinstance(module, Sharded):
        problem = (
            "it is sharded already. Call shard() once for a model, also in a hook that runs again, "
            "such as Lightning's configure_model"
        )
    elif isinstance(module, nn.parallel.DistributedDataParallel):
        problem = "shard the model first, and then wrap it in DistributedDataParallel"
    elif any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        problem = "it is a lazy module that has not been called yet"
    if problem:
        raise ShardwrightError(f"cannot shard '{path or 'the model'}': {problem}")


def checked_uses(module: nn.Module, form: type[Sharded]) -> list[TableUse]:
    """The tables of an embedding module. Raises if `form` cannot take the place of its class."""
    if type(module).forward is not form.replaces.forward or "forward" in vars(module):
        raise ShardwrightError(
            f"{type(module).__name__} overrides the forward() of {form.replaces.__name__}. "
            f"Make it a module that holds an {form.replaces.__name__} and calls it."
        )
    for name in sorted(set(dir(form)) - set(dir(form.replaces))):
        if not name.startswith("__") and hasattr(module, name):
            raise ShardwrightError(
                f"{type(module).__name__} defines '{name}', a name that the sharded module needs "
                "for itself. Rename it."
            )
    uses = list(form.uses(module))
    for use in uses:
        if use.leaf is module:
            _check_weight(use.leaf.weight)
        else:
            _check_collection_leaf(use)
    return uses


def _check_weight(weight: Tensor) -> None:
    """Refuse a weight whose values the shards cannot hold as they are."""
    if type(weight.data) is not Tensor:
        raise ShardwrightError(
            f"its weight is a {type(weight).__name__}, not a plain tensor. Call shard() before "
            "anything else that shards or quantises the model."
        )
    if weight.layout != torch.strided or weight.dim() != 2:
        raise ShardwrightError(
            f"its weight must be a dense matrix, not {weight.layout} of shape {list(weight.shape)}"
        )
    if weight.dtype not in _DTYPES:
        raise ShardwrightError(
            f"its weight must be float32, bfloat16 or float64, not {weight.dtype}. Keep other "
            "values in a buffer, and index that."
        )


def _check_collection_leaf(use: TableUse) -> None:
    """A sharded collection reads its tables' weights, and never calls their modules."""
    if not isinstance(use.leaf, nn.Embedding | nn.EmbeddingBag):
        raise ShardwrightError(
            f"the module of table '{use.name}' was replaced by a {torch.typename(use.leaf)}"
        )
    if torch_private.has_call_hooks(use.leaf):
        raise ShardwrightError(
            f"the module of table '{use.name}' has a hook, which a sharded collection would not "
            "run. Register it on the collection."
        )
    if use.leaf.padding_idx is not None:
        raise ShardwrightError(
            f"table '{use.name}' has a padding_idx, which a sharded collection does not support. "
            "Leave the padding out of the batch."
        )


class _Span(NamedTuple):
    """The addresses that a parameter or buffer fills."""

    start: int
    stop: int
    path: str
    is_table: bool
    learns: bool


def check_unaliased(model: nn.Module, weight_ids: Collection[int]) -> None:
    """Refuse a table that shares memory with another tensor, if either of them learns.

    Unsharded, an update of one changes the other. Shards have memory of their own.
    `weight_ids` has the `id` of each table's weight.
    """
    spans = []
    for path, tensor in chain(model.named_parameters(), model.named_buffers()):
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        gapless = plain and tensor.dim() == 2 and tensor.mT.is_contiguous()
        if plain and (gapless or tensor.is_contiguous()) and tensor.nbytes and not tensor.is_meta:
            start = tensor.data_ptr()
            is_table = id(tensor) in weight_ids
            spans.append(_Span(start, start + tensor.nbytes, path, is_table, tensor.requires_grad))
    overlapping: list[_Span] = []
    for span in sorted(spans):
        overlapping = [earlier for earlier in overlapping if earlier.stop > span.start]
        for earlier in overlapping:
            if (span.is_table or earlier.is_table) and (span.learns or earlier.learns):
                raise ShardwrightError(
                    f"cannot shard the model: '{earlier.path}' and '{span.path}' share memory, "
                    "but are two tensors. Tie them, as in `b.weight = a.weight`, or clone one."
                )
        overlapping.append(span)
