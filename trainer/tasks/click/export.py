"""A click model as files that score rows without Shardwright."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor, nn

from shardwright.conf.data_schema import PublicData, SyntheticData, TableData
from shardwright.conf.model_schema import ClickModel, model_target
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.sharding.api.plan import find_tables
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import NAME, file_digest, read_manifest
from shardwright.sharding.discovery import DiscoveredTable
from shardwright.trainer.cache_entries import short_digest
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.models.meta_tables import MetaTables
from shardwright.trainer.tasks.click import standalone
from shardwright.trainer.tasks.click.building import build_model
from shardwright.trainer.tasks.click.custom_task import CustomTask, build_custom_task
from shardwright.trainer.tasks.click.export_base import (
    Base,
    read_base,
    read_export,
    refusal,
    relative_location,
)
from shardwright.trainer.tasks.click.export_columns import describe_columns, describe_tables
from shardwright.trainer.tasks.click.export_tables import SourceTable
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.click.program import trace_program
from shardwright.trainer.tasks.click.score_change import score_change
from shardwright.trainer.tasks.click.spec import ClickSpec
from shardwright.trainer.tasks.click.standalone.network import FORMAT_VERSION, Network, load_tables
from shardwright.trainer.tasks.click.standalone.table_rows import TableRows
from shardwright.trainer.tasks.exporting import ExportRequest
from shardwright.trainer.tasks.importing import users_code
from shardwright.trainer.tasks.script import joined_script
from shardwright.trainer.tasks.table_file import write_table

_TRACING_ADVICE = (
    "Its forward() must not branch on a tensor's values, call tolist(), or loop over the samples. "
    "To pad a history, use batch.ids[NAME].to_padded_dense(length). Torch says"
)


_SCRIPT_DOCSTRING = """Scores rows with this model. It needs torch and safetensors alone.

    python predict.py rows.csv [DELTA ...] > scores.csv

The input is a UTF-8 CSV file with a header. In your own program:

    model = Model("model")
    scores = model(rows)  # dicts, a data frame or an Arrow table
    model.apply("delta")

A row that `shardwright predict` would refuse raises a `ValueError`.
"""
# A delta must agree with its base in these, which say what a table's ids mean.
_SAME_AS_BASE = ("program_tables", "labels", "rules")


def export(request: ExportRequest) -> None:
    config = request.config
    folder = request.folder
    since = config.export.since
    base = read_base(since) if since else None
    precision = config.export.precision or (base.about["precision"] if base else "fp32")
    if base and base.about["precision"] != precision:
        raise refusal(f"its tables are in {base.about['precision']}, not {precision}")
    about, model_tables = _write_model(request, base)
    about["id"] = _export_id(request.checkpoint, precision)
    about["precision"] = precision
    about["base"] = None
    if base:
        _check_same_model(about, model_tables, base)
        location = relative_location(str(since), request.location)
        about["base"] = {"id": base.about["id"], "location": location}
    elif "features" in about:
        parts = [f"{standalone.__name__}.{part}" for part in standalone.PARTS]
        (folder / "predict.py").write_text(joined_script(parts, _SCRIPT_DOCSTRING))
    with TemporaryDirectory(dir=folder) as scratch:
        _write_tables(request, about, model_tables, base, Path(scratch))
    files = sorted(set(folder.iterdir()) - {folder / "predict.py"})  # users may edit the script
    about["file_bytes"] = {file.name: file.stat().st_size for file in files}
    (folder / "model.json").write_text(json.dumps(about, indent=1) + "\n")


def has_delta(config: Config, checkpoint: Path, location: str) -> bool:
    """Whether `location` holds the very delta that this export would write there."""
    assert config.export.since is not None
    try:
        _, about = read_export(location)
    except ShardwrightError:
        return False
    precision = config.export.precision or about["precision"]
    if not about["base"] or about["id"] != _export_id(checkpoint, precision):
        return False
    return bool(about["base"]["id"] == read_export(config.export.since)[1]["id"])


def _export_id(checkpoint: Path, precision: str) -> str:
    return short_digest([file_digest(checkpoint / NAME), precision])


class _ModelTable(NamedTuple):
    file: str
    key: str  # in the checkpoint
    dim: int
    dynamic: bool


def _write_model(
    request: ExportRequest, base: Base | None
) -> tuple[dict[str, Any], dict[str, _ModelTable]]:
    """All but the tables. Returns what model.json says of it, and the model's tables by name."""
    config = request.config
    data = config.data
    assets = request.checkpoint / "assets"
    assert isinstance(data, SyntheticData | TableData | PublicData)
    if isinstance(data, SyntheticData):
        shape = SyntheticClicks(data, config.seed).shape
    else:
        shape = read_encoding(assets).shape_under(data)
    features = ModelFeatures.of(shape)
    target = model_target(config.model)
    model = build_model(target, features, MetaTables(), use_extension=False)
    task = build_custom_task(config.task, features) if config.task else CustomTask(features)
    _, found = find_tables(model, exclude=(), world_size=1)
    model_tables = _write_dense_weights(model, found, request.checkpoint, request.folder)
    table_files = {name: table.file for name, table in model_tables.items()}
    tables = describe_tables(shape, model, table_files)
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "pooling": config.model.pooling if isinstance(config.model, ClickModel) else None,
        "labels": [{"name": label.name, "kind": label.kind} for label in shape.labels],
        "program_tables": table_files,
    }
    if not isinstance(data, SyntheticData):
        about |= describe_columns(data, assets, tables, request.folder, base)
    about["tables"] = list(tables.values())
    with users_code(f"torch.export cannot trace {target.path}. {_TRACING_ADVICE}"):
        program, signature = trace_program(model, found, features, task)
    (request.folder / "model.pt2").write_bytes(program)
    lookups = [[lookup._asdict() for lookup in each] for each in signature.lookups]
    return about | signature._asdict() | {"lookups": lookups}, model_tables


def _write_dense_weights(
    model: nn.Module, tables: list[DiscoveredTable], checkpoint: Path, folder: Path
) -> dict[str, _ModelTable]:
    """They are loaded into `model` too. Returns the other weights."""
    manifest = read_manifest(checkpoint)
    state = model.state_dict(keep_vars=True)
    model_tables = {}
    for index, table in enumerate(tables):
        names = [name for name, value in state.items() if value is table.weight]
        model_tables[table.name] = _ModelTable(
            file=f"table_{index}.safetensors",
            key=f"model/{names[0]}",
            dim=table.weight.shape[1],
            dynamic=table.dynamic is not None,
        )
        for name in names:
            del state[name]
    weights: dict[str, Tensor] = {}
    for name in state:
        value = read_tensor(checkpoint, manifest, f"model/{name}")
        weights[name] = value.float() if value.is_floating_point() else value
    model.load_state_dict(weights, strict=False)
    (folder / "dense.safetensors").write_bytes(save(weights))
    return model_tables


def _check_same_model(about: dict[str, Any], tables: dict[str, _ModelTable], base: Base) -> None:
    def kinds(each: dict[str, Any]) -> list[tuple[str, str | None]]:
        return [(table["name"], table.get("ids")) for table in each["tables"]]

    if (
        any(about.get(key) != base.about.get(key) for key in _SAME_AS_BASE)
        or kinds(about) != kinds(base.about)
        or any(
            (table.dim, table.dynamic) != (base.tables[name].dim, base.tables[name].dynamic)
            for name, table in tables.items()
        )
    ):
        raise refusal("it is of a model with other tables or labels")


def _write_tables(
    request: ExportRequest,
    about: dict[str, Any],
    tables: dict[str, _ModelTable],
    base: Base | None,
    scratch: Path,
) -> None:
    """Each goes through a file in `scratch`, as the checkpoint has it."""
    precision = about["precision"]
    stored = read_manifest(request.checkpoint)["tensors"]
    unsorted = scratch / "unsorted"
    for name, table in tables.items():
        exact = scratch / table.file
        written = request.folder / table.file
        write_table(request.checkpoint, stored, table.key, unsorted if table.dynamic else exact)
        if table.dynamic:
            SourceTable(unsorted).write_whole(exact, "fp32")
            unsorted.unlink()
        if base:
            change = SourceTable(exact).write_change(written, precision, base.tables[name])
            dropped = f", and {change.dropped:,} were dropped" if change.dropped else ""
            print(f"Table '{name}': {change.written:,} of {change.rows:,} rows changed{dropped}")
        elif precision == "fp32":
            exact.rename(written)
        else:
            SourceTable(exact).write_whole(written, precision)
    if precision != "fp32":
        narrow = load_tables(request.folder, about, base.tables if base else None)
        _report_score_change(request, about, load_tables(scratch, about), narrow)


def _report_score_change(
    request: ExportRequest,
    about: dict[str, Any],
    exact: dict[str, TableRows],
    narrow: dict[str, TableRows],
) -> None:
    """An export needs no data, so it goes on without the figure if the run's is gone."""
    try:
        spec = request.load_rows()
    except ShardwrightError as error:
        if request.config.input:
            raise
        print(f"warning: the change in scores is not known: {error}", file=sys.stderr)
        return
    assert isinstance(spec, ClickSpec)
    networks = (Network(request.folder, about, tables) for tables in (exact, narrow))
    change = about["score_change"] = score_change(spec.data, *networks)
    rows = "training rows" if change["split"] == "train" else "held-out rows"
    print(
        f"In {about['precision']}, the scores of {change['rows']:,} {rows} move by at most "
        f"{change['largest']:.2g}, and by {change['mean']:.2g} on average."
    )
