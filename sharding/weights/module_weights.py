"""Tells a module's lookups which of its tables learn, from the state of its parameters."""

import zlib
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Protocol, cast

import torch

from shardwright.sharding import torch_private
from shardwright.sharding.lookup.autograd_edge import GradientTargets, autograd_edge
from shardwright.sharding.tables.table import Table


class _Parameter(Protocol):
    """A `TableParameter`."""

    table: Table

    def learns(self) -> bool: ...


class ModuleWeights:
    """The `TableSource` of a module whose feature i reads `parameters[i]`."""

    def __init__(self, parameters: Sequence[_Parameter]) -> None:
        self._parameters = parameters
        self.tables = [parameter.table for parameter in parameters]
        self._targets: dict[tuple[bool, ...], GradientTargets] = {}

    def gradient_targets(self) -> GradientTargets:
        """The tables that a lookup made now must record gradients for, and the edge to them."""
        with torch_private.plain_torch_functions():
            learning: tuple[bool, ...] = ()
            if torch.is_grad_enabled():
                learning = tuple(map(attrgetter("requires_grad"), self._parameters))
            if learning not in self._targets:
                self._targets[learning] = self._find_targets()
        return self._targets[learning]

    def _find_targets(self) -> GradientTargets:
        learns = [parameter.learns() for parameter in self._parameters]
        parameters = list(compress(self._parameters, learns))
        with torch.inference_mode(False):  # the edge is kept for later calls
            edge = autograd_edge(cast(list[torch.Tensor], parameters))
        tables = dict.fromkeys(parameter.table for parameter in parameters)
        return GradientTargets(tables, edge, digest=zlib.crc32(bytes(learns)))
