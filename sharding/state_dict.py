"""Reading a sharded model: its tables by path, and its whole state."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.sharding import torch_private
from shardwright.sharding.tables.keyed_state import gather_keyed
from shardwright.sharding.weights.dtensors import is_dtensor
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.sharding.weights.stock_checkpoint import refuse_dynamic
from shardwright.sharding.weights.tensor import ShardedTensor


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module with its state-dict prefix, skipping the wrappers of DDP and torch.compile."""
    while isinstance(module, DistributedDataParallel) or torch_private.is_compiled(module):
        module = next(module.children())
    yield prefix, module
    for name, child in module.named_children():
        yield from walk(child, f"{prefix}{name}.")


def table_parameters(model: nn.Module) -> dict[str, TableParameter]:
    """Each sharded table once, under its first path."""
    by_id: dict[int, tuple[str, TableParameter]] = {}
    for prefix, module in walk(model):
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, TableParameter):
                by_id.setdefault(id(parameter), (prefix + name, parameter))
    return dict(by_id.values())


def as_requested(value: Any, options: Any) -> Any:
    """An entry of a state dict, as `get_state_dict` must give it under these `StateDictOptions`.

    Collective for `full_state_dict=True`, under which torch gathers only its own sharded tensors.
    """
    if not (isinstance(value, ShardedTensor) and options and options.full_state_dict):
        return value
    refuse_dynamic(value.table)
    whole = value.whole()
    if not options.cpu_offload:
        return whole.to(value.device)
    dropped = dist.is_initialized() and dist.get_rank() > 0  # torch keeps rank 0's alone
    return None if dropped else whole


def follow_state_dict_options(model: nn.Module) -> None:
    """Have the modules that hold a table answer `get_state_dict` as its options ask."""
    for module in model.modules():
        if any(isinstance(p, TableParameter) for p in module.parameters(recurse=False)):
            module.register_state_dict_post_hook(_gather_if_requested)


def _gather_if_requested(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    if options := torch_private.state_dict_options():
        for name, _parameter in module.named_parameters(recurse=False):
            if prefix + name in state:
                state[prefix + name] = as_requested(state[prefix + name], options)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the whole state, on the CPU of every rank. Collective.

    >>> unsharded_model.load_state_dict(sw.full_state_dict(model))

    Every rank must have room for all tables. A DistributedDataParallel around `model` adds no
    prefix to the names. A dynamic table gives `keys`, in ascending order, beside its `weight`.
    What FSDP2 has sharded is gathered too.
    """
    _, model = next(walk(model))
    state: dict[str, Any] = model.state_dict()
    gathered: dict[object, Tensor] = {}  # by table, so that a tied table is gathered once
    for key, value in list(state.items()):
        if isinstance(value, ShardedTensor) and value.table.dynamic:
            row_keys, weight = gather_keyed(value.table, value.field, value.shape[1], value.dtype)
            state[key.removesuffix("weight") + "keys"] = row_keys
            state[key] = weight
        elif isinstance(value, ShardedTensor):
            if value.table not in gathered:
                gathered[value.table] = value.whole()
            state[key] = gathered[value.table]
        elif is_dtensor(value):
            state[key] = value.full_tensor().to("cpu", copy=True)
        elif isinstance(value, Tensor):
            state[key] = value.to("cpu", copy=True)
    return state
