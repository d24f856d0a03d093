"""Model-parallel training of embedding tables.

The names in `__all__` and `_FRAMEWORK_OF` are the public API. They load on first use, so that the
dry run never imports torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.errors import ShardwrightError
    from shardwright.planner.plan import Plan
    from shardwright.planner.specs.optimizer import TableOptimizer
    from shardwright.sharding.api.clip import clip_grad_norm_
    from shardwright.sharding.api.optimizers import get_fused_optimizers
    from shardwright.sharding.api.plan import plan
    from shardwright.sharding.api.shard import shard
    from shardwright.sharding.checkpoint.loading import load_checkpoint
    from shardwright.sharding.checkpoint.saving import save_checkpoint
    from shardwright.sharding.frameworks.accelerate import Accelerator as Accelerator
    from shardwright.sharding.frameworks.lightning import LightningStrategy as LightningStrategy
    from shardwright.sharding.frameworks.transformers import (
        TransformersTrainer as TransformersTrainer,
    )
    from shardwright.sharding.integrations.torchrec.load_planner import TorchRecLoadPlanner
    from shardwright.sharding.integrations.torchrec.plans import to_torchrec_plan
    from shardwright.sharding.modules.collection import EmbeddingBagCollection
    from shardwright.sharding.modules.jagged import JaggedBatch
    from shardwright.sharding.modules.sequences import EmbeddingCollection
    from shardwright.sharding.modules.table_config import DynamicTableConfig, TableConfig
    from shardwright.sharding.optim.combined import CombinedOptimizer
    from shardwright.sharding.optim.lamb import Lamb
    from shardwright.sharding.optim.split_master import SplitMaster
    from shardwright.sharding.state_dict import full_state_dict
    from shardwright.sharding.weights.dense import dense_parameters
    from shardwright.trainer.models.cross import CrossInteraction
    from shardwright.trainer.models.interaction import DotInteraction
    from shardwright.trainer.models.mlp import Mlp
    from shardwright.trainer.tasks.click.calling import ModelBatch
    from shardwright.trainer.tasks.click.custom_task import CustomTask
    from shardwright.trainer.tasks.click.features import ModelFeatures, ModelSizes

__all__ = [
    "CombinedOptimizer",
    "CrossInteraction",
    "CustomTask",
    "DotInteraction",
    "DynamicTableConfig",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "JaggedBatch",
    "Lamb",
    "Mlp",
    "ModelBatch",
    "ModelFeatures",
    "ModelSizes",
    "Plan",
    "ShardwrightError",
    "SplitMaster",
    "TableConfig",
    "TableOptimizer",
    "TorchRecLoadPlanner",
    "clip_grad_norm_",
    "dense_parameters",
    "full_state_dict",
    "get_fused_optimizers",
    "load_checkpoint",
    "plan",
    "save_checkpoint",
    "shard",
    "to_torchrec_plan",
]

_MODULE_OF = {
    "CombinedOptimizer": "sharding.optim.combined",
    "CrossInteraction": "trainer.models.cross",
    "CustomTask": "trainer.tasks.click.custom_task",
    "DotInteraction": "trainer.models.interaction",
    "DynamicTableConfig": "sharding.modules.table_config",
    "EmbeddingBagCollection": "sharding.modules.collection",
    "EmbeddingCollection": "sharding.modules.sequences",
    "JaggedBatch": "sharding.modules.jagged",
    "Lamb": "sharding.optim.lamb",
    "Mlp": "trainer.models.mlp",
    "ModelBatch": "trainer.tasks.click.calling",
    "ModelFeatures": "trainer.tasks.click.features",
    "ModelSizes": "trainer.tasks.click.features",
    "Plan": "planner.plan",
    "ShardwrightError": "errors",
    "SplitMaster": "sharding.optim.split_master",
    "TableConfig": "sharding.modules.table_config",
    "TableOptimizer": "planner.specs.optimizer",
    "TorchRecLoadPlanner": "sharding.integrations.torchrec.load_planner",
    "clip_grad_norm_": "sharding.api.clip",
    "dense_parameters": "sharding.weights.dense",
    "full_state_dict": "sharding.state_dict",
    "get_fused_optimizers": "sharding.api.optimizers",
    "load_checkpoint": "sharding.checkpoint.loading",
    "plan": "sharding.api.plan",
    "save_checkpoint": "sharding.checkpoint.saving",
    "shard": "sharding.api.shard",
    "to_torchrec_plan": "sharding.integrations.torchrec.plans",
}


# Each subclasses an optional package's class, so `import *` must not load it. The package, our
# extra and our module in sharding/frameworks/ all have the name given here.
_FRAMEWORK_OF = {
    "Accelerator": "accelerate",
    "LightningStrategy": "lightning",
    "TransformersTrainer": "transformers",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        module = _MODULE_OF[name]
    elif name in _FRAMEWORK_OF:
        package = _FRAMEWORK_OF[name]
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{name} needs {package}. In a checkout, run: pip install '.[{package}]'",
                name=package,
            )
        module = f"sharding.frameworks.{package}"
    else:
        raise AttributeError(f"module 'shardwright' has no attribute '{name}'")
    return getattr(importlib.import_module(f"shardwright.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
