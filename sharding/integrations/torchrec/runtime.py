"""Our collection of bags, run by TorchRec's own sharded module."""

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
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.tables.init import draw_rows

# For fused tables, and for replicated ones, which are ordinary parameters to TorchRec.
_OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "sgd": (EmbOptimType.EXACT_SGD, torch.optim.SGD),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, torchrec.optim.RowWiseAdagrad),
}


class TorchRecBags(nn.Module):
    """Stands in for `source`, which may be on the meta device, with the same first values."""

    def __init__(
        self,
        source: EmbeddingBagCollection,
        plan: Plan,
        optimizer: TableOptimizer,
        comm: Communicator,
    ) -> None:
        super().__init__()
        self._comm, self._features = comm, source.feature_names
        logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # a note to TorchRec
        configs = [
            torchrec.EmbeddingBagConfig(
                table.rows,
                table.dim,
                table.name,
                feature_names=list(table.features),
                pooling=torchrec.PoolingType[table.pooling.upper()],
            )
            for table in source.configs
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        fused, self._plain_optimizer = _OPTIMIZERS[optimizer.name]
        settings = optimizer.hyperparameters()
        self._settings = {key: settings[key] for key in ("lr", "eps") if key in settings}
        options = {
            "optimizer": fused,
            "learning_rate": settings["lr"],
            "eps": settings.get("eps", 0),
        }
        sharder = EmbeddingBagCollectionSharder(fused_params=options)
        self.bags = shard_modules(
            bags, device=comm.device, plan=to_torchrec_plan(plan, bags), sharders=[sharder]
        )
        self._replicated = [table.name for table in plan.tables if table.sharding == "replicated"]
        self._draw(source)

    @torch.no_grad()
    def _draw(self, source: EmbeddingBagCollection) -> None:
        state = self.bags.state_dict()
        for table in source.configs:
            weight = state[f"embedding_bags.{table.name}.weight"]
            if table.name in self._replicated:
                pieces = [((0, 0), weight)]
            else:
                pieces = [(s.metadata.shard_offsets, s.tensor) for s in weight.local_shards()]
            for (top, left), piece in pieces:
                rows = (top, top + len(piece))
                for start, block in draw_rows(*source.initial(table, source.seed), rows, table.dim):
                    piece[start - top :][: len(block)] = block[:, left : left + piece.shape[1]]

    def replicated_optimizers(self) -> list[torch.optim.Optimizer]:
        weights = [self.bags.embedding_bags[name].weight for name in self._replicated]
        return [self._plain_optimizer(weights, **self._settings)] if weights else []

    def forward(self, batch: JaggedBatch) -> Tensor:
        # Its row-wise exchange fails on unequal or empty batches, so empty bags even them out.
        count, keys = batch.stride(), batch.keys()
        padded = int(
            self._comm.all_reduce_max_(torch.tensor([max(count, 1)], device=self._comm.device))
        )
        lengths = F.pad(batch.lengths().view(len(keys), count), (0, padded - count)).flatten()
        pooled = self.bags(torchrec.KeyedJaggedTensor(keys, batch.values(), lengths=lengths))
        return torch.cat([pooled[name] for name in self._features], 1)[:count]  # it reorders them
