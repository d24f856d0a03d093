"""Files as data teams keep them, and what is said of the columns that are not read."""

import datetime
import json
import random
import re
import sys

import deltalake
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.documents import read_text
from shardwright.text_encoding import as_text
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.formats import columnar
from shardwright.trainer.data.text.corpus import paragraphs
from tests.support.preparing import all_rows, prepare, said, vocabularies

TABLE = pa.table(
    {
        "y": [0, 1, 1, 0, 1, 0],
        "user": list("abcabd"),
        "country": ["DE", "DE", "Côte d'Ivoire/%", None, "FR", "FR"],
    }
)


def decoded(data, table):
    """The ids of one of the single-valued features, row by row."""
    words = [None, *vocabularies(data)[table]]
    ids = all_rows(data).ids.reshape(len(data.shape.features), -1)
    return [words[row] for row in ids[list(data.shape.tables).index(table)]]


def rows_of(data):
    labels = all_rows(data).labels[:, 0].astype(int).tolist()
    return sorted(zip(labels, decoded(data, "user"), decoded(data, "country"), strict=True))


def rows_in(table):
    return sorted((row["y"], row["user"], row["country"] or "") for row in table.to_pylist())


def left_out(data):
    return [line for line in said(data).splitlines() if line.startswith("Left out")]


@pytest.mark.parametrize("form", ["parquet", "csv", "feather"])
def test_hive_folders_give_their_columns(form, tmp_path):
    root = tmp_path / "lr=0.1/days"
    pyarrow.dataset.write_dataset(
        TABLE, root, format=form, partitioning=["country"], partitioning_flavor="hive"
    )
    data = prepare(tmp_path, root, label="y", eval_fraction=0)
    assert rows_of(data) == rows_in(TABLE)
    assert left_out(data) == ["Left out: lr (the same in the folder of every training file)"]
    reuse = Reuse(data.folder, scoring=True)
    for part in (root / "country=F*", next(root.glob("country=FR/*"))):
        assert rows_of(prepare(tmp_path, part, reuse=reuse, label="y")) == rows_in(TABLE[4:])


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("batch_rows", [1, 6])
def test_feather_in_batches_of_any_size(writer, batch_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_VALUES_PER_BLOCK", 12)
    with writer(tmp_path / "rows", TABLE.schema) as file:
        file.write_table(TABLE, batch_rows)
    data = prepare(tmp_path, tmp_path / "rows", label="y", eval_fraction=0)
    assert decoded(data, "user") == TABLE["user"].to_pylist() and rows_of(data) == rows_in(TABLE)


def test_a_delta_table_is_read_through_its_log(tmp_path, monkeypatch):
    root = tmp_path / "lake/clicks"
    deltalake.write_deltalake(root, TABLE[:3], partition_by="country")
    deltalake.write_deltalake(root, TABLE, mode="overwrite")
    deltalake.DeltaTable(root).delete("user = 'd'")
    for path in (root, root.parent):
        assert rows_of(prepare(tmp_path, path, label="y", eval_fraction=0)) == rows_in(TABLE[:5])
    for part in (root / "country=DE", root / "*/*.parquet"):
        with pytest.raises(ShardwrightError, match=f"part of a Delta table, .* table: {root}"):
            prepare(tmp_path, part, label="y")
    max(root.glob("_delta_log/*.json")).write_text("{")
    with pytest.raises(ShardwrightError, match="cannot read the Delta table"):
        prepare(tmp_path, root, label="y")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ShardwrightError, match=r"is a Delta table, .*\.\[delta\]"):
        prepare(tmp_path, root, label="y")


def test_late_json_keys_and_objects_are_mentioned_and_can_be_named(tmp_path):
    rows = [
        {"y": n % 2, "user": f"u{n % 9}", "context": {"city": "x", "v": {}}} for n in range(5004)
    ]
    rows[5001] |= {"coupon": "c", "context": {"city": "y", "tags": ["t"]}}
    rows[5002] |= {"city": ["z"], "context": None}
    content = "\n".join(map(json.dumps, rows))
    assert left_out(prepare(tmp_path, content, label="y")) == [
        "Left out: context (of objects: name a field, as in context.city)",
        "Left out: coupon, city (a key that the first lines lack: name it to use it)",
    ]
    named = {"categorical": ["coupon", "context.city"], "multi_valued": ["city", "context.tags"]}
    data = prepare(tmp_path, content, label="y", eval_fraction=0, **named)
    assert {name: set(ids) for name, ids in vocabularies(data).items()} == {
        "coupon": {"", "c"},
        "context_city": {"", "x", "y"},
        "city": {"z"},
        "context_tags": {"t"},
    }
    assert left_out(data) == ["Left out: user (not named in the data keys)"]
    with pytest.raises(ShardwrightError, match="'context' is a column of objects: name a field"):
        prepare(tmp_path, content, label="y", categorical="context")


def test_every_column_that_is_left_out_has_its_reason(tmp_path, capsys):
    columns = {
        "__index_level_0__": range(6),
        "props": pa.array([[("k", 1)]] * 6, pa.map_(pa.string(), pa.int64())),
        "geo": [{"city": "x"}] * 5 + [None],
        "vector": ["[0.5, 0.25]", "[1.5]"] * 3,
        "extra": ['{"a": 1}'] * 6,
        "day": [datetime.date(2024, 1, 1)] * 6,
        "paid": ["15 Jan 2024", "1-Feb-24", "March 3, 2024"] * 2,
    }
    table = pa.table(TABLE.to_pydict() | columns)
    (tmp_path / "in").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "in/1")
    pyarrow.parquet.write_table(table.append_column("new", table["y"]), tmp_path / "in/2")
    data = prepare(tmp_path, tmp_path / "in", label="y", ignore="country")
    assert [
        line.removeprefix("Left out: ").replace(" ('props')", "") for line in left_out(data)
    ] == [
        "country (in data.ignore)",
        "__index_level_0__ (a data frame's index)",
        "props (of type map<string, int64>: for weighted ids, "
        "+data.per_column.props={weighted:true})",
        "geo (of objects: name a field, as in geo.city)",
        "vector (of lists of unequal length: if they weigh ids, "
        "+data.per_column.IDS={weights:vector})",
        "extra (of objects, or of lists of lists)",
        "day, paid (a time)",
        "new (not in the first file)",
    ]
    data = prepare(tmp_path, tmp_path / "in/1", label="y", categorical="geo.city", eval_fraction=0)
    assert decoded(data, "geo_city") == [*"xxxxx", ""]
    summary.show(data.folder)
    assert "Left out: user, country, vector, extra, day, paid (not named" in capsys.readouterr().err
    with pytest.raises(ShardwrightError, match=r"'props' is of type map.* holds no ids"):
        prepare(tmp_path, tmp_path / "in", label="y", categorical="props")


@pytest.mark.parametrize(
    ("cell", "role", "warning"),
    [
        (lambda t, w: f"t{t[0]}={w:.4f}|t{t[1]}=0.5", "multi_valued", "id:weight pairs .* 20 ids"),
        (lambda t, w: f"t{t[0]}:{w:.1f}", "categorical", "id:weight pairs .* 20 ids"),
        (lambda t, w: f"t{t[0]}:{w:.4f}|t{t[1]}:0.5", "multi_valued", None),
        (lambda t, w: f"t{t[0]};t{t[1]}", "categorical", "only 20 distinct parts"),
        (lambda t, w: f"t{t[0]}:{t[1]}", "multi_valued", "If the number is a weight"),
        (lambda t, w: f"['t{t[0]}']", "categorical", "holds lists .* data.multi_valued"),
        (lambda t, w: f"t{t[0]}|t{t[1]}", "multi_valued", None),
        (lambda t, w: f"item:{t[0] * 20 + t[1]}", "categorical", None),
    ],
)
def test_structure_inside_cells_is_reported(cell, role, warning, tmp_path):
    rng = random.Random(0)
    rows = [f"{n % 2},{cell(rng.sample(range(20), 2), rng.random())}\n" for n in range(900)]
    data = prepare(tmp_path, "y,tags\n" + "".join(rows), label="y", **{role: "tags"})
    warnings = summary.warnings_of(data.folder)
    assert len(warnings) == bool(warning)
    assert all(re.search(warning, found) for found in warnings)


def test_positive_labels_are_named(tmp_path):
    content = "39, a, <=50K\n50, b, >50K\n25, a, <=50K.\n28, b, >50K.\n"
    keys = {"columns": ["age", "job", "income"], "label": "income"}
    with pytest.raises(ShardwrightError, match=r"'<=50K', not 0 or 1 .*data\.label_positive"):
        prepare(tmp_path, content.replace(", ", ","), **keys)
    typed = ["data=table", "data.path=x", "data.label=y", "data.label_positive=[>50K,>50K.]"]
    data = prepare(tmp_path, content, label_positive=load_config(typed).data.label_positive, **keys)
    assert all_rows(data).labels[:, 0].tolist() == [0, 1, 0, 1] and not summary.warnings_of(
        data.folder
    )
    assert "'>50K.' counts as 0" in said(prepare(tmp_path, content, label_positive=">50K", **keys))
    with pytest.raises(ShardwrightError, match=r"no row has the label 'rich'\. 'income' holds '<="):
        prepare(tmp_path, content, label_positive="rich", **keys)
    with pytest.raises(ShardwrightError, match="line 5: 'income' is empty"):
        prepare(tmp_path, content + "1,a,\n", label_positive=">50K", **keys)
    with pytest.raises(ShardwrightError, match="not both"):
        load_config([*typed, "data.label_threshold=1"])


def test_adult_reads_as_it_is(shared, tmp_path):
    data = prepare(
        tmp_path,
        shared / "data/adult/adult.train.gz",
        eval_path=str(shared / "data/adult/adult.test.gz"),
        columns=[*"abcdefghijklmn", "income"],
        label="income",
        label_positive=[">50K", ">50K."],
    )
    labels = all_rows(data).labels[:, 0]
    assert (labels[:32_561].sum(), labels[32_561:].sum(), len(labels)) == (7841, 3846, 48_842)


def test_headers_that_state_their_types(tmp_path):
    content = "user_id:token\tgenres:token_seq\tyear:float\trating:float\ttimestamp:float\n"
    content += "196\tWar Drama\t1995\t4\t881250949\n186\tWar\t1996\t1\t891717742\n"
    data = prepare(tmp_path, content, label="rating:float", label_threshold=4, eval_fraction=0)
    assert read_encoding(data.folder).roles.numeric == ("year:float",)
    assert {name: set(ids) for name, ids in vocabularies(data).items()} == {
        "user_id:token": {"196", "186"},
        "genres:token_seq": {"War", "Drama"},
    }


def test_columns_that_would_share_a_name(tmp_path):
    with pytest.raises(ShardwrightError, match=r"'a\.b' and 'a_b' would both .* data\.ignore"):
        prepare(tmp_path, "y,a.b,a_b\n1,x,y\n", label="y")


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["café", "€5", "Åse “ß”"])
def test_two_rows_in_each_encoding(name, encoding, tmp_path):
    text = f"y,id\n1,{name}\n0,{name}"
    path = tmp_path / "rows"
    path.write_bytes(text.encode(encoding))
    assert vocabularies(prepare(tmp_path, path, label="y")) == {"id": [name]}
    assert [paragraph for _, paragraph in paragraphs([path])] == text.split("\n")
    assert read_text(str(path), "key") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_after_20_mb(encoding, tmp_path):
    path = tmp_path / "rows"
    text = "y,id,note\n" + f"0,a,{'x' * 1000}\n" * 21_000 + "1,José,\n"
    path.write_bytes(text.encode(encoding))
    data = prepare(tmp_path, path, label="y", categorical="id", eval_fraction=0)
    assert set(vocabularies(data)["id"]) == {"a", "José"}
    assert list(paragraphs([path]))[-1][1] == "1,José,"
    assert read_text(str(path), "key") == text


def test_every_byte_of_windows_1252_reads():
    for byte in range(128, 256):
        line = b"a,%c,b\n" % byte
        assert as_text(line) == line.decode("cp1252", "backslashreplace")


def test_text_that_is_separated_by_a_control_character_reads():
    assert as_text("a\1é\1b\n".encode()) == "a\1é\1b\n"
