"""Training and scoring a click model."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import Config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.click.rows import ClickRows
from shardwright.trainer.metrics import Auc
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.click.building import ModelBuilder
from shardwright.trainer.tasks.click.calling import ModelBatch, as_outputs
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.click.spec import ClickSpec
from shardwright.trainer.tasks.protocol import Scores


class ClickBatch(NamedTuple):
    labels: Tensor  # [B]
    numeric: Tensor  # [B, columns]
    ids: JaggedBatch  # B bags a feature
    weights: Tensor | None  # [B]; None if all rows count alike


_ROWS_WORTH_A_READ = 1024  # smaller batches are read together, and then split
_loss = partial(F.binary_cross_entropy_with_logits, reduction="sum")


class ClickTask(ModelBuilder):
    target_metric = "auc"

    def __init__(self, spec: ClickSpec, comm: Communicator) -> None:
        features = ModelFeatures.of(spec.data.shape)
        super().__init__(spec.model, features, use_extension=spec.use_extension)
        self._data = spec.data
        self._comm = comm
        self._feature_names = [feature.name for feature in spec.data.shape.features]

    def batch(self, rows: Integers, epoch: int) -> ClickBatch:
        return self._batch(self._data.take(rows))

    def batches(self, parts: Sequence[tuple[Integers, int]]) -> list[ClickBatch]:
        row_sets = [rows for rows, _ in parts]
        if len(row_sets) == 1 or len(row_sets[0]) >= _ROWS_WORTH_A_READ:
            return [self.batch(rows, epoch) for rows, epoch in parts]
        together = self._data.take(np.concatenate(row_sets))
        return [self._batch(rows) for rows in together.split(map(len, row_sets))]

    def _batch(self, rows: ClickRows) -> ClickBatch:
        labels, numeric, ids, lengths, weights, id_weights, _ = rows
        return ClickBatch(
            labels=torch.from_numpy(labels[:, 0]),
            numeric=torch.from_numpy(numeric),
            ids=JaggedBatch(
                self._feature_names,
                torch.from_numpy(ids),
                torch.from_numpy(lengths.reshape(-1)),
                None if id_weights is None else torch.from_numpy(id_weights),
            ),
            weights=None if weights is None else torch.from_numpy(weights),
        )

    def counts(self, batches: Sequence[ClickBatch], samples: int) -> Sequence[float]:
        return [samples]

    def outputs(self, model: nn.Module, batch: ClickBatch) -> Tensor:
        """[B, labels] in fp32."""
        answer = model(ModelBatch(batch.numeric, batch.ids))
        return as_outputs(answer, self._data.shape.labels, len(batch.numeric))

    def loss_sums(self, model: nn.Module, batch: ClickBatch) -> Sequence[Tensor]:
        return [_loss(self.outputs(model, batch)[:, 0], batch.labels, batch.weights)]

    def evaluate(self, model: nn.Module, batches: Iterable[ClickBatch]) -> Scores:
        auc = Auc(self._data.shape.eval_rows)
        sums = torch.zeros(2, dtype=torch.float64, device=self._comm.device)
        local_rows = 0
        for batch in batches:
            labels, _, _, row_weights = batch
            logits = self.outputs(model, batch)[:, 0]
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


def build_task(config: Config, spec: ClickSpec, comm: Communicator) -> ClickTask:
    return ClickTask(spec, comm)
