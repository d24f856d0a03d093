"""Reading files, and the order of rows."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.trainer.data.encode import encode
from shardwright.trainer.data.order import Order
from shardwright.trainer.data.prepared import PreparedClicks, Recipe, open_files
from shardwright.trainer.data.synthetic import SyntheticClicks

CLEAN = "label,user id,tags,price\n1,007,a|b,1.5\n0,7,,\n0,café,b,-2\n1,007,c|a|b,30\n1,new,z|a,4\n"
RECIPE = Recipe("label", ("price",), ("user id",), ("tags",), "|", False, 1, 0.2)


def read(folder, content, recipe=RECIPE):
    """The prepared data of one file, encoded in this process."""
    output = folder / f"prepared{len(list(folder.iterdir()))}"
    output.mkdir()
    (folder / "input").write_bytes(content.encode() if isinstance(content, str) else content)
    encode({"recipe": vars(recipe), "train_files": 1}, [folder / "input"], output)
    data = PreparedClicks(output)
    return data.shape, data.take(np.arange(data.shape.train_rows + data.shape.eval_rows))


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


def test_values(tmp_path):
    shape, (labels, numeric, ids, lengths) = read(tmp_path, CLEAN)
    assert (shape.train_rows, shape.eval_rows) == (4, 1)
    assert [feature.rows for feature in shape.features] == [4, 4]  # nothing from the last row
    assert labels.tolist() == [1, 0, 0, 1, 1]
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
        (CLEAN.replace("\n0,7", "\n0.5,7"), "data row 2: 'label' is '0.5', not 0 or 1"),
        (CLEAN.replace("\n0,7", "\n,7"), "data row 2: 'label' is empty"),
        (CLEAN.replace("30", "$30"), r"data row 4: 'price' is '\$30', not a number"),
        (CLEAN.replace("30", "1e999"), "too large"),
        (CLEAN.replace("0,7,,", "0,7"), "line 3: 2 fields where 4 are expected"),
        (CLEAN.replace("price", "price,label"), "2 columns named 'label'"),
        (CLEAN.splitlines()[0], "holds no rows"),
        ("", "holds no rows"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot read"),
        ("x" * 5_000_000, "longer than 4,194,304 bytes"),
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
    assert data.take(np.arange(4)).labels.tolist() == [0, 0, 1, 1]
    (tmp_path / "held").write_text("y,id\n1,a\n0,c\n")
    assert open_files(config).shape.eval_rows == 2


@given(st.integers(1, 3000), st.integers(1, 700), st.integers(0, 9))
def test_an_epoch_visits_each_row_once(rows, batch_size, seed):
    order = Order(rows, batch_size, seed, shuffle=True)
    steps = order.steps_per_epoch
    first, second = (
        np.concatenate([order.batch(epoch * steps + step)[1] for step in range(steps)]).tolist()
        for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(rows))
    assert rows < 20 or sorted(first) != first != second


def test_synthetic_rows_are_skewed_and_do_not_depend_on_the_batch():
    config = load_config(["data.table_rows=[100000,5]", "data.ids_per_sample=[1,3]"]).data
    data = SyntheticClicks(config, seed=0)
    whole, alone = data.take(np.arange(5000)), data.take(np.array([17]))
    assert alone.ids.tolist() == [whole.ids[17], *whole.ids[5000 + 51 : 5000 + 54]]
    assert alone.labels[0] == whole.labels[17] and (alone.numeric[0] == whole.numeric[17]).all()
    assert np.bincount(whole.ids[:5000]).max() > 200
    assert set(whole.ids[5000:]) == set(range(5))
