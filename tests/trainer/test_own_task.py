"""`task._target_`, and exports of any model and task, on a file with two labels."""

import csv
import random
import runpy

import numpy as np
import pytest
import torch

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.inference.export import export
from shardwright.trainer.inference.scoring import predict
from shardwright.trainer.monitoring.report import report_page
from shardwright.trainer.run import Run
from shardwright.trainer.tasks.click.task import ClickTask
from tests.support.marks import slow
from tests.support.reference import RowwiseAdagrad, assert_same_state
from tests.trainer.training import CPU, own

ROBUST = ["task._target_=tests.support.rankers.Robust", "+task.scale=20"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A quarter of the prices are missing."""
    rng = random.Random(0)
    lines = ["click,price,user,tags,shop,age,weight"]
    for row in range(121):
        price = "" if row % 4 == 1 else rng.gauss(30, 5)
        tags = "|".join(f"t{rng.randrange(9)}" for _ in range(rng.randrange(4)))
        ids = f"u{rng.randrange(50)}", tags, f"s{rng.randrange(4)}"
        cells = rng.randrange(2), price, *ids, rng.uniform(18, 80), rng.uniform(0.5, 2)
        lines.append(",".join(map(str, cells)))
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


def job(path):
    data = ["data=table", f"data.path={path}", "data.label=[click,price]", "data.weight=weight"]
    data += ["+data.per_label.price={kind:number}", "data.categorical=[user,shop]"]
    data += ["data.multi_valued=[tags]", "data.numeric=[age]", "data.eval_fraction=0.256"]
    training = ["train.batch_size=18", "train.shuffle=false", "+train.label_weights.price=0.1"]
    return [*data, *training, "optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]


def train(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    first = {key: value.clone() for key, value in sw.full_state_dict(trainer.model).items()}
    for step in range(1, 6):
        trainer.step(step)
    return first, sw.full_state_dict(trainer.model), trainer.evaluate()


def test_own_losses_and_metrics_equal_a_plain_loop(pool, path):
    overrides = [*job(path), "model=mmoe", *ROBUST]
    config = load_config(overrides)
    task = ClickTask(load_task_spec(config), Communicator(CPU))
    results = pool.run(3, train, overrides)
    model = task.build_model(tables_device="cpu")
    model.load_state_dict(results[0][0])
    dense = [p for name, p in model.named_parameters() if "embeddings" not in name]
    optimizers = [
        torch.optim.Adam(dense, lr=config.optim.dense.lr, eps=1e-3),
        RowwiseAdagrad(model.embeddings.parameters(), lr=config.optim.tables.lr, eps=1e-3),
    ]

    def errors_of(rows):
        """[rows, labels] each: the errors, and the rows' weights, both 0 for a missing label."""
        batch = task.batch(rows, 0)
        present = ~batch.labels.isnan()
        errors = (20 * model(batch) - batch.labels.nan_to_num()).abs()
        return errors * present, batch.weights[:, None] * present

    factors = torch.tensor([1, 0.1])
    for start in range(0, 90, 18):
        errors, weights = errors_of(np.arange(start, start + 18))
        model.zero_grad()
        ((errors * weights * factors).sum() / 18).backward()
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        errors, weights = errors_of(np.arange(90, 121))
    losses = (errors * weights).sum(0) / weights.sum(0)
    for _, last, scores in results:
        assert_same_state(last, model.state_dict())
        assert scores.pop("tasks")["price"] == pytest.approx({"loss": losses[1].item()}, rel=1e-4)
        assert scores.pop("undefined") is None
        expected = {"rows": 31, "loss": (losses @ factors).item()}
        expected |= {"median": errors[weights > 0].median().item(), "last": errors[-1, 0].item()}
        assert scores == pytest.approx(expected, rel=1e-4)


def test_a_table_is_named_by_its_path_where_two_have_one_name(path):
    overrides = [*job(path), own("WideAndDeep"), "+optim.per_table.wide.tables.user={lr:0}"]
    first, last, _ = train(0, 1, overrides)
    unchanged = [key for key in first if torch.equal(first[key], last[key])]
    assert unchanged == ["wide.tables.user.weight"]


def test_a_padded_history_trains_alike_at_any_size(pool, path):
    overrides = [*job(path), own("History")]
    first, last, _ = pool.run(3, train, overrides)[0]
    assert_same_state(last, train(0, 1, overrides)[1])
    assert [key for key in first if torch.equal(first[key], last[key])] == ["order"]


def test_the_report_has_a_curve_for_an_own_metric(path, tmp_path):
    run = [f"run_dir={tmp_path}", "watch.tensorboard=false"]
    Run(load_config([*job(path), *ROBUST, *run]), Communicator(CPU)).train()
    assert "Evaluation median, by step" in report_page(tmp_path)


def test_dynamic_ids_are_refused_for_a_plain_table(path):
    config = load_config([*job(path), own("Mixed"), "data.ids=dynamic", "data.max_table_rows=64"])
    with pytest.raises(sw.ShardwrightError, match="'user' has dynamic ids, which are keys"):
        load_task_spec(config)
    load_task_spec(load_config([*job(path), own("WideAndDeep"), "data.ids=dynamic"]))


def test_the_base_class_is_the_built_in_task(path):
    _, expected, expected_scores = train(0, 1, job(path))
    _, last, scores = train(0, 1, [*job(path), "task._target_=shardwright.CustomTask"])
    assert_same_state(last, expected)
    for key in ("loss", "auc"):
        assert scores[key] == pytest.approx(expected_scores[key], abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        slow(["model=deepfm", "+model.dims.user=3", "data.ids=dynamic", "data.max_table_rows=64"]),
        [own("Mixed"), *ROBUST],
        slow([own("OnTorchRec")]),
        slow([own("History")]),
    ],
    ids=lambda model: model[0],
)
def test_the_export_gives_the_scores_of_predict(model, path, tmp_path):
    run = [f"run_dir={tmp_path}", "watch.tensorboard=false"]
    Run(load_config([*job(path), *model, *run]), Communicator(CPU)).train()
    command = load_config([*run, f"input={path}", *(key for key in model if "_target_" in key)])
    predict(command, Communicator(CPU))
    folder = export(command)
    scorer = runpy.run_path(str(folder / "predict.py"))["Model"](folder)
    header, *expected = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert scorer.score_columns == header == ["score_click", "score_price"]
    expected = np.array(expected, float)
    assert np.array(scorer(rows)) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert np.array(scorer(rows[:1])) == pytest.approx(expected[:1], rel=1e-5, abs=1e-5)
    assert b"fbgemm" not in (folder / "model.pt2").read_bytes()
