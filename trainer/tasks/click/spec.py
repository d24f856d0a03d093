"""A click model and its data, described without torch."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from shardwright.conf.schema import ClickModel, Config, Dcnv2Model, SyntheticData, TextData
from shardwright.planner.cost.fsdp import linear_shapes
from shardwright.planner.specs.job import DenseModel, Shape, TableSpec
from shardwright.trainer.data.click.prepared import PreparedClicks, open_files
from shardwright.trainer.data.click.rows import ClickData, ClickShape
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.click.skew import measure_skew
from shardwright.trainer.data.click.summary import notes_of, warnings_of
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.tasks.spec import TaskSpec, prepared_fields


@dataclass(frozen=True)
class ClickSpec(TaskSpec):
    data: ClickData
    model: ClickModel
    use_extension: bool  # whether the dense part may use our C kernels


def mlp_widths(model: ClickModel, shape: ClickShape) -> tuple[list[int], list[int]]:
    """The bottom and top MLPs, inputs and outputs included."""
    features = len(shape.features)
    if isinstance(model, Dcnv2Model):
        interactions = features * model.dim
    else:
        interactions = features * (features + 1) // 2
    bottom = [max(1, shape.numeric), *model.bottom, model.dim]
    top = [model.dim + interactions, *model.top, 1]
    return bottom, top


def linear_layers(model: ClickModel, shape: ClickShape) -> list[tuple[int, int]]:
    """The input and output width of each linear layer of the model."""
    bottom, top = mlp_widths(model, shape)
    cross = []
    if isinstance(model, Dcnv2Model):
        cross = [(top[0], model.cross_rank), (model.cross_rank, top[0])] * model.cross_layers
    return [*pairwise(bottom), *cross, *pairwise(top)]


def _blocks(model: ClickModel, shape: ClickShape) -> tuple[tuple[Shape, ...], ...]:
    """The parameters of each module in `ClickTask.dense_blocks`."""
    bottom, top = mlp_widths(model, shape)
    blocks = [linear_shapes(pairwise(bottom))]
    if isinstance(model, Dcnv2Model):
        down = ((model.cross_rank, top[0]),)
        up = linear_shapes([(model.cross_rank, top[0])])
        blocks += [down, up] * model.cross_layers
    if model.top:
        blocks.append(linear_shapes(pairwise(top[:-1])))
    return tuple(blocks)


def _live_values(model: ClickModel, shape: ClickShape, narrow: float) -> float:
    """The most fp32 values that one sample has alive at once, besides the bottom MLP's.

    A value that is computed in `train.precision` counts as `narrow` of one. Backward through a
    layer holds its input, and the gradients of its input and its output.
    """
    _, top = mlp_widths(model, shape)
    count = len(shape.features) + 1
    vectors = count * model.dim  # a sample's, side by side
    pooled = vectors - model.dim
    top_forward = narrow * sum(top)
    top_backward = narrow * max(
        sum(top[: layer + 1]) + outputs + max(2 * outputs, inputs)
        for layer, (inputs, outputs) in enumerate(pairwise(top))
    )
    if isinstance(model, Dcnv2Model):
        saved = narrow * model.cross_layers * (2 * vectors + model.cross_rank)
        interaction = narrow * 4 * vectors  # the gradients of a layer's output and of its factors
    else:  # the products are in fp32
        saved = vectors
        interaction = count**2 + max(pooled + 2 * top[0], 2 * vectors + top[0])
    return saved + max(pooled + top_forward, top_backward, interaction)


def _dense_model(model: ClickModel, shape: ClickShape, precision: str) -> DenseModel:
    """The parameters outside the tables, and the activations and flops of one sample."""
    bottom, top = mlp_widths(model, shape)
    layers = linear_layers(model, shape)
    values = sum(bottom) + sum(top) + 2 * max(bottom + top)
    parameters = sum((inputs + 1) * outputs for inputs, outputs in layers)
    flops = 6 * sum(inputs * outputs for inputs, outputs in layers)
    if isinstance(model, Dcnv2Model):
        values += model.cross_layers * (2 * top[0] + model.cross_rank)
        parameters -= model.cross_layers * model.cross_rank  # these layers have no bias
    else:
        flops += 4 * (len(shape.features) + 1) ** 2 * model.dim
    bottom_flops = 6 * sum(inputs * outputs for inputs, outputs in pairwise(bottom))
    narrow = 1 if precision == "fp32" else 0.5
    waiting = narrow * sum(bottom)
    return DenseModel(
        parameters,
        activation_bytes=4 * values,
        flops=flops,
        overlapped_flops=bottom_flops,
        live_bytes=4 * (waiting + _live_values(model, shape, narrow)),
        waiting_bytes=4 * (waiting + 2 * narrow * model.dim),  # and the gradients of its output
        blocks=_blocks(model, shape),
        root=linear_shapes(layers[-1:]),
    )


def click_spec(config: Config, reuse: Reuse | None = None, rules: int = LATEST) -> ClickSpec:
    model = config.model
    source = config.data
    assert isinstance(model, ClickModel) and not isinstance(source, TextData)
    data: ClickData
    if isinstance(source, SyntheticData):
        data = SyntheticClicks(source, config.seed)
    else:
        data = open_files(source, reuse, rules)
    shape = data.shape
    tables = tuple(
        TableSpec(
            name=name,
            rows=features[0].rows,
            dim=model.dim,
            pooling=sum(feature.ids_per_sample for feature in features),
            features=len(features),
            skew=skew,
            dynamic=features[0].dynamic,
        )
        for (name, features), skew in zip(shape.tables.items(), measure_skew(data), strict=True)
    )
    file_fields: dict[str, Any] = {}
    if isinstance(data, PreparedClicks):
        file_fields = prepared_fields(data.folder) | {
            "warnings": warnings_of(data.folder),
            "notes": notes_of(data.folder),
        }
    return ClickSpec(
        tables=tables,
        dense=_dense_model(model, shape, config.train.precision),
        train_rows=shape.train_rows,
        eval_rows=shape.eval_rows,
        data_bytes=shape.resident_bytes if config.train.shuffle else 0,
        data=data,
        model=model,
        use_extension=config.kernel != "portable",
        by_blocks=isinstance(data, PreparedClicks),
        **file_fields,
    )
