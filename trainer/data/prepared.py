"""Click data from files, in the on-disk form that ranks map.

meta.json           format_version, the ClickShape, and how to scale numeric features
labels.npy          [rows] uint8
numeric.npy         [rows, columns] float32: sign(x) log(1 + |x|), NaN where missing
ids_K.npy           int32: feature K's row in its table; row 0 is for unknown ids
offsets_K.npy       [rows + 1] int64, if feature K is multi-valued
vocabulary_K.arrow  the id of each row from 1 on
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.conf.schema import CriteoData, TableData
from shardwright.planner.errors import ShardwrightError
from shardwright.trainer.data.clicks import ClickRows, ClickShape, IdFeature
from shardwright.trainer.data.files import Reuse, find_files, prepared, reuse_request
from shardwright.trainer.data.hashing import Integers

FORMAT_VERSION = 1

MAX_DEVIATIONS = 10  # a numeric feature is clipped this far from its mean


@dataclass(frozen=True)
class Recipe:
    """All that decides the prepared form, but for the files."""

    label: str | None  # None: the rows are only to be scored
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    multi_valued: tuple[str, ...]
    value_separator: str
    positional: bool  # the files may lack a header, and then hold `columns` in order
    min_count: int
    eval_fraction: float

    @property
    def columns(self) -> dict[str, str]:
        """Each column's name, and the key that named it."""
        roles = ("numeric", "categorical", "multi_valued")
        named = {name: f"data.{role}" for role in roles for name in getattr(self, role)}
        return {self.label: "data.label", **named} if self.label else named


def recipe_for(config: TableData | CriteoData) -> Recipe:
    common = config.min_count, config.eval_fraction
    if isinstance(config, CriteoData):
        numeric, ids = (tuple(f"{k}_{i}" for i in range(n)) for k, n in (("int", 13), ("cat", 26)))
        return Recipe("label", numeric, ids, (), "|", True, *common)
    names = [config.label, *config.numeric, *config.categorical, *config.multi_valued]
    for name in names:
        if names.count(name) > 1:
            raise ShardwrightError(f"column '{name}' is named twice in the data keys")
    if not config.categorical and not config.multi_valued:
        raise ShardwrightError("name at least one column in data.categorical or data.multi_valued")
    roles = config.numeric, config.categorical, config.multi_valued
    return Recipe(config.label, *roles, config.value_separator, False, *common)


def open_files(config: TableData | CriteoData, reuse: Reuse | None = None) -> "PreparedClicks":
    recipe = recipe_for(config)
    if reuse and reuse.scoring and not reuse.labelled:
        recipe = replace(recipe, label=None)
    train = find_files(config.path, "input" if reuse and reuse.scoring else "data.path")
    held = find_files(config.eval_path, "data.eval_path") if config.eval_path else []
    request = {"version": FORMAT_VERSION, "recipe": asdict(recipe), "train_files": len(train)}
    module = "shardwright.trainer.data.encode"
    return PreparedClicks(
        prepared(config.cache_dir, train + held, module, request | reuse_request(reuse))
    )


def read_shape(folder: Path) -> tuple[ClickShape, dict[str, Any]]:
    """The shape, and the scaling of the numeric features."""
    meta = json.loads((folder / "meta.json").read_text())
    features = tuple(IdFeature(**feature) for feature in meta["shape"].pop("features"))
    scaling = {key: meta[key] for key in ("mean", "deviation", "flagged")}
    return ClickShape(features, **meta["shape"]), scaling


class PreparedClicks:
    """Numeric features come standardised, then a flag for each that is missing in training rows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shape, meta = read_shape(folder)
        self._mean = np.array(meta["mean"], dtype=np.float32)
        self._deviation = np.array(meta["deviation"], dtype=np.float32)
        self._flagged = np.array(meta["flagged"], dtype=np.int64)
        self._arrays: dict[str, NDArray[Any]] = {
            file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.glob("*.npy")
        }

    def take(self, rows: Integers) -> ClickRows:
        lengths = np.ones((len(self.shape.features), len(rows)), dtype=np.int64)
        ids = []
        for index, own_lengths in enumerate(lengths):
            positions = rows
            if (offsets := self._arrays.get(f"offsets_{index}")) is not None:
                own_lengths[:] = offsets[rows + 1] - offsets[rows]
                shifts = offsets[rows] - (np.cumsum(own_lengths) - own_lengths)
                positions = np.repeat(shifts, own_lengths) + np.arange(own_lengths.sum())
            ids.append(self._arrays[f"ids_{index}"][positions])
        values = (self._arrays["numeric"][rows] - self._mean) / self._deviation
        missing = np.isnan(values)
        values = np.where(missing, 0, values.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
        return ClickRows(
            self._arrays["labels"][rows].astype(np.float32),
            np.concatenate([values, missing[:, self._flagged]], axis=1, dtype=np.float32),
            np.concatenate(ids, dtype=np.int64),
            lengths,
        )
