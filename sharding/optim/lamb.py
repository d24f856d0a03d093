"""LAMB (You et al., 2020) for dense parameters."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwright.planner.specs.optimizer import check_settings
from shardwright.sharding.torch_private import foreach

_BUNDLE_VALUES = 2**22


class Lamb(torch.optim.Optimizer):
    """Adam's direction plus weight decay, scaled for each tensor by the ratio of the weights' norm
    to the direction's (or by 1, where either is 0).

    >>> sw.Lamb([{"params": weights, "weight_decay": 0.01}, {"params": biases}], lr=2e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        check_settings("Lamb", defaults)
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weights in bundles(p for p in group["params"] if p.grad is not None):
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                zeros = torch.zeros_like(weight)
                state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] += 1
        first, second = group["betas"]
        gradients = [weight.grad for weight in weights]
        means, squares = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        foreach("lerp_")(means, gradients, 1 - first)
        foreach("mul_")(squares, second)
        foreach("addcmul_")(squares, gradients, gradients, 1 - second)

        directions = foreach("sqrt")(squares)
        foreach("div_")(directions, [math.sqrt(1 - second ** state["step"]) for state in states])
        foreach("add_")(directions, group["eps"])
        foreach("mul_")(directions, [1 - first ** state["step"] for state in states])
        foreach("reciprocal_")(directions)
        foreach("mul_")(directions, means)
        if group["weight_decay"]:
            foreach("add_")(directions, weights, alpha=group["weight_decay"])

        above, below = (torch.stack(foreach("norm")(each)) for each in (weights, directions))
        trust = torch.where((above > 0) & (below > 0), above / below, 1.0)
        foreach("mul_")(directions, trust.unbind())
        foreach("add_")(weights, directions, alpha=-group["lr"])


def bundles(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors on one device: long enough to batch well, and short, to bound temporaries."""
    bundle: list[Tensor] = []
    values = 0
    for tensor in tensors:
        values += tensor.numel()
        if bundle and (values > _BUNDLE_VALUES or tensor.device != bundle[0].device):
            yield bundle
            bundle, values = [], tensor.numel()
        bundle.append(tensor)
    if bundle:
        yield bundle
