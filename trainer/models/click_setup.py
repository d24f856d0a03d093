"""A click model and its data, described without torch."""

from dataclasses import dataclass
from itertools import pairwise

from shardwright.conf.schema import Config, DlrmModel, SyntheticData, TextData
from shardwright.planner.job import DenseModel, TableSpec
from shardwright.trainer.data.clicks import ClickData, ClickShape
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.prepared import PreparedClicks, open_files
from shardwright.trainer.data.skew import measure_skew
from shardwright.trainer.data.synthetic import SyntheticClicks
from shardwright.trainer.setup import Setup, files_of


@dataclass(frozen=True)
class ClickSetup(Setup):
    data: ClickData
    model: DlrmModel
    compiled: bool  # whether the dense part may use our compiled kernels


def mlp_widths(model: DlrmModel, shape: ClickShape) -> tuple[list[int], list[int]]:
    """The bottom and top MLPs, inputs and outputs included."""
    pairs = len(shape.features) * (len(shape.features) + 1) // 2
    return [max(1, shape.numeric), *model.bottom, model.dim], [model.dim + pairs, *model.top, 1]


def click_setup(config: Config, reuse: Reuse | None = None) -> ClickSetup:
    model, source = config.model, config.data
    assert isinstance(model, DlrmModel) and not isinstance(source, TextData)
    data: ClickData = (
        SyntheticClicks(source, config.seed)
        if isinstance(source, SyntheticData)
        else open_files(source, reuse)
    )
    shape = data.shape
    bottom, top = mlp_widths(model, shape)
    layers = [*pairwise(bottom), *pairwise(top)]
    vectors = len(shape.features) + 1
    values = sum(bottom) + sum(top) + 2 * max(bottom + top)
    dense = DenseModel(
        parameters=sum((inputs + 1) * outputs for inputs, outputs in layers),
        activation_bytes=4 * values,
        flops=6 * sum(inputs * outputs for inputs, outputs in layers) + 4 * vectors**2 * model.dim,
    )
    tables = tuple(
        TableSpec(feature.name, feature.rows, model.dim, feature.ids_per_sample, skew=skew)
        for feature, skew in zip(shape.features, measure_skew(data), strict=True)
    )
    stored = files_of(data.folder) if isinstance(data, PreparedClicks) else {}
    sizes = shape.train_rows, shape.eval_rows, shape.resident_bytes
    return ClickSetup(tables, dense, *sizes, data, model, config.kernel != "portable", **stored)
