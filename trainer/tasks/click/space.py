"""What `tune` varies in a click model, and where it starts."""

import math
from dataclasses import replace

from shardwright.conf.data_schema import ClickFiles
from shardwright.conf.model_schema import ClickModel
from shardwright.conf.schema import Config
from shardwright.trainer.tasks.click.spec import ClickSpec
from shardwright.trainer.tasks.search_space import (
    LoadSpec,
    Space,
    distinct_starts,
    rate_units,
    without,
)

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

_STEPS_IN_AN_EPOCH = 100  # at about which the batch size aims
_MANY_ROWS = 300_000  # with more, four epochs have steps enough for any start
_RARE = 200  # a table's ids are rare if training sees each fewer times than this, on average
_MOST_ROWS_TO_DECAY = 64  # for each sample of a batch, since a decay moves every row at each step


def space_for(config: Config, spec: ClickSpec, given: set[str], load_spec: LoadSpec) -> Space:
    """The space without the `given` keys, which the user has set, and those that do not apply."""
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
    decayed_tables = _tables_to_decay(config, spec, batch_size, held, load_spec)
    held |= {name for name, tables in decayed_tables.items() if not tables}
    units = {
        **rate_units(config),
        "optim.tables.eps": 1 / batch_size,
        **dict.fromkeys(["optim.dense.weight_decay", *decayed_tables], 1 / spec.train_rows),
    }
    dimensions = without(_DIMENSIONS, held)
    points = [dict(zip(_DIMENSIONS, values, strict=True)) for values in _STARTS]
    if spec.train_rows > _MANY_ROWS:
        points = [point | {"train.epochs": min(int(point["train.epochs"]), 4)} for point in points]
    if "model" in dimensions and len(spec.data.shape.labels) > 1:
        dimensions["model"] += ("mmoe", "shared_bottom")
        points.append(points[2] | {"model": "mmoe"})
    starts = distinct_starts(points, held)
    return Space(dimensions, starts, units, decayed_tables, without(constants, held))


def _tables_to_decay(
    config: Config, spec: ClickSpec, batch_size: int, held: set[str], load_spec: LoadSpec
) -> dict[str, list[str]]:
    """For each of the two decays, the tables of rare ids that can take it at a bearable cost."""
    tables: dict[str, list[str]] = {VECTOR_DECAY: [], LINEAR_DECAY: []}
    if "optim.tables.weight_decay" in held:
        return tables
    of_data = spec.data.shape.tables
    if isinstance(config.model, ClickModel) and "model.linear" not in held:
        config = replace(config, model=replace(config.model, linear=True))
    for table in load_spec(config).tables:
        rare = spec.train_rows * table.pooling < _RARE * table.rows
        bearable = table.rows <= _MOST_ROWS_TO_DECAY * batch_size and not table.dynamic
        is_linear = table.name not in of_data and table.name.rstrip("_").endswith("_linear")
        if rare and bearable and table.name not in config.optim.per_table:
            tables[LINEAR_DECAY if is_linear else VECTOR_DECAY].append(table.name)
    return tables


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
    if config.checkpoint.source or config.planner.plan:
        keys |= of_model | of_data
    if config.checkpoint.tables:
        keys |= {"model.dim", "data.min_count"}
    if "adagrad" not in config.optim.tables.name:
        keys.add("optim.tables.eps")
    if config.train.max_steps:
        keys.add("train.epochs")
    return keys
