"""The shapes and the ids on which tables are timed alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

RATE = 0.05

Step = Callable[[Any], Tensor]  # from a batch to its loss


class Shape(NamedTuple):
    tables: int
    dim: int
    ids_a_bag: int
    batch: int  # of all ranks
    all_rows: int = 4_000_000

    @property
    def rows(self) -> int:
        """Of each table."""
        return self.all_rows // self.tables

    @property
    def keys(self) -> list[str]:
        return [f"f{number}" for number in range(self.tables)]


SHAPES = {
    "one_id": Shape(tables=26, dim=64, ids_a_bag=1, batch=2048),
    "long_bags": Shape(tables=26, dim=64, ids_a_bag=20, batch=2048),
    "many_tables": Shape(tables=400, dim=16, ids_a_bag=2, batch=512),
}


def draw_ids(shape: Shape, ranks: int) -> tuple[Tensor, Tensor]:
    """A rank's ids and lengths. An id's popularity rank is log-uniform, and ranks are scattered."""
    lengths = torch.full((shape.tables * shape.batch // ranks,), shape.ids_a_bag, dtype=torch.int32)
    popularity = (shape.rows ** torch.rand(int(lengths.sum()), dtype=torch.float64)).long()
    return popularity * 1_000_003 % shape.rows, lengths


def stepper(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> Step:
    """One training step of a model that returns its loss."""

    def step(batch: Any) -> Tensor:
        loss = model(batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return step
