"""data.time orders the rows, and holds out the latest."""

from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import ordering, vocabulary
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.formats import lines
from tests.support.marks import slow
from tests.support.preparing import all_rows, as_csv, prepare, vocabularies

# The label is the row's number in the files, and so shows the order.
KEYS = {"label": "n", "per_label": {"n": {"kind": "number"}}, "time": "t"}


def numbers(data):
    return all_rows(data).labels[:, 0].tolist()


@pytest.mark.parametrize("seed", [0, 1, slow(2), slow(3)])
def test_files_in_any_order_read_like_the_sorted_one(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = 120
    columns = {
        "n": np.arange(rows),
        "t": rng.integers(-5, [6, 1000][seed % 2], rows) / 4,
        "user": rng.integers(70, size=rows),
        "tags": np.array(["|".join(rng.choice(list("abcdefg"), n % 4)) for n in range(rows)]),
        "x": rng.random(rows),
    }
    order = np.argsort(columns["t"], kind="stable")
    keys = KEYS | {"categorical": "user", "multi_valued": "tags", "numeric": "x", "group": "user"}
    keys |= {"eval_fraction": 0.25, "buckets": 4, "per_column": {"tags": {"max_table_rows": 5}}}
    in_order = as_csv({name: column[order] for name, column in columns.items()})
    expected = prepare(tmp_path, in_order, **keys)
    (tmp_path / "in").mkdir()
    for number, part in enumerate(np.split(np.arange(rows), [7, 80])):
        content = as_csv({name: column[part] for name, column in columns.items()})
        (tmp_path / f"in/{number}.csv").write_text(content)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 700)
    monkeypatch.setattr(ordering, "BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(ordering, "_CUTS_AT_ONCE", 5)
    monkeypatch.setattr(vocabulary, "KEYS_AT_ONCE", 30)
    data = prepare(tmp_path, tmp_path / "in", **keys)

    assert numbers(data) == order.tolist() and data.shape.eval_rows == 30
    train = order[:90]
    assert set(vocabularies(data)["user"]) == set(map(str, columns["user"][train]))
    assert data.encoding.mean[0] == pytest.approx(np.log1p(columns["x"][train]).mean())
    np.testing.assert_equal(all_rows(data), all_rows(expected))
    again = prepare(tmp_path, tmp_path / "in", reuse=Reuse(data.folder, held_out=True), **keys)
    assert (again.folder / "digest").read_text() == (data.folder / "digest").read_text()


TIMES = {  # each is in the order 1, 2, 0
    "numbers": [1e3, -2.5, 17],
    "dates": [date(2024, 3, 1), date(1969, 12, 31), date(2024, 2, 29)],
    "timestamps": pa.array(
        [datetime(2024, 1, 1, h, tzinfo=UTC) for h in (9, 1, 2)], pa.timestamp("ns", "Asia/Tokyo")
    ),
    "text": ["2024-01-01 10:00:00.5", "2024-01-01", "2024-01-01T10:00:00"],
    "zones": ["2024-01-01T09:00:00-02:00", "2024-01-01T12:00:00+03:00", "2024-01-01 10:00:00 UTC"],
    "mixed": ["2024/01/02", " 2024-01-01T12:00:00.123456789+03:00", "2024-01-01 10:00"],
}


@pytest.mark.parametrize("form", TIMES)
def test_the_forms_of_a_time(form, tmp_path):
    table = pa.table({"n": [0, 1, 2], "t": TIMES[form], "id": list("abc")})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    data = prepare(tmp_path, tmp_path / "in.parquet", **KEYS)
    assert numbers(data) == [1, 2, 0] and list(data.encoding.roles.columns) == ["id"]


def test_dates_of_any_type_share_one_order_but_not_with_numbers(tmp_path):
    (tmp_path / "in").mkdir()
    table = pa.table({"n": [0, 1, 2], "t": TIMES["dates"], "id": list("abc")})
    pyarrow.parquet.write_table(table, tmp_path / "in/a.parquet")
    (tmp_path / "in/b.jsonl").write_text('{"n": 3, "t": "2024-02-29T00:00:01Z", "id": "d"}\n')
    assert numbers(prepare(tmp_path, tmp_path / "in", **KEYS)) == [1, 2, 3, 0]
    (tmp_path / "in/c.csv").write_text("n,t,id\n4,1700000000,e\n")
    with pytest.raises(ShardwrightError, match="dates in some rows and numbers in others"):
        prepare(tmp_path, tmp_path / "in", **KEYS)


@pytest.mark.parametrize("bad", ["", "01/02/2024", "2024-02-30", "soon"])
def test_a_row_without_a_time_is_refused_or_skipped(bad, tmp_path):
    content = f"n,t,id\n0,2024-03-01,a\n1,{bad},b\n2,2024-01-01,c\n"
    with pytest.raises(ShardwrightError, match=r"line 3: 't' is .*neither a number nor a time"):
        prepare(tmp_path, content, **KEYS)
    assert numbers(prepare(tmp_path, content, **KEYS, skip_malformed=True)) == [2, 0]


def test_a_fault_in_another_column_is_located_in_the_file(tmp_path):
    content = "n,t,id\n0,9,a\nx,8,b\ny,1,c\n3,2,d\n4,2,e\n"
    with pytest.raises(ShardwrightError, match="line 3: 'n' is 'x'"):
        prepare(tmp_path, content, **KEYS)
    assert numbers(prepare(tmp_path, content, **KEYS, skip_malformed=True)) == [3, 4, 0]


def test_rows_to_score_and_those_of_eval_path_keep_their_order(tmp_path):
    content = "n,t,id\n0,9,a|b\n1,8,b\n"
    (tmp_path / "eval.csv").write_text("n,id\n3,b|a\n2,a\n")
    run = prepare(tmp_path, content, **KEYS, eval_path=str(tmp_path / "eval.csv"))
    assert numbers(run) == [1, 0, 3, 2] and run.shape.eval_rows == 2
    b, a, *others = all_rows(run).ids.tolist()
    assert others == [b, b, a, a]
    scored = prepare(tmp_path, content, reuse=Reuse(run.folder, scoring=True), **KEYS)
    assert numbers(scored) == [0, 1]
    named = prepare(tmp_path, content, **KEYS, numeric="t", multi_valued="id")
    assert numbers(named) == [1, 0] and named.shape.numeric == 1
