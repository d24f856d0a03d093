"""Memory and first values for a model that was built on the meta device."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.sharded import Sharded
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.parameter import TableParameter


def materialise(model: nn.Module, tables: list[nn.Parameter], device: torch.device) -> list[str]:
    """Give memory to all on the meta device but `tables`. Returns the modules to be reset."""
    skipped, to_reset = {id(table) for table in tables}, []
    empty = {}
    for path, module in model.named_modules():
        empty[module] = [
            (name, t) for name, t in _own(module) if t.is_meta and id(t) not in skipped
        ]
        if empty[module] and _reset_of(module) is None:
            raise ShardwrightError(
                f"'{empty[module][0][0]}' of '{path or 'the model'}' is on the meta device, and "
                f"{type(module).__name__} has no reset_parameters() to give it values. Build only "
                "the tables on the meta device."
            )
        if empty[module] or (
            _reset_of(module) and {p.is_meta for p in module.parameters()} == {True}
        ):
            to_reset.append(path)
    real: dict[Tensor, Tensor] = {}
    for module, tensors in empty.items():
        for name, tensor in tensors:
            new = torch.zeros_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
            setattr(module, name, real.setdefault(tensor, new))
    return to_reset


def initialise(
    model: nn.Module, to_reset: list[str], undrawn: set[Table], collected: set[nn.Module]
) -> None:
    """Children first, as in construction, so that a parent's reset has the last word. Collective.

    The `collected` modules are drawn by the collection that holds them.
    """
    wanted = {module for path, module in model.named_modules() if path in to_reset}

    def visit(module: nn.Module) -> None:
        if isinstance(module, Sharded):
            if module not in collected:
                module.init_weights(undrawn)
        elif module in wanted and (reset := _reset_of(module)):
            # A table that is tied to this module keeps the values of its own module.
            tied = {name: t for name, t in _own(module) if isinstance(t, TableParameter)}
            for name, table in tied.items():
                setattr(module, name, nn.Parameter(torch.empty(table.shape, device="meta")))
            reset()
            for name, table in tied.items():
                setattr(module, name, table)

    model.apply(visit)


def _own(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))


def _reset_of(module: nn.Module) -> Callable[[], None] | None:
    """MultiheadAttention and its kin have the underscore."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
