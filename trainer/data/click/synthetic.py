"""Click data computed from the seed and the row number: skewed ids, and a signal to find."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.conf.schema import SyntheticData
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.splitmix import Bits
from shardwright.trainer.data.click.rows import ClickRows, ClickShape, IdFeature, held_out
from shardwright.trainer.randomness import Integers, mix, uniform

_STRIDE = 2_654_435_761  # a prime, so multiplying by it permutes the rows of a table
_EFFECT = 1.6  # the deviation of the planted logit


class SyntheticClicks:
    """An id's popularity rank is log-uniform, and ranks are scattered over the table.

    The label is drawn from a logit: a hidden weight for the first id of each feature, plus a
    linear function of the numeric features.
    """

    def __init__(self, config: SyntheticData, seed: int) -> None:
        sizes = [min(rows, config.max_table_rows or rows) for rows in config.table_rows]
        bags = config.ids_per_sample * (len(sizes) if len(config.ids_per_sample) == 1 else 1)
        if len(bags) != len(sizes):
            raise ShardwrightError(
                f"data.ids_per_sample has {len(bags)} entries, for {len(sizes)} in data.table_rows"
            )
        dynamic = Dynamic() if config.ids == "dynamic" else None
        features = tuple(
            IdFeature(f"cat_{i}", *f, dynamic=dynamic)
            for i, f in enumerate(zip(sizes, bags, strict=True))
        )
        eval_rows = held_out(config.rows, config.eval_fraction)
        self.shape = ClickShape(
            features, config.numeric_features, config.rows - eval_rows, eval_rows, 0.5, 0
        )
        self._seed = seed
        self._bags = np.array(bags)
        self._sizes = np.array(sizes, dtype=np.uint64)
        self._slopes = uniform(np.arange(config.numeric_features), seed, 0) * 2 - 1
        self._slots = np.cumsum([0, *bags])  # a sample's ids, feature after feature
        # Neighbouring features are drawn together while their bags are short and equally long.
        self._runs = [
            [*run]
            for _, run in groupby(range(len(bags)), key=lambda i: bags[i] if bags[i] == 1 else -i)
        ]

    def take(self, rows: Integers) -> ClickRows:
        count, features = len(rows), self.shape.features
        ids = np.empty(count * int(self._slots[-1]), dtype=np.int64)
        salts = mix(rows, self._seed, 1).astype(np.uint32)
        first = np.empty((len(features), count), dtype=np.int64)
        for run in self._runs:
            own = slice(run[0], run[-1] + 1)
            start, stop = self._slots[own.start], self._slots[own.stop]
            slots = np.arange(start, stop, dtype=np.uint32).reshape(len(run), 1, -1)
            drawn = _skewed(salts[:, None] + slots * np.uint32(_STRIDE), self._sizes[own])
            ids[start * count : stop * count] = drawn.ravel()
            first[own] = drawn[:, :, 0]
        columns = np.arange(self.shape.numeric)
        numeric = (uniform(rows[:, None] * len(columns) + columns, self._seed, 2) - 0.5) * 12**0.5
        keys = first * len(features) + np.arange(len(features))[:, None]
        logits = (uniform(keys, self._seed, 3) - 0.5).sum(0) * (12 / len(features)) ** 0.5
        logits += (numeric * self._slopes).sum(1) * 0.5 / max(1, len(columns)) ** 0.5
        labels = uniform(rows, self._seed, 4) < 1 / (1 + np.exp(-_EFFECT * logits))
        lengths = np.repeat(self._bags[:, None], count, axis=1)
        return ClickRows(labels.astype(np.float32), numeric.astype(np.float32), ids, lengths)


def _skewed(bits: NDArray[Any], sizes: Bits) -> Bits:
    """For [tables, samples, bag] distinct 32-bit numbers, an id in each table. Changes `bits`."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits ^= bits >> np.uint32(shift)
        bits *= np.uint32(factor)
    exponents = (bits >> np.uint32(1)).view(np.int32).astype(np.float32)
    exponents *= (np.log1p(sizes) / 2**31).astype(np.float32)[:, None, None]
    ids: Bits = np.exp(exponents, out=exponents).astype(np.int64).view(np.uint64)
    ids *= np.uint64(_STRIDE)
    for own, size in zip(ids, sizes, strict=True):
        own -= own // size * size  # NumPy divides by a scalar several times faster than it does %
    return ids
