"""`LightningStrategy`: Lightning's DDP strategy, for a module whose tables are sharded."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from shardwright.errors import ShardwrightError
from shardwright.sharding.api.shard import shard
from shardwright.sharding.checkpoint.loading import load_checkpoint
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.frameworks.folders import local_path, save_replacing
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.weights.dense import has_trainable_dense

_WEIGHTS = "state_dict"
_OPTIMIZERS = "optimizer_states"
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class LightningStrategy(DDPStrategy):
    """Shards the module's tables once Lightning has started its ranks, and saves them in parts.

    >>> strategy = sw.LightningStrategy(optimizer=sw.TableOptimizer("adagrad", lr=0.1))
    >>> lightning.Trainer(strategy=strategy, devices=2).fit(module)

    It takes the arguments of `shard`, and those of `DDPStrategy`. A module that calls `shard` in
    its own `configure_model` needs none. `configure_optimizers` must include
    `get_fused_optimizers(self)`. A checkpoint is a folder, as from `save_checkpoint`.
    """

    def __init__(self, **arguments: Any) -> None:
        of_shard = arguments.keys() & inspect.signature(shard).parameters.keys()
        self._shard_arguments = {name: arguments.pop(name) for name in of_shard}
        if arguments.get("start_method", "popen") != "popen":
            raise ShardwrightError(
                f"start_method={arguments['start_method']!r} would send the trained model back to "
                "one process, which a sharded model cannot be. Leave that argument out."
            )
        super().__init__(**arguments)

    def model_to_device(self) -> None:
        self._shard_once()
        super().model_to_device()

    def _shard_once(self) -> None:
        module = self.lightning_module
        if table_parameters(module):
            return
        if "optimizer" not in self._shard_arguments:
            raise ShardwrightError(
                "LightningStrategy needs optimizer=TableOptimizer(...) to shard the tables, unless "
                "the module calls shard() in configure_model"
            )
        self.precision_plugin.convert_module(module)  # a sharded table keeps its dtype
        shard(module, **{"device": self.root_device, **self._shard_arguments})

    def configure_ddp(self) -> None:
        """A module that learns in its tables alone gets no DDP, which would refuse it."""
        if has_trainable_dense(self.lightning_module):
            super().configure_ddp()

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. Lightning does not pad the data for prediction, so a rank may run out.

        It then repeats its last step, since the others still need its rows.
        """
        predictions = super().predict_step(*args, **kwargs)
        finished = self.lightning_module.trainer.predict_loop.batch_progress.is_last_batch
        while not self.reduce_boolean_decision(finished, all=True) and finished:
            super().predict_step(*args, **kwargs)
        return predictions

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        filepath: str | os.PathLike[str],
        storage_options: Any = None,
    ) -> None:
        """Collective. Hyper-parameters that are not plain data are stored as text."""
        state = {key: value for key, value in checkpoint.items() if not key.endswith("params_type")}
        for key in state.keys() & _HYPER_PARAMETERS:
            state[key] = json.loads(json.dumps(state[key], default=_as_plain_data, skipkeys=True))
        save_replacing(local_path(filepath), state)

    def load_checkpoint(
        self, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Collective. The optimizers do not exist yet, so their state is read later."""
        path = local_path(checkpoint_path)
        if path.is_file():
            raise ShardwrightError(
                f"{path} is a file, as from an unsharded run, and LightningStrategy reads folders. "
                "To start from its weights, build the module with load_from_checkpoint."
            )
        self._shard_once()
        keys = read_manifest(path)["state"].keys()
        weights = _Destination(self.lightning_module_state_dict())
        plain = dict.fromkeys(keys - {_OPTIMIZERS})
        checkpoint = load_checkpoint(path, plain | {_WEIGHTS: weights})
        checkpoint[_WEIGHTS] = weights.state
        if _OPTIMIZERS in keys:
            checkpoint[_OPTIMIZERS] = path
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        path: Path = checkpoint[_OPTIMIZERS]
        states = _Destination([self.optimizer_state(optimizer) for optimizer in self.optimizers])
        load_checkpoint(path, {_OPTIMIZERS: states})
        super().load_optimizer_state_dict({_OPTIMIZERS: states.state})

    def teardown(self) -> None:
        """As DDP's, but the module stays on its device, since a sharded table cannot move."""
        self.model = self.lightning_module
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


class _Destination:
    """Has `load_checkpoint` read into the tensors of `state`, and leaves the rest to Lightning."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def _as_plain_data(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
