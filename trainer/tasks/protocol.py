"""What the training loop asks of a model and its data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.randomness import Integers

Batch = TypeVar("Batch")  # a named tuple of tensors, `JaggedBatch`es and None

Scores = dict[str, Any]  # as JSON takes them


class Part(NamedTuple):
    """The rows of one batch."""

    rows: Integers
    epoch: int = 0
    # Gives the rows of the whole optimizer step, over all ranks and passes. None in evaluation.
    step_rows: Callable[[], Integers] | None = None


class Task(Protocol[Batch]):
    """The loss is a sum of terms, each a mean over its own count in the global batch."""

    target_metric: str  # the score that picks the best step, and that `train.target` refers to
    higher_is_better: bool

    def build_model(self) -> nn.Module:
        """The unsharded model, from torch's global generator, with large tables on meta."""

    def initialise(self, model: nn.Module) -> None:
        """Set whatever first values must wait until the model is sharded. Collective."""

    def dense_blocks(self, model: nn.Module) -> list[nn.Module]:
        """The modules that FSDP2 gathers one at a time, as `DenseModel.blocks` describes them."""

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        """The dense parameters, grouped for their optimizer."""

    def batch(self, rows: Integers, epoch: int) -> Batch: ...

    def batches(self, parts: Sequence[Part]) -> list[Batch]:
        """A batch in host memory for each part. A thread may call it."""

    def prefetch(self, model: nn.Module, batch: Batch) -> None:
        """Send the ids of a later batch, and start to fetch its uncached rows. Collective."""

    def counts(self, batches: Sequence[Batch], samples: int) -> Sequence[float]:
        """The denominator of each term of the loss, in a step of `samples` samples. Collective."""

    def loss_sums(self, model: nn.Module, batch: Batch) -> Sequence[Tensor]:
        """Each term of the loss, summed over the batch: scalars."""

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Scores:
        """Scores over the batches of all ranks, with `rows` and `loss` among them. Collective."""


@runtime_checkable
class Predicting(Protocol):
    """A task that gives each row some numbers, which `predict` writes."""

    @property
    def prediction_columns(self) -> list[str]: ...

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        """[B, columns]. Collective."""


class Recommendations(NamedTuple):
    """Some users' best items, under the ids that the data gave them."""

    users: list[str]
    counts: list[int]  # of each user's items
    items: list[str]  # user after user, from the best on
    scores: list[float]  # NaN where the model had no say


@runtime_checkable
class Recommending(Protocol):
    """A task that ranks items for each of its rows, which `recommend` writes."""

    def recommend(
        self, model: nn.Module, batches: Iterable[Any], k: int
    ) -> Iterator[Recommendations]:
        """Collective. Rank 0 gets those of all ranks, in the order of the rows."""


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A task's batch, or a field of one, with each tensor replaced by what `function` gives."""
    if batch is None:
        return None
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, JaggedBatch):
        weights = map_tensors(function, batch.weights_or_none())
        return JaggedBatch(
            batch.keys(), function(batch.values()), function(batch.lengths()), weights
        )
    return batch._make(map_tensors(function, field) for field in batch)


def tensors_of(batch: Any) -> Iterator[Tensor]:
    """The tensors of a task's batch, or of a field of one."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, JaggedBatch):
        yield from tensors_of((batch.values(), batch.lengths(), batch.weights_or_none()))
    elif batch is not None:
        for field in batch:
            yield from tensors_of(field)
