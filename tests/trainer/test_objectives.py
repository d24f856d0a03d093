"""Two binary labels and a number, some missing, against plain PyTorch and scikit-learn."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.launch import report
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from tests.support.commands import summary
from tests.trainer.predicting import predict
from tests.trainer.training import CPU, run

ROWS, HELD_OUT = 600, 200
BUY = "<buy, now>"


def table():
    rng = np.random.default_rng(0)
    user, item = rng.integers(12, size=ROWS), rng.integers(9, size=ROWS)
    return {
        "user": user,
        "item": item,
        "w": rng.integers(3, size=ROWS),
        "click": (rng.random(ROWS) < 0.1 + item / 10) * 1.0,
        BUY: np.where(rng.random(ROWS) < 0.3, np.nan, rng.random(ROWS) < user / 12),
        "seconds": np.where(
            rng.random(ROWS) < 0.2, np.nan, 900 + 40 * item + rng.integers(5, size=ROWS)
        ),
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    columns = table()
    with path.open("w") as file:
        cells = [["" if np.isnan(v) else f"{v:g}" for v in column] for column in columns.values()]
        csv.writer(file).writerows([list(columns), *zip(*cells, strict=True)])
    return path


@pytest.fixture
def overrides(path, tmp_path):
    return [
        *("data=table", f"data.path={path}", f"data.eval_fraction={HELD_OUT / ROWS}"),
        *(f"data.label=[click,'{BUY}',seconds]", "+data.per_label.seconds={kind:number}"),
        *("data.categorical=[user,item]", "data.weight=w", "data.group=user"),
        *("+train.label_weights.click=3", "train.batch_size=40", f"run_dir={tmp_path}/run"),
    ]


def test_the_loss_is_the_weighted_sum_over_the_labels_that_rows_have(overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    batch = trainer.task.batch(np.arange(50), 0)
    outputs = trainer.task.outputs(trainer.model, batch)
    columns = table()
    has_seconds = ~np.isnan(columns["seconds"][: ROWS - HELD_OUT])
    seconds, weights = (columns[name][: ROWS - HELD_OUT][has_seconds] for name in ("seconds", "w"))
    mean = np.average(seconds, weights=weights)
    deviation = np.average((seconds - mean) ** 2, weights=weights) ** 0.5
    expected = 0
    for column, (loss, factor, shift, scale) in enumerate(
        [
            (F.binary_cross_entropy_with_logits, 3, 0, 1),
            (F.binary_cross_entropy_with_logits, 1, 0, 1),
            (F.mse_loss, 1, mean, deviation),
        ]
    ):
        has = ~batch.labels[:, column].isnan()
        targets = (batch.labels[has, column] - shift) / scale
        losses = loss(outputs[has, column], targets, reduction="none")
        expected += factor * (losses * batch.weights[has]).sum()
    (actual,) = trainer.task.loss_sums(trainer.model, batch)
    torch.testing.assert_close(actual, expected)
    bias = trainer.model.output.bias
    gradients = (torch.autograd.grad(loss, bias) for loss in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_scores_are_those_of_the_predictions(pool, overrides, tmp_path):
    pool.run(2, run, [*overrides, "train.epochs=8", "train.eval_every=20", "optim.tables.lr=0.2"])
    pool.run(3, predict, overrides[-1:])
    with (tmp_path / "run/predictions.csv").open() as file:
        header, *lines = csv.reader(file)
    assert header == ["score_click", f"score_{BUY}", "score_seconds"]
    scores = summary(tmp_path / "run")["eval"]
    held_out = {name: column[-HELD_OUT:] for name, column in table().items()}
    for name, predicted in zip(scores["tasks"], np.array(lines, float).T, strict=True):
        has = ~np.isnan(held_out[name])
        expected = {
            key: score(held_out[name][has], predicted[has], sample_weight=held_out["w"][has])
            for key, score in (
                {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
                if name == "seconds"
                else {"loss": metrics.log_loss, "auc": metrics.roc_auc_score}
            ).items()
        }
        actual = {key: scores["tasks"][name][key] for key in expected}
        assert actual == pytest.approx(expected, rel=1e-3)
    click, buy, seconds = scores["tasks"].values()
    assert min(click["auc"], click["group_auc"], buy["auc"]) > 0.65 and seconds["rmse"] < 30
    assert scores["loss"] == pytest.approx(3 * click["loss"] + buy["loss"] + seconds["loss"])
    assert scores["auc"] == pytest.approx((click["auc"] + buy["auc"]) / 2)

    report.main(overrides[-1:])
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("&lt;buy, now&gt;") == 2 and BUY not in page


def test_the_best_step_has_the_least_loss_if_a_label_is_a_number(pool, overrides, tmp_path):
    pool.run(1, run, [*overrides, "train.epochs=3", "train.eval_every=10"])
    assert summary(tmp_path / "run")["best_step"] == 30
    heavier = ["++train.label_weights.click=30", "train.epochs=4"]  # its losses are all greater
    pool.run(1, run, [*overrides, *heavier])
    assert summary(tmp_path / "run")["best_step"] == 40


def test_a_weight_for_no_label_is_refused(overrides):
    config = load_config([*overrides, "+train.label_weights.clik=2"])
    with pytest.raises(ShardwrightError, match=r"'clik' is no label\. Did you mean 'click'"):
        build_trainer(config, Communicator(CPU))
