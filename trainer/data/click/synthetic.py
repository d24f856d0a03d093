"""Click data computed from the seed and the row number: skewed ids, and a signal to find."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.conf.data_schema import SyntheticData
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.splitmix import Bits
from shardwright.trainer.data.click.rows import ClickRows, ClickShape, IdFeature, Label, held_out
from shardwright.trainer.randomness import Integers, mix, uniform

_STRIDE = 2_654_435_761  # a prime, so multiplying by it permutes the rows of a table
_IDS_AT_ONCE = 2**16  # so that the many passes over them stay in a core's cache
_EFFECT = 1.6  # the deviation of the planted logit


class SyntheticClicks:
    """An id's popularity rank is log-uniform, and ranks are scattered over the table.

    The label is drawn from a logit: a hidden weight for the first id of each feature, plus a
    linear function of the numeric features.
    """

    def __init__(self, config: SyntheticData, seed: int) -> None:
        sizes = [min(rows, config.max_table_rows or rows) for rows in config.table_rows]
        bag_lengths = config.ids_per_sample
        if len(bag_lengths) == 1:  # one length for all features
            bag_lengths = bag_lengths * len(sizes)
        if len(bag_lengths) != len(sizes):
            raise ShardwrightError(
                f"data.ids_per_sample has {len(bag_lengths)} entries, "
                f"for {len(sizes)} in data.table_rows"
            )
        dynamic = Dynamic() if config.ids == "dynamic" else None
        features = tuple(
            IdFeature(f"cat_{index}", rows=rows, ids_per_sample=length, dynamic=dynamic)
            for index, (rows, length) in enumerate(zip(sizes, bag_lengths, strict=True))
        )
        eval_rows = held_out(config.rows, config.eval_fraction)
        self.shape = ClickShape(
            features=features,
            numeric=config.numeric_features,
            train_rows=config.rows - eval_rows,
            eval_rows=eval_rows,
            labels=(Label("label", "binary", mean=0.5),),
            resident_bytes=0,
        )
        self._seed = seed
        self._bags = np.array(bag_lengths)
        self._sizes = np.array(sizes, dtype=np.uint64)
        self._slopes = uniform(np.arange(config.numeric_features), seed, 0) * 2 - 1
        self._slots = np.cumsum([0, *bag_lengths])  # a sample's ids, feature after feature
        # Neighbouring features with one id each are drawn together. Any other is drawn alone.
        self._groups: list[slice] = []
        for index, length in enumerate(bag_lengths):
            if index > 0 and length == 1 and bag_lengths[index - 1] == 1:
                self._groups[-1] = slice(self._groups[-1].start, index + 1)
            else:
                self._groups.append(slice(index, index + 1))

    def take(self, rows: Integers, epochs: Integers | int | None = None) -> ClickRows:
        count = len(rows)
        features = self.shape.features
        ids = np.empty(count * int(self._slots[-1]), dtype=np.int64)
        salts = mix(rows, self._seed, 1).astype(np.uint32)
        first_ids = np.empty((len(features), count), dtype=np.int64)
        for group in self._groups:
            start = self._slots[group.start]
            stop = self._slots[group.stop]
            slots = np.arange(start, stop, dtype=np.uint32).reshape(group.stop - group.start, 1, -1)
            offsets = slots * np.uint32(_STRIDE)
            drawn = ids[start * count : stop * count].reshape(len(slots), count, slots.shape[2])
            piece_rows = max(1, _IDS_AT_ONCE // slots.size)
            for first in range(0, count, piece_rows):
                piece = slice(first, first + piece_rows)
                drawn[:, piece] = _skewed(salts[piece, None] + offsets, self._sizes[group])
            first_ids[group] = drawn[:, :, 0]
        columns = np.arange(self.shape.numeric)
        numeric = (uniform(rows[:, None] * len(columns) + columns, self._seed, 2) - 0.5) * 12**0.5
        keys = first_ids * len(features) + np.arange(len(features))[:, None]
        logits = (uniform(keys, self._seed, 3) - 0.5).sum(0) * (12 / len(features)) ** 0.5
        logits += (numeric * self._slopes).sum(1) * 0.5 / max(1, len(columns)) ** 0.5
        labels = uniform(rows, self._seed, 4) < 1 / (1 + np.exp(-_EFFECT * logits))
        lengths = np.repeat(self._bags[:, None], count, axis=1)
        return ClickRows(
            labels[:, None].astype(np.float32), numeric.astype(np.float32), ids, lengths
        )


def _skewed(bits: NDArray[Any], sizes: Bits) -> Bits:
    """For [tables, samples, bag] distinct 32-bit numbers, an id in each table. Changes `bits`."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits ^= bits >> np.uint32(shift)
        bits *= np.uint32(factor)
    exponents = (bits >> np.uint32(1)).view(np.int32).astype(np.float32)
    exponents *= (np.log1p(sizes) / 2**31).astype(np.float32)[:, None, None]
    ids: Bits = np.exp(exponents, out=exponents).astype(np.int64).view(np.uint64)
    ids *= np.uint64(_STRIDE)
    for table_ids, size in zip(ids, sizes, strict=True):
        # The remainder: NumPy divides by a scalar several times faster than it does %.
        table_ids -= table_ids // size * size
    return ids
