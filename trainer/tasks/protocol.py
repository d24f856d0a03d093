"""What the training loop asks of a model and its data."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from shardwright.trainer.randomness import Integers

EXPORT_FORMAT_VERSION = 2  # written into the export of every task

Batch = TypeVar("Batch")

Scores = dict[str, float | str | None]


class Task(Protocol[Batch]):
    """The loss is a sum of terms, each a mean over its own count in the global batch."""

    target_metric: str  # the score that `train.target` refers to

    def build_model(self) -> nn.Module:
        """The unsharded model, from torch's global generator, with large tables on meta."""

    def initialise(self, model: nn.Module) -> None:
        """Set whatever first values must wait until the model is sharded. Collective."""

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        """The dense parameters, grouped for their optimizer."""

    def batch(self, rows: Integers, epoch: int) -> Batch: ...

    def batches(self, parts: Sequence[tuple[Integers, int]]) -> list[Batch]:
        """A batch for each pair of row numbers and epoch."""

    def prefetch(self, model: nn.Module, batch: Batch) -> None:
        """Send the ids of a later batch, and start to read its rows from disk. Collective."""

    def counts(self, batches: Sequence[Batch], samples: int) -> Sequence[float]:
        """The denominator of each term of the loss, in a step of `samples` samples. Collective."""

    def loss_sums(self, model: nn.Module, batch: Batch) -> Sequence[Tensor]:
        """Each term of the loss, summed over the batch: scalars."""

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Scores:
        """Scores over the batches of all ranks, with `rows` and `loss` among them. Collective."""
