"""The commands on a retrieval run: train, resume, evaluate, recommend, export and report."""

import csv
import json
import runpy
import shutil
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest

from tests.support import interactions
from tests.support.commands import call, metrics, shardwright, summary
from tests.support.interactions import FEATURES, walks, write_log
from tests.support.marks import slow

ROWS = walks()


def settings(path, model, *more):
    small = ["model.dim=8", "model.history=5", "train.batch_size=32", "planner.sharding=row_wise"]
    return interactions.settings(path, model, *FEATURES, *small, "watch.tensorboard=false", *more)


@pytest.fixture(scope="module", params=["two_tower", slow("sasrec")])
def run(request, tmp_path_factory):
    """It stops early. Its log is then removed, since a saved run needs none."""
    folder = tmp_path_factory.mktemp("run")
    log = write_log(folder / "log.csv", ROWS)
    keys = ["train.epochs=200", "train.patience=2", f"data.cache_dir={folder}/cache"]
    shardwright("train", *settings(log, request.param, *keys, f"run_dir={folder}/run"), ranks=2)
    log.unlink()
    shutil.rmtree(folder / "cache")
    return folder / "run"


@pytest.fixture(scope="module")
def exported(run):
    shardwright("export", f"run_dir={run}")
    return runpy.run_path(str(run / "export/query.py"))["QueryModel"](run / "export")


def recommendations(path):
    by_user = defaultdict(list)
    with path.open() as file:
        for row in csv.DictReader(file):
            by_user[row["user"]].append((row["item"], float(row["score"] or "nan")))
            assert int(row["rank"]) == len(by_user[row["user"]])
    return by_user


def brute_force(model, user, history):
    (scores,) = model.encode([user], [history]) @ model.item_vectors.T
    ranked = [(model.item_ids[n], float(scores[n])) for n in np.argsort(-scores, kind="stable")]
    return [(item, score) for item, score in ranked if item not in history]


def histories():
    by_user = defaultdict(list)
    for user, item, *_ in ROWS:
        by_user[user].append(item)
    return by_user


def test_validation_picks_the_weights_that_are_scored_once(run, exported):
    result = summary(run)
    curve = {
        line["step"]: line["validation"]["ndcg@20"] for line in metrics(run) if "validation" in line
    }
    assert (
        result["stopped_early"]
        and result["best_step"] == max(curve, key=curve.get) < result["steps"]
    )
    assert not any("eval" in line for line in metrics(run))
    again = shardwright("evaluate", f"run_dir={run}", "output=json", ranks=3)
    assert json.loads(again.stdout) == pytest.approx(result["eval"])
    hits = [
        items[-1] in dict(brute_force(exported, user, items[:-1])[:10])
        for user, items in histories().items()
        if len(items) > 1
    ]
    assert (result["eval"]["rows"], result["eval"]["recall@10"]) == (
        len(hits),
        pytest.approx(np.mean(hits)),
    )
    shardwright("report", f"run_dir={run}")
    page = (run / "report.html").read_text()
    assert "Validation ndcg@20" in page and f"recall@10 {np.mean(hits):.4f}" in page


def test_recommendations_are_the_brute_force_ranking_of_unseen_items(run, exported):
    """`k` is above the catalogue."""
    shardwright("recommend", f"run_dir={run}", "k=100000", "planner.sharding=row_wise", ranks=3)
    found = recommendations(run / "recommendations.csv")
    assert list(found) == list(histories())
    for user, items in histories().items():
        assert exported.seen(user) == [item for item in items if item in exported.item_ids]
        expected = brute_force(exported, user, items)
        assert dict(found[user]) == pytest.approx(dict(expected), abs=1e-4)
        assert [score for _, score in found[user]] == pytest.approx(
            [s for _, s in expected], abs=1e-4
        )
    assert np.array_equal(exported.encode(["u1"]), exported.encode(["u1"], [histories()["u1"]]))


def test_listed_users_and_unknown_ones(run, exported, tmp_path):
    (tmp_path / "users.csv").write_text("user_id\nu7\n=2+3\n-5\nu7\nu3\n")
    keys = [f"run_dir={run}", f"input={tmp_path}/users.csv", "k=3"]
    done = shardwright("recommend", *keys, f"to={tmp_path}/best.csv", ranks=2)
    found = recommendations(tmp_path / "best.csv")
    assert list(found) == ["u7", "'=2+3", "-5", "u3"] and "in 3 rows, an apostrophe" in done.stderr
    best = brute_force(exported, "u3", histories()["u3"])[:3]
    assert [item for item, _ in found["u3"]] == [item for item, _ in best]
    trained_on = (items[: -1 - (len(items) > 3)] or items for items in histories().values())
    counts = Counter(item for items in trained_on for item in items)
    assert [counts[item] for item, _ in found["-5"]] == sorted(counts.values(), reverse=True)[:3]
    shardwright("recommend", *keys, f"to={tmp_path}/best.jsonl")
    fourth = json.loads((tmp_path / "best.jsonl").read_text().splitlines()[3])
    assert fourth == {"user": "=2+3", "item": exported.popular_items[0], "rank": 1, "score": None}


def test_evaluating_on_later_rows(run, exported, tmp_path):
    ranked = brute_force(exported, "u3", histories()["u3"])
    rows = [("u3", ranked[0][0]), ("u3", ranked[15][0]), ("u3", histories()["u3"][0])]
    rows += [("u3", "unknown"), ("stranger", exported.popular_items[0])]
    path = write_log(tmp_path / "later.csv", rows)
    scores = json.loads(
        shardwright("evaluate", f"run_dir={run}", f"input={path}", "output=json").stdout
    )
    assert scores["rows"] == 2
    assert [scores["recall@10"], scores["recall@20"]] == pytest.approx([2 / 3, 5 / 6])


def test_the_export_needs_nothing_of_ours(run, exported):
    script = "import sys, query; print(query.QueryModel('.').encode(['u1']).shape); "
    done = call(
        sys.executable, "-c", script + "assert 'shardwright' not in sys.modules", cwd=run / "export"
    )
    assert done.stdout == "(1, 8)\n"
    with pytest.raises(ValueError, match="offer popular_items"):
        exported.encode(["stranger"])
    assert (
        "use `shardwright recommend`" in shardwright("predict", f"run_dir={run}", ok=False).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["two_tower", "sasrec"])
def test_a_run_resumes_on_another_number_of_ranks(model, tmp_path):
    log = write_log(tmp_path / "log.csv", ROWS)
    keys = settings(
        log, model, "model.dropout=0", "train.log_every=1", "optim.schedule.decay=constant"
    )
    keys += ["optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]
    shardwright("train", *keys, "train.max_steps=6", f"run_dir={tmp_path}/whole")
    shardwright("train", *keys, "train.max_steps=3", f"run_dir={tmp_path}/parts", ranks=2)
    done = shardwright("train", *keys, "train.max_steps=6", f"run_dir={tmp_path}/parts", ranks=3)
    assert "Resumed from step 3" in done.stdout
    whole, parts = (
        [line["loss"] for line in metrics(tmp_path / name)] for name in ("whole", "parts")
    )
    assert parts == pytest.approx(whole, abs=1e-4) and len(whole) == 6
    write_log(log, [*ROWS, ("new", *ROWS[0][1:])])
    assert (
        "has changed" in shardwright("train", *keys, f"run_dir={tmp_path}/parts", ok=False).stderr
    )
    warm = [f"checkpoint.warm_start={tmp_path}/parts", f"run_dir={tmp_path}/warm"]
    assert "has other users" in shardwright("train", *keys, *warm, ok=False).stderr


@pytest.mark.slow
def test_users_with_one_row_each(tmp_path):
    log = write_log(tmp_path / "log.csv", [(user, user % 3, 0) for user in range(9)])
    keys = [f"run_dir={tmp_path}/run", "train.epochs=2"]
    refused = shardwright("train", *interactions.settings(log, "sasrec", *keys), ok=False)
    assert "no user has two training rows" in refused.stderr
    done = shardwright("train", *interactions.settings(log, "two_tower", *keys), ranks=2)
    assert "no row is held out" in done.stderr and summary(tmp_path / "run")["eval"]["rows"] == 0
    shardwright("recommend", keys[0])
    found = recommendations(tmp_path / "run/recommendations.csv")
    assert {item for item, _ in found["4"]} == {"0", "2"}
