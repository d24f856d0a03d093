"""Several optimizers behind one."""

from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from shardwright.errors import ShardwrightError


class CombinedOptimizer(Optimizer):
    """One `step()`, one scheduler and one `state_dict()` for several optimizers.

    >>> optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    >>> scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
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
        return ChainMap(*(dict(optimizer.state) for optimizer in self.optimizers))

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
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = state_dict["optimizers"]
        if len(states) != len(self.optimizers):
            raise ShardwrightError(
                f"the state is of {len(states)} optimizers, not of {len(self.optimizers)}"
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def shared_defaults(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The settings that all groups have. Schedulers look here for momentum or betas to cycle."""
    if not groups:
        return {}
    return {
        key: value
        for key, value in groups[0].items()
        if key not in ("params", "param_names") and all(key in group for group in groups)
    }
