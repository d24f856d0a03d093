"""A click model and its data, described without torch."""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwright.conf.data_schema import ClickFiles, PublicData, SyntheticData, TableData
from shardwright.conf.model_schema import model_target
from shardwright.conf.schema import Config
from shardwright.conf.targets import CUSTOM, Target
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Loading, Skew, TableSpec
from shardwright.sharding.modules.table_config import TableConfig, dynamic_of
from shardwright.trainer.data.click.prepared import PreparedClicks, open_files, read_encoding
from shardwright.trainer.data.click.rows import ClickData, ClickShape
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.click.skew import measure_skew
from shardwright.trainer.data.click.summary import notes_of, show, warnings_of
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.runtime.first_rank import is_first_rank
from shardwright.trainer.tasks.click.features import ModelFeatures, ModelSizes
from shardwright.trainer.tasks.importing import construct, has_sibling, users_code
from shardwright.trainer.tasks.spec import SpecRequest, TaskSpec, prepared_fields

DATA = (SyntheticData, ClickFiles)
WRITTEN_BY = "predict"

_CRITEO_NUMBERS = 13  # the default of data.numeric_features
_TRACER_BYTES = 10_000_000  # what a trace leaves in a rank, besides torch._dynamo; measured


class _LoadingCosts(NamedTuple):
    """In calls of a small torch op. The first three are for a read, and the others a sample."""

    read: float
    feature: float
    bag_feature: float
    id: float
    value: float  # a feature's length, or a number


_READING = _LoadingCosts(read=30, feature=1, bag_feature=5, id=0.002, value=0.005)
_DRAWING = _LoadingCosts(read=30, feature=1, bag_feature=5, id=0.001, value=0.002)


@dataclass(frozen=True)
class ClickSpec(TaskSpec):
    data: ClickData
    model: Target
    use_extension: bool  # whether the dense part may use our C kernels
    model_warnings: tuple[str, ...] = ()


def stated_sizes(model: Target, features: ModelFeatures) -> ModelSizes | None:
    """For the class `a.b.Ranker`, `a.b_sizes.Ranker` built with the same arguments, if any.

    The two modules must lie side by side: the user's command has vouched for no other folder.
    """
    module_name, _, name = model.path.rpartition(".")
    with users_code(f"the sizes of model._target_={model.path} cannot be imported"):
        if not has_sibling(module_name, "_sizes"):
            return None
        kind = getattr(importlib.import_module(f"{module_name}_sizes"), name, None)
    if kind is None:
        return None
    sizes = construct("model", kind, Target(f"{module_name}_sizes.{name}", model.keys), features)
    if not isinstance(sizes, ModelSizes):
        raise ShardwrightError(f"{module_name}_sizes.{name} must be a shardwright.ModelSizes")
    return sizes


def _skew_by_readers(data: ClickData) -> Callable[[Sequence[str]], Skew | None]:
    """A table has the skew of the data's table that the same features read, if there is one."""
    skews = {
        frozenset(feature.name for feature in features): skew
        for features, skew in zip(data.shape.tables.values(), measure_skew(data), strict=True)
    }
    return lambda features: skews.get(frozenset(features))


def _model_fields(model: Target, data: ClickData, precision: str) -> dict[str, Any]:
    """The fields of a `TaskSpec` that come from the model: as it states them, or else traced."""
    skew_of = _skew_by_readers(data)
    if sizes := stated_sizes(model, ModelFeatures.of(data.shape)):
        return {
            "tables": _table_specs(sizes.tables, skew_of),
            "dense": sizes.dense_model(precision),
            "stated_by": "_sizes.".join(model.path.rsplit(".", 1)),
        }
    # Imported late, since it needs torch.
    trace = pkgutil.resolve_name("shardwright.trainer.tasks.click.traced_sizes:trace_sizes")
    return {**trace(model, data, precision, skew_of)._asdict(), "library_bytes": _TRACER_BYTES}


def _table_specs(
    tables: Sequence[TableConfig], skew_of: Callable[[Sequence[str]], Skew | None]
) -> tuple[TableSpec, ...]:
    specs = []
    for table in tables:
        features = tuple(table.features or [table.name])
        spec = TableSpec(
            name=table.name,
            rows=table.rows,
            dim=table.dim,
            pooling=len(features) if table.ids_per_sample is None else table.ids_per_sample,
            features=len(features),
            skew=skew_of(features),
            dynamic=dynamic_of(table),
        )
        specs.append(spec)
    return tuple(specs)


def _loading(data: ClickData) -> Loading:
    costs = _READING if isinstance(data, PreparedClicks) else _DRAWING
    features = data.shape.features
    bags = sum(feature.ids_per_sample != 1 for feature in features)
    ids = sum(feature.ids_per_sample for feature in features)
    values = len(features) + data.shape.numeric
    return Loading(
        read_calls=costs.read + costs.feature * len(features) + costs.bag_feature * bags,
        sample_calls=costs.id * ids + costs.value * values,
    )


def _scored_row_bytes(shape: ClickShape) -> int:
    """An AUC keeps a row's score, label and weight. That by group has them again, with its key."""
    record = 9 + (17 if shape.grouped else 0)
    return record * sum(label.kind == "binary" for label in shape.labels)


def load_spec(config: Config, request: SpecRequest) -> ClickSpec:
    """A run keeps the rules for ids that it began with."""
    rules = LATEST
    if request.resumed_assets:
        with contextlib.suppress(FileNotFoundError, KeyError):  # other data, which a resume refuses
            rules = read_encoding(request.resumed_assets).rules
    spec = click_spec(config, request.reuse, rules)
    if spec.assets and not request.quiet:
        show(spec.assets[0].parent, with_notes=request.with_notes)
    if not request.quiet and is_first_rank():
        for warning in spec.model_warnings:
            print(warning, file=sys.stderr)
    return spec


def spec_over_tables(config: Config, tables: Sequence[TableSpec]) -> TaskSpec:
    """The model's sizes, if it has one feature for each of these tables."""
    numeric = getattr(config.data, "numeric_features", _CRITEO_NUMBERS)
    source = SyntheticData(
        name="synthetic",
        rows=1,
        eval_fraction=0,
        numeric_features=numeric,
        table_rows=tuple(table.rows for table in tables),
        max_table_rows=None,
        ids="identity",
        ids_per_sample=(1,),
    )
    data = SyntheticClicks(source, config.seed)
    model = model_target(config.model)
    if config.model.name != CUSTOM:  # a user's class chooses its own widths
        dims = {name: table.dim for name, table in zip(data.shape.tables, tables, strict=True)}
        model = Target(model.path, model.keys | {"dims": dims})
    fields = _model_fields(model, data, config.train.precision)
    return TaskSpec(
        train_rows=0,
        eval_rows=0,
        data_bytes=0,
        **{key: value for key, value in fields.items() if key != "model_warnings"},
    )


def click_spec(config: Config, reuse: Reuse | None = None, rules: int = LATEST) -> ClickSpec:
    model = model_target(config.model)
    source = config.data
    assert isinstance(source, SyntheticData | TableData | PublicData)
    data: ClickData
    if isinstance(source, SyntheticData):
        data = SyntheticClicks(source, config.seed)
    else:
        data = open_files(source, reuse, rules)
    shape = data.shape
    fields = _model_fields(model, data, config.train.precision)
    if isinstance(data, PreparedClicks):
        fields |= prepared_fields(data.folder) | {
            "warnings": warnings_of(data.folder),
            "notes": notes_of(data.folder),
        }
    return ClickSpec(
        train_rows=shape.train_rows,
        eval_rows=shape.eval_rows,
        data_bytes=shape.resident_bytes if config.train.shuffle else 0,
        data=data,
        model=model,
        use_extension=config.kernel != "portable",
        loading=_loading(data),
        scored_row_bytes=_scored_row_bytes(shape),
        by_blocks=isinstance(data, PreparedClicks),
        weighted_ids=any(feature.weighted for feature in shape.features),
        **fields,
    )
