"""Each metric over the rows of several ranks, against scikit-learn on all rows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics
from sklearn.calibration import calibration_curve

from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.metrics import buckets
from shardwright.trainer.metrics.means import Errors, LogLoss
from shardwright.trainer.metrics.protocol import Scored
from shardwright.trainer.metrics.ranking import GroupAuc, Ranking

CPU = torch.device("cpu")


def draw(count, seed=0, decimals=1, weighted=True, rate=0.3):
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < rate).astype(np.float32)
    outputs = (rng.normal(size=count) + labels - 0.5).round(decimals).astype(np.float32)
    weights = (0.1 + rng.random(count)).astype(np.float32) if weighted else None
    groups = rng.integers(-(2**63), 2**63 - 1, 1 + count // 8)[
        rng.zipf(1.3, count) % (1 + count // 8)
    ]
    return Scored(outputs, labels, weights, groups)


def scores_of(rank, size, rows, cuts, part_rows=buckets.PART_ROWS):
    """A rank has the rows from its cut to the next, and gives them in three batches."""
    weighted = rows.weights is not None
    chosen = [LogLoss(), Ranking(weighted=weighted), GroupAuc(weighted=weighted)]
    own = np.split(np.arange(len(rows.labels)), cuts)[rank]
    scores = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "PART_ROWS", part_rows)
        for metric in chosen:
            for batch in np.array_split(own, 3):
                metric.update(Scored(*(None if field is None else field[batch] for field in rows)))
            scores |= metric.compute(Communicator(CPU))
    return scores


def expected_of(rows):
    labels, weights, scores = rows.labels, rows.exact_weights, rows.outputs.astype(np.float64)
    loss = metrics.log_loss(labels, expit(scores), sample_weight=weights)
    rates = np.full(len(labels), np.average(labels, weights=weights))
    by_group = [rows.groups == group for group in np.unique(rows.groups)]
    mixed = [own for own in by_group if len(set(labels[own])) == 2]
    aucs = [metrics.roc_auc_score(labels[o], scores[o], sample_weight=weights[o]) for o in mixed]
    return {
        "loss": loss,
        "normalised_entropy": loss / metrics.log_loss(labels, rates, sample_weight=weights),
        "calibration": np.average(expit(scores), weights=weights) / rates[0],
        "auc": metrics.roc_auc_score(labels, scores, sample_weight=weights),
        "pr_auc": metrics.average_precision_score(labels, scores, sample_weight=weights),
        "group_auc": np.average(aucs, weights=[weights[own].sum() for own in mixed]),
    }


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    decimals=st.sampled_from([0, 1, 6]),
    weighted=st.booleans(),
    cuts=st.lists(st.integers(0, 200), min_size=2, max_size=2).map(sorted),
    part_rows=st.sampled_from([7, 40, 1000]),
)
def test_binary_metrics_with_ties_and_empty_ranks(pool, seed, decimals, weighted, cuts, part_rows):
    rows = draw(200, seed, decimals, weighted)
    first, *others = pool.run(3, scores_of, rows, cuts, part_rows)
    assert others == [first, first]
    curve = first.pop("calibration_curve")
    assert first == pytest.approx(expected_of(rows), abs=1e-12)
    alone = scores_of(0, 1, rows, [])["calibration_curve"]
    if weighted:  # else a tie may lie exactly between two points
        np.testing.assert_allclose(curve, alone, atol=1e-12)


def test_the_curve_has_a_point_for_each_tenth():
    rows = draw(1000, decimals=7, weighted=False)
    probabilities = expit(rows.outputs.astype(np.float64))
    rates, predicted = calibration_curve(rows.labels, probabilities, n_bins=10, strategy="quantile")
    curve = scores_of(0, 1, rows, [], part_rows=64)["calibration_curve"]
    np.testing.assert_allclose(curve, np.stack([predicted, rates], 1), atol=1e-12)


def test_the_auc_of_many_rows_is_exact_and_taken_in_parts():
    rows = draw(1_100_000, decimals=7, rate=0.03)
    ranking = Ranking(weighted=True)
    ranking.update(rows)
    expected = metrics.roc_auc_score(rows.labels, rows.outputs, sample_weight=rows.exact_weights)
    assert ranking.compute(Communicator(CPU))["auc"] == pytest.approx(expected, abs=1e-11)
    sizes = [len(part) for part in ranking._rows.parts(Communicator(CPU))]
    assert sum(sizes) == 1_100_000 and max(sizes) < 1.1 * buckets.PART_ROWS


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auc(label):
    scores = scores_of(0, 1, draw(50, rate=label), [])
    assert scores["auc"] is scores["group_auc"] is scores["normalised_entropy"] is None
    assert math.isfinite(scores["loss"])


def test_no_rows_have_no_scores(pool):
    for scores in pool.run(2, scores_of, draw(0), [0]):
        assert scores.pop("calibration_curve") == [] and set(scores.values()) == {None}


def test_errors_of_a_number():
    rows = draw(100, decimals=5)
    rows = rows._replace(labels=40 + 7 * rows.labels)
    errors = Errors(mean=42.0, deviation=3.0)
    errors.update(rows)
    arguments = rows.labels.astype(np.float64), 42 + 3 * rows.outputs.astype(np.float64)
    rmse = metrics.root_mean_squared_error(*arguments, sample_weight=rows.exact_weights)
    mae = metrics.mean_absolute_error(*arguments, sample_weight=rows.exact_weights)
    expected = {"loss": (rmse / 3) ** 2, "rmse": rmse, "mae": mae}
    assert errors.compute(Communicator(CPU)) == pytest.approx(expected, abs=1e-12)
