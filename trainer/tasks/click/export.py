"""A click model as files that score rows without Shardwright."""

import io
import json
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from shardwright.conf.schema import (
    ClickFiles,
    ClickModel,
    Config,
    SyntheticData,
    TextData,
)
from shardwright.trainer.data.click.encode.canonical import canonical
from shardwright.trainer.data.click.encode.unknown import usual_shares
from shardwright.trainer.data.click.encode.writing import read_vocabulary
from shardwright.trainer.data.click.prepared import MAX_DEVIATIONS, read_encoding
from shardwright.trainer.data.click.recipe import recipe_for
from shardwright.trainer.data.click.rows import ClickShape
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.tasks.click.task import build_model
from shardwright.trainer.tasks.protocol import EXPORT_FORMAT_VERSION


class _Scorer(nn.Module):
    """The tables are inputs, so that the program stays small and they can be mapped from disk."""

    def __init__(self, dlrm: Any, pooling: str) -> None:
        super().__init__()
        self.dlrm = dlrm
        self._pooling = pooling

    def forward(
        self, numeric: Tensor, ids: list[Tensor], offsets: list[Tensor], tables: list[Tensor]
    ) -> Tensor:
        """[B] probabilities, from `numeric` [B, n] and three lists with an entry a feature.

        A feature has `ids` [total], `offsets` [B] and a table [rows, dim].
        """
        pooled = [
            F.embedding_bag(feature_ids, table, feature_offsets, mode=self._pooling)
            for feature_ids, table, feature_offsets in zip(ids, tables, offsets, strict=True)
        ]
        logits: Tensor = self.dlrm.logits(self.dlrm.bottom_vectors(numeric), torch.cat(pooled, 1))
        return logits.sigmoid()


def export_clicks(
    config: Config,
    assets: Path,
    read: Callable[[str], Tensor],
    copy_table: Callable[[str, Path], None],
    folder: Path,
) -> None:
    """`read` gives a dense weight by name. `copy_table` writes a checkpoint's table to a file."""
    model = config.model
    data = config.data
    assert isinstance(model, ClickModel) and not isinstance(data, TextData)
    description: dict[str, Any] = {
        "format_version": EXPORT_FORMAT_VERSION,
        "pooling": model.pooling,
    }
    if isinstance(data, SyntheticData):
        shape = SyntheticClicks(data, config.seed).shape
    else:
        shape = read_encoding(assets).shape
    tables: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(shape.tables):
        tables[name] = {"name": name, "weights": f"table_{index}.safetensors"}
        copy_table(f"model/embeddings.tables.{name}.weight", folder / tables[name]["weights"])
    if not isinstance(data, SyntheticData):
        description |= _describe_columns(data, assets, tables, folder)
        script = resources.files("shardwright.trainer.tasks.click").joinpath("standalone.py")
        (folder / "predict.py").write_text(script.read_text())
    description["tables"] = list(tables.values())

    dlrm = build_model(model, shape, "meta", use_extension=False)
    dlrm.add_module("embeddings", nn.Identity())
    weights = {name: read(name) for name in dlrm.state_dict()}
    dlrm.load_state_dict(weights)
    (folder / "dense.safetensors").write_bytes(save(weights))
    _save_program(dlrm, model, shape, folder / "model.pt2")
    files = sorted(set(folder.iterdir()) - {folder / "predict.py"})  # users may edit the script
    description["file_bytes"] = {file.name: file.stat().st_size for file in files}
    (folder / "model.json").write_text(json.dumps(description, indent=1) + "\n")


def _save_program(dlrm: nn.Module, model: ClickModel, shape: ClickShape, path: Path) -> None:
    """Trace the model with `torch.export`, for any number of rows, ids and table rows."""
    count = len(shape.features)
    rows = torch.export.Dim("rows")
    free = torch.export.Dim.DYNAMIC
    example = (
        torch.zeros(3, shape.numeric),
        [torch.zeros(5, dtype=torch.int64) for _ in range(count)],
        [torch.arange(3) for _ in range(count)],
        [torch.zeros(7, model.dim) for _ in range(count)],
    )
    shapes = ({0: rows}, [{0: free}] * count, [{0: rows}] * count, [{0: free}] * count)
    program = torch.export.export(
        _Scorer(dlrm.eval(), model.pooling), example, dynamic_shapes=shapes
    )
    program.example_inputs = None  # they would be saved as a pickle
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this install
    archive = io.BytesIO()  # torch's own writer aborts the process on a full disk
    torch.export.save(program, archive)
    path.write_bytes(archive.getbuffer())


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
    features = [
        vars(feature) | {"table": table.name}
        for table in recipe.tables
        for feature in recipe.features
        if feature.table == table
    ]
    scaling = {key: getattr(encoding, key) for key in ("mean", "deviation", "flagged")}
    numeric = {"columns": recipe.numeric, "clip": MAX_DEVIATIONS, **scaling}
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
