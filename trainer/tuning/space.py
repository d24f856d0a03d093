"""What a search varies, where it starts, and how a point becomes overrides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwright.conf.schema import ClickFiles, ClickModel, Config
from shardwright.errors import ShardwrightError
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.tasks.click.spec import ClickSpec
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.tuning.journal import Point

# Two dimensions are no keys of the config: the weight decay of the tables whose ids are rare.
VECTOR_DECAY = "the decay of rare ids' vectors"
LINEAR_DECAY = "the decay of their linear weights"

# The values of each dimension. Those of all but `model` are in order, so that neighbours are alike.
# A decay is times the training rows, which makes it the precision of a prior. Adagrad's eps is
# times the batch size, which makes it a sample's gradient: an id moves little until its gradients
# add up to that.
_DIMENSIONS: dict[str, tuple[int | float | str, ...]] = {
    "model": ("dlrm", "dcnv2", "deepfm"),
    "model.dim": (2, 4, 8, 16, 32, 64),
    "model.top": ("[]", "[64]", "[128,64]", "[256,128]"),
    "model.init_std": (0.003, 0.01, 0.03, 0.05, 0.1, 0.2),
    "optim.tables.lr": (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1, 1.5),
    "optim.tables.eps": (0.001, 0.03, 0.1, 0.3, 1, 2, 4),
    VECTOR_DECAY: (0, 1, 3, 10, 30, 100, 300, 3000),
    LINEAR_DECAY: (0, 0.3, 0.6, 1, 1.4, 2, 3, 5, 10),
    "optim.dense.lr": (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02),
    "optim.dense.weight_decay": (0, 1, 3, 10, 30, 100, 300),
    "train.epochs": (1, 2, 3, 4, 6, 8, 12, 16),
    "data.buckets": ("null", 32, 256),
    "data.min_count": (1, 2, 5, 10),
}

# Each row has a value for each dimension, in order.
_STARTS: tuple[tuple[int | float | str, ...], ...] = (
    # One pass, which cannot overfit. It is quick, so that a short budget still has a winner.
    ("dcnv2", 8, "[64]", 0.01, 0.2, 0.3, 0, 0, 0.005, 3, 1, 32, 1),
    # For sparse ids: a logistic regression trained to its optimum, and little from the vectors.
    ("dcnv2", 4, "[64]", 0.01, 1, 1, 100, 1, 0.01, 30, 8, "null", 1),
    # For tabular data: curves of numbers, and crosses of a few categories.
    ("dcnv2", 4, "[64]", 0.03, 0.1, 0.3, 0, 0, 0.005, 3, 3, 256, 1),
    # For dense ratings: products of ids' vectors, which must grow early.
    ("dlrm", 16, "[64]", 0.05, 0.2, 0.1, 3, 1, 0.003, 0, 4, "null", 1),
    # The same through a cross network, from large vectors that nothing holds back.
    ("dcnv2", 16, "[128,64]", 0.1, 0.2, 0.03, 0, 0, 0.003, 0, 4, "null", 1),
    # A factorisation machine, for what lies between.
    ("deepfm", 16, "[64]", 0.05, 0.35, 0.3, 10, 2, 0.003, 3, 4, "null", 1),
    # Little more than the regression alone, with one row for all ids that were seen once.
    ("dlrm", 2, "[]", 0.003, 1, 1, 300, 1, 0.003, 30, 8, "null", 2),
)

# The rates above are for Adagrad on the tables and Adam on the rest.
_TABLE_RATE_UNITS = {"sgd": 100.0, "adam": 0.03, "lamb": 0.1}
_DENSE_RATE_UNITS = {"sgd": 30.0, "adagrad": 5.0, "lamb": 3.0}
_STEPS_IN_AN_EPOCH = 100  # at about which the batch size aims
_MANY_ROWS = 300_000  # with more, four epochs have steps enough for any start
_RARE = 200  # a table's ids are rare if training sees each fewer times than this, on average
_MOST_ROWS_TO_DECAY = 64  # for each sample of a batch, since a decay moves every row at each step


@dataclass(frozen=True)
class Space:
    dimensions: dict[str, tuple[int | float | str, ...]]
    starts: list[Point]
    units: dict[str, float]  # what a dimension's value is multiplied by
    decayed_tables: dict[str, list[str]]  # for each of the two decays
    constants: dict[str, int | str]  # that every trial sets

    def overrides(self, point: Point) -> list[str]:
        settings: dict[str, Any] = {}
        for name in self.dimensions:
            value = point[name]
            if name in self.units:
                value = f"{float(value) * self.units[name]:.2g}"
            if name not in self.decayed_tables:
                settings[name] = value
            elif point[name]:  # without a decay, a table takes the fused kernel
                for table in self.decayed_tables[name]:
                    settings[f"+optim.per_table.{table}.weight_decay"] = value
        return [f"{key}={value}" for key, value in (self.constants | settings).items()]


def space_for(config: Config, spec: TaskSpec, given: set[str]) -> Space:
    """The space without the `given` keys, which the user has set, and those that do not apply."""
    if not isinstance(spec, ClickSpec):
        raise ShardwrightError(
            f"`tune` does not search model={config.model.name}: sweep it with `train --multirun`"
        )
    held = given | _inapplicable(config, spec, given)
    batch_size = config.train.batch_size
    if "train.batch_size" not in held:
        nearest = 2 ** round(math.log2(spec.train_rows / _STEPS_IN_AN_EPOCH))
        batch_size = max(min(max(nearest, 32), 2048), config.train.accumulation_steps)
    constants: dict[str, int | str] = {
        "train.batch_size": batch_size,
        "optim.schedule.decay": "polynomial",
        "model.linear": "true",
    }
    decayed_tables = _tables_to_decay(config, spec, batch_size, held)
    held |= {name for name, tables in decayed_tables.items() if not tables}
    units = {
        "optim.tables.lr": _TABLE_RATE_UNITS.get(config.optim.tables.name, 1.0),
        "optim.dense.lr": _DENSE_RATE_UNITS.get(config.optim.dense.name, 1.0),
        "optim.tables.eps": 1 / batch_size,
        **dict.fromkeys(["optim.dense.weight_decay", *decayed_tables], 1 / spec.train_rows),
    }
    dimensions = _without(_DIMENSIONS, held)
    points = [dict(zip(_DIMENSIONS, values, strict=True)) for values in _STARTS]
    if spec.train_rows > _MANY_ROWS:
        points = [point | {"train.epochs": min(int(point["train.epochs"]), 4)} for point in points]
    if "model" in dimensions and len(spec.data.shape.labels) > 1:
        dimensions["model"] += ("mmoe", "shared_bottom")
        points.append(points[2] | {"model": "mmoe"})
    starts: list[Point] = []
    for point in points:
        if _without(point, held) not in starts:
            starts.append(_without(point, held))
    return Space(dimensions, starts, units, decayed_tables, _without(constants, held))


def _tables_to_decay(
    config: Config, spec: ClickSpec, batch_size: int, held: set[str]
) -> dict[str, list[str]]:
    """For each of the two decays, the tables of rare ids that can take it at a bearable cost."""
    tables: dict[str, list[str]] = {VECTOR_DECAY: [], LINEAR_DECAY: []}
    if "optim.tables.weight_decay" in held:
        return tables
    of_data = spec.data.shape.tables
    if isinstance(config.model, ClickModel) and "model.linear" not in held:
        config = replace(config, model=replace(config.model, linear=True))
    for table in load_task_spec(config, quiet=True).tables:
        rare = spec.train_rows * table.pooling < _RARE * table.rows
        bearable = table.rows <= _MOST_ROWS_TO_DECAY * batch_size and not table.dynamic
        is_linear = table.name not in of_data and table.name.rstrip("_").endswith("_linear")
        if rare and bearable and table.name not in config.optim.per_table:
            tables[LINEAR_DECAY if is_linear else VECTOR_DECAY].append(table.name)
    return tables


def _without(by_key: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in by_key.items() if key not in keys}


def _inapplicable(config: Config, spec: ClickSpec, given: set[str]) -> set[str]:
    """The keys that the config lacks, or that would undo something else that the user has set."""
    of_model = {key for key in _DIMENSIONS if key.startswith("model")} | {"model.linear"}
    of_data = {key for key in _DIMENSIONS if key.startswith("data")}
    data = config.data
    keys = set()
    if not isinstance(config.model, ClickModel):  # the user's own class
        keys |= of_model
    if config.model.name != "dlrm" or "model.name" in given:  # as a preset or a file may choose
        keys.add("model")
    if not isinstance(data, ClickFiles):
        keys |= of_data
    else:
        if not spec.data.shape.numeric or any(each.buckets for each in data.per_column.values()):
            keys.add("data.buckets")
        if data.ids in ("hash", "identity"):
            keys.add("data.min_count")
    if config.checkpoint.warm_start or config.planner.plan:
        keys |= of_model | of_data
    if config.checkpoint.tables:
        keys |= {"model.dim", "data.min_count"}
    if "adagrad" not in config.optim.tables.name:
        keys.add("optim.tables.eps")
    if config.train.max_steps:
        keys.add("train.epochs")
    return keys
