"""A click model and its data, described without torch."""

from dataclasses import dataclass
from itertools import pairwise

from shardwright.conf.schema import ClickModel, Config, Dcnv2Model, SyntheticData, TextData
from shardwright.planner.specs.job import DenseModel, TableSpec
from shardwright.trainer.data.click.prepared import PreparedClicks, open_files
from shardwright.trainer.data.click.rows import ClickData, ClickShape
from shardwright.trainer.data.click.skew import measure_skew
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.tasks.spec import TaskSpec, files_of


@dataclass(frozen=True)
class ClickSpec(TaskSpec):
    data: ClickData
    model: ClickModel
    compiled: bool  # whether the dense part may use our compiled kernels


def mlp_widths(model: ClickModel, shape: ClickShape) -> tuple[list[int], list[int]]:
    """The bottom and top MLPs, inputs and outputs included."""
    count = len(shape.features)
    crossed = count * model.dim if isinstance(model, Dcnv2Model) else count * (count + 1) // 2
    return [max(1, shape.numeric), *model.bottom, model.dim], [model.dim + crossed, *model.top, 1]


def linear_layers(model: ClickModel, shape: ClickShape) -> list[tuple[int, int]]:
    """The inputs and outputs of each."""
    bottom, top = mlp_widths(model, shape)
    cross = []
    if isinstance(model, Dcnv2Model):
        cross = [(top[0], model.cross_rank), (model.cross_rank, top[0])] * model.cross_layers
    return [*pairwise(bottom), *cross, *pairwise(top)]


def _dense_model(model: ClickModel, shape: ClickShape) -> DenseModel:
    (bottom, top), layers = mlp_widths(model, shape), linear_layers(model, shape)
    values = sum(bottom) + sum(top) + 2 * max(bottom + top)
    parameters = sum((inputs + 1) * outputs for inputs, outputs in layers)
    flops = 6 * sum(inputs * outputs for inputs, outputs in layers)
    if isinstance(model, Dcnv2Model):
        values += model.cross_layers * (2 * top[0] + model.cross_rank)
        parameters -= model.cross_layers * model.cross_rank  # these layers have no bias
    else:
        flops += 4 * (len(shape.features) + 1) ** 2 * model.dim
    return DenseModel(parameters, activation_bytes=4 * values, flops=flops)


def click_spec(config: Config, reuse: Reuse | None = None) -> ClickSpec:
    model, source = config.model, config.data
    assert isinstance(model, ClickModel) and not isinstance(source, TextData)
    data: ClickData = (
        SyntheticClicks(source, config.seed)
        if isinstance(source, SyntheticData)
        else open_files(source, reuse)
    )
    shape = data.shape
    tables = tuple(
        TableSpec(
            name,
            own[0].rows,
            model.dim,
            sum(f.ids_per_sample for f in own),
            len(own),
            skew=skew,
            dynamic=own[0].dynamic,
        )
        for (name, own), skew in zip(shape.tables.items(), measure_skew(data), strict=True)
    )
    dense, compiled = _dense_model(model, shape), config.kernel != "portable"
    stored = files_of(data.folder) if isinstance(data, PreparedClicks) else {}
    stored["by_blocks"] = isinstance(data, PreparedClicks)
    sizes = shape.train_rows, shape.eval_rows, shape.resident_bytes
    return ClickSpec(tables, dense, *sizes, data, model, compiled, **stored)
