"""The class that a service imports."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from shardwright.trainer.tasks.click.standalone.cells import Row
from shardwright.trainer.tasks.click.standalone.features import Features
from shardwright.trainer.tasks.click.standalone.network import (
    Inputs,
    Network,
    load_tables,
    read_description,
)
from shardwright.trainer.tasks.click.standalone.table_rows import TableRows


class Version(NamedTuple):
    """All that a call needs of one export. It never changes, so a delta replaces it at once."""

    about: dict[str, Any]
    tables: dict[str, TableRows]
    features: Features
    network: Network


def load_version(folder: Path, base: Version | None) -> Version:
    about = read_description(folder)
    needed = about["base"] and about["base"]["id"]
    if needed and not base:
        raise ValueError(f"{folder} is a delta: load {about['base']['location']}, and apply it")
    if base and not needed:
        raise ValueError(f"{folder} is a whole export, not a delta: load it as a new Model")
    if base and needed != base.about["id"]:
        raise ValueError(
            f"{folder} is a delta of export {needed} ({about['base']['location']}), and the model "
            f"is at {base.about['id']}: apply each delta once, and in order"
        )
    tables = load_tables(folder, about, base.tables if base else None)
    features = Features(folder, about, base.features if base else None)
    return Version(about, tables, features, Network(folder, about, tables))


def as_rows(rows: Any) -> list[Row]:
    """From an Arrow table or batch, a data frame of Polars or pandas, or mappings."""
    if hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
    elif hasattr(rows, "to_dicts"):
        rows = rows.to_dicts()
    elif hasattr(rows, "to_dict"):
        rows = rows.to_dict("records")
    rows = list(rows)
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("give a dict for each row, a data frame or an Arrow table")
    return list(rows)


class Model:
    """An export, and any deltas after it. Threads may call it while another applies a delta."""

    def __init__(self, folder: str | os.PathLike[str], *deltas: str | os.PathLike[str]) -> None:
        self._version = load_version(Path(folder), None)
        self._applying = threading.Lock()
        self._unknown: Counter[str] = Counter()
        self._looked_up: Counter[str] = Counter()
        for delta in deltas:
            self.apply(delta)

    @property
    def id(self) -> str:
        """That of the export or delta that was loaded last."""
        return str(self._version.about["id"])

    @property
    def columns(self) -> list[str]:
        columns = list(self._version.about["numeric"]["columns"])
        for feature in self._version.about["features"]:
            columns += filter(None, [feature["column"], feature["weight_column"]])
        return list(dict.fromkeys(columns))

    @property
    def score_columns(self) -> list[str]:
        labels = self._version.about["labels"]
        return ["score"] if len(labels) == 1 else [f"score_{label['name']}" for label in labels]

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """A call sees all of the delta or none of it. If this raises, nothing has changed."""
        with self._applying:
            self._version = load_version(Path(delta), self._version)

    def __call__(self, rows: Any) -> Any:
        """A score for each row, or with several labels a list of them. One dict gives one score.

        A score is the probability of a 1, or for a label that is a number its predicted value.
        """
        if isinstance(rows, Mapping):
            return self([rows])[0]
        rows = as_rows(rows)
        if not rows:
            return []
        version = self._version
        inputs = version.features.inputs(rows)
        self._count_unknown(version, inputs)
        return version.network.scores(inputs).squeeze(1).tolist()

    def dense_inputs(self, rows: Any) -> list[Tensor]:
        """The tensors that model.pt2 takes for these rows, in order: for another runtime."""
        version = self._version
        numeric, *lists = version.network.arguments(version.features.inputs(as_rows(rows)))
        return [numeric, *(tensor for tensors in lists for tensor in tensors)]

    def unknown_ids(self) -> list[str]:
        """Lines about the share of unknown ids so far, by column."""
        shares = {name: self._unknown[name] / ids for name, ids in self._looked_up.items() if ids}
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        lines = [f"Unknown ids in the scored rows: {listed}"] if shares else []
        for name, share in shares.items():
            usual = self._version.about["unknown"].get(name)
            limit = 0.5 if usual is None else max(usual + 0.1, min(2 * usual, (1 + usual) / 2))
            if share >= limit:
                lines.append(
                    f"warning: {share:.1%} of the ids in '{name}' are unknown to the model. Check "
                    "that they are written as in training (007 is not 7)."
                )
        return lines

    def _count_unknown(self, version: Version, inputs: Inputs) -> None:
        about = version.about
        tables = {table["name"]: table for table in about["tables"]}
        by_file = {file: version.tables[name] for name, file in about["program_tables"].items()}
        for feature, ids in zip(about["features"], inputs.ids, strict=True):
            table = tables[feature["table"]]
            if table["ids"] == "vocabulary":
                known = ids  # row 0 is for unknown ids
            elif table["ids"] == "dynamic" and table["weights"]:
                known = by_file[table["weights"]].holds(ids)
            else:
                continue
            self._unknown[feature["column"]] += len(ids) - int(known.count_nonzero())
            self._looked_up[feature["column"]] += len(ids)
