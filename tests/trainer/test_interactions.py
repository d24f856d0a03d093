"""Preparing a log: its order, its splits, its features, and the files that it comes in."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.trainer.data.interactions.prepare import runs
from shardwright.trainer.tasks.retrieval.samples import NegativePool, samples_for
from tests.support import interactions
from tests.support.interactions import as_lists, ids_of, parts_by_user, prepare, walks, write_log

DEFAULTS = load_config(interactions.settings("x", "two_tower"))


def split_by_hand(rows, given_rows, fraction, validates):
    """As `parts_by_user`, for rows of user, item and time."""
    in_order = sorted(range(len(rows)), key=lambda n: rows[n][2])
    latest = set()
    if fraction:
        latest = set(in_order[-min(max(1, round(len(rows) * fraction)), len(rows) - 1) :])
    by_user = defaultdict(list)
    for n in in_order:
        if rows[n] not in rows[:n]:
            by_user[rows[n][0]].append((rows[n][1], n in latest))
    for user, item, _ in given_rows:
        by_user[user].append((item, True))
    result = {}
    for user, events in by_user.items():
        if fraction is None and not given_rows and len(events) > 1:
            events[-1] = events[-1][0], True
        training = [item for item, held in events if not held]
        held_out = list(dict.fromkeys(i for i, held in events if held and i not in training))
        validation = []
        if validates and len(training) >= 3 and training[-1] not in training[:-1]:
            validation = [training.pop()]
        result[user] = training, validation, held_out
    catalogue = {item for parts in result.values() for item in parts[0] + parts[1]}
    return {
        user: (training, validation, [item if item in catalogue else None for item in held_out])
        for user, (training, validation, held_out) in result.items()
    }


ROW = st.tuples(st.sampled_from("abcde"), st.sampled_from("pqrstuvwx"), st.integers(-3, 3))


@settings(max_examples=60)
@given(
    rows=st.lists(ROW, min_size=2, max_size=40),
    rule=st.sampled_from([None, 0, 0.1, 0.5]) | st.lists(ROW, min_size=1, max_size=8),
    validates=st.booleans(),
    at_once=st.sampled_from([4, 1000]),
)
def test_any_log_is_split_as_by_hand(tmp_path_factory, rows, rule, validates, at_once):
    """It has equal times, repeated rows, users with one row, and unknown users and items."""
    folder = tmp_path_factory.mktemp("log")
    given_rows, fraction = (rule, None) if isinstance(rule, list) else ([], rule)
    data = replace(
        DEFAULTS.data,
        path=str(write_log(folder / "log.csv", rows)),
        eval_path=str(write_log(folder / "test.csv", given_rows)) if given_rows else None,
        eval_fraction=fraction,
        validation_users=100 * validates,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "ROWS_AT_ONCE", at_once)
        log = prepare(folder, data)
    expected = split_by_hand(rows, given_rows, fraction, validates)
    assert parts_by_user(log) == expected
    counts = Counter(item for training, _, _ in expected.values() for item in training)
    assert log.item_counts.tolist() == [counts[item] for item in ids_of(log, "item")]


def test_without_times_validation_takes_a_random_item_of_a_limited_number_of_users(tmp_path):
    path = write_log(tmp_path / "log.csv", [(u, i) for u in range(50) for i in range(10)])
    log = prepare(tmp_path, [f"data.path={path}", "data.validation_users=30"])
    parts = parts_by_user(log).values()
    chosen = [item for _, validation, _ in parts for item in validation]
    assert len(chosen) == 30 and len(set(chosen)) > 5
    assert all(sorted(a + b) == list("012345678") and c == [None] for a, b, c in parts)


def files_of(log):
    return {file.name: file.read_bytes() for file in log.folder.glob("*.bin")}


def test_the_same_rows_in_any_form_give_the_same_log(tmp_path):
    rows = [(int(user[1:]), int(item[1:]), time) for user, item, time, *_ in walks()]
    columns = dict(zip(interactions.COLUMNS, zip(*rows, strict=True), strict=False))
    clean = write_log(tmp_path / "clean.csv", rows)
    (tmp_path / "days").mkdir()
    write_log(tmp_path / "days/2.csv", rows[:100])
    write_log(tmp_path / "days/10.csv", rows[100:])
    pq.write_table(pa.table(columns | {"item_id": np.float64(columns["item_id"])}), tmp_path / "pq")
    lines = (json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    (tmp_path / "lines").write_text("".join(lines))
    text = clean.read_text()
    (tmp_path / "excel").write_text(text.replace(",", ";"), "utf-16", newline="\r\n")
    (tmp_path / "dates").write_text(
        "user_id,item_id,time\n" + "".join(f"{u},{i},2024-01-{t + 1:02}\n" for u, i, t in rows)
    )
    (tmp_path / "bare").write_text(text.partition("\n")[2].replace(",", "::"))
    expected = files_of(prepare(tmp_path, replace(DEFAULTS.data, path=str(clean))))
    for name in ("days", "pq", "lines", "excel", "dates", "bare"):
        names = tuple(columns) if name == "bare" else ()
        data = replace(DEFAULTS.data, path=str(tmp_path / name), columns=names)
        assert files_of(prepare(tmp_path, data)) == expected, name


def features_by_item(log):
    ids, numbers = log.items.features(np.arange(log.meta.items.count))
    return dict(
        zip(ids_of(log, "item"), zip(as_lists(ids[0]), numbers[:, 0], strict=True), strict=True)
    )


def test_features_come_from_the_log_or_from_a_file_of_their_own(tmp_path):
    rows = walks()
    keys = ["data.time=time", "data.eval_fraction=0", *interactions.FEATURES]
    in_log = prepare(tmp_path, [f"data.path={write_log(tmp_path / 'a.csv', rows)}", *keys])
    described = {row[1]: row[4:] for row in rows}
    found = features_by_item(in_log)
    logs = np.log1p([described[item][1] for item in found])
    assert [n for _, n in found.values()] == pytest.approx(
        (logs - logs.mean()) / logs.std(), abs=1e-5
    )
    pairs = {
        pair
        for item, (tags, _) in found.items()
        for pair in zip(filter(None, described[item][0].split("|")), tags, strict=True)
    }
    assert len(pairs) == len(dict(pairs)) == in_log.meta.items.features[0].rows == 5

    keys.append(f"data.path={write_log(tmp_path / 'b.csv', [row[:4] for row in rows])}")
    items = [(item, *values) for item, values in described.items()]
    own_file = write_log(tmp_path / "items.csv", items, ("item_id", "tags", "price"))
    beside = prepare(tmp_path, [*keys, f"data.item_path={own_file}"])
    assert files_of(beside) == files_of(in_log) and not beside.notes.warnings

    write_log(own_file, [*items[1:], items[1], ("new", "t1", "")], ("item_id", "tags", "price"))
    changed = prepare(tmp_path, [*keys, f"data.item_path={own_file}"])
    assert features_by_item(changed)[items[0][0]] == ([], 0)
    assert features_by_item(changed)["new"] == ([dict(pairs)["t1"]], 0)
    assert "comes again" in changed.notes.warnings[0] and "lacks 1 of" in changed.notes.warnings[1]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("user_id,item_id\n", [], "data.path: .* holds no rows"),
        ("", [], "data.path: .* holds no rows"),
        ("user,item_id\na,b\n", [], "data.user: .* has no column 'user_id'"),
        (
            "user_id,item_id\na,b\nc,\n",
            [],
            "line 3: 'item_id' is empty, and each row needs its item",
        ),
        ("user_id,item_id,t\na,b,soon\n", ["data.time=t"], "line 2: 't' is 'soon', neither"),
        ('{"user_id":1,"item_id":[1,2]}\n', [], "data.item: .* single values are needed"),
        ("user_id,item_id\na,b\n", ["data.item=user_id"], "named twice"),
        ("user_id,item_id\na,b\n", ["data.numeric=[x]"], "must also be in data.user_features"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, text, keys, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ShardwrightError, match=message):
        prepare(tmp_path, [f"data.path={tmp_path / 'log'}", *keys])


def test_bad_rows_can_be_skipped(tmp_path):
    (tmp_path / "log").write_text("user_id,item_id,t\na,x,1\n,y,2\na,y,\na,z,3,4\na,w,0\n")
    keys = ["data.time=t", "data.skip_malformed=true", "data.eval_fraction=0"]
    log = prepare(tmp_path, [f"data.path={tmp_path / 'log'}", *keys])
    assert parts_by_user(log) == {"a": (["w", "x"], [], [])}
    assert "skipped 3 bad rows" in log.notes.warnings[0]


@pytest.fixture(scope="module")
def repeating(tmp_path_factory):
    """Users come back to their items."""
    rng = random.Random(0)
    rows = [(user, rng.randrange(12), time) for user in range(30) for time in range(user % 15 + 1)]
    return write_log(tmp_path_factory.mktemp("log") / "log.csv", rows)


@pytest.mark.parametrize("time", ["time", None])
def test_a_pair_has_the_history_that_the_order_allows_and_never_its_target(
    repeating, tmp_path, time
):
    log = prepare(tmp_path, replace(DEFAULTS.data, path=str(repeating), time=time))
    samples = samples_for(log, replace(DEFAULTS.model, history=4, dropout=0), seed=0)
    rows = np.arange(samples.count)
    histories = as_lists(samples.histories(rows, 0).items)
    training = as_lists(log.items_before(np.arange(30), 1))
    expected = [(items, place) for items in training for place in range(len(items))]
    assert samples.targets(rows).tolist() == [items[place] for items, place in expected]
    for history, (items, place) in zip(histories, expected, strict=True):
        if time:
            assert history == [i for i in items[:place][-4:] if i != items[place]]
        else:
            assert set(history) <= set(items) - {items[place]}
            assert len(set(history)) == min(4, len(items) - 1)
    assert as_lists(samples.histories(rows[5:9], 0).items) == histories[5:9]
    assert (as_lists(samples.histories(rows, 1).items) == histories) == bool(time)


def test_sequences_predict_each_training_item_but_a_users_first_once(repeating, tmp_path):
    log = prepare(tmp_path, replace(DEFAULTS.data, path=str(repeating)))
    model = load_config(interactions.settings("x", "sasrec", "model.history=4")).model
    samples = samples_for(log, model, seed=0)
    rows = np.arange(samples.count)
    users, _, items = samples.histories(rows, 0)
    found = zip(users[items.owners], items.values, samples.targets(rows), strict=True)
    training = as_lists(log.items_before(np.arange(30), 1))
    expected = [
        (u, *each[n : n + 2]) for u, each in enumerate(training) for n in range(len(each) - 1)
    ]
    assert sorted(found) == sorted(expected) and items.lengths.max() == 4


def test_log_q_is_how_often_an_item_is_in_the_pool(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(user, int(200 ** rng.random())) for user in range(3000)]
    log = prepare(tmp_path, [f"data.path={write_log(tmp_path / 'log.csv', rows)}"])
    pool = NegativePool(log, draws=20, seed=0)
    items = np.arange(log.meta.items.count)
    pools = [pool.items(rng.choice(log.events, 30), step) for step in range(3000)]
    shares = np.bincount(np.concatenate(pools), minlength=len(items)) / len(pools)
    assert np.exp(pool.log_chances(items, 30)) == pytest.approx(shares, abs=0.035)
    assert shares.max() > 0.9 > 0.15 > shares.min()
