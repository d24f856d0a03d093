"""checkpoint.continue_from: tables grow, and training goes on as if it had never stopped."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint, saved_config
from shardwright.trainer.data.click.encode import vocabulary
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.run import train
from tests.support.commands import ROOT, summary
from tests.support.days import DAY_ROWS, day_rows, settings, stored_tensors, succeed, write_days
from tests.support.faults import outcome
from tests.support.marks import slow
from tests.support.preparing import as_csv, prepare, said, vocabularies


def prepare_day(folder, users, earlier=None, **keys):
    text = as_csv({"y": [n % 2 for n in range(len(users))], "user": users})
    reuse = earlier and Reuse(earlier.folder, growing=True)
    return prepare(folder, text, reuse=reuse, categorical=["user"], eval_fraction=0, **keys)


@hypothesis_settings(max_examples=20)
@given(
    days=st.lists(st.lists(st.sampled_from("abcdefgh"), min_size=2, max_size=9), max_size=4),
    min_count=st.integers(1, 4),
    most=st.sampled_from([None, 4]),
)
def test_an_id_keeps_its_row_and_gets_one_once_all_days_have_it_often_enough(
    tmp_path_factory, days, min_count, most
):
    folder = tmp_path_factory.mktemp("days")
    data, known, counts = None, [], Counter()
    for number, users in enumerate(days):
        data = prepare_day(folder, users, data, min_count=min_count, max_table_rows=most)
        counts.update(users)
        ids = vocabularies(data)["user"]
        frequent = {user for user, count in counts.items() if count >= min_count}
        assert ids[: len(known)] == known and len(set(ids)) == len(ids)
        assert set(ids) <= frequent and len(ids) == min(len(frequent), (most or 99) - 1)
        assert data.shape.features[0].rows == len(ids) + 1
        line = f"Ids of table 'user': {len(ids) - len(known)} new, {len(known)} kept"
        assert (line in said(data)) == (number > 0)
        known = ids


def test_only_new_ids_are_often_hidden_behind_the_row_for_unknown_ones(tmp_path):
    known, new = ([f"{kind}{number}" for number in range(200)] for kind in "kn")
    data = prepare_day(tmp_path, known + new, prepare_day(tmp_path, known))
    hidden = sum(data.take(np.arange(400), epoch).ids == 0 for epoch in range(4))
    assert hidden[:200].sum() < 5 and hidden[200:].sum() == 200


def test_the_tally_keeps_the_highest_counts_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MOST_RARE_IDS", 2)
    first = prepare_day(tmp_path, [*"aabbcde"], min_count=3)
    assert vocabulary.read_rare_ids(first.folder, 0).counts.tolist() == [2, 2]
    second = prepare_day(tmp_path, [*"abcc"], first, min_count=3)
    assert sorted(vocabularies(second)["user"]) == ["a", "b"]


@pytest.mark.parametrize(
    "keys",
    [
        slow("data.ids=identity optim.tables.name=adam"),
        slow("data.ids=identity optim.tables.name=lamb data.max_table_rows=40"),
        "data.ids=dynamic data.min_count=2 data.expire_after=4",
    ],
)
def test_days_on_other_ranks_end_as_one_run_over_all_rows(pool, tmp_path, keys):
    keys = [*keys.split(), "optim.tables.eps=1e-3", "optim.dense.eps=1e-3", "data.eval_fraction=0"]
    whole = settings(write_days(tmp_path / "all.csv", 0, 1, 2), *keys)
    succeed("train", [*whole, f"run_dir={tmp_path}/whole"])
    for day, ranks in enumerate((1, 3, 2)):
        given = settings(write_days(tmp_path / f"{day}.csv", day), *keys)
        given += ["planner.sharding=row_wise", f"run_dir={tmp_path}/{day}"]
        if day > 0:
            given.append(f"checkpoint.continue_from={tmp_path}/{day - 1}")
        assert pool.run(ranks, outcome, "train", given) == [None] * ranks
    expected, actual = (by_key(stored_tensors(tmp_path / run)) for run in ("whole", "2"))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def by_key(tensors):
    """A dynamic table's tensors, in the order of its keys."""
    for path in [path for path in tensors if path.startswith("/keys/")]:
        order = tensors[path][:, 0].argsort()
        table = path.split(".")[-2]
        rows = [key for key in tensors if f".{table}." in key and not key.startswith("/keys/")]
        for key in [path] if path.endswith("waiting") else [path, *rows]:
            tensors[key] = tensors[key][order]
    return tensors


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    day = settings(write_days(folder / "0.csv", 0), "data.numeric=x", "data.eval_fraction=0")
    succeed("train", [*day, f"run_dir={folder}/run"])
    return folder / "run"


@pytest.fixture(scope="module")
def new_rows(tmp_path_factory):
    return write_days(tmp_path_factory.mktemp("second") / "1.csv", 1)


@pytest.fixture
def second_day(new_rows, tmp_path):
    """Gives the overrides that continue a run on the new rows, in tmp_path/run."""

    def overrides(earlier, *more):
        day = settings(new_rows, "data.numeric=x")
        return [*day, f"checkpoint.continue_from={earlier}", f"run_dir={tmp_path}/run", *more]

    return overrides


def test_it_scores_the_new_rows_as_the_earlier_run_and_trains_on_all(
    first, new_rows, second_day, tmp_path, capsys
):
    before = {file: file.stat().st_mtime_ns for file in first.rglob("*")}
    succeed("train", second_day(first, "optim.schedule.warmup_steps=2"))
    shown = capsys.readouterr().out
    assert {file: file.stat().st_mtime_ns for file in first.rglob("*")} == before
    old, new = ({row["user"] for row in day_rows(day)} for day in (0, 1))
    assert f"Ids of table 'user': {len(new - old)} new, {len(old)} kept" in shown
    assert f"on {DAY_ROWS} rows" in shown and "Before training on them, 60 rows" in shown
    succeed("evaluate", [f"run_dir={first}", f"input={new_rows}", "output=json"])
    scores = json.loads(capsys.readouterr().out)
    for key in ("loss", "auc"):
        assert summary(tmp_path / "run")["eval_before"][key] == pytest.approx(scores[key])
    earlier, now = (
        json.loads(next(run.glob("checkpoints/*/assets/meta.json")).read_text())
        for run in (first, tmp_path / "run")
    )
    assert (now["mean"], now["deviation"]) == (earlier["mean"], earlier["deviation"])


@pytest.mark.slow
def test_it_resumes_and_is_scored_once_the_earlier_run_is_gone(first, second_day, tmp_path):
    earlier = shutil.copytree(first, tmp_path / "earlier")
    given = second_day(earlier, "data.min_count=2", "data.eval_fraction=0.2")
    succeed("train", [*given, f"run_dir={tmp_path}/unbroken"])
    succeed("train", [*given, "train.max_steps=2"])
    shutil.rmtree(earlier)
    succeed("train", given)
    succeed("evaluate", [f"run_dir={tmp_path}/run"])
    resumed, unbroken = (stored_tensors(tmp_path / name) for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    tallies = [
        next((tmp_path / name).glob("*/*4/assets/tally_0.arrow")) for name in ("run", "unbroken")
    ]
    assert tallies[0].read_bytes() == tallies[1].read_bytes()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.dim=4", "model.dim was 8 and is now 4"),
        ("optim.tables.name=sgd", "checkpoint.warm_start takes the weights alone"),
        slow("+optim.per_table.user={name:sgd}", "per_table.user.name was rowwise_adagrad"),
        slow("data.ids=dynamic", "and in the earlier run in table 'user', with ids vocabulary"),
        ("run_dir={first}", "give another run_dir"),
        ("checkpoint.warm_start={first}", "not both"),
        ("data.expire_after=5", "is for dynamic tables"),
    ],
)
def test_what_cannot_be_continued(first, second_day, key, message):
    given = second_day(first, key.replace("{first}", str(first)))
    assert message in outcome(0, 1, "train", given)


@pytest.mark.parametrize(
    ("run", "rows"),
    [
        ("format_1/run", "format_1/rows.csv"),
        slow("format_2/dynamic/run", "format_2/rows.csv"),
    ],
)
def test_a_released_run_is_continued_with_its_own_roles(run, rows, tmp_path, capsys):
    earlier = ROOT / "tests/stored" / run
    saved = saved_config(find_checkpoint(str(earlier), ""))
    data = replace(saved.data, path=str(ROOT / "tests/stored" / rows), cache_dir=str(tmp_path))
    data = replace(data, categorical=(), multi_valued=(), numeric=(), eval_fraction=0)
    config = replace(
        saved,
        data=data,
        run_dir=str(tmp_path / "run"),
        checkpoint=replace(saved.checkpoint, continue_from=str(earlier)),
        cluster=load_config([]).cluster,
    )
    assert train(config, Communicator(torch.device("cpu"))) == 0
    shown = capsys.readouterr().out
    for table in json.loads((tmp_path / "run/plan.json").read_text())["tables"]:
        assert f"Ids of table '{table['name']}'" in shown
    assert summary(tmp_path / "run")["eval_before"]["rows"] > 0


@pytest.mark.slow
def test_it_says_which_checkpoint_it_takes(first, second_day, tmp_path, capsys):
    succeed("train", second_day(first, "checkpoint.every_steps=2", "checkpoint.keep=3"))
    shown = capsys.readouterr().out
    assert f"Continuing {first} from its step 5." in shown and "not finished" not in shown
    shutil.rmtree(tmp_path / "run/checkpoints/step_00000005")
    succeed("train", second_day(tmp_path / "run", f"run_dir={tmp_path}/third"))
    assert "step 4.\nwarning: that run had not finished" in capsys.readouterr().out


def test_rows_are_held_out_only_on_request():
    given = ["data=table", "data.path=a", "data.label=y", "checkpoint.continue_from=run"]
    assert load_config(given).data.eval_fraction == 0
    assert load_config([*given, "data.eval_fraction=0.1"]).data.eval_fraction == 0.1


def keys_by_step(rank, size, lookups, steps):
    config = sw.DynamicTableConfig("user", 64, 4, expire_after=steps)
    rule = sw.TableOptimizer("lamb", lr=0.1)
    model = sw.shard(sw.EmbeddingBagCollection([config]), optimizer=rule, sharding="row_wise")
    optimizer = sw.get_fused_optimizers(model)
    held = []
    for keys in lookups:
        own = torch.tensor(keys[rank::size], dtype=torch.int64)
        model(sw.JaggedBatch(["user"], own, torch.ones_like(own))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        held.append(next(v for k, v in sw.full_state_dict(model).items() if "keys" in k).tolist())
    return held


@pytest.mark.parametrize(("size", "steps"), [(1, 1), (2, 3), (3, 16)])
def test_a_key_is_dropped_after_so_many_steps_without_it(pool, size, steps):
    lookups = [[step, 100 + step % 3] for step in range(30)]
    for step, held in enumerate(pool.run(size, keys_by_step, lookups, steps)[0], 1):
        recent, late = (
            {key for keys in lookups[max(0, step - span) : step] for key in keys}
            for span in (steps, steps + max(0, steps // 8 - 1))
        )
        assert recent <= set(held) <= late
