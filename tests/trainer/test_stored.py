"""What released versions stored still opens, resumes and scores as it did."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference import scoring
from tests.support.commands import ROOT, metrics, shardwright
from tests.support.marks import slow
from tests.trainer.predicting import COLUMNS, predicted, scores, without_shardwright
from tests.trainer.training import CPU, run

FORMAT_1 = ROOT / "tests/stored/format_1"
FORMAT_2 = ROOT / "tests/stored/format_2"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_2, tmp_path / "stored")


def expected(name):
    return json.loads((FORMAT_2 / name / "expected.json").read_text())


def input_of(name):
    return Path(expected(name)["files"][0]).parts[0]


def put_in_cache(folder, name):
    """Under the name that the release would give it here, which depends on the files' paths."""

    def key(value):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

    files = [(folder / file).resolve() for file in expected(name)["files"]]
    order = {
        "module": "shardwright.trainer.data.encode",
        "request": expected(name)["cache_request"],
        "paths": list(map(str, files)),
    }
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return shutil.copytree(folder / name / "prepared", folder / f"cache/{key(order)}-{key(stamps)}")


def predictions(folder, name, ranks=None):
    given = f"run_dir={name}/run", f"input={input_of(name)}", "to=scores.csv"
    shardwright("predict", *given, ranks=ranks, cwd=folder)
    return scores((folder / "scores.csv").read_text())


@pytest.mark.parametrize(
    ("name", "cached", "ranks"),
    [
        ("adam", True, 3),
        ("dynamic", False, 1),
        slow("adam", False, 1),
        slow("dynamic", True, 3),
    ],
)
def test_a_stopped_run_resumes_on_another_world_size(folder, name, cached, ranks):
    entry = put_in_cache(folder, name) if cached else None
    command = "train", *expected(name)["overrides"], f"run_dir={name}/run"
    assert "Resumed from step 3 of 14" in shardwright(*command, ranks=ranks, cwd=folder).stdout
    if cached:
        assert list(folder.glob("cache/[!.]*")) == [entry]
    losses = [line["loss"] for line in metrics(folder / name / "run")]
    assert losses == pytest.approx(expected(name)["losses"], abs=1e-6)
    assert predictions(folder, name) == pytest.approx(expected(name)["final_scores"], abs=1e-5)


@pytest.mark.parametrize("name", ["adam", slow("dynamic")])
def test_a_stopped_run_scores_as_it_did(folder, name):
    assert predictions(folder, name, 3) == pytest.approx(expected(name)["scores"], abs=1e-6)
    said = shardwright("evaluate", f"run_dir={name}/run", "output=json", cwd=folder).stdout
    found, then = json.loads(said), expected(name)["evaluation"]
    assert {key: found[key] for key in then} == pytest.approx(then, abs=1e-6)
    shardwright("report", f"run_dir={name}/run", cwd=folder)
    assert "At step 3" in (folder / name / "run/report.html").read_text()


@pytest.mark.slow
def test_a_stored_export_and_a_new_one_of_the_same_run_score_alike(folder):
    shardwright("export", "run_dir=dynamic/run", "to=new", cwd=folder)
    for export in ("dynamic/export", "new"):
        printed = without_shardwright(folder / export / "predict.py", folder / "rows.csv")
        assert scores(printed) == pytest.approx(expected("dynamic")["scores"], abs=1e-6)


def test_a_stopped_run_goes_on_under_a_stored_plan(folder):
    plan = sw.Plan.from_json((FORMAT_2 / "plan.json").read_text())
    assert {table.name: table.cache_rows for table in plan.tables if table.cache_rows} == {
        "tags": 12
    }
    planned = "planner.plan=plan.json", "cluster.disk_per_rank=1GiB", "run_dir=dynamic/run"
    shardwright("train", *expected("dynamic")["overrides"], *planned, ranks=2, cwd=folder)
    used = sw.Plan.from_json((folder / "dynamic/run/plan.json").read_text())
    assert [table.shards for table in used.tables] == [table.shards for table in plan.tables]
    losses = [line["loss"] for line in metrics(folder / "dynamic/run")]
    assert losses == pytest.approx(expected("dynamic")["losses"], abs=1e-6)


@pytest.mark.slow
def test_files_of_format_1_still_open(pool, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    expected = pytest.approx(scores((FORMAT_1 / "scores.csv").read_text()), abs=1e-6)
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
    shutil.copy(FORMAT_1 / "rows.csv", tmp_path)
    plan = sw.Plan.from_json((FORMAT_1 / "plan.json").read_text())
    assert [len(table.shards) for table in plan.tables] == [2, 2]
    settings = ["model.dim=4", "model.bottom=[]", "model.top=[4]", "train.batch_size=20"]
    resumed = [f"run_dir={tmp_path}/run", f"planner.plan={FORMAT_1}/plan.json", "train.max_steps=4"]
    start = pool.run(2, run, [*COLUMNS, f"data.path={tmp_path}/rows.csv", *settings, *resumed])[0]
    assert torch.equal(start["optimizer/optimizers/1/state/0/step"], torch.tensor(3.0))
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4]
