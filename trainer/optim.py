"""The optimizers and the schedule that the config asks for."""

import inspect
from functools import partial
from typing import Any

import torch

from shardwright.conf.schema import DenseOptimizer, Schedule, given_settings
from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.optim.lamb import Lamb
from shardwright.sharding.optim.split_master import SplitMaster

_CLASSES: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}


def dense_optimizer(config: DenseOptimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    settings = given_settings(config)
    kind = torch_private.never_compiled(_CLASSES[settings.pop("name")])
    accepted = inspect.signature(kind).parameters
    for key in settings.keys() - accepted.keys():
        raise ShardwrightError(f"optim.dense.{key} does not apply to {config.name}")
    first = groups[0]["params"][0]
    if "fused" in accepted and first.device.type == "cpu":
        settings["fused"] = True  # elsewhere torch picks a multi-tensor form by itself
    if first.dtype == torch.bfloat16:
        return SplitMaster(groups, kind, **settings)
    optimizer: torch.optim.Optimizer = kind(groups, **settings)
    return optimizer


class Scheduler:
    """Scales every group's rate. Unlike torch's, it costs nothing while the factor stands still."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule, steps: int) -> None:
        self._optimizer, self._factor_after = optimizer, partial(rate_factor, schedule, steps)
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        self.go_to(0)

    def go_to(self, done: int) -> None:
        self._done, self._factor = done, self._factor_after(done)
        for group in self._optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self._factor

    def step(self) -> None:
        self._done += 1
        if self._factor_after(self._done) != self._factor:
            self.go_to(self._done)


def rate_factor(schedule: Schedule, steps: int, done: int) -> float:
    """What the rates are multiplied by in the step after `done` of `steps`."""
    if done < schedule.warmup_steps:
        return (done + 1) / schedule.warmup_steps
    if schedule.decay == "constant":
        return 1.0
    left = max(0, steps - done) / max(1, steps - schedule.warmup_steps)
    return float(left**schedule.power)
