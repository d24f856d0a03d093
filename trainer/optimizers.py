"""The optimizers and the schedule that the config asks for."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from shardwright.conf.schema import DenseOptimizer, Schedule
from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.optim.lamb import Lamb
from shardwright.sharding.optim.split_master import SplitMaster
from shardwright.trainer.setup import given_settings

_CLASSES: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}


def dense_optimizer(config: DenseOptimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    settings = given_settings(config)
    kind = _CLASSES[settings.pop("name")]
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


def scheduler(optimizer: torch.optim.Optimizer, schedule: Schedule, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, partial(rate_factor, schedule, steps))


def rate_factor(schedule: Schedule, steps: int, done: int) -> float:
    """What the rates are multiplied by in the step after `done` of `steps`."""
    if done < schedule.warmup_steps:
        return (done + 1) / schedule.warmup_steps
    if schedule.decay == "constant":
        return 1.0
    left = max(0, steps - done) / max(1, steps - schedule.warmup_steps)
    return float(left**schedule.power)
