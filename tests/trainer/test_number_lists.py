"""Weighted ids and vectors, in every form of file."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click import prepared
from shardwright.trainer.data.files import Reuse
from tests.support.preparing import all_rows, as_csv, prepare, said, vocabularies

TAGS = [{"a": 0.5, "b": 2.0}, {}, {"x:y": -1.25}, {"7": 1e-05, "a": 0.0, "b": 3.5}]
VECTORS = [[0.5, -1.0, 2.0], None, [1e-05, 0.25, 3.0], [4.0, 0.0, -2.5]]
COMMON = {"y": [1, 0, 1, 0], "user": list("uvuw"), "more": ["p|q", "q", "", "p"]}
PAIRS = [[f"{tag}:{weight}" for tag, weight in row.items()] for row in TAGS]
IDS = [list(row) for row in TAGS]
WEIGHTS = [list(row.values()) for row in TAGS]
KEYS = {"label": "y", "eval_fraction": 0}
BY_COLUMN = {"per_column": {"tags": {"weights": "w"}}}


def cells(lists, spell):
    return ["" if items is None else spell(items) for items in lists]


def piped(items):
    return "|".join(map(str, items))


def like_numpy(items):
    return str(np.array(items))


def csv_file(spell, **columns):
    return as_csv(COMMON | {name: cells(lists, spell) for name, lists in columns.items()})


def json_lines(**columns):
    return "\n".join(map(json.dumps, pa.table(COMMON | columns).to_pylist()))


def arrow_file(write=pyarrow.parquet.write_table, **columns):
    sink = pa.BufferOutputStream()
    write(pa.table(COMMON | columns), sink)
    return sink.getvalue().to_pybytes()


MAP = pa.array([list(row.items()) or None for row in TAGS], pa.map_(pa.string(), pa.float32()))
FIXED = pa.array(VECTORS, pa.list_(pa.float32(), 3))
FORMS = {
    "cells": (csv_file(piped, tags=PAIRS, v=VECTORS), {}),
    "printed": (csv_file(json.dumps, tags=PAIRS, v=VECTORS), {}),
    "named": (
        csv_file(str, tags=PAIRS, v=VECTORS),
        {"categorical": "user", "multi_valued": ["more", "tags"], "numeric": "v"},
    ),
    "decimal commas": (
        csv_file(piped, tags=PAIRS, v=VECTORS).replace(",", ";").replace(".", ","),
        {},
    ),
    "json lines": (json_lines(tags=PAIRS, v=VECTORS), {}),
    "parquet": (arrow_file(tags=PAIRS, v=VECTORS), {}),
    "map": (arrow_file(tags=MAP, v=VECTORS), {"per_column": {"tags": {"weighted": True}}}),
    "two columns": (csv_file(piped, tags=IDS, w=WEIGHTS, v=VECTORS), BY_COLUMN),
    "two of numpy": (csv_file(like_numpy, tags=IDS, w=WEIGHTS, v=VECTORS), BY_COLUMN),
    "two in json": (json_lines(tags=IDS, w=WEIGHTS, v=VECTORS), BY_COLUMN),
    "two in feather": (
        arrow_file(pyarrow.feather.write_feather, tags=IDS, w=WEIGHTS, v=FIXED),
        BY_COLUMN,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights_and_vectors(form, tmp_path):
    content, keys = FORMS[form]
    data = prepare(tmp_path, content, **KEYS, **keys)
    assert [feature.weighted for feature in data.shape.features] == [False, False, True]
    assert "warning" not in said(data)
    rows = all_rows(data)
    words = [None, *vocabularies(data)["tags"]]
    assert rows.lengths[2].tolist() == [2, 0, 1, 3]
    assert [words[row] for row in rows.ids[8:]] == [tag for row in IDS for tag in row]
    assert rows.id_weights == pytest.approx([1] * 8 + [w for row in WEIGHTS for w in row])
    known = np.array([vector for vector in VECTORS if vector])
    assert data.shape.numeric == 4 and rows.numeric[1].tolist() == [0, 0, 0, 1]
    np.testing.assert_allclose(
        rows.numeric[[0, 2, 3], :3], (known - known.mean(0)) / known.std(0), atol=1e-6
    )
    for reuse in (Reuse(data.folder), Reuse(data.folder, scoring=True, labelled=False)):
        again = all_rows(prepare(tmp_path, content, reuse=reuse, **KEYS, **keys))
        np.testing.assert_equal(again[1:], rows[1:])


@pytest.mark.parametrize("form", ["cells", "named", "map"])
def test_new_rows_are_read_as_the_runs_were_whatever_they_look_like(form, tmp_path):
    content, keys = FORMS[form]
    run = prepare(tmp_path, content, **KEYS, **keys)
    scoring = Reuse(run.folder, scoring=True, labelled=False)
    rows = all_rows(
        prepare(tmp_path, "user,more,tags,v\nu,,b:3|a,\n", reuse=scoring, **KEYS, **keys)
    )
    assert rows.id_weights.tolist() == [1, 3, 1] and rows.numeric.tolist() == [[0, 0, 0, 1]]
    assert rows.ids[1:].tolist() == all_rows(run).ids[[9, 8]].tolist()
    plain = keys | {"per_column": {"tags": {"weighted": False}}}
    with pytest.raises(ShardwrightError, match=r"in the earlier run .*, weighted"):
        prepare(tmp_path, FORMS["cells"][0], reuse=Reuse(run.folder), **KEYS, **plain)


def test_weights_stay_with_their_ids_when_rows_are_ordered_shuffled_and_split(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(prepared, "BLOCK_ROWS", 4)
    monkeypatch.setattr(prepared, "HELD_BLOCKS", 2)
    rng = np.random.default_rng(0)
    bags = [rng.integers(50, size=n % 4) for n in range(60)]
    tags = [piped(f"{tag}:{tag + 0.5}" for tag in bag) for bag in bags]
    content = as_csv({"y": [1] * 60, "t": rng.random(60), "tags": tags})
    data = prepare(tmp_path, content, **KEYS, time="t", ids="identity")
    for numbers in rng.permutation(60).reshape(6, 10):
        for rows in data.take(numbers).split([3, 7]):
            assert rows.id_weights.tolist() == (rows.ids + 0.5).tolist()


def test_whole_numbers_after_a_colon_are_weights_only_when_the_user_says_so(tmp_path):
    content = as_csv({"y": [0, 1] * 20, "tags": [f"t{n % 8}:{n % 5}|u:1" for n in range(40)]})
    guessed = prepare(tmp_path, content, **KEYS)
    assert not guessed.shape.features[0].weighted and "tags.weighted=true" in said(guessed)
    for weighted, ids in ((True, 9), (False, 41)):
        data = prepare(tmp_path, content, **KEYS, per_column={"tags": {"weighted": weighted}})
        assert len(vocabularies(data)["tags"]) == ids and "warning" not in said(data)


def test_which_lists_are_taken_for_vectors(tmp_path):
    lists = {
        "flags": [[0, 1, 0]] * 4,
        "history": [[5, 1, 9]] * 4,
        "sparse": [[0.0, 0.0, 0.5]] * 4,
        "w": WEIGHTS,
    }
    data = prepare(tmp_path, arrow_file(**lists), **KEYS, buckets=4)
    assert data.encoding.roles.vectors == (("flags", 3), ("sparse", 3))
    assert list(data.shape.tables) == ["user", "more", "history"] and "{weights:w}" in said(data)
    earlier = prepare(tmp_path, FORMS["parquet"][0], **KEYS, rules=2)
    assert (earlier.shape.numeric, all_rows(earlier).id_weights) == (0, None)


@pytest.mark.parametrize(
    ("form", "old", "new", "message"),
    [
        ("cells", "b:3.5", "b:much", "line 5: 'tags' .* not id:weight pairs"),
        ("cells", "b:3.5", "b:", "line 5: 'tags' .* not id:weight pairs"),
        ("cells", "b:3.5", ":3.5", "line 5: 'tags' .* not id:weight pairs"),
        ("cells", "b:3.5", "b:1e39", "line 5: 'tags' .* not id:weight pairs"),
        ("cells", "4.0|0.0|", "4.0|", "line 5: 'v' .* not a vector of 3 numbers"),
        ("cells", "4.0|0.0|", "4.0|x|", "line 5: 'v' .* not a vector of 3 numbers"),
        ("two columns", "|3.5", "", "line 5: 'tags' .* another count of weights in 'w'"),
        ("two columns", "|3.5", "|NA", "line 5: 'tags' .* no number in 'w'"),
    ],
)
def test_bad_lists_are_refused_or_skipped(form, old, new, message, tmp_path):
    content, keys = FORMS[form]
    keys = {"per_column": {"tags": {"weighted": True}}} | keys
    keys |= KEYS | {"multi_valued": "tags", "numeric": "v"}
    with pytest.raises(ShardwrightError, match=message):
        prepare(tmp_path, content.replace(old, new), **keys)
    assert (
        prepare(tmp_path, content.replace(old, new), **keys, skip_malformed=True).shape.train_rows
        == 3
    )
