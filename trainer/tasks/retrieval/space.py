"""What `tune` varies in a retrieval model, and where it starts."""

from shardwright.conf.schema import Config
from shardwright.trainer.tasks.retrieval.spec import METRIC, RetrievalSpec
from shardwright.trainer.tasks.search_space import (
    LoadSpec,
    Point,
    Space,
    distinct_starts,
    rate_units,
    without,
)

_Values = tuple[int | float | str, ...]

_BUDGET = 30, 3600.0  # trials and seconds: on two cores, one trial can take many minutes

# The values of each dimension are in order, so that neighbours are alike.
_COMMON: dict[str, _Values] = {
    "train.epochs": (1, 2, 4, 8, 12, 20, 30, 45),
    "model.dim": (16, 32, 64, 128, 256),
    "model.history": (10, 20, 50, 100, 200),
    "model.dropout": (0, 0.1, 0.3, 0.5, 0.7),
    "optim.tables.lr": (0.005, 0.01, 0.02, 0.05, 0.1, 0.2),
    "optim.dense.lr": (0.0003, 0.001, 0.002, 0.004),
}
_DIMENSIONS: dict[str, dict[str, _Values]] = {
    "two_tower": _COMMON
    | {
        "model.temperature": (0.04, 0.05, 0.07, 0.1, 0.14, 0.2),
        "model.id_dropout": (0, 0.5, 0.8, 1),
    },
    "sasrec": _COMMON | {"model.layers": (1, 2, 3)},
}

# Each row has a value for each dimension, in order. The first is quick, so that a short budget
# still has a winner, and the second is near the model's defaults.
_STARTS: dict[str, tuple[_Values, ...]] = {
    "two_tower": (
        (1, 64, 50, 0.3, 0.05, 0.001, 0.1, 1),
        (4, 256, 100, 0.3, 0.05, 0.001, 0.1, 1),
        (4, 64, 10, 0.1, 0.05, 0.001, 0.07, 1),  # for logs where the latest items tell the most
        (8, 64, 200, 0.5, 0.05, 0.001, 0.14, 0.5),  # for small and dense ones
    ),
    "sasrec": (
        (4, 64, 20, 0.3, 0.05, 0.004, 1),
        (20, 64, 50, 0.5, 0.1, 0.004, 2),
        (20, 64, 100, 0.1, 0.05, 0.002, 2),  # for long histories, which overfit less
    ),
}


def space_for(config: Config, spec: RetrievalSpec, given: set[str], load_spec: LoadSpec) -> Space:
    """The space without the `given` keys, which the user has set, and those that do not apply."""
    dimensions = _DIMENSIONS[config.model.name]
    held = set(given)
    if config.checkpoint.source or config.planner.plan:
        held |= {"model.dim", "model.history", "model.layers"}
    if config.checkpoint.tables or any(
        int(dim) % getattr(config.model, "heads", 1) for dim in dimensions["model.dim"]
    ):
        held.add("model.dim")
    if config.train.max_steps:
        held.add("train.epochs")
    points: list[Point] = [
        dict(zip(dimensions, values, strict=True)) for values in _STARTS[config.model.name]
    ]
    constants = {"optim.schedule.decay": "polynomial", "train.patience": "null"}
    return Space(
        dimensions=without(dimensions, held),
        starts=distinct_starts(points, held),
        units=rate_units(config),
        decayed_tables={},
        constants=without(constants, held),
        metric=METRIC,
        higher_is_better=True,
        budget=_BUDGET,
    )
