"""The `torch.optim.Optimizer` that steps sharded tables."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.optim.combined import shared_defaults
from shardwright.sharding.optim.step import step_tables
from shardwright.sharding.weights.foreign import check_no_foreign_gradient
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.sharding.weights.tensor import ShardedTensor


@runs_eagerly
class FusedOptimizer(torch.optim.Optimizer):
    """A view of the tables, which own their state and groups: two such views never disagree."""

    def __init__(self, parameters: dict[str, TableParameter]) -> None:
        self._by_path = parameters
        self._tables = [parameter.table for parameter in parameters.values()]
        # __setstate__ does the work of Optimizer.__init__ without importing torch's compiler.
        # The empty group stays if there are no tables, since schedulers need at least one.
        groups = [{"params": [], "lr": 0.0}]
        self.__setstate__({"defaults": {}, "state": defaultdict(dict), "param_groups": groups})
        for path, parameter in parameters.items():
            table = parameter.table
            table.group.update(params=[parameter], param_names=[path])
            self.state[parameter] = {
                name: ShardedTensor(table, name) for name in table.state_layout()
            }
        if self._tables:
            self.param_groups = [table.group for table in self._tables]
        self.defaults = shared_defaults(self.param_groups)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        check_no_foreign_gradient(list(self._by_path.values()))
        step_tables(self._tables)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables:
            had_gradient = table.has_gradient
            table.clear_gradient()
            table.has_gradient = had_gradient and not set_to_none

    def state_dict(self) -> dict[str, Any]:
        """State has the tables' global shapes, and is sharded like them."""
        state = {}
        param_groups = []
        for path, parameter in self._by_path.items():
            table = parameter.table
            squared_norm = None if table.squared_norm is None else float(table.squared_norm)
            state[path] = {
                "step": table.steps,
                "squared_norm": squared_norm or table.saved_squared_norm,
                **self.state[parameter],
            }
            param_groups.append({**table.group, "params": [path], "param_names": [path]})
        return {"state": state, "param_groups": param_groups}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes whole tensors, or those of `state_dict()` under the same plan."""
        saved = state_dict["state"]
        differing = sorted(map(str, saved.keys() ^ self._by_path.keys()))
        if differing:
            raise ShardwrightError(f"the saved optimizer differs in tables: {listing(differing)}")
        for path, parameter in self._by_path.items():
            expected = {name: tuple(value.shape) for name, value in self.state[parameter].items()}
            actual = {
                name: tuple(value.shape)
                for name, value in saved[path].items()
                if isinstance(value, torch.Tensor) and name != "step"
            }
            if actual != expected:
                raise ShardwrightError(
                    f"'{path}' needs optimizer state {expected}, but got {actual}"
                )
        for path, parameter in self._by_path.items():
            parameter.table.steps = int(saved[path]["step"])
            parameter.table.saved_squared_norm = saved[path].get("squared_norm")
            for shard in parameter.table.local_shards:
                shard.norm_change.zero_()
            for name, value in self.state[parameter].items():
                value.copy_(saved[path][name])
        for group in state_dict["param_groups"]:
            parameter = self._by_path[group["params"][0]]
            parameter.table.group.update(group, params=[parameter])
