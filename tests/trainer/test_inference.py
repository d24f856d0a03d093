"""Evaluating, predicting, exporting and reporting."""

import csv
import json
import random

import numpy as np
import pytest
import transformers
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwright.conf.compose import load_config
from shardwright.launch import report
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference import scoring
from shardwright.trainer.inference.export import export
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.commands import metrics, shardwright, summary
from tests.trainer import bert
from tests.trainer.predicting import COLUMNS, predicted, scores, without_shardwright, write_rows
from tests.trainer.training import CPU, run


@pytest.fixture(scope="module")
def trained(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    labels = write_rows(folder / "rows.csv", 1001)
    write_rows(folder / "unlabelled.csv", 1001, labelled=False)
    settings = [
        "train.batch_size=50",
        "train.eval_every=6",
        "train.log_every=2",
        "planner.sharding=grid",
    ]
    pool.run(4, run, [*COLUMNS, f"data.path={folder}/rows.csv", *settings, f"run_dir={folder}/run"])
    return folder, labels


def test_predictions_are_in_input_order_on_any_number_of_ranks(pool, trained):
    folder, labels = trained
    alone = predicted(pool, 1, folder, "rows.csv")
    assert len(alone) == 1001
    assert roc_auc_score(labels[-100:], alone[-100:]) == pytest.approx(
        summary(folder / "run")["eval"]["auc"], abs=1e-3
    )
    assert predicted(pool, 3, folder, "unlabelled.csv") == pytest.approx(alone, abs=1e-6)
    given = [f"run_dir={folder}/run", f"data.path={folder}/rows.csv", "output=json"]
    result = json.loads(shardwright("evaluate", *given, ranks=2).stdout)
    assert result["rows"] == 1001 and result["auc"] == pytest.approx(
        roc_auc_score(labels, alone), abs=1e-4
    )


def test_an_export_predicts_the_same_without_shardwright(pool, trained):
    folder, _ = trained
    shardwright("export", f"run_dir={folder}/run")
    theirs = without_shardwright(folder / "run/export/predict.py", folder / "unlabelled.csv")
    assert scores(theirs) == pytest.approx(predicted(pool, 1, folder, "rows.csv"), abs=1e-6)


@pytest.mark.slow
def test_an_export_makes_every_kind_of_feature_as_training_did(pool, tmp_path):
    rng = random.Random(2)
    with (tmp_path / "rows.csv").open("w") as file:
        file.write("y,user,slot,item,seen,age,price\n")
        for index in range(300):
            user, seen = (
                rng.choice(["007", "7.0", "ünïcode user", -3]),
                rng.sample("abcde", index % 3),
            )
            numbers = f"{rng.choice(['', 7, 31.5, 60])},{rng.uniform(-9, 9):.2f}"
            file.write(
                f"{index % 2},{user},{index % 5},{rng.choice('abz')},{' '.join(seen)},{numbers}\n"
            )
    per_column = (
        "user:{ids:hash,max_table_rows:11},slot:{ids:identity},age:{buckets:[10,40]},"
        "seen:{table:item,value_separator:' '},price:{transform:sqrt}"
    )
    keys = ["data=table", f"data.path={tmp_path}/rows.csv", "data.label=y", "model=dcnv2"]
    settings = [
        f"+data.per_column={{{per_column}}}",
        "model.init_std=0.5",
        f"run_dir={tmp_path}/run",
    ]
    pool.run(2, run, [*keys, *settings])
    folder = export(load_config(settings[-1:]))
    with (tmp_path / "rows.csv").open() as file:
        theirs = Model(folder)(list(csv.DictReader(file)))
    assert theirs == pytest.approx(predicted(pool, 3, tmp_path, "rows.csv"), abs=1e-6)


def test_tensorboard_and_the_report(trained):
    folder = trained[0] / "run"
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    logged = {line["step"]: line["loss"] for line in metrics(folder)}
    assert {event.step: event.value for event in events.Scalars("train/loss")} == pytest.approx(
        logged
    )
    assert [event.step for event in events.Scalars("eval/auc")] == [6, 12, 18, 19]
    report.main([f"run_dir={folder}"])
    page = (folder / "report.html").read_text()
    assert page.count("<polyline") == 4 and "measured" in page and "Shard map" in page
    assert "Calibration of" in page and f"<td>{summary(folder)['eval']['pr_auc']:.4f}" in page
    assert "http" not in page and "<script" not in page


def test_transformers_loads_an_exported_bert(pool, corpus, tmp_path, capsys):
    overrides = bert.settings(corpus, f"run_dir={tmp_path}", "planner.sharding=row_wise")
    pool.run(2, run, overrides)
    folder = export(load_config([f"run_dir={tmp_path}"]))
    model, loading = transformers.BertForPreTraining.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    ours = scoring.restore_trainer(
        load_config([f"run_dir={tmp_path}"]), Communicator(CPU), "evaluate"
    )
    held, expected = (
        ours.task.batch(np.arange(ours.eval_rows) + ours.sampler.rows, 0),
        summary(tmp_path)["eval"],
    )
    assert bert.their_loss(model.eval(), held).item() == pytest.approx(
        expected["loss"] + expected["next_sentence_loss"], abs=1e-5
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(corpus.read_text().splitlines()[0])[
        "input_ids"
    ]
    stored = ours.task._spec.data
    assert tokens == [
        stored.special["cls"],
        *np.fromfile(stored.folder / "tokens.bin", "<i4", len(tokens) - 2),
        stored.special["sep"],
    ]
    scoring.evaluate(
        load_config([f"run_dir={tmp_path}/best", f"input={corpus}", "output=json"]),
        Communicator(CPU),
    )
    assert json.loads(capsys.readouterr().out)["rows"] >= stored.train_rows
