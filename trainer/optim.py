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
from shardwright.sharding.weights.dtensors import is_dtensor

_CLASSES: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}


def dense_optimizer(config: DenseOptimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    settings = given_settings(config)
    optimizer_class = torch_private.without_compile_guards(_CLASSES[settings.pop("name")])
    accepted = inspect.signature(optimizer_class).parameters
    unknown = settings.keys() - accepted.keys()
    if unknown:
        raise ShardwrightError(f"optim.dense.{min(unknown)} does not apply to {config.name}")
    first_parameter = groups[0]["params"][0]
    if "fused" in accepted and _has_fused_form(config.name, first_parameter):
        settings["fused"] = True

    def build(groups: list[dict[str, Any]], **settings: Any) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = optimizer_class(groups, **settings)
        if "fused" in accepted:
            optimizer.register_load_state_dict_pre_hook(_keep_own_form)
        return optimizer

    if first_parameter.dtype == torch.bfloat16:
        return SplitMaster(groups, build, **settings)
    return build(groups, **settings)


def _has_fused_form(name: str, parameter: torch.Tensor) -> bool:
    """Where there is none, torch picks a multi-tensor form on a GPU by itself."""
    if is_dtensor(parameter):
        return name in ("adam", "adamw")
    return parameter.is_cpu or name != "adagrad"  # Adagrad's came to GPUs late


def _keep_own_form(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A fused optimizer counts steps on the device, and another on the host.

    Torch places a loaded count by the form that saved it, which may be another device's.
    """
    fused = optimizer.defaults["fused"]
    saved["param_groups"] = [group | {"fused": fused} for group in saved["param_groups"]]


class Scheduler:
    """Scales every group's rate. Unlike torch's, it costs nothing while the factor stands still."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule, steps: int) -> None:
        self._optimizer = optimizer
        self._factor_after = partial(rate_factor, schedule, steps)
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        self.go_to(0)

    def go_to(self, steps_done: int) -> None:
        """Set the rates for the step after `steps_done`."""
        self._steps_done = steps_done
        self._factor = self._factor_after(steps_done)
        for group in self._optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self._factor

    def step(self) -> None:
        self._steps_done += 1
        if self._factor_after(self._steps_done) != self._factor:
            self.go_to(self._steps_done)


def rate_factor(schedule: Schedule, steps: int, done: int) -> float:
    """What the rates are multiplied by in the step after `done` of `steps`."""
    if done < schedule.warmup_steps:
        return (done + 1) / schedule.warmup_steps
    if schedule.decay == "constant":
        return 1.0
    share_left = max(0, steps - done) / max(1, steps - schedule.warmup_steps)
    return float(share_left**schedule.power)
