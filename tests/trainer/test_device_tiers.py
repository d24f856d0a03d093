"""The trainer on the pretend device, with dynamic tables and with tables in host memory."""

import json

import pytest

from tests.support.commands import metrics, summary
from tests.support.pretend import training
from tests.trainer.predicting import COLUMNS, write_rows

STEPS = ["train.batch_size=16", "train.log_every=1", "train.shuffle=false", "kernel=portable"]


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def test_a_run_over_host_memory_resumes_and_equals_a_resident_one(device_pool, tmp_path):
    job = [*STEPS, "data.table_rows=[5000]", "data.rows=100", "planner.sharding=row_wise"]
    in_host = [*job, "+planner.constraints.cat_0={backing:host,cache_rows:32}"]
    for steps in (3, 5):
        device_pool.run(
            2, training.run, [*in_host, f"train.max_steps={steps}", f"run_dir={tmp_path}/host"]
        )
    device_pool.run(2, training.run, [*job, "train.max_steps=5", f"run_dir={tmp_path}/resident"])
    assert len(losses(tmp_path / "host")) == 5
    assert losses(tmp_path / "host") == losses(tmp_path / "resident")
    host, resident = summary(tmp_path / "host"), summary(tmp_path / "resident")
    assert host["eval"] == resident["eval"] and 0 < host["tables"]["cat_0"]["hit_rate"] < 1
    (table,) = json.loads((tmp_path / "host/plan.json").read_text())["tables"]
    assert table["backing"] == "host"


@pytest.mark.slow
def test_a_run_with_dynamic_tables_equals_that_on_the_cpu(device_pool, tmp_path):
    write_rows(tmp_path / "rows.csv", 80)
    job = [*STEPS, *COLUMNS, f"data.path={tmp_path}/rows.csv", "data.ids=dynamic"]
    job += ["data.max_table_rows=16", "data.eviction=lru"]
    device_pool.run(1, training.run, [*job, f"run_dir={tmp_path}/device"])
    device_pool.run(1, training.run, [*job, f"run_dir={tmp_path}/cpu", "cluster.device=cpu"])
    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-5)
    tables = summary(tmp_path / "device")["tables"]
    assert tables == summary(tmp_path / "cpu")["tables"] and tables["user"]["keys"] == 16
