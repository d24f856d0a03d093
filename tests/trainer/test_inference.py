"""Evaluating, predicting, exporting and reporting; and the stored files of format 1."""

import contextlib
import csv
import json
import random
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.launch import report
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference import scoring
from shardwright.trainer.inference.export import export
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.commands import ROOT, call, metrics, shardwright, summary
from tests.trainer import test_bert
from tests.trainer.test_resume import run
from tests.trainer.test_trainer import CPU

corpus = test_bert.corpus
STORED = ROOT / "tests/stored/format_1"
COLUMNS = [
    "data=table",
    "data.label=y",
    "data.categorical=user",
    "data.multi_valued=tags",
    "data.numeric=age",
]


def write_rows(path, count, labelled=True):
    rng, labels = random.Random(1), []
    with path.open("w") as file:
        file.write("user,tags,age" + ",y" * labelled + "\n")
        for index in range(count):
            user, tags = rng.randrange(20 + index // 50), rng.sample("abcdef", rng.randrange(4))
            labels.append(int(user % 2 == (rng.random() < 0.9)))
            file.write(
                f"{user:03},{'|'.join(tags)},{rng.choice(['', 7, 31.5])}"
                + f",{labels[-1]}" * labelled
                + "\n"
            )
    return labels


def scores(text):
    return [float(line) for line in text.splitlines()[1:]]


@pytest.fixture(scope="module")
def trained(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipping")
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


def predict(rank, size, overrides):
    scoring.predict(load_config(overrides), Communicator(CPU))


def predicted(pool, size, folder, file):
    pool.run(size, predict, [f"run_dir={folder}/run", f"input={folder}/{file}"])
    return scores((folder / "run/predictions.csv").read_text())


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


def without_shardwright(script, *arguments):
    """-S leaves out the editable install, and the path then brings back only its dependencies."""
    setup = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    check = "import importlib.util as u; assert not u.find_spec('shardwright'); "
    start = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return call(sys.executable, "-S", "-I", "-c", setup + check + start, script, *arguments).stdout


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
    wishes = (
        "user:{ids:hash,max_table_rows:11},slot:{ids:identity},age:{buckets:[10,40]},"
        "seen:{table:item,value_separator:' '},price:{transform:sqrt}"
    )
    keys = ["data=table", f"data.path={tmp_path}/rows.csv", "data.label=y", "model=dcnv2"]
    settings = [f"+data.per_column={{{wishes}}}", "model.init_std=0.5", f"run_dir={tmp_path}/run"]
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
    overrides = test_bert.settings(corpus, f"run_dir={tmp_path}", "planner.sharding=row_wise")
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
    assert test_bert.their_loss(model.eval(), held).item() == pytest.approx(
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


@pytest.mark.slow
def test_files_of_format_1_still_open(pool, tmp_path):
    """Never regenerate tests/stored/format_1: it stands for what users have on their disks."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    expected = pytest.approx(scores((STORED / "scores.csv").read_text()), abs=1e-6)
    assert predicted(pool, 1, tmp_path, "rows.csv") == expected
    assert (
        scores(without_shardwright(tmp_path / "export/predict.py", tmp_path / "rows.csv"))
        == expected
    )
    with contextlib.chdir(tmp_path):  # where the run's data.path lies
        held_out = [load_config(["run_dir=run"]), Communicator(CPU)]
        scoring.evaluate(*held_out)
        header, *rows = Path("rows.csv").read_text().splitlines(keepends=True)
        Path("rows.csv").write_text("".join([header, *reversed(rows)]))
        with pytest.raises(sw.ShardwrightError, match="has changed since the run"):
            scoring.evaluate(*held_out)
    shutil.copy(STORED / "rows.csv", tmp_path)
    plan = sw.Plan.from_json((STORED / "plan.json").read_text())
    assert [len(table.shards) for table in plan.tables] == [2, 2]
    settings = ["model.dim=4", "model.bottom=[]", "model.top=[4]", "train.batch_size=20"]
    resumed = [f"run_dir={tmp_path}/run", f"planner.plan={STORED}/plan.json", "train.max_steps=4"]
    start = pool.run(2, run, [*COLUMNS, f"data.path={tmp_path}/rows.csv", *settings, *resumed])[0]
    assert torch.equal(start["optimizer/optimizers/1/state/0/step"], torch.tensor(3.0))
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4]
