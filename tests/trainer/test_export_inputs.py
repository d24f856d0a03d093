"""An export's predictor takes Python's and Arrow's values as it would take a file's."""

import datetime
import decimal
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.days import exported, settings, succeed
from tests.trainer.predicting import scores


def test_typed_values_score_as_a_typed_file_does(tmp_path):
    columns = {
        "whole": lambda n: n % 5 or None,
        "gaps": lambda n: float(n % 5) if n % 3 else float("nan"),
        "flag": lambda n: n % 3 == 0,
        "day": lambda n: datetime.date(2024, 1, 1 + n % 4),
        "at": lambda n: datetime.datetime(2024, 1, 1, n % 4, tzinfo=datetime.UTC),
        "price": lambda n: decimal.Decimal(f"{n % 4 / 4:.2f}"),
        "key": lambda n: uuid.UUID(int=n % 6),
        "raw": lambda n: bytes([60 + 50 * (n % 4)]),
        "shop": lambda n: {"town": f"t{n % 3}"} if n % 7 else None,
        "tags": lambda n: [n % 4, None, 9][: n % 4] if n % 5 else None,
        "x": lambda n: n / 7 if n % 6 else None,
        "vector": lambda n: [n / 3, -n / 5],
        "y": lambda n: n % 2,
    }
    rows = [{name: value(n) for name, value in columns.items()} for n in range(48)]
    liked = [[(f"k{n % 3}", 0.5), ("z", n / 9)] for n in range(48)]
    table = pa.Table.from_pylist(rows).append_column(
        "liked", pa.array(liked, pa.map_(pa.string(), pa.float64()))
    )
    pq.write_table(table, tmp_path / "rows.parquet")
    roles = ["data.categorical=[whole,gaps,flag,day,at,price,key,raw,shop.town]"]
    roles += ["data.multi_valued=[tags,liked]", "+data.per_column.liked={weighted:true}"]
    roles += ["data.numeric=[x,vector]", "data.buckets=3", f"run_dir={tmp_path}/run"]
    succeed("train", settings(tmp_path / "rows.parquet", *roles))
    succeed("predict", [f"run_dir={tmp_path}/run", f"input={tmp_path}/rows.parquet"])
    expected = pytest.approx(scores((tmp_path / "run/predictions.csv").read_text()), abs=1e-6)
    model = Model(exported(tmp_path / "run", tmp_path / "model"))
    dicts = [
        row
        | {"liked": dict(pairs), "vector": np.array(row["vector"]), "flag": np.bool_(row["flag"])}
        for row, pairs in zip(rows, liked, strict=True)
    ]
    assert model(table) == expected and model(table.to_batches()[0]) == expected
    assert model(iter(dicts)) == expected and [model(row) for row in dicts] == expected
    assert model([]) == []
    for change, message in (
        ({"whole": [1, 2]}, r"row 2: 'whole' is \[1, 2\], several values"),
        ({"gaps": 2.0**60}, "lost digits"),
        ({"x": float("inf")}, "too large"),
    ):
        with pytest.raises(ValueError, match=message):
            model([dicts[0], dicts[1] | change])


def test_a_number_finds_the_id_whose_zeros_it_has_lost(tmp_path):
    rows = "".join(f"{n % 2},{['007', '010', '10'][n % 3]},01|02,1\n" for n in range(24))
    (tmp_path / "rows.csv").write_text("y,user,tags,x\n" + rows)
    succeed("train", [*settings(tmp_path / "rows.csv"), f"run_dir={tmp_path}/run"])
    model = Model(exported(tmp_path / "run", tmp_path / "model"))

    def score(user, tags="01|02"):
        return model({"user": user, "tags": tags})

    assert score(7, {1: 0, 2: 0}.keys()) == score("007") != score("7") == score(8)
    assert score(10) == score("10") != score("010")
    with pytest.raises(ValueError, match=r"row 1: 'user' is <object.*no text"):
        score(object())
    with pytest.raises(ValueError, match="row 2: there is no column 'tags'"):
        model([{"user": 7, "tags": ""}, {"user": 7}])
