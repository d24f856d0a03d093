"""`TransformersTrainer`: the Trainer of transformers, for a model whose tables are sharded."""

import os
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer

from shardwright.errors import ShardwrightError
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.frameworks.accelerate import Accelerator
from shardwright.sharding.frameworks.folders import SUBFOLDER, load_subfolder, save_replacing
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.sharding.state_dict import full_state_dict, table_parameters


class TransformersTrainer(transformers.Trainer):
    """Use it in place of `transformers.Trainer`, and shard the model once the arguments are made.

    >>> args = transformers.TrainingArguments("saved")  # this starts the process group
    >>> rule = sw.TableOptimizer("adam", lr=1e-3)
    >>> model = sw.shard(model, optimizer=rule, device=args.device)
    >>> sw.TransformersTrainer(model, args, train_dataset=dataset).train()

    Tables take their rule and rate from `shard`, dense weights from `args`, and both follow the
    schedule. Each `checkpoint-N` has the weights and the optimizer in its subfolder `shardwright`,
    as from `save_checkpoint`. `save_model` is collective, and writes what `from_pretrained` opens.
    """

    optimizer: Optimizer | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise ShardwrightError(
                "TransformersTrainer syncs the dense layers with DistributedDataParallel alone. "
                "Start a process for each GPU with torchrun, and leave out fsdp= and deepspeed=."
            )
        if self.optimizer is not None:
            _check_has_tables(self.optimizer, self.model)

    def create_accelerator_and_postprocess(self) -> None:
        """The stock Trainer has no argument for the accelerator's class. Ours adds no state."""
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        if self.optimizer is None:
            # The stock Trainer's optimizer takes every parameter that is not frozen.
            tables = [p for p in table_parameters(self.model).values() if p.requires_grad]
            for table in tables:
                table.requires_grad_(False)
            try:
                dense = super().create_optimizer(*args, **kwargs)
            finally:
                for table in tables:
                    table.requires_grad_(True)
            self.optimizer = CombinedOptimizer([dense, get_fused_optimizers(self.model)])
        return self.optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Every rank must have room for the whole model."""
        if not _internal_call or self.args.push_to_hub:
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, full_state_dict(self.model))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        state: dict[str, Any] = {"model": self.model}
        if not self.args.save_only_model:
            state |= {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        name = f"{transformers.trainer_utils.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        save_replacing(Path(self._get_output_dir(trial), name, SUBFOLDER), state)
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """`_save_checkpoint` has saved them with the weights."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_subfolder(resume_from_checkpoint, {"model": self.model})

    def _load_optimizer_and_scheduler(self, checkpoint: str | os.PathLike[str] | None) -> None:
        """A checkpoint from `save_only_model` has neither, and the stock Trainer goes on too."""
        if checkpoint is None:
            return
        if "optimizer" in read_manifest(Path(checkpoint, SUBFOLDER))["state"]:
            state = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            load_subfolder(checkpoint, state)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _check_has_tables(optimizer: Optimizer, model: nn.Module) -> None:
    """The Trainer steps one optimizer, so a table that it lacks would never learn."""
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in table_parameters(model).values():
        if parameter.requires_grad and id(parameter) not in stepped:
            raise ShardwrightError(
                f"the optimizer in optimizers= lacks table '{parameter.table.name}', which would "
                "never learn. Give CombinedOptimizer([get_fused_optimizers(model), dense])."
            )
