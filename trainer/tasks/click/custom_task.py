"""A user's own losses and metrics, for `task._target_`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.targets import Target
from shardwright.errors import ShardwrightError, listing, suggest
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.metrics.protocol import ratio
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.click.objectives import Answers, Objectives
from shardwright.trainer.tasks.importing import construct, import_target, users_code
from shardwright.trainer.tasks.protocol import Scores


class CustomTask:
    """Subclass it, and override any of its methods. It is built as `Task(features, **keys)`.

    >>> class Focal(sw.CustomTask):
    ...     def losses(self, outputs, labels):
    ...         losses = super().losses(outputs, labels)
    ...         return (1 - (-losses).exp()) ** 2 * losses

    The built-in scores are kept, unless `metrics` or `predictions` is overridden. `target_metric`
    names the score that picks the best step: by default the built-in one, or else the loss.
    """

    target_metric: str | None = None
    higher_is_better = True  # of `target_metric`, if that is set

    def __init__(self, features: ModelFeatures) -> None:
        self.features = features

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss of each row and label. All three are [B, labels], and `labels` is as read.

        The trainer applies row and label weights, and drops the loss of a missing label, in whose
        place `labels` has 0, or for a number its mean.
        """
        losses = []
        for index, label in enumerate(self.features.labels):
            output = outputs[:, index]
            target = labels[:, index]
            if label.kind == "binary":
                losses.append(F.binary_cross_entropy_with_logits(output, target, reduction="none"))
            else:
                losses.append((output - (target - label.mean) / label.deviation).square())
        return torch.stack(losses, 1)

    def predictions(self, outputs: Tensor) -> Tensor:
        """From the model's [B, labels] to the [B, labels] that `predict` and an export give."""
        predictions = [
            output.sigmoid() if label.kind == "binary" else label.mean + label.deviation * output
            for label, output in zip(self.features.labels, outputs.unbind(1), strict=True)
        ]
        return torch.stack(predictions, 1)

    def metrics(
        self, predictions: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None
    ) -> Mapping[str, float | None]:
        """Scores by name, from all held-out rows in their order. One rank calls it, on the CPU.

        `predictions` and `labels` are [rows, labels], with NaN for a missing label. `weights` and
        `groups` are [rows], if the data has them.
        """
        return {}


def build_custom_task(target: Target, features: ModelFeatures) -> CustomTask:
    kind = import_target("task", target.path)
    if not (isinstance(kind, type) and issubclass(kind, CustomTask)):
        raise ShardwrightError(
            f"task._target_={target.path} must be a subclass of shardwright.CustomTask"
        )
    task: CustomTask = construct("task", kind, target, features)
    vars(task).setdefault("features", features)  # its constructor need not call ours
    if trainable := _trainable(task):
        raise ShardwrightError(
            f"task._target_={target.path} has parameters, which nothing would train or save: "
            f"{listing(trainable)}. Move them to the model, or call requires_grad_(False) on them."
        )
    return task


def _trainable(task: CustomTask) -> list[str]:
    """The names of the task's tensors that take a gradient, and of those in its modules."""
    tensors: dict[str, Tensor] = {}
    if isinstance(task, nn.Module):
        tensors.update(task.named_parameters())
    for name, value in vars(task).items():
        if isinstance(value, nn.Module):
            tensors.update(value.named_parameters(name))
        elif isinstance(value, Tensor):
            tensors[name] = value
    return [name for name, tensor in tensors.items() if tensor.requires_grad]


class CustomObjectives(Objectives):
    """It weighs and sums a `CustomTask`'s losses, and brings all rows to its metrics."""

    def __init__(
        self,
        target: Target,
        features: ModelFeatures,
        label_weights: Mapping[str, float],
        device: torch.device,
    ) -> None:
        super().__init__(features.labels, label_weights, device)
        self._name = target.path
        self._task = task = build_custom_task(target, features)
        self._fillers = self._means * ~self._binary  # [labels]
        self._has_metrics = type(task).metrics is not CustomTask.metrics
        same_predictions = type(task).predictions is CustomTask.predictions
        self._keeps_scores = same_predictions and not self._has_metrics
        if task.target_metric is not None:
            self.target_metric = task.target_metric
            self.higher_is_better = task.higher_is_better and task.target_metric != "loss"
        elif not self._keeps_scores:
            self.target_metric = "loss"
            self.higher_is_better = False

    def loss_sum(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        losses, _ = self._weighted_losses(outputs, labels, weights)
        return (losses * self._factors).sum()

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._call("predictions", outputs)

    def evaluate(self, batches: Iterable[Answers], comm: Communicator) -> Scores:
        sums = torch.zeros(2, len(self._labels), dtype=torch.float64, device=comm.device)
        gathered: list[list[Tensor | None]] = []  # on rank 0, the fields of each batch

        def watched() -> Iterator[Answers]:
            for answers in batches:
                terms = self._weighted_losses(answers.outputs, answers.labels, answers.weights)
                sums.add_(torch.stack(terms).double().sum(1))
                if self._has_metrics:
                    fields = [self.predictions(answers.outputs), *answers[1:]]
                    of_all = [_rows_of_all_ranks(field, comm) for field in fields]
                    if comm.rank == 0:
                        gathered.append(of_all)
                yield answers

        if self._keeps_scores:
            scores = super().evaluate(watched(), comm)
        else:
            local_rows = sum(len(answers.outputs) for answers in watched())
            scores = {
                "rows": int(comm.all_gather_ints([local_rows]).sum()),
                "tasks": {label.name: {} for label in self._labels},
            }
        losses = [ratio(*pair) for pair in comm.all_reduce_(sums).T.tolist()]
        for label, loss in zip(self._labels, losses, strict=True):
            scores["tasks"][label.name]["loss"] = loss
        scores["loss"] = sum(
            w * (loss or 0.0) for w, loss in zip(self._weights, losses, strict=True)
        )
        if self._has_metrics:
            scores |= self._metrics(gathered, comm)
        if self.target_metric not in scores:
            raise ShardwrightError(
                f"{self._name}.target_metric is '{self.target_metric}', which is no score. "
                + suggest(self.target_metric, scores.keys() - {"rows", "tasks"})
            )
        return scores

    def _weighted_losses(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """[B, labels] each: the losses times their weights, and those, which are 0 if missing."""
        missing = labels.isnan()
        losses = self._call("losses", outputs, torch.where(missing, self._fillers, labels))
        counts = (~missing).float() if weights is None else ~missing * weights[:, None]
        return losses.masked_fill(missing, 0) * counts, counts

    def _call(self, method: str, outputs: Tensor, *others: Tensor) -> Tensor:
        """The task's `losses` or `predictions`, whose result is shaped like `outputs`."""
        with users_code(f"{self._name}.{method}() has failed"):
            result = getattr(self._task, method)(outputs, *others)
        if not isinstance(result, Tensor) or result.shape != outputs.shape:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ShardwrightError(
                f"{self._name}.{method}() must return a value for each row and label, "
                f"{list(outputs.shape)}, not {found}. Leave sums and means to the trainer."
            )
        return result.float()

    def _metrics(self, batches: list[list[Any]], comm: Communicator) -> Scores:
        """Rank 0 has the `batches`, and all ranks get its scores. Collective."""
        scores = {}
        with comm.raising_on_all_ranks(), users_code(f"{self._name}.metrics() has failed"):
            if comm.rank == 0:
                fields: Any = (
                    None if parts[0] is None else torch.cat(parts)
                    for parts in zip(*batches, strict=True)
                )
                for name, value in self._task.metrics(*fields).items():
                    if name in ("rows", "loss", "tasks"):
                        raise ShardwrightError(f"{self._name}.metrics() cannot set '{name}'")
                    is_number = value is not None and math.isfinite(value)
                    scores[str(name)] = float(value or 0) if is_number else None
        return dict(comm.all_gather_json(scores)[0])


def _rows_of_all_ranks(rows: Tensor | None, comm: Communicator) -> Tensor | None:
    """From this rank's [B, ...] to all ranks' rows, in host memory. Collective."""
    if rows is None:
        return None
    return torch.cat(comm.all_gather(rows.flatten())).view(-1, *rows.shape[1:]).cpu()
