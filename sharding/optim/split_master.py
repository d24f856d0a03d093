"""Exact updates for bf16 dense weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardwright.errors import ShardwrightError
from shardwright.sharding.optim.lamb import bundles
from shardwright.sharding.tables import split_bf16


class SplitMaster(Optimizer):
    """Runs an optimizer in fp32 on bf16 parameters, with no fp32 copy of them.

    >>> model = model.bfloat16()
    >>> dense = sw.SplitMaster(sw.dense_parameters(model), torch.optim.AdamW, lr=1e-3)

    A parameter is the upper half of an fp32 number, and this keeps the lower half. In a step they
    are joined, updated and split again, a few tensors at a time.
    """

    def __init__(
        self, params: ParamsT, optimizer: Callable[..., Optimizer], **settings: Any
    ) -> None:
        self._masters: dict[Tensor, Tensor] = {}
        self._lower: dict[Tensor, Tensor] = {}
        self._inner: Optimizer | None = None
        super().__init__(params, {})
        self._inner = optimizer([self._mirror(group) for group in self.param_groups], **settings)
        self.defaults = self._inner.defaults
        _copy_settings(self._inner.param_groups, self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._inner is not None:
            self._inner.add_param_group(self._mirror(param_group))

    def _mirror(self, group: dict[str, Any]) -> dict[str, Any]:
        for parameter in group["params"]:
            if parameter.dtype != torch.bfloat16:
                raise ShardwrightError(f"SplitMaster takes bf16 parameters, not {parameter.dtype}")
            self._masters[parameter] = _hollow(parameter)
            self._lower[parameter] = torch.zeros_like(parameter, dtype=torch.int16)
        return group | {"params": [self._masters[parameter] for parameter in group["params"]]}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert self._inner is not None
        with torch.enable_grad():
            loss = closure() if closure else None
        _copy_settings(self.param_groups, self._inner.param_groups)
        for bundle in bundles(p for p in self._masters if p.grad is not None):
            for parameter in bundle:
                master, gradient = self._masters[parameter], parameter.grad
                master.data = split_bf16.join(parameter, self._lower[parameter])
                master.grad = None if gradient is None else gradient.float()
            self._inner.step()  # it passes over parameters that have no gradient
            for parameter in bundle:
                master = self._masters[parameter]
                upper, self._lower[parameter] = split_bf16.split(master)
                parameter.copy_(upper)
                master.grad, master.data = None, _hollow(parameter)
        return loss

    def state_dict(self) -> dict[str, Any]:
        assert self._inner is not None
        _copy_settings(self.param_groups, self._inner.param_groups)
        return self._inner.state_dict() | {"lower_halves": list(self._lower.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        assert self._inner is not None
        self._inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        _copy_settings(self._inner.param_groups, self.param_groups)
        for lower, saved in zip(self._lower.values(), state_dict["lower_halves"], strict=True):
            lower.copy_(saved)


def _hollow(parameter: Tensor) -> Tensor:
    """An fp32 tensor of the same shape that takes no memory."""
    return torch.zeros((), dtype=torch.float32, device=parameter.device).expand(parameter.shape)


def _copy_settings(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(source, params=target["params"])
