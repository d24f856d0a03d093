"""Model-parallel training of embedding tables. The names in `__all__` are the public API.

They load on first use, so that the dry run never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.errors import ShardwrightError
    from shardwright.planner.plan import Plan
    from shardwright.planner.specs.optimizer import TableOptimizer
    from shardwright.sharding.bridge.plans import to_torchrec_plan
    from shardwright.sharding.checkpoint.loading import load_checkpoint
    from shardwright.sharding.checkpoint.saving import save_checkpoint
    from shardwright.sharding.collection import (
        DynamicTableConfig,
        EmbeddingBagCollection,
        TableConfig,
    )
    from shardwright.sharding.dense import dense_parameters
    from shardwright.sharding.jagged import JaggedBatch
    from shardwright.sharding.optim.clip import clip_grad_norm_
    from shardwright.sharding.optim.combined import CombinedOptimizer
    from shardwright.sharding.optim.fused import get_fused_optimizers
    from shardwright.sharding.optim.lamb import Lamb
    from shardwright.sharding.optim.split_master import SplitMaster
    from shardwright.sharding.planning import plan
    from shardwright.sharding.shard import shard
    from shardwright.sharding.state import full_state_dict

__all__ = [
    "CombinedOptimizer",
    "DynamicTableConfig",
    "EmbeddingBagCollection",
    "JaggedBatch",
    "Lamb",
    "Plan",
    "SplitMaster",
    "clip_grad_norm_",
    "to_torchrec_plan",
    "ShardwrightError",
    "TableConfig",
    "TableOptimizer",
    "dense_parameters",
    "full_state_dict",
    "get_fused_optimizers",
    "load_checkpoint",
    "plan",
    "save_checkpoint",
    "shard",
]

_HOMES = {
    "CombinedOptimizer": "sharding.optim.combined",
    "DynamicTableConfig": "sharding.collection",
    "EmbeddingBagCollection": "sharding.collection",
    "JaggedBatch": "sharding.jagged",
    "Lamb": "sharding.optim.lamb",
    "Plan": "planner.plan",
    "ShardwrightError": "errors",
    "SplitMaster": "sharding.optim.split_master",
    "TableConfig": "sharding.collection",
    "TableOptimizer": "planner.specs.optimizer",
    "clip_grad_norm_": "sharding.optim.clip",
    "dense_parameters": "sharding.dense",
    "full_state_dict": "sharding.state",
    "get_fused_optimizers": "sharding.optim.fused",
    "load_checkpoint": "sharding.checkpoint.loading",
    "plan": "sharding.planning",
    "save_checkpoint": "sharding.checkpoint.saving",
    "shard": "sharding.shard",
    "to_torchrec_plan": "sharding.bridge.plans",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwright' has no attribute '{name}'")
    return getattr(importlib.import_module(f"shardwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
