"""Training and scoring a click model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.conf.schema import Config
from shardwright.conf.targets import Target
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.click.prepared import PreparedClicks
from shardwright.trainer.data.click.rows import ClickRows
from shardwright.trainer.models.race import choose_dense_kernels
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.click.building import ModelBuilder
from shardwright.trainer.tasks.click.calling import ModelBatch, as_outputs
from shardwright.trainer.tasks.click.custom_task import CustomObjectives
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.click.objectives import Answers, Objectives
from shardwright.trainer.tasks.click.spec import ClickSpec
from shardwright.trainer.tasks.protocol import Part, Scores


class ClickBatch(NamedTuple):
    labels: Tensor  # [B, labels], NaN where missing
    numeric: Tensor  # [B, columns]
    ids: JaggedBatch  # B bags a feature
    weights: Tensor | None  # [B]; None if all rows count alike
    groups: Tensor | None  # [B]


_ROWS_WORTH_A_READ = 1024  # smaller batches are read together, and then split


class ClickTask(ModelBuilder):
    def __init__(
        self,
        spec: ClickSpec,
        comm: Communicator,
        label_weights: Mapping[str, float] | None = None,
        custom: Target | None = None,
    ) -> None:
        features = ModelFeatures.of(spec.data.shape)
        super().__init__(spec.model, features, use_extension=spec.use_extension)
        self._data = spec.data
        self._comm = comm
        self._feature_names = [feature.name for feature in spec.data.shape.features]
        if custom is None:
            self._objectives = Objectives(features.labels, label_weights or {}, comm.device)
        else:
            self._objectives = CustomObjectives(custom, features, label_weights or {}, comm.device)
        self.target_metric = self._objectives.target_metric
        self.higher_is_better = self._objectives.higher_is_better

    def batch(self, rows: Integers, epoch: int) -> ClickBatch:
        return self._batch(self._data.take(rows, epoch))

    def batches(self, parts: Sequence[Part]) -> list[ClickBatch]:
        row_sets = [part.rows for part in parts]
        if parts[0].step_rows is None:
            return list(map(self._evaluation_batch, row_sets))
        if len(row_sets) == 1 or len(row_sets[0]) >= _ROWS_WORTH_A_READ:
            return [self.batch(rows, epoch) for rows, epoch, _ in parts]
        sizes = list(map(len, row_sets))
        epochs = np.repeat([part.epoch for part in parts], sizes)
        together = self._data.take(np.concatenate(row_sets), epochs)
        return [self._batch(rows) for rows in together.split(sizes)]

    def _evaluation_batch(self, rows: Integers) -> ClickBatch:
        """Training rows are scored only before a run continues another, and as that one would."""
        data = self._data
        taken = data.take(rows)
        if isinstance(data, PreparedClicks) and len(rows) and rows[0] < data.shape.train_rows:
            taken = data.as_earlier_run(taken)
        return self._batch(taken)

    def _batch(self, rows: ClickRows) -> ClickBatch:
        labels, numeric, ids, lengths, weights, id_weights, groups = rows
        return ClickBatch(
            labels=torch.from_numpy(labels),
            numeric=torch.from_numpy(numeric),
            ids=JaggedBatch(
                self._feature_names,
                torch.from_numpy(ids),
                torch.from_numpy(lengths.reshape(-1)),
                None if id_weights is None else torch.from_numpy(id_weights),
            ),
            weights=None if weights is None else torch.from_numpy(weights),
            groups=None if groups is None else torch.from_numpy(groups),
        )

    def counts(self, batches: Sequence[ClickBatch], samples: int) -> Sequence[float]:
        return [samples]

    def outputs(self, model: nn.Module, batch: ClickBatch) -> Tensor:
        """[B, labels] in fp32."""
        answer = model(ModelBatch(batch.numeric, batch.ids))
        return as_outputs(answer, self._data.shape.labels, len(batch.numeric))

    def loss_sums(self, model: nn.Module, batch: ClickBatch) -> Sequence[Tensor]:
        return [self._objectives.loss_sum(self.outputs(model, batch), batch.labels, batch.weights)]

    def evaluate(self, model: nn.Module, batches: Iterable[ClickBatch]) -> Scores:
        answers = (
            Answers(self.outputs(model, batch), batch.labels, batch.weights, batch.groups)
            for batch in batches
        )
        return self._objectives.evaluate(answers, self._comm)

    @property
    def prediction_columns(self) -> list[str]:
        labels = self._data.shape.labels
        return [f"score_{label.name}" for label in labels] if len(labels) > 1 else ["score"]

    def predict(self, model: nn.Module, batch: ClickBatch) -> Tensor:
        """[B, labels]: probabilities, and numbers in their label's units."""
        return self._objectives.predictions(self.outputs(model, batch))


def build_task(config: Config, spec: ClickSpec, comm: Communicator) -> ClickTask:
    with comm.raising_on_all_ranks():
        if spec.use_extension and comm.device.type == "cpu":
            spec = replace(spec, use_extension=choose_dense_kernels(config.train.precision))
        task = ClickTask(spec, comm, config.train.label_weights, config.task)
    return task
