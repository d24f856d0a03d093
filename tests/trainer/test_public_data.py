"""Criteo and Avazu as people hold them, and the presets for them."""

import numpy as np
import pytest
from torchrec.datasets.criteo import BinaryCriteoUtils

from benchmarks.criteo_text import write_criteo
from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for
from tests.support.commands import metrics, summary
from tests.support.marks import slow
from tests.support.preparing import all_rows, prepare
from tests.trainer.training import run

TITLES = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    write_criteo(path := tmp_path_factory.mktemp("criteo") / "day_0", 300)
    return path


def joined(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def cells(day):
    return [line.split("\t") for line in day.read_text().splitlines()]


FORMS = {
    "header": lambda rows: joined([TITLES, *rows], "\t"),
    "commas": joined,
    "id and header": lambda rows: joined([["Id", *TITLES], *([n, *r] for n, r in enumerate(rows))]),
    "id": lambda rows: joined([n, *r] for n, r in enumerate(rows)),
    "floats": lambda rows: joined([*(c and f"{c}.0" for c in r[:14]), *r[14:]] for r in rows),
    "trailing tab": lambda rows: joined(([*r, ""] for r in rows), "\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_criteo_text_in_each_form(form, day, tmp_path):
    found, clean = (
        all_rows(prepare(tmp_path, c, "criteo")) for c in (FORMS[form](cells(day)), day)
    )
    np.testing.assert_equal(found, clean)
    assert clean.labels[:, 0].tolist() == [int(row[0]) for row in cells(day)]


@pytest.mark.parametrize("header", [False, True])
def test_unlabelled_criteo_is_left_out_of_training(header, day, tmp_path):
    (folder := tmp_path / "dac").mkdir()
    test = [row[1:] for row in cells(day)]
    if header:
        test = [["Id", *TITLES[1:]], *([60000000 + n, *row] for n, row in enumerate(test))]
    for name, text in {
        "train.txt": day.read_text(),
        "test.txt": joined(test),
        "readme.txt": "Hi",
    }.items():
        (folder / name).write_text(text)
    data = prepare(tmp_path, folder, "criteo")
    assert data.shape.train_rows + data.shape.eval_rows == 300
    assert "test.txt has no labels" in (data.folder / "summary.txt").read_text()
    with pytest.raises(ShardwrightError, match="has no labels"):
        prepare(tmp_path, folder / "test.txt", "criteo")


def test_the_arrays_of_torchrec_and_mlperf(day, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    files = [str(folder / f"day_0_{part}.npy") for part in ("dense", "sparse", "labels")]
    BinaryCriteoUtils.tsv_to_npys(str(day), *files)
    found, text = (all_rows(prepare(tmp_path, c, "criteo", min_count=1)) for c in (folder, day))
    assert found.labels[:, 0].tolist() == text.labels[:, 0].tolist()
    assert (found.ids == text.ids).reshape(26, -1)[[2, 3, 11]].all()  # elsewhere a gap is id 0
    known = text.numeric[:, 13] == 0
    assert np.corrcoef(found.numeric[known, 0], text.numeric[known, 0])[0, 1] > 0.95
    BinaryCriteoUtils.sparse_to_contiguous(files[1:2], str(folder), frequency_threshold=1)
    contiguous = np.load(folder / "day_0_sparse_contig_freq.npy")
    found = all_rows(prepare(tmp_path, folder, "criteo", ids="identity"))
    assert (contiguous == found.ids.reshape(26, -1).T).all()
    bags = {
        str(n): np.arange(300 * (1 + n % 3), dtype=np.int32).reshape(300, -1) for n in range(26)
    }
    np.savez(folder / "day_0_sparse_multi_hot.npz", **bags)
    found = all_rows(prepare(tmp_path, folder, "criteo", ids="identity"))
    assert (found.ids == np.concatenate([own.ravel() for own in bags.values()])).all()
    np.save(files[2], np.array([{"a": "pickle"}]))
    with pytest.raises(ShardwrightError, match="not an array of numbers"):
        prepare(tmp_path, folder, "criteo")


def test_avazu_gives_the_hour_of_the_day_and_leaves_out_the_row_id(tmp_path):
    rows = [
        [10**19 + n, n % 2, f"1410{21 + n // 24}{n % 24:02}", 1005, f"s{n % 3}"] for n in range(96)
    ]
    data = prepare(tmp_path, joined([["id", "click", "hour", "C1", "site_id"], *rows]), "avazu")
    assert {f.name: f.rows - 1 for f in data.shape.features} == {"hour": 24, "C1": 1, "site_id": 3}


PRESETS = {
    "criteo_kaggle": 33_762_577,
    "mlperf_dlrm_v1": 187_767_399,
    "mlperf_dlrm_v1_lamb": 187_767_399,
    "mlperf_dlrm_dcnv2": 204_184_588,
}


@pytest.mark.parametrize(
    "preset",
    [name if name == "mlperf_dlrm_v1" else slow(name) for name in PRESETS],
)
def test_a_preset_plans_at_full_size_and_trains_capped(preset, pool, day, tmp_path):
    config = load_config([f"+experiment={preset}", "cluster.hardware=a100_80gb"])
    plan = plan_for(config, load_task_spec(config), describe_cluster(config, 16))
    assert sum(table.rows for table in plan.tables) == PRESETS[preset]
    assert ({t.sharding for t in plan.tables} == {"column_wise"}) == preset.endswith("lamb")
    small = [
        "data.max_table_rows=20",
        "train.batch_size=32",
        "train.max_steps=2",
        "checkpoint.keep=0",
    ]
    real = ["data=criteo", f"data.path={day}", f"run_dir={tmp_path}"]
    pool.run(2, run, [f"+experiment={preset}", *small, *real])
    assert summary(tmp_path)["eval"]["rows"] == 30 and 0 < metrics(tmp_path)[0]["loss"] < 2
