"""Exact updates for bf16 dense weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.optim.lamb import bundles
from shardwright.sharding.tables import split_bf16
from shardwright.sharding.tables.table import LOWER_HALF
from shardwright.sharding.weights.dtensors import local, sharded_like


class SplitMaster(Optimizer):
    """Runs an optimizer in fp32 on bf16 parameters, with no fp32 copy of them.

    >>> model = model.bfloat16()
    >>> dense = sw.SplitMaster(sw.dense_parameters(model), torch.optim.AdamW, lr=1e-3)

    A parameter is the upper half of an fp32 number, and this optimizer keeps the lower half. In a
    step the halves are joined, updated and split again, a few tensors at a time.

    Args:
        params: the parameters, or groups of them.
        optimizer: an optimizer's class, or a function that builds one from groups and settings.
        **settings: passed on to `optimizer`.
    """

    def __init__(
        self, params: ParamsT, optimizer: Callable[..., Optimizer], **settings: Any
    ) -> None:
        # By parameter: the fp32 tensor that the inner optimizer steps. It has data only in a step.
        self._masters: dict[Tensor, Tensor] = {}
        self._lower_halves: dict[Tensor, Tensor] = {}
        self._inner: Optimizer | None = None
        super().__init__(params, {})
        self._inner = optimizer(
            [self._master_group(group) for group in self.param_groups], **settings
        )
        self.defaults = self._inner.defaults
        _copy_settings(self._inner.param_groups, self.param_groups)

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """By parameter: the inner optimizer's state, and the lower half."""
        assert self._inner is not None
        inner = self._inner.state
        if not inner and torch_private.is_initialising_optimizer():
            return {}
        return {
            parameter: inner.get(master, {}) | {LOWER_HALF: self._lower_halves[parameter]}
            for parameter, master in self._masters.items()
        }

    @state.setter
    def state(self, state: object) -> None:
        """`Optimizer.__init__` sets an empty one."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._inner is not None:
            self._inner.add_param_group(self._master_group(param_group))

    def _master_group(self, group: dict[str, Any]) -> dict[str, Any]:
        """Set up the masters of a group's parameters. Returns the group for the inner optimizer."""
        for parameter in group["params"]:
            if parameter.dtype != torch.bfloat16:
                raise ShardwrightError(f"SplitMaster takes bf16 parameters, not {parameter.dtype}")
            self._masters[parameter] = sharded_like(parameter, _placeholder(parameter))
            self._lower_halves[parameter] = torch.zeros_like(parameter, dtype=torch.int16)
        return group | {"params": [self._masters[parameter] for parameter in group["params"]]}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert self._inner is not None
        with torch.enable_grad():
            loss = closure() if closure else None
        _copy_settings(self.param_groups, self._inner.param_groups)
        for bundle in bundles(p for p in self._masters if p.grad is not None):
            for parameter in bundle:
                master = self._masters[parameter]
                gradient = parameter.grad
                lower = self._lower_halves[parameter]
                local(master).data = split_bf16.join(local(parameter), local(lower))
                master.grad = None if gradient is None else gradient.float()
            self._inner.step()  # masters outside this bundle have no gradient, and are skipped
            for parameter in bundle:
                master = self._masters[parameter]
                upper, lower = split_bf16.split(local(master))
                self._lower_halves[parameter] = sharded_like(parameter, lower)
                local(parameter).copy_(upper)
                master.grad = None
                local(master).data = _placeholder(parameter)
        return loss

    def state_dict(self) -> dict[str, Any]:
        assert self._inner is not None
        _copy_settings(self.param_groups, self._inner.param_groups)
        state_dict = self._inner.state_dict()
        if torch_private.state_dict_options():  # `get_state_dict` would drop a third entry
            return state_dict | {"state": dict(enumerate(self.state.values()))}
        return state_dict | {"lower_halves": list(self._lower_halves.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        assert self._inner is not None
        if "lower_halves" not in state_dict:  # they are in the state, from `get_state_dict`
            state = {key: dict(values) for key, values in state_dict["state"].items()}
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            lower_halves = [
                state.get(key, {}).pop(LOWER_HALF, present)
                for key, present in zip(keys, self._lower_halves.values(), strict=True)
            ]
            state_dict = state_dict | {"state": state, "lower_halves": lower_halves}
        self._inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        _copy_settings(self._inner.param_groups, self.param_groups)
        for lower, saved in zip(
            self._lower_halves.values(), state_dict["lower_halves"], strict=True
        ):
            lower.copy_(saved)


def _placeholder(parameter: Tensor) -> Tensor:
    """An fp32 tensor in the shape of this rank's part of `parameter`, which takes no memory."""
    part = local(parameter)
    return torch.zeros((), dtype=torch.float32, device=part.device).expand(part.shape)


def _copy_settings(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    """Copy everything but the parameters from each source group to its target group."""
    for source, target in zip(sources, targets, strict=True):
        target.update(source, params=target["params"])
