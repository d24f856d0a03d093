"""The metrics that depend on the order of a binary label's scores. Tied scores count half."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.sharding.comm.communicator import Communicator
from shardwright.splitmix import splitmix
from shardwright.trainer.metrics.buckets import BucketedRows, Records
from shardwright.trainer.metrics.means import sigmoid
from shardwright.trainer.metrics.protocol import Scored, ratio

CURVE_POINTS = 10

Floats = NDArray[np.float64]


class Ranking:
    """`auc`, `pr_auc` (the average precision) and `calibration_curve`.

    The curve has a point for each tenth of the rows, by rising score: its mean prediction, and its
    rate of positives. Each row takes 5 bytes until `compute`, or 9 if `weighted`.
    """

    def __init__(self, *, weighted: bool) -> None:
        self._rows = BucketedRows(_record(weighted), _falling_bucket)
        self._weight = 0.0

    def update(self, rows: Scored) -> None:
        self._rows.add(_records(rows, self._rows.dtype))
        self._weight += rows.exact_weights.sum()

    def compute(self, comm: Communicator) -> dict[str, Any]:
        (total,) = comm.all_reduce_floats([self._weight])
        passed = np.zeros(2)  # the weight of positives and of negatives in the earlier rounds
        pairs = precisions = 0.0
        curve = np.zeros((3, CURVE_POINTS))  # sums of weights, predictions and positives
        for rows in self._rows.parts(comm):
            rows = rows[np.argsort(-rows["score"], kind="stable")]
            firsts = _firsts(rows["score"])
            positives, negatives = _class_weights(rows, firsts)
            by_rank = np.array(comm.all_gather_json([positives.sum(), negatives.sum()]))
            higher_positives, higher_negatives = passed + by_rank[: comm.rank].sum(0)
            passed += by_rank.sum(0)
            # Each distinct score is a threshold, and these are the rows at it or above.
            true_positives = higher_positives + positives.cumsum()
            selected = true_positives + higher_negatives + negatives.cumsum()
            pairs += (negatives * (true_positives - positives / 2)).sum()
            precisions += (positives * true_positives / selected).sum()

            weights = positives + negatives
            points = (CURVE_POINTS * (selected - weights / 2) / total).astype(np.int64)
            terms = weights, weights * sigmoid(rows["score"][firsts]), positives
            curve += [np.bincount(points.clip(0, CURVE_POINTS - 1), t, CURVE_POINTS) for t in terms]
        pairs, precisions, *sums = comm.all_reduce_floats([pairs, precisions, *curve.ravel()])
        rising = np.reshape(sums, curve.shape).T[::-1].tolist()
        return {
            "auc": ratio(pairs, passed.prod()),
            "pr_auc": ratio(precisions, passed[0]),
            "calibration_curve": [
                [predicted / weight, positive / weight]
                for weight, predicted, positive in rising
                if weight
            ],
        }


class GroupAuc:
    """`group_auc`: the mean of each group's own AUC, weighted by its rows.

    Groups with one class have no AUC, and are left out. Each row takes 13 bytes until `compute`, or
    17 if `weighted`.
    """

    def __init__(self, *, weighted: bool) -> None:
        dtype = np.dtype([*_record(weighted).descr, ("group", "<i8")])
        self._rows = BucketedRows(dtype, lambda rows: splitmix(rows["group"]) >> np.uint64(48))

    def update(self, rows: Scored) -> None:
        records = _records(rows, self._rows.dtype)
        records["group"] = rows.groups
        self._rows.add(records)

    def compute(self, comm: Communicator) -> dict[str, Any]:
        weighted_aucs = weight = 0.0
        for rows in self._rows.parts(comm):
            rows = rows[np.lexsort((-rows["score"], rows["group"]))]
            firsts = _firsts(rows["group"], rows["score"])
            positives, negatives = _class_weights(rows, firsts)
            group_firsts = _firsts(rows["group"][firsts])
            higher = positives.cumsum() - positives
            higher -= np.repeat(higher[group_firsts], np.diff(group_firsts, append=len(firsts)))
            terms = np.stack([negatives * (higher + positives / 2), positives, negatives])
            by_group = np.add.reduceat(terms, group_firsts, axis=1)
            pairs, positives, negatives = by_group[:, by_group[1:].all(0)]
            weighted_aucs += (pairs / (positives * negatives) * (positives + negatives)).sum()
            weight += (positives + negatives).sum()
        return {"group_auc": ratio(*comm.all_reduce_floats([weighted_aucs, weight]))}


def _record(weighted: bool) -> np.dtype[Any]:
    fields = [("score", "<f4"), ("positive", "?")]
    if weighted:
        fields.append(("weight", "<f4"))
    return np.dtype(fields)


def _records(rows: Scored, dtype: np.dtype[Any]) -> Records:
    records = np.empty(len(rows.labels), dtype)
    records["score"] = rows.outputs + np.float32(0)  # -0 becomes 0, so the two share a bucket
    records["positive"] = rows.labels > 0
    if "weight" in (dtype.names or ()):
        records["weight"] = rows.weights
    return records


def _falling_bucket(rows: Records) -> NDArray[np.uint32]:
    """From a score's sign, exponent and first 7 bits: a higher score never has a later bucket."""
    top_bits = rows["score"].view(np.uint32) >> 16
    buckets: NDArray[np.uint32] = np.where(top_bits & 0x8000, top_bits, 0x7FFF - top_bits)
    return buckets


def _firsts(*columns: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of rows begins that are equal in all `columns`."""
    begins = np.ones(len(columns[0]), bool)
    begins[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(begins)


def _class_weights(rows: Records, firsts: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """The weight of the positives and of the negatives in each run of rows."""
    weights = rows["weight"].astype(np.float64) if "weight" in (rows.dtype.names or ()) else 1.0
    positive = rows["positive"]
    return np.add.reduceat(weights * positive, firsts), np.add.reduceat(weights * ~positive, firsts)
