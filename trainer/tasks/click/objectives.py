"""The loss, the predictions and the scores of a model that has one output a label."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.data.click.rows import Label
from shardwright.trainer.metrics.means import Errors, LogLoss
from shardwright.trainer.metrics.protocol import Metric, Scored
from shardwright.trainer.metrics.ranking import GroupAuc, Ranking
from shardwright.trainer.tasks.protocol import Scores

_ROWS_WORTH_A_COPY = 2**17  # a copy to the host waits for the device


class Answers(NamedTuple):
    """A model's outputs beside what they are judged by."""

    outputs: Tensor  # [B, labels]: a logit, or a number in deviations from its mean
    labels: Tensor  # [B, labels], NaN where missing
    weights: Tensor | None  # [B]
    groups: Tensor | None  # [B]


class Objectives:
    """A binary label has the log loss, and a number the squared error in its deviations.

    The loss is their sum, each times its entry in `label_weights`, or 1.
    """

    def __init__(
        self, labels: Sequence[Label], label_weights: Mapping[str, float], device: torch.device
    ) -> None:
        names = [label.name for label in labels]
        for name in label_weights:
            if name not in names:
                raise ShardwrightError(
                    f"train.label_weights: '{name}' is no label. {suggest(name, names)}"
                )
        self._labels = labels
        self._weights = [label_weights.get(name, 1.0) for name in names]
        binary = [label.kind == "binary" for label in labels]
        self.target_metric = "auc" if all(binary) else "loss"
        self.higher_is_better = all(binary)
        self._one_plain_label = binary == [True] and self._weights == [1]
        # Each of these is [labels].
        self._binary = torch.tensor(binary, device=device)
        self._factors = torch.tensor(self._weights, device=device)
        self._means = torch.tensor([label.mean for label in labels], device=device)
        self._deviations = torch.tensor([label.deviation for label in labels], device=device)

    def loss_sum(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """The loss summed over a batch, whose shapes `Answers` gives. A missing label adds 0."""
        row_weights = None if weights is None else weights[:, None]
        if self._one_plain_label:  # it is never missing, and one op serves
            return F.binary_cross_entropy_with_logits(outputs, labels, row_weights, reduction="sum")
        targets = torch.where(self._binary, labels, (labels - self._means) / self._deviations)
        targets = targets.nan_to_num()
        log_losses = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        losses = torch.where(self._binary, log_losses, (outputs - targets).square())
        factors = self._factors * ~labels.isnan()
        if row_weights is not None:
            factors = factors * row_weights
        return (losses * factors).sum()

    def predictions(self, outputs: Tensor) -> Tensor:
        """From [B, labels] to as many probabilities, or numbers in their label's own units."""
        return torch.where(
            self._binary, outputs.sigmoid(), self._means + self._deviations * outputs
        )

    def evaluate(self, batches: Iterable[Answers], comm: Communicator) -> Scores:
        """Each label's scores under `tasks`, and at the top those of all labels. Collective.

        Every rank must have a batch, which may be empty.
        """
        metrics: list[list[Metric]] = []  # by label
        local_rows = 0
        for answers in _on_host(batches):
            metrics = metrics or [_metrics_of(label, answers) for label in self._labels]
            local_rows += len(answers.outputs)
            for column, of_label in enumerate(metrics):
                rows = _scored(answers, column)
                for metric in of_label:
                    metric.update(rows)
        tasks: dict[str, dict[str, Any]] = {label.name: {} for label in self._labels}
        for scores, of_label in zip(tasks.values(), metrics, strict=True):
            for metric in of_label:
                scores.update(metric.compute(comm))
        total_rows = int(comm.all_gather_ints([local_rows]).sum())
        return {"rows": total_rows, **self._overall(list(tasks.values())), "tasks": tasks}

    def _overall(self, by_label: list[dict[str, Any]]) -> Scores:
        """The weighted sum of the losses, the mean of the AUCs, and all scores of a lone label."""
        pairs = zip(self._weights, by_label, strict=True)
        aucs = [scores["auc"] for scores in by_label if scores.get("auc") is not None]
        overall: Scores = {
            "loss": sum(weight * (scores["loss"] or 0.0) for weight, scores in pairs),
            "auc": fmean(aucs) if aucs else None,
        }
        if len(by_label) == 1:
            for name, score in by_label[0].items():
                if not isinstance(score, list):
                    overall.setdefault(name, score)
        if not aucs and any("auc" in scores for scores in by_label):
            overall["note"] = "no AUC, since all evaluation rows have the same label"
        return overall


def _metrics_of(label: Label, answers: Answers) -> list[Metric]:
    if label.kind == "number":
        return [Errors(label.mean, label.deviation)]
    weighted = answers.weights is not None
    metrics: list[Metric] = [LogLoss(), Ranking(weighted=weighted)]
    if answers.groups is not None:
        metrics.append(GroupAuc(weighted=weighted))
    return metrics


def _on_host(batches: Iterable[Answers]) -> Iterator[Answers]:
    """The same rows in host memory, in fewer and larger batches."""
    waiting: list[Answers] = []
    rows = 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch.outputs)
        if rows >= _ROWS_WORTH_A_COPY:
            yield _joined(waiting)
            waiting = []
            rows = 0
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[Answers]) -> Answers:
    fields = zip(*batches, strict=True)
    return Answers._make(None if parts[0] is None else torch.cat(parts).cpu() for parts in fields)


def _scored(answers: Answers, column: int) -> Scored:
    """The rows that count for the label in `column`."""
    labels = answers.labels[:, column].numpy()
    counts = ~np.isnan(labels)
    if answers.weights is not None:
        counts &= answers.weights.numpy() > 0
    return Scored(
        outputs=answers.outputs[:, column].numpy()[counts],
        labels=labels[counts],
        weights=None if answers.weights is None else answers.weights.numpy()[counts],
        groups=None if answers.groups is None else answers.groups.numpy()[counts],
    )
