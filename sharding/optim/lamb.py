"""LAMB (You et al., 2020) for dense parameters."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwright.planner.specs.optimizer import check_settings
from shardwright.sharding.torch_private import foreach
from shardwright.sharding.weights.dtensors import local, sharded_like, whole_norms

_BUNDLE_VALUES = 2**22


class Lamb(torch.optim.Optimizer):
    """Adam's direction plus weight decay, scaled for each tensor by the ratio of the weights' norm
    to the direction's (or by 1, where either is 0). Under FSDP2 both are norms of whole tensors,
    and `step()` is collective.

    >>> sw.Lamb([{"params": weights, "weight_decay": 0.01}, {"params": biases}], lr=2e-3)

    Args:
        params: the dense parameters, or groups of them. Tables use `TableOptimizer("lamb")`.
        lr: the learning rate.
        betas: the decay of the gradient's running mean, and that of its square's.
        eps: added to the root of the latter.
        weight_decay: the share of the weights that is added to the direction.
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
        """One LAMB step for `weights`, which are on one device and all have gradients."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                zeros = torch.zeros_like(weight)
                state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] += 1
        beta1, beta2 = group["betas"]
        local_weights = [local(weight) for weight in weights]
        gradients = [local(cast(Tensor, weight.grad)) for weight in weights]
        exp_avgs = [local(state["exp_avg"]) for state in states]
        exp_avg_sqs = [local(state["exp_avg_sq"]) for state in states]
        foreach("lerp_")(exp_avgs, gradients, 1 - beta1)
        foreach("mul_")(exp_avg_sqs, beta2)
        foreach("addcmul_")(exp_avg_sqs, gradients, gradients, 1 - beta2)

        # Adam's bias-corrected exp_avg / (sqrt(exp_avg_sq) + eps), with one temporary a tensor.
        directions = foreach("sqrt")(exp_avg_sqs)
        foreach("div_")(directions, [math.sqrt(1 - beta2 ** state["step"]) for state in states])
        foreach("add_")(directions, group["eps"])
        foreach("mul_")(directions, [1 - beta1 ** state["step"] for state in states])
        foreach("reciprocal_")(directions)
        foreach("mul_")(directions, exp_avgs)
        if group["weight_decay"]:
            foreach("add_")(directions, local_weights, alpha=group["weight_decay"])

        norms = whole_norms([*weights, *map(sharded_like, weights, directions)], 2)
        weight_norms, direction_norms = norms.chunk(2)
        both_positive = (weight_norms > 0) & (direction_norms > 0)
        trust_ratios = torch.where(both_positive, weight_norms / direction_norms, 1.0)
        foreach("mul_")(directions, trust_ratios.unbind())
        foreach("add_")(local_weights, directions, alpha=-group["lr"])


def bundles(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors on one device: long enough to batch well, and short, to bound temporaries."""
    bundle: list[Tensor] = []
    values = 0
    for tensor in tensors:
        values += tensor.numel()
        if bundle and (values > _BUNDLE_VALUES or tensor.device != bundle[0].device):
            yield bundle
            bundle = []
            values = tensor.numel()
        bundle.append(tensor)
    if bundle:
        yield bundle
