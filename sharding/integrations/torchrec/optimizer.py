"""The optimizers of modules that TorchRec has sharded, joined with ours."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torchrec.optim import CombinedOptimizer
from torchrec.optim.fused import FusedOptimizerModule

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.optim.combined import shared_defaults
from shardwright.sharding.optim.fused import FusedOptimizer
from shardwright.sharding.state_dict import walk
from shardwright.sharding.weights.parameter import TableParameter


def fused_modules(model: nn.Module) -> dict[str, Any]:
    """The outermost modules that have an optimizer of TorchRec's, each once, by path."""
    by_prefix: dict[str, Any] = {}
    for prefix, module in walk(model):
        nested = any(prefix.startswith(outer) for outer in by_prefix)
        if (
            isinstance(module, FusedOptimizerModule)
            and not nested
            and module not in by_prefix.values()
        ):
            by_prefix[prefix] = module
    return {prefix.removesuffix("."): module for prefix, module in by_prefix.items()}


class JointOptimizer(FusedOptimizer):
    """One optimizer for the tables that `shard` made and those that TorchRec has sharded.

    TorchRec updates its tables during backward, so for them this only sets the learning rate.
    """

    def __init__(self, parameters: dict[str, TableParameter], modules: dict[str, Any]) -> None:
        super().__init__(parameters)
        self._torchrec_optimizer = CombinedOptimizer(
            [(path, module.fused_optimizer) for path, module in modules.items()]
        )
        self._torchrec_groups = list(self._torchrec_optimizer.param_groups)
        if parameters or not self._torchrec_groups:
            self.param_groups = self.param_groups + self._torchrec_groups
        else:  # drop the empty group that FusedOptimizer has when it has no tables
            self.param_groups = list(self._torchrec_groups)
        self.defaults = shared_defaults(self.param_groups)
        for module in modules.values():
            if not vars(module).get("_has_learning_rate_hook"):
                module._has_learning_rate_hook = True
                module.register_forward_pre_hook(_set_learning_rate)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        self._torchrec_optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        _refuse_state_dict_helpers()
        state = super().state_dict()
        state["state"] |= self._torchrec_optimizer.state_dict()["state"]
        state["torchrec_groups"] = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self._torchrec_groups
        ]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _refuse_state_dict_helpers()
        saved = state_dict["state"]
        torchrec_state = {
            path: value for path, value in saved.items() if path in self._torchrec_optimizer.params
        }
        table_state = {path: value for path, value in saved.items() if path not in torchrec_state}
        super().load_state_dict(state_dict | {"state": table_state})
        self._torchrec_optimizer.load_state_dict({"state": torchrec_state})
        for group, settings in zip(
            self._torchrec_groups, state_dict["torchrec_groups"], strict=True
        ):
            group.update(settings)


def _refuse_state_dict_helpers() -> None:
    if torch_private.state_dict_options():
        raise ShardwrightError(
            "get_state_dict and set_state_dict cannot take the optimizers of modules that TorchRec "
            "has sharded. Call the optimizer's own state_dict() and load_state_dict()."
        )


def _set_learning_rate(module: Any, inputs: object) -> None:
    """Pass the current learning rate to TorchRec's kernels, before a forward pass.

    That is all that TorchRec's fused `step()` does. If it were called only after backward, a
    scheduler's rate would arrive a step late.
    """
    module.fused_optimizer.step()
