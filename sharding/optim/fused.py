"""The `torch.optim.Optimizer` that steps sharded tables."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardwright.errors import ShardwrightError, counted, listing
from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.optim.combined import shared_defaults
from shardwright.sharding.optim.step import step_tables
from shardwright.sharding.state_dict import as_requested
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.foreign import StepsTables, check_no_foreign_gradient
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.sharding.weights.tensor import ShardedTensor


@runs_eagerly
class FusedOptimizer(StepsTables, torch.optim.Optimizer):
    """A view of the tables, which own their state and groups: two such views never disagree."""

    def __init__(self, parameters: dict[str, TableParameter]) -> None:
        self._by_path = parameters
        self._tables = [parameter.table for parameter in parameters.values()]
        # __setstate__ does the work of Optimizer.__init__ without importing torch's compiler.
        # The empty group stays if there are no tables, since schedulers need at least one.
        groups = [{"params": [], "lr": 0.0}]
        self.__setstate__({"defaults": {}, "param_groups": groups})
        self._state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        for path, parameter in parameters.items():
            table = parameter.table
            table.group.update(params=[parameter], param_names=[path])
            self._state[parameter] = {
                name: ShardedTensor(table, name) for name in table.state_layout()
            }
        if self._tables:
            self.param_groups = [table.group for table in self._tables]
        self.defaults = shared_defaults(self.param_groups)

    @property
    def state(self) -> dict[torch.Tensor, dict[str, Any]]:  # type: ignore[override]
        """Each table's sharded state. `set_state_dict` loads only what is named here."""
        if not torch_private.state_dict_options():
            return self._state
        return {p: _counters(p.table) | self._state[p] for p in self._by_path.values()}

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
        """State has the tables' global shapes, and is sharded like them.

        It is keyed by the tables' paths, except for `get_state_dict`, which needs their positions.
        """
        if options := torch_private.state_dict_options():
            return self._state_dict_by_position(options)
        state = {}
        param_groups = []
        for path, parameter in self._by_path.items():
            table = parameter.table
            state[path] = {
                "step": table.steps,
                "squared_norm": _squared_norm(table),
                **self._state[parameter],
            }
            param_groups.append({**table.group, "params": [path], "param_names": [path]})
        return {"state": state, "param_groups": param_groups}

    def _state_dict_by_position(self, options: Any) -> dict[str, Any]:
        state = {
            position: {name: as_requested(value, options) for name, value in values.items()}
            for position, values in enumerate(self.state.values())
        }
        param_groups = [
            group | {"params": [position] if group["params"] else []}
            for position, group in enumerate(self.param_groups)
        ]
        return {"state": state, "param_groups": param_groups}

    def _keyed_by_path(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """What `set_state_dict` gives: our groups in order, and state by its own names.

        A table that it has no state for, such as a frozen one, keeps what it has.
        """
        state = {}
        param_groups = []
        groups = [group for group in state_dict["param_groups"] if group["params"]]
        if len(groups) != len(self._by_path):
            raise ShardwrightError(
                f"the saved optimizer has {counted(len(groups), 'table')}, and this one has "
                f"{len(self._by_path)}"
            )
        present = self.state
        for (path, parameter), group in zip(self._by_path.items(), groups, strict=True):
            state[path] = state_dict["state"].get(group["params"][0]) or present[parameter]
            param_groups.append(group | {"params": [path], "param_names": [path]})
        return {"state": state, "param_groups": param_groups}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes whole tensors, or sharded ones such as those of `state_dict()`."""
        if torch_private.state_dict_options():
            state_dict = self._keyed_by_path(state_dict)
        saved = state_dict["state"]
        differing = sorted(map(str, saved.keys() ^ self._by_path.keys()))
        if differing:
            raise ShardwrightError(f"the saved optimizer differs in tables: {listing(differing)}")
        for path, parameter in self._by_path.items():
            expected = {name: tuple(value.shape) for name, value in self._state[parameter].items()}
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
            parameter.table.saved_squared_norm = saved[path].get("squared_norm") or None
            for shard in parameter.table.local_shards:
                shard.norm_change.zero_()
            for name, value in self._state[parameter].items():
                value.copy_(saved[path][name])
        for group in state_dict["param_groups"]:
            parameter = self._by_path[group["params"][0]]
            parameter.table.group.update(group, params=[parameter])


def _squared_norm(table: Table) -> float | None:
    """That of the weights, if LAMB keeps track of it."""
    tracked = None if table.squared_norm is None else float(table.squared_norm)
    return tracked or table.saved_squared_norm


def _counters(table: Table) -> dict[str, Any]:
    """A table's state that is not sharded. The step is a tensor, as in torch's optimizers."""
    counters: dict[str, Any] = {"step": torch.tensor(table.steps, device="cpu")}
    if table.rule == "lamb":
        counters["squared_norm"] = _squared_norm(table) or 0.0
    return counters
