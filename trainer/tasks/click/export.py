"""A click model as files that score rows without Shardwright."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from shardwright.conf.data_schema import ClickFiles, PublicData, SyntheticData, TableData
from shardwright.conf.model_schema import ClickModel, model_target
from shardwright.conf.schema import Config
from shardwright.sharding.api.plan import find_tables
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.discovery import DiscoveredTable
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.trainer.data.click.encode.canonical import canonical
from shardwright.trainer.data.click.encode.unknown import usual_shares
from shardwright.trainer.data.click.encode.writing import read_vocabulary
from shardwright.trainer.data.click.prepared import MAX_DEVIATIONS, read_encoding
from shardwright.trainer.data.click.resolving import recipe_for
from shardwright.trainer.data.click.rows import ClickShape
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.models.meta_tables import MetaTables
from shardwright.trainer.tasks.click.building import build_model
from shardwright.trainer.tasks.click.custom_task import CustomTask, build_custom_task
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.click.program import trace_program
from shardwright.trainer.tasks.importing import users_code
from shardwright.trainer.tasks.protocol import EXPORT_FORMAT_VERSION
from shardwright.trainer.tasks.table_file import write_table

_TRACING_ADVICE = (
    "Its forward() must not branch on a tensor's values, call tolist(), or loop over the samples. "
    "To pad a history, use batch.ids[NAME].to_padded_dense(length). Torch says"
)


def export(config: Config, checkpoint: Path, folder: Path) -> None:
    data = config.data
    assets = checkpoint / "assets"
    assert isinstance(data, SyntheticData | TableData | PublicData)
    if isinstance(data, SyntheticData):
        shape = SyntheticClicks(data, config.seed).shape
    else:
        shape = read_encoding(assets).shape_under(data)
    features = ModelFeatures.of(shape)
    target = model_target(config.model)
    model = build_model(target, features, MetaTables(), use_extension=False)
    task = build_custom_task(config.task, features) if config.task else CustomTask(features)
    _, model_tables = find_tables(model, exclude=(), world_size=1)
    table_files = _write_weights(model, model_tables, checkpoint, folder)
    tables = _describe_tables(shape, model, table_files)
    description: dict[str, Any] = {
        "format_version": EXPORT_FORMAT_VERSION,
        "pooling": config.model.pooling if isinstance(config.model, ClickModel) else None,
        "labels": [{"name": label.name, "kind": label.kind} for label in shape.labels],
        "program_tables": table_files,
    }
    if not isinstance(data, SyntheticData):
        description |= _describe_columns(data, assets, tables, folder)
        script = resources.files("shardwright.trainer.tasks.click").joinpath("standalone.py")
        (folder / "predict.py").write_text(script.read_text())
    description["tables"] = list(tables.values())
    with users_code(f"torch.export cannot trace {target.path}. {_TRACING_ADVICE}"):
        program = trace_program(model, model_tables, features, task)
    (folder / "model.pt2").write_bytes(program)
    files = sorted(set(folder.iterdir()) - {folder / "predict.py"})  # users may edit the script
    description["file_bytes"] = {file.name: file.stat().st_size for file in files}
    (folder / "model.json").write_text(json.dumps(description, indent=1) + "\n")


def _write_weights(
    model: nn.Module, tables: list[DiscoveredTable], checkpoint: Path, folder: Path
) -> dict[str, str]:
    """Write all weights, and load the dense ones into `model`. Returns each table's file."""
    manifest = read_manifest(checkpoint)
    stored = manifest["tensors"]
    state = model.state_dict(keep_vars=True)
    files = {}
    for index, table in enumerate(tables):
        names = [name for name, value in state.items() if value is table.weight]
        files[table.name] = f"table_{index}.safetensors"
        write_table(checkpoint, stored, f"model/{names[0]}", folder / files[table.name])
        for name in names:
            del state[name]
    weights: dict[str, Tensor] = {}
    for name in state:
        value = read_tensor(checkpoint, manifest, f"model/{name}")
        weights[name] = value.float() if value.is_floating_point() else value
    model.load_state_dict(weights, strict=False)
    (folder / "dense.safetensors").write_bytes(save(weights))
    return files


def _describe_tables(
    shape: ClickShape, model: nn.Module, files: dict[str, str]
) -> dict[str, dict[str, Any]]:
    """Each table of the data, with the file of the first collection's table that it feeds."""
    file_by_feature: dict[str, str] = {}
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection):
            for name, config in zip(module.feature_names, module.feature_configs, strict=True):
                if config.name in files:
                    file_by_feature.setdefault(name, files[config.name])
    return {
        name: {"name": name, "rows": first.rows, "weights": file_by_feature.get(first.name)}
        for name, (first, *_) in shape.tables.items()
    }


def _describe_columns(
    data: ClickFiles, assets: Path, tables: dict[str, dict[str, Any]], folder: Path
) -> dict[str, Any]:
    """How columns become the model's inputs. Each table's entry is told how ids become its rows."""
    encoding = read_encoding(assets)
    rules = RULES[encoding.rules]
    recipe = recipe_for(data, encoding.roles_under(data), rules)
    for index, table in enumerate(recipe.tables):
        entry = tables[table.name]
        entry["ids"] = table.ids
        if table.ids == "buckets":
            entry["edges"] = encoding.edges[table.name]
        elif table.ids == "vocabulary":
            entry["vocabulary"] = f"vocabulary_{index}.json"
            vocabulary = canonical(read_vocabulary(assets, index), rules).to_pylist()
            (folder / entry["vocabulary"]).write_text(json.dumps([None, *vocabulary]))
    features = [vars(feature) | {"table": feature.table.name} for feature in recipe.features]
    scaling = {key: getattr(encoding, key) for key in ("mean", "deviation", "flagged")}
    vectors = {name: vars(vector) for name, vector in recipe.vectors.items()}
    numeric = {"columns": recipe.numeric, "vectors": vectors, "clip": MAX_DEVIATIONS, **scaling}
    id_rules = {
        "version": rules.version,
        "rewrites": [[rewrite.pattern, rewrite.replacement] for rewrite in rules.rewrites],
        "printed_lists": rules.printed_lists,
    }
    return {
        "numeric": numeric,
        "features": features,
        "rules": id_rules,
        "unknown": usual_shares(assets),
    }
