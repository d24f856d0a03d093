"""Training and scoring a click model."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import ClickModel, Dcnv2Model
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.modules.collection import (
    DynamicTableConfig,
    EmbeddingBagCollection,
    TableConfig,
)
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.click.rows import ClickRows, ClickShape
from shardwright.trainer.metrics import Auc
from shardwright.trainer.models.cross import CrossInteraction
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.click.model import Dlrm
from shardwright.trainer.tasks.click.spec import ClickSpec, mlp_widths
from shardwright.trainer.tasks.protocol import Scores


class ClickBatch(NamedTuple):
    labels: Tensor  # [B]
    numeric: Tensor  # [B, columns]
    ids: JaggedBatch  # B bags a feature
    weights: Tensor | None  # [B]; None if all rows count alike


_ROWS_WORTH_A_READ = 1024  # smaller batches are read together, and then split
_loss = partial(F.binary_cross_entropy_with_logits, reduction="sum")


def build_model(
    config: ClickModel, shape: ClickShape, tables_device: str, *, use_extension: bool
) -> Dlrm:
    tables: list[TableConfig] = []
    for name, features in shape.tables.items():
        rows = features[0].rows
        dynamic = features[0].dynamic
        settings: dict[str, Any] = {
            "features": [feature.name for feature in features],
            "pooling": config.pooling,
            "init_std": config.init_std,
        }
        if dynamic:
            tables.append(DynamicTableConfig(name, rows, config.dim, **settings | vars(dynamic)))
        else:
            tables.append(TableConfig(name, rows, config.dim, **settings))
    embeddings = EmbeddingBagCollection(tables, device=tables_device)
    bottom, top = mlp_widths(config, shape)
    interaction: nn.Module
    if isinstance(config, Dcnv2Model):
        interaction = CrossInteraction(top[0], config.cross_layers, config.cross_rank)
    else:
        interaction = DotInteraction(use_extension=use_extension)
    return Dlrm(
        embeddings, bottom, interaction, top, shape.positive_rate, use_extension=use_extension
    )


class ClickTask:
    target_metric = "auc"

    def __init__(self, spec: ClickSpec, comm: Communicator) -> None:
        self._config = spec.model
        self._data = spec.data
        self._use_extension = spec.use_extension
        self._comm = comm
        self._feature_names = [feature.name for feature in spec.data.shape.features]

    def build_model(self, tables_device: str = "meta") -> nn.Module:
        return build_model(
            self._config, self._data.shape, tables_device, use_extension=self._use_extension
        )

    def initialise(self, model: nn.Module) -> None:
        """Sharding has initialised the tables already."""

    def dense_blocks(self, model: nn.Module) -> list[nn.Module]:
        """An MLP is one block, since our C kernels take all its layers in one call."""
        assert isinstance(model, Dlrm)
        cross = []
        if isinstance(model.interaction, CrossInteraction):
            cross = list(chain(*zip(model.interaction.down, model.interaction.up, strict=True)))
        return [block for block in (model.bottom, *cross, model.top) if list(block.parameters())]

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": parameters}]

    def batch(self, rows: Integers, epoch: int) -> ClickBatch:
        return self._batch(self._data.take(rows))

    def batches(self, parts: Sequence[tuple[Integers, int]]) -> list[ClickBatch]:
        row_sets = [rows for rows, _ in parts]
        if len(row_sets) == 1 or len(row_sets[0]) >= _ROWS_WORTH_A_READ:
            return [self.batch(rows, epoch) for rows, epoch in parts]
        together = self._data.take(np.concatenate(row_sets))
        return [self._batch(rows) for rows in together.split(map(len, row_sets))]

    def _batch(self, rows: ClickRows) -> ClickBatch:
        labels, numeric, ids, lengths, weights, _, _ = rows
        return ClickBatch(
            labels=torch.from_numpy(labels[:, 0]),
            numeric=torch.from_numpy(numeric),
            ids=JaggedBatch(
                self._feature_names, torch.from_numpy(ids), torch.from_numpy(lengths.reshape(-1))
            ),
            weights=None if weights is None else torch.from_numpy(weights),
        )

    def prefetch(self, model: nn.Module, batch: ClickBatch) -> None:
        cast(Dlrm, model).embeddings.prefetch(batch.ids)

    def counts(self, batches: Sequence[ClickBatch], samples: int) -> Sequence[float]:
        return [samples]

    def loss_sums(self, model: nn.Module, batch: ClickBatch) -> Sequence[Tensor]:
        return [_loss(model(batch.numeric, batch.ids), batch.labels, batch.weights)]

    def evaluate(self, model: nn.Module, batches: Iterable[ClickBatch]) -> Scores:
        auc = Auc(self._data.shape.eval_rows)
        sums = torch.zeros(2, dtype=torch.float64, device=self._comm.device)
        local_rows = 0
        for labels, numeric, ids, row_weights in batches:
            logits = model(numeric, ids)
            weights = (torch.ones_like(labels) if row_weights is None else row_weights).double()
            auc.add(logits, labels, weights)
            loss = _loss(logits.double(), labels.double(), weights)
            sums += torch.stack([loss, weights.sum()])
            local_rows += len(labels)
        loss_sum, weight_sum = self._comm.all_reduce_(sums).tolist()
        rows = self._comm.all_gather_ints([local_rows]).sum()
        scores: Scores = {"rows": int(rows), "loss": loss_sum / (weight_sum or 1)}
        scores["auc"] = auc.compute(self._comm)
        if scores["auc"] is None:
            scores["note"] = "no AUC, since all evaluation rows have the same label"
        return scores
