"""A run with every kind of column trains, evaluates, predicts and exports alike."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from shardwright.conf.compose import load_config
from shardwright.trainer.inference.export import export
from shardwright.trainer.tasks.click.standalone.command import print_scores
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support import commands
from tests.support.preparing import as_csv

ROWS = 1500
KEYS = [
    *("data=table", "data.path=log.parquet", "data.label=[liked,spend]", "data.cache_dir=cache"),
    *("+data.per_label.spend={kind:number}", "+data.per_column.seen={weights:seconds}"),
    *("data.group=user", "data.time=when", "data.buckets=4", "model.init_std=0.1"),
    *("train.batch_size=32", "train.epochs=4", "watch.tensorboard=false", "run_dir=run"),
]


def log():
    """Only the weights of the tags tell `liked`, and only the vector tells `spend`."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(ROWS, 2)).round(3)
    vectors = rng.normal(size=(ROWS, 3)).round(3)
    counts = rng.integers(3, size=ROWS)
    return {
        "liked": (weights[:, 0] > weights[:, 1]).astype(int).tolist(),
        "spend": [None if n % 5 == 0 else 50 + 10 * v for n, v in enumerate(vectors[:, 1])],
        "when": rng.permutation(ROWS).tolist(),
        "user": [f"u{n}" for n in rng.integers(9, size=ROWS)],
        "age": rng.integers(20, 50, ROWS).tolist(),
        "tags": [[f"a:{a}", f"b:{b}"] for a, b in weights],
        "seen": [rng.integers(5, size=count).tolist() for count in counts],
        "seconds": [rng.random(count).round(2).tolist() for count in counts],
        "vector": [None if n % 50 == 0 else v for n, v in enumerate(vectors.tolist())],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich")
    pyarrow.parquet.write_table(pa.table(log()), folder / "log.parquet")
    commands.shardwright("train", *KEYS, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def script(folder):
    return Model(export(load_config([f"run_dir={folder}/run"])))


def new_rows(**changes):
    """As CSV, without the labels and the time."""
    columns = {
        name: [json.dumps(cell) if isinstance(cell, list) else cell for cell in cells[:200]]
        for name, cells in log().items()
        if name not in ("liked", "spend", "when")
    }
    for name, cell in changes.items():
        columns[name][1] = cell
    return as_csv(columns)


def test_predict_and_the_exported_script_agree_and_have_learnt(folder, script, capsys):
    text = new_rows(tags="b:2.5|a|new:1|", seen="3|4", seconds="[1e-1 2]", vector="1|NA|0")
    (folder / "new.csv").write_text(text)
    commands.shardwright("predict", "run_dir=run", "input=new.csv", "to=scores.csv", cwd=folder)
    ours = np.loadtxt(folder / "scores.csv", delimiter=",", skiprows=1)
    capsys.readouterr()
    print_scores(script, io.StringIO(text))
    theirs = np.loadtxt(io.StringIO(capsys.readouterr().out), delimiter=",", skiprows=1)
    np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-6)
    liked, spend = (np.array(log()[name][:200], float) for name in ("liked", "spend"))
    assert np.mean((ours[:, 0] > 0.5) == liked) > 0.85
    assert np.nanmean(abs(ours[:, 1] - spend)) < 3  # the mean alone is off by 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tags": "a:much"}, "'tags' is 'a:much'"),
        ({"tags": "a:"}, "'tags' is 'a:', with a weight that is no number"),
        ({"tags": ":1"}, "'tags' is ':1', not id:weight pairs"),
        ({"seen": "1|2", "seconds": "1"}, "'seen' .* another count of weights in 'seconds'"),
        ({"vector": "[1, 2]"}, "'vector' .* not a vector of 3 numbers"),
    ],
)
def test_the_exported_script_refuses_bad_lists(script, changes, message):
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        print_scores(script, io.StringIO(new_rows(**changes)))
