"""The part of an export that says how columns become the model's inputs, with the vocabularies."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from shardwright.conf.data_schema import ClickFiles
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.trainer.data.click.encode.canonical import canonical
from shardwright.trainer.data.click.encode.unknown import usual_shares
from shardwright.trainer.data.click.encode.vocabulary import read_vocabulary
from shardwright.trainer.data.click.prepared import MAX_DEVIATIONS, read_encoding
from shardwright.trainer.data.click.resolving import recipe_for
from shardwright.trainer.data.click.rows import ClickShape
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.tasks.click.export_base import (
    Base,
)


def describe_tables(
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


def describe_columns(
    data: ClickFiles,
    assets: Path,
    tables: dict[str, dict[str, Any]],
    folder: Path,
    base: Base | None,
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
            words = [None, *vocabulary]
            words = base.new_words(entry["vocabulary"], table.name, words) if base else words
            (folder / entry["vocabulary"]).write_text(json.dumps(words))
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
