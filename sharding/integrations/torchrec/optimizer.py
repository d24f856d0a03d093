"""The optimizers of modules that TorchRec has sharded, joined with ours."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torchrec.optim import CombinedOptimizer
from torchrec.optim.fused import FusedOptimizerModule

from shardwright.sharding.optim.combined import shared_defaults
from shardwright.sharding.optim.fused import FusedOptimizer
from shardwright.sharding.state_dict import walk
from shardwright.sharding.weights.parameter import TableParameter


def fused_modules(model: nn.Module) -> dict[str, Any]:
    """The outermost modules that have an optimizer of TorchRec's, each once, by path."""
    found: dict[str, Any] = {}
    for prefix, module in walk(model):
        inside = any(prefix.startswith(outer) for outer in found)
        if isinstance(module, FusedOptimizerModule) and not inside and module not in found.values():
            found[prefix] = module
    return {prefix.removesuffix("."): module for prefix, module in found.items()}


class JointOptimizer(FusedOptimizer):
    """TorchRec's tables move during backward, so of them this only sets the rate."""

    def __init__(self, parameters: dict[str, TableParameter], modules: dict[str, Any]) -> None:
        super().__init__(parameters)
        self._theirs = CombinedOptimizer([(path, m.fused_optimizer) for path, m in modules.items()])
        self._their_groups = list(self._theirs.param_groups)
        own = self.param_groups if parameters or not self._their_groups else []
        self.param_groups = own + self._their_groups
        self.defaults = shared_defaults(self.param_groups)
        for module in modules.values():
            if not vars(module).setdefault("_hands_over_rate", False):
                module._hands_over_rate = True
                module.register_forward_pre_hook(_hand_over_rate)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        self._theirs.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["state"] |= self._theirs.state_dict()["state"]
        state["torchrec_groups"] = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self._their_groups
        ]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["state"]
        theirs = {path: value for path, value in saved.items() if path in self._theirs.params}
        ours = {path: value for path, value in saved.items() if path not in theirs}
        super().load_state_dict(state_dict | {"state": ours})
        self._theirs.load_state_dict({"state": theirs})
        for group, settings in zip(self._their_groups, state_dict["torchrec_groups"], strict=True):
            group.update(settings)


def _hand_over_rate(module: Any, inputs: object) -> None:
    """Its step() does no more than this. Left to that, a scheduler's rate would be a step late."""
    module.fused_optimizer.step()
