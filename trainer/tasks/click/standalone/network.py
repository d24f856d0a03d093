"""An export's weights: from ids and numbers to scores."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.trainer.tasks.click.standalone.table_rows import TableRows

FORMAT_VERSION = 3


class Inputs(NamedTuple):
    numeric: Tensor  # [rows, numbers]
    ids: list[Tensor]  # by feature, each [total]
    offsets: list[Tensor]  # by feature, each [rows]: where a row's ids start
    id_weights: list[Tensor]  # by weighted feature, each [total]


def read_description(folder: Path) -> dict[str, Any]:
    """The content of model.json, once the files that it lists have been found whole."""
    path = folder / "model.json"
    advice = "is missing or cut short: copy the export again, or export the run anew"
    try:
        about: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise OSError(f"{path} {advice}") from None
    if about["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format_version {about['format_version']}, not {FORMAT_VERSION}: it "
            "needs the predict.py of its own release"
        )
    for name, size in about["file_bytes"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            raise OSError(f"{folder / name} {advice}")
    return about


def load_tables(
    folder: Path, about: dict[str, Any], base: dict[str, TableRows] | None = None
) -> dict[str, TableRows]:
    """The model's tables by name. A delta needs those of its `base`."""
    files = about["program_tables"].items()
    if base is None:
        return {name: TableRows(folder / file) for name, file in files}
    return {name: base[name].with_delta(folder / file) for name, file in files}


class Network:
    """It looks the rows up, and model.pt2 does the rest. `about` is the content of model.json."""

    def __init__(self, folder: Path, about: dict[str, Any], tables: dict[str, TableRows]) -> None:
        self._about = about
        self._tables = tables
        self._program = torch.export.load(folder / "model.pt2").module()
        whole = [tables[name].whole() for name in about["whole_tables"]]
        self._whole_tables = [rows for rows, _ in whole]
        self._keys = [keys for _, keys in whole if keys is not None]

    def arguments(self, inputs: Inputs) -> list[Any]:
        """Those of model.pt2."""
        vectors = [
            torch.cat([self._look_up(lookup, inputs) for lookup in side_by_side], 1)
            for side_by_side in self._about["lookups"]
        ]
        ids = inputs[1:] if self._about["reads_ids"] else ([], [], [])
        return [inputs.numeric, vectors, *ids, self._whole_tables, self._keys]

    @torch.no_grad()
    def scores(self, inputs: Inputs) -> Tensor:
        """[rows, labels]"""
        scores: Tensor = self._program(*self.arguments(inputs))
        return scores

    def _look_up(self, lookup: dict[str, Any], inputs: Inputs) -> Tensor:
        """[rows, dim] with a pooling, and without one [ids, dim]."""
        feature = lookup["feature"]
        rows = self._tables[lookup["table"]].take(inputs.ids[feature])
        if lookup["pooling"] is None:
            return rows
        weights = None if lookup["weights"] is None else inputs.id_weights[lookup["weights"]]
        return F.embedding_bag(
            torch.arange(len(rows)),
            rows,
            inputs.offsets[feature],
            mode=lookup["pooling"],
            per_sample_weights=weights,
        )
