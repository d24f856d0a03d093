"""Click data from files, in the on-disk form that ranks read a block at a time.

meta.json           format_version, and the `Encoding`
rows.bin            a record for each row: see `Encoding.record`, and hiding.py for negative ids
bags.bin            the ids of multi-valued features, row after row: see `Encoding.bag_item`
vocabulary_K.arrow  the id of each row of table K from 1 on; row 0 is for unknown ids
tally_K.arrow       how often the ids below min_count have occurred: see encode/vocabulary.py
seen.arrow          a sample of the training keys of the other tables: see encode/unknown.py
unknown.json        by column, the share of unknown ids in the run's held-out rows
summary.txt         what was found in the files, and a line for each warning
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from shardwright.conf.data_schema import AnyClickFiles, ClickFiles
from shardwright.documents import validated
from shardwright.errors import later_release_error
from shardwright.trainer.data.click import hiding
from shardwright.trainer.data.click.reader import RecordReader
from shardwright.trainer.data.click.recipe import Roles
from shardwright.trainer.data.click.resolving import given_roles, label_columns
from shardwright.trainer.data.click.rows import ClickRows, ClickShape
from shardwright.trainer.data.click.rules import LATEST, RULES
from shardwright.trainer.data.files import Reuse, reuse_request
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS, array_files
from shardwright.trainer.data.formats.folders import find_tables, partition_of
from shardwright.trainer.data.prepare.cache import prepared
from shardwright.trainer.data.sampler import BLOCK_ROWS, WINDOW_BLOCKS, ranges
from shardwright.trainer.randomness import Integers

FORMAT_VERSION = 3
_VERSION_IN_KEY = 2  # entries of this format still serve, so their keys must hold
# These stay out of a cache key while at their defaults, so that keys from before them still hold.
_LATER_KEYS: dict[str, Any] = {
    "label_positive": [],
    "buckets": None,
    "per_label": {},
    "group": None,
    "time": None,
    "expire_after": None,
}
_LATER_COLUMN_KEYS = ("keep_value", "weighted", "weights", "expire_after")

MAX_DEVIATIONS = 10  # a numeric feature is clipped this far from its mean
HELD_BLOCKS = 2 * WINDOW_BLOCKS  # a batch may lie across two windows, or two blocks of each stream


@dataclass(frozen=True)
class Encoding:
    """How columns became features. Format 1 has no more than the first five fields."""

    format_version: int
    shape: ClickShape
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    flagged: tuple[int, ...]  # numbers that are missing in some training row
    roles: Roles | None = None
    edges: dict[str, tuple[float, ...]] = field(default_factory=dict)  # of buckets, by table
    mean_weight: float | None = None
    meanings: dict[str, str] | None = None  # see `Recipe.meanings`
    rules: int = 1  # the version of those for ids and roles: see rules.py
    # In a run that continues another, the rows that each vocabulary's table had there. Rows from
    # there on are new ids. Preparation marks those more often (hiding.py), and `as_earlier_run`
    # reads them as unknown.
    earlier_rows: dict[str, int] = field(default_factory=dict)

    def roles_under(self, config: ClickFiles) -> Roles:
        """Format 1 leaves the roles to the config."""
        return self.roles or given_roles(config) or Roles(COUNTS, IDS)

    def shape_under(self, config: ClickFiles) -> ClickShape:
        """Formats 1 and 2 leave the name of their one label to the config."""
        if self.format_version > 2:
            return self.shape
        label = replace(self.shape.labels[0], name=label_columns(config)[0].name)
        return replace(self.shape, labels=(label,))

    @property
    def id_type(self) -> str:
        wide = any(feature.dynamic or feature.rows > 2**31 for feature in self.shape.features)
        return "<i8" if wide else "<i4"

    @property
    def bag_item(self) -> np.dtype[Any]:
        """The layout of one id in bags.bin."""
        if any(feature.weighted for feature in self.shape.features):
            return np.dtype([("id", self.id_type), ("weight", "<f4")])
        return np.dtype(self.id_type)

    @property
    def record(self) -> np.dtype[Any]:
        """The layout of one row in rows.bin."""
        assert self.roles is not None
        multi_valued = len(self.roles.multi_valued)
        fields: list[tuple[Any, ...]] = [("labels", "<f4", (len(self.shape.labels),))]
        if self.mean_weight is not None:
            fields.append(("weight", "<f4"))
        if self.shape.grouped:
            fields.append(("group", "<i8"))
        fields += [
            ("numeric", "<f4", (len(self.mean),)),  # transformed, and NaN where missing
            ("ids", self.id_type, (len(self.shape.features) - multi_valued,)),
            ("lengths", "<i4", (multi_valued,)),
        ]
        if multi_valued:
            fields.append(("bag_start", "<i8"))  # where the row's ids start in bags.bin
        return np.dtype(fields)

    def to_json(self) -> str:
        fields = asdict(self)
        if self.shape.labels[0].kind == "binary":  # for programs that read formats 1 and 2
            fields["shape"]["positive_rate"] = self.shape.labels[0].mean
        return json.dumps(fields)


def read_encoding(folder: Path) -> Encoding:
    fields = json.loads((folder / "meta.json").read_text())
    if fields["format_version"] > FORMAT_VERSION or fields.get("rules", 1) > LATEST:
        raise later_release_error(folder)
    shape = fields.get("shape")
    if isinstance(shape, dict) and "positive_rate" in shape:  # formats 1 and 2 have no labels
        label = {"name": "label", "kind": "binary", "mean": shape.pop("positive_rate")}
        shape.setdefault("labels", [label])
    return validated(Encoding, fields, f"{folder / 'meta.json'} is malformed")


def _config_in_key(config: ClickFiles) -> dict[str, Any]:
    """The config for a request, which is the cache's key. `config_of` reads it again."""
    fields: dict[str, Any] = asdict(config) | {"path": "", "eval_path": None, "cache_dir": None}
    for column in fields["per_column"].values():
        for key in _LATER_COLUMN_KEYS:
            if column[key] is None:
                del column[key]
    return {key: value for key, value in fields.items() if value or key not in _LATER_KEYS}


def config_of(request: dict[str, Any]) -> ClickFiles:
    return TypeAdapter(AnyClickFiles).validate_python(_LATER_KEYS | request["config"])


def order_for(
    config: ClickFiles, reuse: Reuse | None, rules: int = LATEST
) -> tuple[dict[str, Any], list[Path]]:
    """What `encode` is asked for, and the files that it reads. `reuse` brings its own rules."""
    if reuse:
        rules = read_encoding(reuse.assets).rules
    train_files = find_tables(config.path, "input" if reuse and reuse.scoring else "data.path")
    eval_files = find_tables(config.eval_path, "data.eval_path") if config.eval_path else []
    if config.name == "criteo":
        train_files = array_files(train_files) or train_files
        eval_files = array_files(eval_files) or eval_files
    eval_paths = {file.resolve() for file in eval_files}
    if eval_paths:
        others = [file for file in train_files if file.resolve() not in eval_paths]
        train_files = others or train_files
    config_fields = _config_in_key(config)
    request = {"version": _VERSION_IN_KEY, "config": config_fields, "train_files": len(train_files)}
    files = train_files + eval_files
    if rules != 1:
        request["rules"] = rules
    partitions = list(map(partition_of, files))
    if RULES[rules].partitions and any(partitions):  # the key's paths are resolved, and may lack it
        request["partitions"] = partitions
    return request | reuse_request(reuse), files


def open_files(
    config: ClickFiles, reuse: Reuse | None = None, rules: int = LATEST
) -> "PreparedClicks":
    request, files = order_for(config, reuse, rules)
    module = "shardwright.trainer.data.click.encode.worker"
    data = PreparedClicks(prepared(config.cache_dir, files, module, request, shared=True))
    data.shape = data.encoding.shape_under(config)
    return data


class PreparedClicks:
    """Numeric features come standardised, then a flag for each that is missing in training rows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.encoding = read_encoding(folder)
        self.shape = self.encoding.shape
        self._mean = np.array(self.encoding.mean, dtype=np.float32)
        self._deviation = np.array(self.encoding.deviation, dtype=np.float32)
        self._flagged = np.array(self.encoding.flagged, dtype=np.int64)
        hides_ids = RULES[self.encoding.rules].hides_ids
        self._has_marks = np.array([hides_ids and not f.dynamic for f in self.shape.features])
        self._reader = RecordReader(
            folder,
            self.encoding.record,
            self.encoding.bag_item,
            rows=self.shape.train_rows + self.shape.eval_rows,
            block_rows=BLOCK_ROWS,
            held_blocks=HELD_BLOCKS,
        )

    def as_earlier_run(self, rows: ClickRows) -> ClickRows:
        """As the run that this one continues would read them: the ids that it lacks are unknown."""
        known = self.encoding.earlier_rows
        features = self.shape.features
        counts = rows.lengths.sum(1)
        has_grown = np.repeat([feature.table_name in known for feature in features], counts)
        limits = np.repeat([known.get(feature.table_name, 0) for feature in features], counts)
        return rows._replace(ids=np.where(has_grown & (rows.ids >= limits), 0, rows.ids))

    def take(self, rows: Integers, epochs: Integers | int | None = None) -> ClickRows:
        records, bags = self._reader.read(rows)
        single_ids = records["ids"].T  # [features with one id, rows]
        bag_lengths = records["lengths"].T  # [multi-valued features, rows]
        lengths = np.ones((len(self.shape.features), len(rows)), dtype=np.int64)
        lengths[len(single_ids) :] = bag_lengths
        ids = np.empty(lengths.sum(), np.int64)
        ids[: single_ids.size].reshape(single_ids.shape)[:] = single_ids
        id_weights = None
        if len(bag_lengths):
            # Bags are stored row after row, and are gathered feature after feature.
            starts = (records["bag_start"] + np.cumsum(bag_lengths, 0) - bag_lengths).ravel()
            positions = ranges(starts, lengths[len(single_ids) :].ravel())
            items = bags.take(positions)
            if items.dtype.names:
                id_weights = np.concatenate([np.ones(single_ids.size, np.float32), items["weight"]])
                items = items["id"]
            ids[single_ids.size :] = items
        if self._has_marks.any() and len(rows):
            hides = np.zeros(len(rows), bool)
            if epochs is not None:
                hides = (rows + epochs) % hiding.EPOCHS_A_TURN == 0
            hiding.read_marks_(ids, lengths, self._has_marks, hides)
        values = (records["numeric"] - self._mean) / self._deviation
        missing = np.isnan(values)
        values = np.where(missing, 0, values.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
        numeric = np.concatenate([values, missing[:, self._flagged]], axis=1, dtype=np.float32)
        mean_weight = self.encoding.mean_weight
        weights = None if mean_weight is None else records["weight"] / np.float32(mean_weight)
        groups = records["group"].copy() if self.shape.grouped else None
        return ClickRows(
            records["labels"].copy(), numeric, ids, lengths, weights, id_weights, groups
        )
