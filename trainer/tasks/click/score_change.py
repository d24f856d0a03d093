"""How far narrow tables move a model's scores."""

from typing import Any

import numpy as np
import torch

from shardwright.trainer.data.click.rows import ClickData, ClickRows
from shardwright.trainer.tasks.click.standalone.network import Inputs, Network

_MOST_ROWS = 100_000
_ROWS_AT_ONCE = 4096


def score_change(data: ClickData, exact: Network, narrow: Network) -> dict[str, Any]:
    """Over the last held-out rows, or if there are none the last training rows."""
    shape = data.shape
    stop = shape.train_rows + shape.eval_rows
    count = min(shape.eval_rows or stop, _MOST_ROWS)
    changes = []
    for start in range(stop - count, stop, _ROWS_AT_ONCE):
        inputs = _inputs(data, data.take(np.arange(start, min(start + _ROWS_AT_ONCE, stop))))
        changes.append((narrow.scores(inputs) - exact.scores(inputs)).abs())
    joined = torch.cat(changes)
    return {
        "split": "eval" if shape.eval_rows else "train",
        "rows": count,
        "largest": float(joined.max()),
        "mean": float(joined.mean()),
    }


def _inputs(data: ClickData, rows: ClickRows) -> Inputs:
    lengths = torch.from_numpy(rows.lengths)
    counts = lengths.sum(1).tolist()
    id_weights = []
    if rows.id_weights is not None:
        by_feature = zip(
            data.shape.features, torch.from_numpy(rows.id_weights).split(counts), strict=True
        )
        id_weights = [weights for feature, weights in by_feature if feature.weighted]
    return Inputs(
        numeric=torch.from_numpy(rows.numeric),
        ids=list(torch.from_numpy(rows.ids).split(counts)),
        offsets=list(lengths.cumsum(1) - lengths),
        id_weights=id_weights,
    )
