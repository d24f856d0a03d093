"""What the rows are like on average: their labels, weights, numbers and counts of ids."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import fitting
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.prepared import Encoding
from shardwright.trainer.data.click.recipe import Recipe
from shardwright.trainer.data.click.rows import Label
from shardwright.trainer.data.prepare.arrays import SavedArrays


def row_statistics(
    spans: Sequence[PieceSpan], recipe: Recipe, earlier: Encoding | None
) -> dict[str, Any]:
    """Statistics of the training rows, or of all if they are only to be scored.

    Under "labels" is what the model goes by, and under "found" what these rows hold. They differ
    where an `earlier` run has set a number's scale, or has trained the model that is to score.
    """
    is_scoring = not any(span.train_rows for span in spans)
    if is_scoring:
        spans = [replace(span, train_rows=span.rows) for span in spans]
    total_weight = 0.0
    id_counts = np.zeros(len(recipe.features))
    for span in spans:
        piece = SavedArrays(span.path)
        total_weight += _weights(span, piece, recipe).sum(dtype=np.float64)
        for index, feature in enumerate(recipe.features):
            id_counts[index] += fitting.train_ids(span, piece, index, bool(feature.separator))
    if not total_weight:
        raise ShardwrightError(f"data.weight: '{recipe.weight}' is 0 in every training row")
    rows = sum(span.train_rows for span in spans)
    if earlier:
        scaling = {key: getattr(earlier, key) for key in ("mean", "deviation", "flagged")}
    else:
        columns = recipe.number_columns
        scaling = fitting.scaling(spans, len(columns))
        # A vector is missing as a whole, so the flag of its first number is enough.
        scaling["flagged"] = [n for n in scaling["flagged"] if columns.index(columns[n]) == n]
    found = [_measure(spans, recipe, index) for index in range(len(recipe.labels))]
    labels = []
    for index, (column, label) in enumerate(zip(recipe.labels, found, strict=True)):
        if earlier and (is_scoring or label is None or label.kind == "number"):
            label = replace(earlier.shape.labels[index], name=column.name)
        if label is None:
            raise ShardwrightError(f"data.label: no training row has a value in '{column.name}'")
        labels.append(asdict(label))
    return {
        "scaling": scaling | {"mean_weight": total_weight / rows if recipe.weight else None},
        "labels": labels,
        "found": {label.name: label.mean for label in found if label},
        "ids_per_sample": (id_counts / rows).tolist(),
    }


def _weights(span: PieceSpan, piece: SavedArrays, recipe: Recipe) -> NDArray[Any]:
    return piece["weight"][: span.train_rows] if recipe.weight else np.ones(span.train_rows)


def _measure(spans: Sequence[PieceSpan], recipe: Recipe, index: int) -> Label | None:
    """Label number `index` over the training rows that have it, by their weights, if any do."""
    column = recipe.labels[index]

    def known() -> Iterator[tuple[NDArray[np.float64], NDArray[Any]]]:
        for span in spans:
            piece = SavedArrays(span.path)
            values = piece["labels"].reshape(span.rows, -1)[: span.train_rows, index]
            is_known = ~np.isnan(values)
            yield values[is_known].astype(np.float64), _weights(span, piece, recipe)[is_known]

    total = weighted_sum = 0.0
    for values, weights in known():
        total += weights.sum(dtype=np.float64)
        if column.kind == "binary":
            weighted_sum += weights[values == 1].sum(dtype=np.float64)
        else:
            weighted_sum += weights @ values
    if not total:
        return None
    mean = float(weighted_sum / total)
    if column.kind == "binary":
        return Label(column.name, column.kind, mean)
    squares = sum(weights @ (values - mean) ** 2 for values, weights in known())
    deviation = float(np.sqrt(squares / total))
    return Label(column.name, column.kind, mean, deviation if deviation > 1e-9 * abs(mean) else 1.0)
