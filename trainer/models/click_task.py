"""Training and scoring a click model."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.conf.schema import DlrmModel
from shardwright.sharding.collection import EmbeddingBagCollection, TableConfig
from shardwright.sharding.jagged import JaggedBatch
from shardwright.sharding.ranks import Ranks
from shardwright.trainer.data.clicks import ClickShape
from shardwright.trainer.data.hashing import Integers
from shardwright.trainer.metrics import auc
from shardwright.trainer.models.click_setup import ClickSetup, mlp_widths
from shardwright.trainer.models.dlrm import Dlrm
from shardwright.trainer.task import Scores


class ClickBatch(NamedTuple):
    labels: Tensor
    numeric: Tensor
    ids: JaggedBatch


def build_dlrm(config: DlrmModel, shape: ClickShape, tables_device: str, *, compiled: bool) -> Dlrm:
    tables = [
        TableConfig(f.name, f.rows, config.dim, pooling=config.pooling, init_std=config.init_std)
        for f in shape.features
    ]
    embeddings = EmbeddingBagCollection(tables, device=tables_device)
    return Dlrm(embeddings, *mlp_widths(config, shape), shape.positive_rate, compiled=compiled)


class ClickTask:
    target_metric = "auc"

    def __init__(self, setup: ClickSetup, ranks: Ranks) -> None:
        self._config, self._data, self._compiled = setup.model, setup.data, setup.compiled
        self._ranks = ranks
        self._names = [feature.name for feature in setup.data.shape.features]
        self._loss = nn.BCEWithLogitsLoss(reduction="sum")

    def build_model(self, tables_device: str = "meta") -> nn.Module:
        return build_dlrm(self._config, self._data.shape, tables_device, compiled=self._compiled)

    def initialise(self, model: nn.Module) -> None:
        """Sharding has drawn the tables already."""

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": parameters}]

    def batch(self, rows: Integers, epoch: int) -> ClickBatch:
        arrays = self._data.take(rows)
        labels, numeric, ids, lengths = (torch.from_numpy(a).to(self._ranks.device) for a in arrays)
        return ClickBatch(labels, numeric, JaggedBatch(self._names, ids, lengths.view(-1)))

    def counts(self, batches: Sequence[ClickBatch], samples: int) -> Sequence[float]:
        return [samples]

    def loss_sums(self, model: nn.Module, batch: ClickBatch) -> Sequence[Tensor]:
        return [self._loss(model(batch.numeric, batch.ids), batch.labels)]

    def evaluate(self, model: nn.Module, batches: Iterable[ClickBatch]) -> Scores:
        scored = [(model(batch.numeric, batch.ids), batch.labels) for batch in batches]
        logits, labels = map(torch.cat, zip(*scored, strict=True))
        loss = self._loss(logits.double(), labels.double())
        total, rows = self._ranks.sum_(torch.stack([loss, loss.new_tensor(len(labels))])).tolist()
        scores: Scores = {"rows": int(rows), "loss": total / rows}
        scores["auc"] = auc(logits, labels, self._ranks)
        if scores["auc"] is None:
            scores["note"] = "no AUC, since all evaluation rows have the same label"
        return scores
