"""Several optimizers behind one."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private


class CombinedOptimizer(Optimizer):
    """One `step()`, one scheduler and one `state_dict()` for several optimizers.

    >>> dense = torch.optim.AdamW(sw.dense_parameters(model))
    >>> optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    >>> scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    Args:
        optimizers: stepped in this order. No parameter may be in two of them.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        parameter_ids = [id(p) for group in self.param_groups for p in group["params"]]
        if len(set(parameter_ids)) < len(parameter_ids):
            raise ShardwrightError(
                "a parameter is in two of the optimizers. Give the dense optimizer "
                "dense_parameters(model), not model.parameters()."
            )
        # Optimizer.__init__ insists on owning the groups. __setstate__ sets up the same hooks.
        self.__setstate__({"defaults": shared_defaults(self.param_groups)})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> ChainMap[torch.Tensor, Any]:  # type: ignore[override]
        if torch_private.is_initialising_optimizer():  # the tables' state would pass for all
            for optimizer in self.optimizers:
                torch_private.init_optimizer_state(optimizer)
        states = [dict(optimizer.state) for optimizer in self.optimizers]
        if torch_private.state_dict_options():  # it also asks for parameters that have none
            states.append(defaultdict(dict))
        return ChainMap(*states)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise ShardwrightError("add the group to one of CombinedOptimizer.optimizers")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """That of each optimizer. `get_state_dict` gets them joined, as if they were one."""
        state_dicts = [optimizer.state_dict() for optimizer in self.optimizers]
        if torch_private.state_dict_options():
            return _joined(state_dicts)
        return {"optimizers": state_dicts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "optimizers" not in state_dict:
            state_dict = {"optimizers": _split(state_dict, self.optimizers)}
        states = state_dict["optimizers"]
        if len(states) != len(self.optimizers):
            raise ShardwrightError(
                f"the state is of {len(states)} optimizers, not of {len(self.optimizers)}"
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def _joined(state_dicts: list[dict[str, Any]]) -> dict[str, Any]:
    """One state dict, with the parameters numbered through. Each has a state, if an empty one."""
    state: dict[int, Any] = {}
    param_groups = []
    for state_dict in state_dicts:
        for group in state_dict["param_groups"]:
            first = len(state)
            for key in group["params"]:
                state[len(state)] = state_dict["state"].get(key, {})
            param_groups.append(group | {"params": list(range(first, len(state)))})
    return {"state": state, "param_groups": param_groups}


def _split(state_dict: dict[str, Any], optimizers: tuple[Optimizer, ...]) -> list[dict[str, Any]]:
    """The inverse of `_joined`, whatever keys the parameters have been given since."""
    saved_groups = state_dict.get("param_groups", [])
    counts = [len(optimizer.param_groups) for optimizer in optimizers]
    if len(saved_groups) != sum(counts):
        raise ShardwrightError(
            f"the state is of {len(saved_groups)} parameter groups, not of {sum(counts)}"
        )
    saved = state_dict["state"]
    state_dicts = []
    for start, stop in pairwise([0, *accumulate(counts)]):
        groups = saved_groups[start:stop]
        state = {key: saved[key] for group in groups for key in group["params"] if saved.get(key)}
        state_dicts.append({"state": state, "param_groups": groups})
    return state_dicts


def shared_defaults(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The settings that all groups have. Schedulers look here for momentum or betas to cycle."""
    if not groups:
        return {}
    return {
        key: value
        for key, value in groups[0].items()
        if key not in ("params", "param_names") and all(key in group for group in groups)
    }
