"""Memory and initial values for a model that was built on the meta device."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.sharded import Sharded
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.parameter import TableParameter


def materialise(model: nn.Module, tables: list[nn.Parameter]) -> list[str]:
    """Replace every parameter and buffer on the meta device, except `tables`, with zeros.

    They are on the CPU, whatever the model's device, so that they get the CPU's initial values.
    Returns the paths of the modules that `initialise` must reset.
    """
    table_ids = {id(table) for table in tables}
    paths_to_reset = []
    meta_tensors: dict[nn.Module, list[tuple[str, Tensor]]] = {}
    for path, module in model.named_modules():
        tensors = [
            (name, tensor)
            for name, tensor in _direct_tensors(module)
            if tensor.is_meta and id(tensor) not in table_ids
        ]
        meta_tensors[module] = tensors
        can_reset = _reset_method(module) is not None
        if tensors and not can_reset:
            name, _ = tensors[0]
            raise ShardwrightError(
                f"'{name}' of '{path or 'the model'}' is on the meta device, and "
                f"{type(module).__name__} has no reset_parameters() to give it values. Build only "
                "the tables on the meta device."
            )
        if tensors or (can_reset and _has_only_meta_parameters(module)):
            paths_to_reset.append(path)

    replacements: dict[Tensor, Tensor] = {}  # so that a tensor shared by modules stays shared
    for module, tensors in meta_tensors.items():
        for name, tensor in tensors:
            zeros = torch.zeros_like(tensor, device="cpu")
            if isinstance(tensor, nn.Parameter):
                zeros = nn.Parameter(zeros, tensor.requires_grad)
            setattr(module, name, replacements.setdefault(tensor, zeros))
    return paths_to_reset


def initialise(
    model: nn.Module,
    paths_to_reset: list[str],
    uninitialised: set[Table],
    collection_leaves: set[nn.Module],
) -> None:
    """Reset the modules at `paths_to_reset`, and initialise the `uninitialised` tables. Collective.

    Children go first, as in construction, so that a parent's reset overrides theirs. The modules
    in `collection_leaves` are skipped: the collection that holds them initialises their tables.
    """
    modules_to_reset = {module for path, module in model.named_modules() if path in paths_to_reset}

    def visit(module: nn.Module) -> None:
        if isinstance(module, Sharded):
            if module not in collection_leaves:
                module.init_weights(uninitialised)
        elif module in modules_to_reset:
            _reset_except_tied_tables(module)

    model.apply(visit)


def _reset_except_tied_tables(module: nn.Module) -> None:
    """Reset `module`. A table that is tied to it keeps the values from its embedding module."""
    reset = _reset_method(module)
    if reset is None:
        return
    tied = {
        name: tensor
        for name, tensor in _direct_tensors(module)
        if isinstance(tensor, TableParameter)
    }
    for name, table in tied.items():
        setattr(module, name, nn.Parameter(torch.empty(table.shape, device="meta")))
    reset()
    for name, table in tied.items():
        setattr(module, name, table)


def _has_only_meta_parameters(module: nn.Module) -> bool:
    """Whether `module` and its children have parameters, all of them on the meta device."""
    on_meta = [parameter.is_meta for parameter in module.parameters()]
    return bool(on_meta) and all(on_meta)


def _direct_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The named parameters and buffers of `module`, without those of its children."""
    return chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))


def _reset_method(module: nn.Module) -> Callable[[], None] | None:
    """The module's `reset_parameters`. MultiheadAttention and others name it with an underscore."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
