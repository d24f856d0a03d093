"""Runs our `EmbeddingBagCollection` on TorchRec's sharded module."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.shard import shard_modules

from shardwright.planner.plan import Plan
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.integrations.torchrec.plans import to_torchrec_plan
from shardwright.sharding.modules.collection import EmbeddingBagCollection, LookupHandle
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.tables.init import draw_rows

# By name: FBGEMM's optimizer for fused tables, and the optimizer class for replicated tables,
# which are ordinary parameters to TorchRec.
_OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "sgd": (EmbOptimType.EXACT_SGD, torch.optim.SGD),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, torchrec.optim.RowWiseAdagrad),
}


class TorchRecBags(nn.Module):
    """Stands in for `source`, which may be on the meta device, with the same initial values."""

    def __init__(
        self,
        source: EmbeddingBagCollection,
        plan: Plan,
        optimizer: TableOptimizer,
        comm: Communicator,
    ) -> None:
        super().__init__()
        self._comm = comm
        self._feature_names = source.feature_names
        # This logger warns of something that is meant for TorchRec's authors, not for our users.
        logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
        configs = [
            torchrec.EmbeddingBagConfig(
                num_embeddings=table.rows,
                embedding_dim=table.dim,
                name=table.name,
                feature_names=list(table.features),
                pooling=torchrec.PoolingType[table.pooling.upper()],
            )
            for table in source.configs
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        fused_optimizer, self._replicated_optimizer_class = _OPTIMIZERS[optimizer.name]
        settings = optimizer.hyperparameters()
        self._settings = {key: settings[key] for key in ("lr", "eps") if key in settings}
        fused_params = {
            "optimizer": fused_optimizer,
            "learning_rate": settings["lr"],
            "eps": settings.get("eps", 0),
        }
        sharder = EmbeddingBagCollectionSharder(fused_params=fused_params)
        self.bags = shard_modules(
            bags, device=comm.device, plan=to_torchrec_plan(plan, bags), sharders=[sharder]
        )
        self._replicated = [table.name for table in plan.tables if table.sharding == "replicated"]
        self._init_weights(source)

    @torch.no_grad()
    def _init_weights(self, source: EmbeddingBagCollection) -> None:
        """Fill this rank's shards with the values that `source` would start from."""
        state = self.bags.state_dict()
        for table in source.configs:
            weight = state[f"embedding_bags.{table.name}.weight"]
            if table.name in self._replicated:
                local_shards = [((0, 0), weight)]
            else:
                local_shards = [
                    (shard.metadata.shard_offsets, shard.tensor) for shard in weight.local_shards()
                ]
            distribution, seed = source.initial(table, source.seed)
            for (first_row, first_column), values in local_shards:
                height, width = values.shape
                rows = (first_row, first_row + height)
                columns = slice(first_column, first_column + width)
                for start, block in draw_rows(distribution, seed, rows, table.dim, values.device):
                    offset = start - first_row
                    values[offset : offset + len(block)] = block[:, columns]

    def replicated_optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizer of the replicated tables, in a list that is empty if there are none."""
        weights = [self.bags.embedding_bags[name].weight for name in self._replicated]
        if not weights:
            return []
        return [self._replicated_optimizer_class(weights, **self._settings)]

    def start(self, batch: JaggedBatch) -> LookupHandle:
        output = self(batch)
        return LookupHandle(lambda: output)

    def prefetch(self, batch: JaggedBatch) -> None:
        """TorchRec overlaps its `input_dist` only in its own training pipelines."""

    def forward(self, batch: JaggedBatch) -> Tensor:
        """Returns [this rank's samples, sum of the features' dims]. Collective."""
        samples = batch.stride()
        keys = batch.keys()
        # TorchRec's row-wise exchange fails on unequal or empty batches, so pad with empty bags.
        at_least_one = torch.tensor([max(samples, 1)], device=self._comm.device)
        padding = int(self._comm.all_reduce_max_(at_least_one)) - samples
        lengths = F.pad(batch.lengths().view(len(keys), samples), (0, padding)).flatten()
        pooled = self.bags(torchrec.KeyedJaggedTensor(keys, batch.values(), lengths=lengths))
        # TorchRec reorders the features, so they are read back by name.
        return torch.cat([pooled[name] for name in self._feature_names], 1)[:samples]
