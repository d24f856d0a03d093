"""`Accelerator`: Accelerate's, with saving and loading that know of sharded tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
from torch import nn
from torch.optim import Optimizer

from shardwright.sharding.frameworks.folders import SUBFOLDER, load_subfolder, save_replacing
from shardwright.sharding.state_dict import full_state_dict, table_parameters
from shardwright.sharding.weights.dense import has_trainable_dense
from shardwright.sharding.weights.parameter import TableParameter


class Accelerator(accelerate.Accelerator):
    """Use it in place of `accelerate.Accelerator`, and shard the model before `prepare`.

    >>> accelerator = sw.Accelerator()
    >>> rule = sw.TableOptimizer("adam", lr=1e-3)
    >>> model = sw.shard(model, optimizer=rule, device=accelerator.device)
    >>> dense = torch.optim.Adam(sw.dense_parameters(model))
    >>> optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    `save_state`, `load_state`, `save_model` and `get_state_dict` are collective. The models and
    optimizers that hold tables are saved in the subfolder `shardwright`, as by `save_checkpoint`.
    """

    _models: list[nn.Module]
    _optimizers: list[Optimizer]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """A model that learns in its tables alone gets no DDP, which would refuse it."""
        if table_parameters(model) and not has_trainable_dense(model):
            evaluation_mode = True  # which only leaves the wrapper out
        return super().prepare_model(model, device_placement, evaluation_mode)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._setting_sharded_aside() as sharded:

            def save(models: object, weights: object, folder: str) -> None:
                if sharded:
                    save_replacing(Path(folder, SUBFOLDER), sharded)

            with self.register_save_state_pre_hook(save):
                return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._setting_sharded_aside() as sharded:

            def load(models: object, folder: str) -> None:
                if sharded:
                    load_subfolder(folder, sharded)

            with self.register_load_state_pre_hook(load):
                super().load_state(*args, **kwargs)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if table_parameters(model):
            return full_state_dict(model)
        return super().get_state_dict(model, unwrap)

    @contextmanager
    def _setting_sharded_aside(self) -> Iterator[dict[str, Any]]:
        """Gives the prepared objects that hold tables, and hides them from Accelerate meanwhile."""
        models, optimizers = self._models, self._optimizers
        sharded_models = [model for model in models if table_parameters(model)]
        sharded_optimizers = [optimizer for optimizer in optimizers if _has_tables(optimizer)]
        self._models = [model for model in models if model not in sharded_models]
        self._optimizers = [other for other in optimizers if other not in sharded_optimizers]
        try:
            yield {
                **{f"model_{i}": model for i, model in enumerate(sharded_models)},
                **{f"optimizer_{i}": optimizer for i, optimizer in enumerate(sharded_optimizers)},
            }
        finally:
            self._models, self._optimizers = models, optimizers


def _has_tables(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(isinstance(p, TableParameter) for group in groups for p in group["params"])
