"""Dynamic tables and tables on disk in the planner and the trainer."""

import csv
import os
import signal
from collections import OrderedDict

import numpy as np
import pytest
from safetensors.torch import load_file

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.memory import SLOT_BYTES
from shardwright.planner.io.verdict import headlines
from shardwright.planner.specs.job import TableSpec
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.storage.hash_index import HashIndex
from shardwright.trainer.data.click.skew import _skew
from shardwright.trainer.inference.export import export
from shardwright.trainer.tasks.click.standalone.cells import key_of
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.commands import metrics, shardwright, summary
from tests.support.faults import small_disk
from tests.support.forks import script
from tests.support.planning import planned
from tests.support.reference import assert_same_state
from tests.trainer.predicting import COLUMNS, predicted, write_rows
from tests.trainer.training import run

WIDE = ["+experiment=bench_kaggle", "model.dim=64", "cluster.memory_per_rank=1GiB"]
WIDE += ["cluster.world_size=2"]
ON_DISK = [
    "data.table_rows=[5000,40]",
    "data.rows=2000",
    "train.batch_size=64",
    "train.max_steps=12",
    "train.log_every=1",
    "checkpoint.every_steps=4",
    "cluster.disk_per_rank=1MiB",
    "+planner.constraints.cat_0.cache_rows=90",
]


def test_tables_spill_only_when_allowed_and_needed():
    with pytest.raises(sw.ShardwrightError, match=r"cluster.disk_per_rank=\d+MiB"):
        planned(*WIDE)
    with pytest.raises(sw.ShardwrightError, match=r"no plan fits 1.00 GiB of disk"):
        planned(*WIDE, "cluster.disk_per_rank=1GiB")
    roomy = planned(*WIDE, "cluster.disk_per_rank=1TiB", "cluster.memory_per_rank=8GiB")
    assert not any(table.cache_rows for table in roomy.tables)
    plan = planned(*WIDE, "cluster.disk_per_rank=4300MiB")  # too little for whole tables
    assert [table.rows > 2e6 for table in plan.tables] == [bool(t.cache_rows) for t in plan.tables]
    assert all(
        0.9 < r.peak_bytes / 2**30 <= 0.95 and r.disk_bytes <= 4300 * 2**20 for r in plan.ranks
    )
    assert "On disk: 5 tables" in " ".join(headlines(plan))
    assert sw.Plan.from_json(plan.to_json()) == plan


def test_the_busier_table_gets_more_of_the_cache():
    keys = ["data.table_rows=[20000000,20000000]", "data.ids_per_sample=[1,8]"]
    quiet, busy = planned(
        *keys,
        "cluster.memory_per_rank=600MiB",
        "cluster.disk_per_rank=9GiB",
        "cluster.world_size=1",
    ).tables
    assert busy.cache_rows > 4 * quiet.cache_rows and busy.hit_rate > quiet.hit_rate


@pytest.mark.parametrize("power", [0, 0.8, 1.1])
def test_the_expected_hit_rate_is_that_of_a_real_lru_cache(power):
    chances = np.arange(1, 50_001) ** -float(power)
    ids = np.random.default_rng(0).choice(50_000, 100_000, p=chances / chances.sum())
    cache, hits = OrderedDict(), []
    for row in ids.tolist():
        hits.append(cache.pop(row, False))
        cache[row] = True
        if len(cache) > 5000:
            cache.popitem(last=False)
    table = TableSpec("t", 50_000, 4, skew=_skew(ids[:4096]), cache_rows=5000)
    assert hit_rate(table) == pytest.approx(np.mean(hits[50_000:]), abs=0.03)


@pytest.mark.parametrize(("admit_after", "indexes"), [(1, 1), (3, 2)])
def test_the_estimate_counts_the_index_of_a_dynamic_table(admit_after, indexes):
    """Keys that wait for admission have an index of their own."""
    table = sw.DynamicTableConfig("t", 10_000, 5, admit_after=admit_after)
    model = sw.EmbeddingBagCollection([table])
    rule = sw.TableOptimizer("adam", lr=0.1)
    items = sw.plan(model, optimizer=rule, world_size=1).ranks[0].items
    (parameter,) = table_parameters(sw.shard(model, optimizer=rule)).values()
    (shard,) = parameter.table.shards.values()
    assert items["weights"] + items["optimizer_state"] == sum(
        s.matrix.nbytes for s in shard.views.values()
    )
    arrays = [a for a in vars(HashIndex(10_000)).values() if isinstance(a, np.ndarray)]
    assert sum(array.nbytes for array in arrays) == 10_000 * SLOT_BYTES
    assert items["key_index"] == indexes * 10_000 * SLOT_BYTES


def test_a_dynamic_run_fills_up_resumes_larger_and_exports_its_keys(pool, tmp_path):
    write_rows(tmp_path / "rows.csv", 1001)
    keys = [
        *COLUMNS,
        f"data.path={tmp_path}/rows.csv",
        f"run_dir={tmp_path}/run",
        "data.ids=dynamic",
    ]
    keys += ["train.shuffle=false", "train.batch_size=50", "checkpoint.every_steps=2"]
    done = shardwright("train", *keys, "data.max_table_rows=26", ok=False)
    assert done.stderr.startswith("error: dynamic table 'user' is full")
    pool.run(3, run, [*keys, "data.max_table_rows=99", "planner.sharding=row_wise"])
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    trained_on = {key_of(row["user"]) for row in rows[:901]}
    assert summary(tmp_path / "run")["tables"]["user"] == {"rows": 99, "keys": len(trained_on)}
    folder = export(load_config([f"run_dir={tmp_path}/run"]))
    table = load_file(folder / "table_0.safetensors")
    assert {key % 2**64 for key in table["keys"].tolist()} == trained_on
    assert trained_on < {key_of(row["user"]) for row in rows}
    expected = predicted(pool, 2, tmp_path, "rows.csv")
    assert Model(folder)(rows) == pytest.approx(expected, abs=1e-6)


DIES_WHILE_WRITING = """
import os, sys
from shardwright.launch import train
from shardwright.sharding.storage.disk import RowFile
write = RowFile.write
def dying(self, rows, records):
    write(self, rows[: len(rows) // 2], records[: len(rows) // 2])
    if os.path.exists(sys.argv[1]):
        os.kill(os.getpid(), 9)
    write(self, rows, records)
RowFile.write = dying
train.main(sys.argv[2:])
"""


def test_a_kill_during_write_back_loses_nothing(pool, tmp_path):
    keys = [*ON_DISK, f"run_dir={tmp_path}/killed", f"cluster.disk_dir={tmp_path}/disk"]
    once = tmp_path / "killed/checkpoints/step_00000004"
    (tmp_path / "dying.py").write_text(DIES_WHILE_WRITING)
    done = script(tmp_path / "dying.py", once, *keys, ok=False)
    assert done.returncode == -signal.SIGKILL and not os.listdir(tmp_path / "disk")
    pool.run(1, run, keys)
    in_memory = [*ON_DISK[:-2], f"run_dir={tmp_path}/memory"]
    pool.run(1, run, in_memory)
    assert_same_state(*(pool.run(1, run, own)[0] for own in (keys, in_memory)), atol=0)
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("killed", "memory")]
    assert losses[0] == losses[1]


def test_the_run_reports_its_hit_rate(pool, tmp_path):
    pool.run(
        2,
        run,
        [
            *ON_DISK[:-1],
            "+planner.constraints.cat_0.cache_rows=600",
            "train.max_steps=100",
            "data.rows=8000",
            f"run_dir={tmp_path}",
        ],
    )
    found = summary(tmp_path)["tables"]["cat_0"]
    assert found["hit_rate_last_tenth"] == pytest.approx(found["expected_hit_rate"], abs=0.06)
    assert found["hit_rate"] < 0.8


def test_a_real_full_disk_is_refused_before_the_first_step(tmp_path):
    refusal = r"table 'cat_0' .* No space left"
    with small_disk(tmp_path, "64k"), pytest.raises(sw.ShardwrightError, match=refusal):
        run(0, 1, [*ON_DISK, f"run_dir={tmp_path}/run", f"cluster.disk_dir={tmp_path}"])
