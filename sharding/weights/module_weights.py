"""Tells a module's lookups which of its tables learn, from the state of its parameters."""

from collections.abc import Sequence

import torch

from shardwright.sharding import torch_private
from shardwright.sharding.lookup.autograd_edge import GradientTargets, autograd_edge
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.parameter import TableParameter


class ModuleWeights:
    """The `TableSource` of a module whose feature i reads `parameters[i]`."""

    def __init__(self, parameters: Sequence[TableParameter]) -> None:
        self._parameters = parameters
        self.tables = [parameter.table for parameter in parameters]
        self._targets: dict[frozenset[Table], GradientTargets] = {}

    def gradient_targets(self) -> GradientTargets:
        """The tables that a lookup made now must record gradients for, and the edge to them."""
        with torch_private.plain_torch_functions():
            learning = frozenset(p.table for p in self._parameters if p.learns())
        if learning not in self._targets:
            with torch.inference_mode(False):  # the edge is kept for later calls
                edge = autograd_edge(p for p in self._parameters if p.table in learning)
            self._targets[learning] = GradientTargets(learning, edge)
        return self._targets[learning]
