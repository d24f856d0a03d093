"""A click model and its data, described without torch."""

import contextlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.conf.schema import ClickFiles, Config, SyntheticData, TextData, model_target
from shardwright.conf.targets import Target
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import TableSpec
from shardwright.sharding.modules.table_config import TableConfig, dynamic_of
from shardwright.trainer.data.click.prepared import PreparedClicks, open_files, read_encoding
from shardwright.trainer.data.click.rows import ClickData
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.click.skew import measure_skew
from shardwright.trainer.data.click.summary import notes_of, show, warnings_of
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.tasks.click.features import ModelFeatures, ModelSizes
from shardwright.trainer.tasks.importing import construct, has_module, users_code
from shardwright.trainer.tasks.spec import SpecRequest, TaskSpec, prepared_fields

DATA = (SyntheticData, ClickFiles)


@dataclass(frozen=True)
class ClickSpec(TaskSpec):
    data: ClickData
    model: Target
    use_extension: bool  # whether the dense part may use our C kernels


def stated_sizes(model: Target, features: ModelFeatures) -> ModelSizes | None:
    """For the class `a.b.Ranker`, `a.b_sizes.Ranker` built with the same arguments, if any."""
    module_name, _, name = model.path.rpartition(".")
    with users_code(f"the sizes of model._target_={model.path} cannot be imported"):
        if not has_module(f"{module_name}_sizes"):
            return None
        kind = getattr(importlib.import_module(f"{module_name}_sizes"), name, None)
    if kind is None:
        return None
    sizes = construct("model", kind, Target(f"{module_name}_sizes.{name}", model.keys), features)
    if not isinstance(sizes, ModelSizes):
        raise ShardwrightError(f"{module_name}_sizes.{name} must be a shardwright.ModelSizes")
    return sizes


def _table_specs(tables: Sequence[TableConfig], data: ClickData) -> tuple[TableSpec, ...]:
    """A table has the skew of the data's table that the same features read."""
    skews = {
        tuple(feature.name for feature in features): skew
        for features, skew in zip(data.shape.tables.values(), measure_skew(data), strict=True)
    }
    specs = []
    for table in tables:
        features = tuple(table.features or [table.name])
        spec = TableSpec(
            name=table.name,
            rows=table.rows,
            dim=table.dim,
            pooling=len(features) if table.ids_per_sample is None else table.ids_per_sample,
            features=len(features),
            skew=skews.get(features),
            dynamic=dynamic_of(table),
        )
        specs.append(spec)
    return tuple(specs)


def load_spec(config: Config, request: SpecRequest) -> ClickSpec:
    """A run keeps the rules for ids that it began with."""
    rules = LATEST
    if request.resumed_assets:
        with contextlib.suppress(FileNotFoundError, KeyError):  # other data, which a resume refuses
            rules = read_encoding(request.resumed_assets).rules
    spec = click_spec(config, request.reuse, rules)
    if spec.assets and not request.quiet:
        show(spec.assets[0].parent, with_notes=request.with_notes)
    return spec


def click_spec(config: Config, reuse: Reuse | None = None, rules: int = LATEST) -> ClickSpec:
    model = model_target(config.model)
    source = config.data
    assert not isinstance(source, TextData)
    data: ClickData
    if isinstance(source, SyntheticData):
        data = SyntheticClicks(source, config.seed)
    else:
        data = open_files(source, reuse, rules)
    shape = data.shape
    sizes = stated_sizes(model, ModelFeatures.of(shape))
    assert sizes is not None
    file_fields: dict[str, Any] = {}
    if isinstance(data, PreparedClicks):
        file_fields = prepared_fields(data.folder) | {
            "warnings": warnings_of(data.folder),
            "notes": notes_of(data.folder),
        }
    return ClickSpec(
        tables=_table_specs(sizes.tables, data),
        dense=sizes.dense_model(config.train.precision),
        train_rows=shape.train_rows,
        eval_rows=shape.eval_rows,
        data_bytes=shape.resident_bytes if config.train.shuffle else 0,
        data=data,
        model=model,
        use_extension=config.kernel != "portable",
        by_blocks=isinstance(data, PreparedClicks),
        **file_fields,
    )
