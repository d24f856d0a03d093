"""Reading table files, and turning their columns into features."""

import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.trainer.data.click import prepared
from shardwright.trainer.data.click.encode import vocabulary
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.encode.vocabulary import read_vocabulary
from shardwright.trainer.data.click.prepared import open_files
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.formats import lines
from shardwright.trainer.tasks.click.standalone.cells import key_of, scramble
from tests.support.preparing import all_rows, prepare

CLEAN = "label,user id,tags,price\n1,007,a|b,1.5\n0,7,,\n0,café,b,-2\n1,007,c|a|b,30\n1,new,z|a,4\n"
ROLES = {"numeric": ["price"], "categorical": ["user id"], "multi_valued": ["tags"]}
JSON_LINES = "\n".join(
    map(
        json.dumps,
        [
            {"label": True, "user id": "007", "tags": ["a", "b"], "price": 1.5},
            {"user id": 7, "label": 0, "tags": None, "more": {"a": [1]}},
            {"label": 0, "user id": "café", "tags": ["b"], "price": "-2"},
            {"label": 1, "user id": "007", "tags": ["c", "a", "b"], "price": 30},
            {"label": 1, "user id": "new", "tags": ["z", "a"], "price": 4},
        ],
    )
)


def read(folder, content, **keys):
    data = prepare(folder, content, **{"label": "label", "eval_fraction": 0.2, **ROLES} | keys)
    return data.shape, all_rows(data)


def parquet():
    columns = {
        "label": [True, False, False, True, True],
        "user id": ["007", "7", "café", "007", "new"],
        "tags": [["a", "b"], None, ["b"], ["c", "a", "b"], ["z", "a"]],
        "price": [1.5, None, -2, 30, 4],
    }
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def test_a_clean_file_gives_its_labels_ids_and_scaled_numbers(tmp_path):
    shape, (labels, numeric, ids, lengths, *_) = read(tmp_path, CLEAN)
    assert (shape.train_rows, shape.eval_rows) == (4, 1)
    assert [feature.rows for feature in shape.features] == [4, 4]  # nothing from the last row
    assert labels[:, 0].tolist() == [1, 0, 0, 1, 1]
    assert lengths.tolist() == [[1] * 5, [2, 0, 1, 3, 2]]
    users, (a, b, b_again, c, *_, unseen, a_again) = ids[:5], ids[5:]
    assert users[0] == users[3] and sorted(users[:3]) == [1, 2, 3] and users[4] == 0
    assert sorted([a, b, c]) == [1, 2, 3] and (a_again, b_again, unseen) == (a, b, 0)
    logs = np.array([np.log(2.5), -np.log(3), np.log(31)])
    assert numeric[[0, 2, 3], 0] == pytest.approx((logs - logs.mean()) / logs.std(), abs=1e-6)
    assert numeric[1].tolist() == [0, 1] and numeric[:, 1].sum() == 1


VARIANTS = {
    "tsv": CLEAN.replace(",", "\t"),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": parquet(),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Clicks, May\n\n" + CLEAN,
    "header case": CLEAN.replace("label,user id", " Label ,USER_ID"),
    "blank rows": CLEAN.replace("\n0,7", "\n\n,,,\n  \n0,7"),
    "quotes and spaces": CLEAN.replace("007", '"007"').replace(",b,", ", b ,"),
    "words": CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,").replace(",,", ",,NA"),
    "json lines": JSON_LINES,
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "double colons": CLEAN.replace(",", "::"),
    "old mac": CLEAN.replace("\n", "\r"),
    "minus one": CLEAN.replace("\n0,", "\n-1,"),
    "pandas": "," + CLEAN.strip().replace("\n", "\n9,").replace(",7,", ",7.0,"),
    "no last newline": CLEAN.strip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_files_read_like_the_clean_one(variant, tmp_path):
    (shape, rows), (clean_shape, clean_rows) = (
        read(tmp_path, c) for c in (VARIANTS[variant], CLEAN)
    )
    assert shape == clean_shape
    np.testing.assert_equal(rows, clean_rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("tags", "tag"),
            "data.multi_valued: .* no column 'tags'. Did you mean 'tag'",
        ),
        (CLEAN.replace("\n0,7", "\n0.5,7"), "line 3: 'label' is '0.5', not 0 or 1"),
        (CLEAN.replace("\n0,7", "\n,7"), "line 3: 'label' is empty"),
        (CLEAN.replace("30", "$30"), r"line 5: 'price' is '\$30', not a number"),
        (CLEAN.replace("30", "1e999"), "too large"),
        (CLEAN.replace("0,7,,", "0,7"), "line 3: 2 fields where 4 are expected"),
        (CLEAN.replace("price", "price,label"), "2 columns named 'label'"),
        (CLEAN.splitlines()[0], "holds no rows"),
        ("", "holds no rows"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot read"),
        ("x" * 5_000_000, "longer than 4,194,304 bytes"),
        (CLEAN + "1,a" * 2_000_000, "line 7: longer than"),
        (CLEAN + '1,"a,b,1\n0,c,d,2\n', "line 7: a quote is never closed"),
        (CLEAN.replace("café", '"a\n\nb"').replace("\n0,7", "\n\n,\n0,7") + "x,a,,", "line 11: "),
        (CLEAN.replace("\n0,7", "\n-1,7"), "both 0 and -1"),
        (CLEAN.replace("new", "1.23457E+18"), "line 6: .* lost digits"),
        (CLEAN + "1,a," + "t|" * 100_001 + ",1", "line 7: .* 100,000 ids a sample"),
        ("a," * 10_001 + "label\n", "10,000 columns"),
        (JSON_LINES.replace('"-2"}', '"-2"'), "line 3: JSON parse error"),
        (JSON_LINES.replace("30", '"x"'), "line 4: 'price' is 'x'"),
        (CLEAN.partition("\n")[2], "data.columns="),
        (CLEAN.replace("0,7,", '0,"7,').replace("new", 'new"'), "line 3: .* only line 6 closes"),
        (
            CLEAN.replace("price", "price,note").replace("\n", ",\n").replace("note,", "note")
            + ",,,,x",
            "line 7: 'label' is empty",
        ),
        (JSON_LINES.replace('"price": 30', '"Price": 30'), "in several ways"),
        (b"PK\x03\x04", "zip or Excel"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_files_name_the_cause(content, message, tmp_path):
    with pytest.raises(ShardwrightError, match=message):
        read(tmp_path, content)


def test_folders_eval_path_and_changed_sources(tmp_path):
    (tmp_path / "days").mkdir()
    for name, rows in {"days/day_10": "1,b\n", "days/day_2": "0,a\n0,a\n", "held": "1,a\n"}.items():
        (tmp_path / name).write_text("y,id\n" + rows)
    (tmp_path / "days/_SUCCESS").write_text("done")
    paths = [f"data.path={tmp_path}/days", f"data.eval_path={tmp_path}/he*"]
    config = load_config(["data=table", "data.label=y", "data.categorical=id", *paths]).data
    data = open_files(config)
    assert (data.shape.train_rows, data.shape.eval_rows) == (3, 1)
    assert data.take(np.arange(4)).labels[:, 0].tolist() == [0, 0, 1, 1]
    (tmp_path / "held").write_text("y,id\n1,a\n0,c\n")
    assert open_files(config).shape.eval_rows == 2
    written = (tmp_path / "held").stat().st_mtime_ns
    (tmp_path / "held").write_text("y,id\n0,a\n1,c\n")  # of the same size
    os.utime(tmp_path / "held", ns=(written + 10**9, written + 10**9))
    assert open_files(config).take(np.arange(3, 5)).labels[:, 0].tolist() == [0, 1]


def test_a_held_out_file_in_the_training_folder_is_not_trained_on(tmp_path):
    (days := tmp_path / "days").mkdir()
    (days / "day_0").write_text("y,id\n0,a\n1,b\n")
    (days / "day_1").write_text("y,id\n1,c\n")
    data = prepare(tmp_path, days, label="y", categorical="id", eval_path=str(days / "day_1"))
    assert (data.shape.train_rows, data.shape.eval_rows) == (2, 1)
    assert all_rows(data).ids[2] == 0


def test_held_out_rows_do_not_move_the_bucket_edges(tmp_path):
    content = "y,age\n" + "".join(f"{age % 2},{age}\n" for age in range(8))
    keys = {"numeric": "age", "per_column": {"age": {"buckets": 2}}, "eval_fraction": 0.5}
    data = prepare(tmp_path, content, label="y", **keys)
    assert all_rows(data).ids.tolist() == [1, 1, 2, 2, 2, 2, 2, 2]


@pytest.mark.slow
def test_the_cache_notices_other_vocabularies_in_the_same_folder(tmp_path):
    (tmp_path / "new.csv").write_text("y,id\n1,a\n0,b\n")
    keys = ["data=table", "data.label=y", "data.categorical=id", f"data.path={tmp_path}/new.csv"]
    for known, expected in (("a", [1, 0]), ("b", [0, 1])):
        earlier = prepare(tmp_path, f"y,id\n0,{known}\n1,{known}\n", label="y", categorical="id")
        shutil.copytree(earlier.folder, tmp_path / "assets", dirs_exist_ok=True)
        data = open_files(load_config(keys).data, Reuse(tmp_path / "assets", scoring=True))
        assert all_rows(data).ids.tolist() == expected


def test_a_file_without_a_header_and_a_threshold(tmp_path):
    bare = CLEAN.partition("\n")[2].replace("0,", "3.5,").replace("1,", "4,").replace(",", "::")
    names = ["label", "user id", "tags", "price"]
    found = read(tmp_path, bare, columns=names, label_threshold=4)
    np.testing.assert_equal(found[1], read(tmp_path, CLEAN)[1])


def test_bad_rows_are_skipped_and_counted_on_request(tmp_path):
    dirty = CLEAN.replace("\n0,7", "\n1,2\nmaybe,a,b,1\n1,a,b,cheap\n0,7")
    keys = {"label": "label", "eval_fraction": 0.2, "skip_malformed": True, **ROLES}
    data = prepare(tmp_path, dirty, **keys)
    np.testing.assert_equal(all_rows(data), read(tmp_path, CLEAN)[1])
    assert "3 malformed rows were left out" in (data.folder / "summary.txt").read_text()


@pytest.mark.parametrize("form", ["csv", "json"])
def test_64_bit_ids_stay_apart(form, tmp_path):
    ids = [2**64 - 1, 2**64 - 2, 2**53 + 1, 2**53, 2**70]
    rows = [f"1,{n}" if form == "csv" else json.dumps({"y": 1, "id": n}) for n in ids]
    content = "\n".join(["y,id"] * (form == "csv") + rows)
    data = prepare(tmp_path, content, label="y", categorical="id", eval_fraction=0)
    words = read_vocabulary(data.folder, 0).to_pylist()
    assert [words[row - 1] for row in all_rows(data).ids] == list(map(str, ids))


@given(
    st.lists(
        st.text()
        | st.integers(-(2**65), 2**65).map(str)
        | st.sampled_from(["07", "-0", "--1", str(-(2**63)), str(2**64)])
    )
)
def test_keys_are_those_of_the_exported_script(words):
    keys, _ = keys_of(pa.array(["skipped", *words], pa.string())[1:])
    assert keys.view(np.uint64).tolist() == list(map(key_of, words))


def test_each_way_to_make_a_feature(tmp_path):
    rows = [
        (n % 2, n // 4 if n < 8 else n, n % 3, f"{n // 4} 9", n, n, 1 + n % 2) for n in range(12)
    ]
    content = "y,item,slot,seen,age,size,w\n" + "\n".join(",".join(map(str, r)) for r in rows)
    per_column = {
        "item": {"min_count": 2, "max_table_rows": 4},
        "seen": {"table": "item", "value_separator": " "},
        "slot": {"ids": "identity"},
        "age": {"buckets": 3},
        "size": {"transform": "none"},
    }
    keys = {"categorical": ["item", "slot"], "multi_valued": "seen", "numeric": ["age", "size"]}
    data = prepare(
        tmp_path, content, label="y", weight="w", eval_fraction=0, per_column=per_column, **keys
    )
    found, words = all_rows(data), [None, *read_vocabulary(data.folder, 0).to_pylist()]
    sizes = {name: (own[0].rows, len(own)) for name, own in data.shape.tables.items()}
    assert sizes == {"item": (4, 2), "slot": (3, 1), "age": (4, 1)}
    item, slot, age, seen = np.split(found.ids, [12, 24, 36])
    assert [words[row] for row in item] == [*"00001111", None, "9", None, None]
    assert [words[row] for row in seen[::2]] == [*"00001111", None, None, None, None]
    assert slot.tolist() == [0, 1, 2] * 4 and age.tolist() == [1] * 4 + [2] * 4 + [3] * 4
    assert found.numeric[:, 0] == pytest.approx((np.arange(12) - 5.5) / np.arange(12).std())
    assert found.weights == pytest.approx([2 / 3, 4 / 3] * 6)
    assert data.shape.labels[0].mean == pytest.approx(2 / 3)
    hashed = prepare(tmp_path, content, label="y", categorical="item", ids="hash", max_table_rows=7)
    assert all_rows(hashed).ids.tolist() == [scramble(row[1]) % 7 for row in rows]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ids": "hash"}, "data.max_table_rows=N"),
        ({"ids": "identity"}, "line 2: 'user id' is '007', not a row"),
        ({"per_column": {"pric": {"buckets": 4}}}, "Did you mean 'price'"),
        ({"per_column": {"tags": {"buckets": 4}}}, "does not apply"),
        (
            {
                "per_column": {
                    "tags": {"table": "user id", "min_count": 2},
                    "user id": {"min_count": 3},
                }
            },
            "differ in min_count",
        ),
        ({"numeric": [], "weight": "price"}, "line 3: 'price' is empty"),
    ],
)
def test_bad_feature_settings_name_the_cause(keys, message, tmp_path):
    with pytest.raises(ShardwrightError, match=message):
        read(tmp_path, CLEAN, **keys)


def test_roles_are_inferred_and_suspects_named(tmp_path):
    rng = np.random.default_rng(0)
    text = ",order,userId,zip,city,tags,price,visits,when,kind,refund,y\n"
    for n in range(400):
        y, user, visits = rng.integers([2, 90, 60])
        text += f"{n},o{n},{user},0{user % 40}1,c{n % 7},a|t{n % 5},{rng.random():.4f},{visits},"
        text += f"2020-01-{1 + n % 9:02},,{y * (3 + rng.random())},{y}\n"
    data = prepare(tmp_path, text, label="y")
    assert vars(prepared.read_encoding(data.folder).roles) == {
        "numeric": ("price", "visits", "refund"),
        "categorical": ("userId", "zip", "city", "visits"),
        "multi_valued": ("tags",),
        "weighted": (),
        "vectors": (),
    }
    said = (data.folder / "summary.txt").read_text()
    assert [line for line in said.splitlines() if line.startswith("warning")] == [
        "warning: 'refund' gives the label away: by itself, it predicts nearly every row",
        "warning: 'order' is unique to each row, and is left out",
    ]
    assert next(line for line in said.splitlines() if "city" in line).split()[1:4] == [
        "categorical",
        "7",
        "0.0%",
    ]


def test_a_point_is_not_guessed_at_beside_decimal_commas(tmp_path):
    with pytest.raises(ShardwrightError, match=r"line 3: 'views' is '1.201'"):
        prepare(
            tmp_path,
            "y;id;p;views\n1;a;0,5;950\n0;b;1;1.201\n",
            label="y",
            categorical="id",
            numeric=["p", "views"],
        )


def test_a_wrong_label_is_not_skipped_away(tmp_path):
    with pytest.raises(ShardwrightError, match=r"most rows .* data.label_threshold"):
        prepare(tmp_path, "y,id\n1,a\n4,b\n5,c\n", label="y", skip_malformed=True)


def test_inference_on_parquet_types_and_an_empty_first_shard(tmp_path):
    columns = {
        "y": [True, False] * 2,
        "uuid": pa.array([bytes([200 + n]) * 16 for n in range(3)] + [None], pa.binary(16)),
        "view": pa.array(list("abab"), pa.string_view()),
        "price_per_item": np.array([0.5, 1, 2, 3.5], np.float16),
        "vector": [[0.5, 1.0]] * 4,
        "raw": [b"\xff"] * 4,
    }
    (tmp_path / "in").mkdir()
    for rows in (0, 4):
        pyarrow.parquet.write_table(pa.table(columns)[:rows], tmp_path / f"in/{rows}.parquet")
    data = prepare(tmp_path, tmp_path / "in", label="y", eval_fraction=0)
    roles = prepared.read_encoding(data.folder).roles
    assert (roles.numeric, roles.categorical) == (("price_per_item", "vector"), ("uuid", "view"))
    assert set(read_vocabulary(data.folder, 0).to_pylist()) == {"", "c8" * 16, "c9" * 16, "ca" * 16}


def test_rows_to_score_and_a_warm_start_follow_the_earlier_run(tmp_path):
    keys = {"label": "y", "columns": ["y", "user", "age"], "categorical": "user", "numeric": "age"}
    earlier = prepare(tmp_path, "1,a,3\n0,b,9\n1,a,4\n", **keys)
    scoring = Reuse(earlier.folder, scoring=True, labelled=False)
    for content in ("1,b,9\n1,,\n", "id,user,age\n7,b,9\n8,,\n"):
        assert all_rows(prepare(tmp_path, content, reuse=scoring, **keys)).ids.tolist() == [
            all_rows(earlier).ids[1],
            0,
        ]
    assert len(all_rows(prepare(tmp_path, "b,9\n", reuse=scoring, **keys)).ids) == 1
    with pytest.raises(ShardwrightError, match="'age' is numeric, with transform none, and in"):
        prepare(tmp_path, "1,a,3\n", reuse=Reuse(earlier.folder), transform="none", **keys)


CELLS = st.sampled_from(["a", "b", "", "007", '"x,\ny"', '5" nail', "é", "a|b", "c|a|c"])


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.tuples(CELLS, CELLS, st.integers(-9, 99)), min_size=2, max_size=60), st.data())
def test_the_result_does_not_depend_on_how_work_is_cut(tmp_path_factory, rows, data):
    folder = tmp_path_factory.mktemp("cut")
    content = "label,user id,tags,price\r\n" + "".join(f"1,{a},{b},{c}\r\n" for a, b, c in rows)
    shape, whole = read(folder, content, min_count=2, max_table_rows=5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", data.draw(st.integers(30, 200)))
        patch.setattr(vocabulary, "KEYS_AT_ONCE", 9)
        patch.setattr(prepared, "BLOCK_ROWS", 4)
        patch.setattr(prepared, "HELD_BLOCKS", 2)
        cut = prepare(
            folder,
            content,
            label="label",
            eval_fraction=0.2,
            min_count=2,
            max_table_rows=5,
            **ROLES,
        )
        assert cut.shape == shape and shape.train_rows + shape.eval_rows == len(rows)
        singles = [cut.take(np.array([row])) for row in reversed(range(len(rows)))][::-1]
        np.testing.assert_equal(all_rows(cut).ids, whole.ids)
    assert [row.ids[0] for row in singles] == whole.ids[: len(rows)].tolist()
    assert [tag for row in singles for tag in row.ids[1:]] == whole.ids[len(rows) :].tolist()
    np.testing.assert_allclose([row.numeric[0] for row in singles], whole.numeric, atol=1e-6)
