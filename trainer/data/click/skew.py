"""How unevenly each table's ids fall, from a sample of the training rows."""

import numpy as np

from shardwright.planner.specs.job import Skew
from shardwright.trainer.data.click.rows import ClickData
from shardwright.trainer.data.sampler import shuffled_by_blocks

_MAX_SAMPLES = 4096
_MAX_IDS = 2**17


def measure_skew(data: ClickData) -> list[Skew | None]:
    """The skew of each table in `data.shape.tables`, or None if the sample has no id of it."""
    shape = data.shape
    ids_per_sample = sum(feature.ids_per_sample for feature in shape.features)
    rows = shape.train_rows or shape.eval_rows
    count = min(rows, _MAX_SAMPLES, max(4, int(_MAX_IDS / max(ids_per_sample, 1))))
    # Sorted rows are read alone, without the rest of their blocks.
    sample = data.take(np.sort(shuffled_by_blocks(np.arange(count), rows, 0)))
    by_feature = np.split(sample.ids, sample.lengths.sum(1).cumsum()[:-1])
    ids = dict(zip(shape.features, by_feature, strict=True))
    return [_skew(np.concatenate([ids[f] for f in features])) for features in shape.tables.values()]


def _skew(ids: np.ndarray) -> Skew | None:
    if not len(ids):
        return None
    counts = np.unique(ids, return_counts=True)[1]
    # Good and Turing: the next id is new as often as an id here stands alone.
    growth = max(1, int((counts == 1).sum())) / len(counts)
    return Skew(len(ids), len(counts), growth, int(counts.max()) / len(ids), _thinned(counts))


def _thinned(counts: np.ndarray) -> tuple[float, ...]:
    """The distinct ids expected among 1, 2, 4 and so on of a sample. Each occurs `counts` times."""
    total = int(counts.sum())
    sizes = 2 ** np.arange((total - 1).bit_length())
    ids_by_count = np.bincount(counts)[1:]
    # [sizes, counts]: the chance that all occurrences of an id are left out.
    missed = (1 - sizes[:, None] / (total - np.arange(len(ids_by_count)))).clip(0).cumprod(1)
    return tuple(((1 - missed) * ids_by_count).sum(1).tolist())
