"""A value is one id whatever file holds it, in training, in scoring and in the exported script."""

import csv
import datetime
import io
import json
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.encode import lists
from shardwright.trainer.data.click.encode.canonical import canonical
from shardwright.trainer.data.click.prepared import order_for, read_encoding
from shardwright.trainer.data.click.rules import LATEST, RULES
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.inference import scoring
from shardwright.trainer.inference.export import export
from shardwright.trainer.tasks.click.standalone.cells import split
from shardwright.trainer.tasks.click.standalone.command import print_scores
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support import commands
from tests.support.preparing import all_rows, prepare, said, vocabularies
from tests.trainer.training import CPU

DAY = datetime.date(2024, 2, 29)
NOON = datetime.datetime(2024, 2, 29, 12, 30, 5, 250000)
UUID = uuid.UUID(int=2**127 + 5)


@pytest.mark.parametrize(
    ("expected", "texts", "arrays"),
    [
        (
            "7",
            ["7.0", "7.00", " 7 "],
            [
                *(pa.array([7]).cast(kind) for kind in ("uint8", "float16", "float32", "float64")),
                pa.array([Decimal("7.000")]),
                pa.array([b"7"], pa.binary(1)),
                pa.array([7]).dictionary_encode(),
                pa.RunEndEncodedArray.from_arrays([1], [7]),
            ],
        ),
        ("0", ["-0.0", "0E-18"], [pa.array([-0.0]), pa.array([0], pa.decimal128(38, 18))]),
        ("true", ["True", "TRUE"], [pa.array([True]), pa.array([1], pa.int8()).cast(pa.bool8())]),
        (
            "2024-02-29",
            ["2024-02-29 00:00:00", "2024-02-29T00:00:00.000Z"],
            [
                pa.array([DAY]),
                pa.array([DAY], pa.date64()),
                pa.array([DAY]).cast(pa.timestamp("ns")),
            ],
        ),
        (
            "2024-02-29T12:30:05.25",
            [str(NOON), NOON.isoformat() + "+00:00"],
            [
                pa.array([NOON], pa.timestamp(unit, zone))
                for unit, zone in (("ms", None), ("ns", "UTC"))
            ],
        ),
        (
            "2024-02-29T13:30:05.25+01:00",
            ["2024-02-29 13:30:05.250000+01:00"],
            [pa.array([NOON], pa.timestamp("us", "+01:00"))],
        ),
        ("12:30:00", [], [pa.array([datetime.time(12, 30)])]),
        (str(UUID), [], [pa.array([UUID.bytes], pa.uuid())]),
        ("", ["NaN"], [pa.array([None]), pa.array([float("nan")]), pa.array([None], pa.int8())]),
        *((text, [], []) for text in ("007", "1.10", "Berlin", "tRUE", "Nan", "NA")),
    ],
)
def test_every_form_of_a_value_has_its_id(expected, texts, arrays):
    for array in (pa.array([expected, *texts]), *arrays):
        assert set(canonical(array, RULES[LATEST]).to_pylist()) == {expected}, array.type


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ('["a b", "c,d", null, "\\u00e9\\""]', ["a b", "c,d", 'é"']),
        ("['a', \"it's\", None]", ["a", "it's"]),
        ("['a' 'b c'\n 'd']", ["a", "b c", "d"]),
        ("[ 1 20 -3]", ["1", "20", "-3"]),
        ("[New York,Paris]", ["New York", "Paris"]),
        ('{a,"b c",NULL}', ["a", "b c"]),
        ("('a',)", ["a"]),
        ("[]", []),
        ("(no genres listed)", ["(no genres listed)"]),
        ("[a]|[b]", ["[a]", "[b]"]),
    ],
)
def test_a_printed_list_is_split_into_items_except_under_the_first_rules(cell, items):
    assert lists.as_lists(pa.array([cell]), "|", RULES[LATEST]).to_pylist() == [items]
    assert lists.as_lists(pa.array([cell]), "|", RULES[1]).to_pylist() == [cell.split("|")]


@given(st.lists(st.text("[]{}()'\"\\,| \n1a.", max_size=9).map(lambda text: f"[{text}]")))
def test_the_exported_script_splits_cells_alike(cells):
    cells += [cell[1:-1] for cell in cells]
    ours = lists.as_lists(pa.array(cells, pa.string()), "|", RULES[LATEST]).to_pylist()
    assert ours == [split(cell, "|", printed_lists=True) for cell in cells]


# The values of each column, the Arrow types that can hold them, and ways to print them.
WHOLE = [0, 7, -3, 260, 2**24 - 1]
NUMERIC_TYPES = [pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.decimal128(38, 18)]
NUMERALS = [str, "{:.1f}".format, "{:.2f}".format]
BOOLEANS = ([True, False], [pa.bool_()], [str, json.dumps, lambda flag: str(flag).upper()])
COLUMNS = {
    "user_id": (WHOLE, NUMERIC_TYPES, NUMERALS),
    "hashed": (WHOLE, NUMERIC_TYPES, NUMERALS),
    "slot": ([0, 1, 4], [pa.uint8(), pa.float16(), pa.decimal128(25, 2)], NUMERALS),
    "mobile": BOOLEANS,
    "member": BOOLEANS,
    "day": (
        [DAY, datetime.date(1999, 1, 2)],
        [pa.date32(), pa.timestamp("ms"), pa.timestamp("ns", "UTC")],
        [str, "{} 00:00:00".format],
    ),
    "city": (
        ["007", "7", "Köln", "köln", 'a,"b"'],
        [pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
        [str],
    ),
    "tags": (
        [[], [7], [260, 7, 0]],
        [pa.list_(pa.int16()), pa.large_list(pa.float64()), pa.list_(pa.string())],
        [
            json.dumps,
            lambda tags: "|".join(map(str, tags)),
            lambda tags: str(np.array(tags, float)),
            lambda tags: "{" + ",".join(map(str, tags)) + "}",
        ],
    ),
    "price": ([0.25, 3.0, -40.5], [pa.float32(), pa.decimal128(9, 2)], [str, "{:.2f}".format]),
    "share": ([0.1, 0.7, 0.9], [pa.float32(), pa.decimal128(9, 2)], [str]),
}
PER_COLUMN = {
    "hashed": {"ids": "hash", "max_table_rows": 11},
    "slot": {"ids": "identity"},
    "member": {"ids": "dynamic"},
    "day": {"ids": "vocabulary"},
    "share": {"buckets": [0.7]},
}
KEYS = {
    "label": "y",
    "categorical": ["user_id", "hashed", "slot", "mobile", "member", "day", "city"],
    "multi_valued": ["tags"],
    "numeric": ["price", "share"],
    "per_column": PER_COLUMN,
}
ROWS = st.fixed_dictionaries(
    {"y": st.integers(0, 1)}
    | {
        name: st.sampled_from(values if name == "slot" else [*values, None])
        for name, (values, _, _) in COLUMNS.items()
    }
    | {"user_id": st.sampled_from([*WHOLE, None]) | st.integers(-(2**23), 2**23)}
)


def as_csv(rows, choose):
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["y", *COLUMNS])
    printers = {name: choose(printers) for name, (_, _, printers) in COLUMNS.items()}
    for row in rows:
        cells = ["" if row[name] is None else printers[name](row[name]) for name in COLUMNS]
        writer.writerow([row["y"], *cells])
    return text.getvalue()


def as_arrow(rows, choose, write):
    columns = {"y": pa.array([row["y"] for row in rows])}
    for name, (values, types, _) in COLUMNS.items():
        kind = choose(types)
        column = pa.array([row[name] for row in rows], pa.array(values).type)
        columns[name] = column.cast(kind)
    sink = pa.BufferOutputStream()
    write(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def every_form(rows, choose):
    return [
        as_csv(rows, choose),
        "\n".join(json.dumps(row, default=str) for row in rows),
        as_arrow(rows, choose, pyarrow.feather.write_feather),
        as_arrow(rows, choose, pyarrow.parquet.write_table),
        as_arrow(rows, choose, pyarrow.parquet.write_table),
    ]


def sample_rows(count):
    rng = random.Random(0)
    return [
        {"y": rng.randrange(2)} | {name: rng.choice(kind[0]) for name, kind in COLUMNS.items()}
        for _ in range(count)
    ]


class Trained:
    """A run on Parquet, its model, and its export."""

    def __init__(self, folder):
        self.folder = folder
        rows = sample_rows(200)
        content = as_arrow(rows, random.Random(0).choice, pyarrow.parquet.write_table)
        (folder / "rows.parquet").write_bytes(content)
        self.overrides = ["data=table", "model.init_std=0.5", "watch.tensorboard=false"]
        for key, value in KEYS.items():
            self.overrides.append(f"++data.{key}=" + json.dumps(value).replace('"', ""))
        commands.shardwright(
            "train", *self.overrides, "data.path=rows.parquet", "run_dir=run", cwd=folder
        )
        command = load_config([f"run_dir={folder}/run", f"input={folder}/rows.parquet"])
        self.trainer = scoring.restore_trainer(command, Communicator(CPU), "predict")
        self.script = Model(export(command))
        self.assets = next(folder.glob("run/checkpoints/*/assets"))

    def encode(self, content):
        reuse = Reuse(self.assets, scoring=True, labelled=False)
        return prepare(self.folder, content, reuse=reuse, **KEYS)

    def scores(self, content):
        batch = self.trainer.task._batch(all_rows(self.encode(content)))
        with self.trainer.scoring(), torch.no_grad():
            return self.trainer.model(batch)[:, 0].sigmoid().tolist()

    def scores_of_script(self, text, capsys):
        capsys.readouterr()
        print_scores(self.script, io.StringIO(text, newline=None))
        return list(map(float, capsys.readouterr().out.split()[1:]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("ids"))


@settings(max_examples=5, phases=[Phase.generate])  # to shrink a failure takes minutes
@given(st.lists(ROWS, min_size=2, max_size=12), st.data())
def test_a_table_gives_the_same_ids_and_scores_in_every_file(trained, capsys, rows, data):
    forms = every_form(rows, lambda choices: data.draw(st.sampled_from(choices)))
    fresh = [prepare(trained.folder, form, eval_fraction=0, **KEYS) for form in forms]
    expected = trained.scores(forms[0])
    for form, prepared in zip(forms[1:], fresh[1:], strict=True):
        assert vocabularies(prepared) == vocabularies(fresh[0])
        np.testing.assert_equal(all_rows(prepared), all_rows(fresh[0]))
        assert trained.scores(form) == expected
    assert trained.scores_of_script(forms[0], capsys) == pytest.approx(expected, abs=1e-6)


def test_files_of_one_folder_may_differ_in_type_and_get_the_same_roles(tmp_path):
    forms = every_form(sample_rows(150), random.Random(1).choice)
    (tmp_path / "all").mkdir()
    for number, form in enumerate(forms):
        (tmp_path / f"all/{number}").write_bytes(form.encode() if isinstance(form, str) else form)
    prepared = [prepare(tmp_path, form, label="y") for form in (*forms, tmp_path / "all")]
    [roles] = {read_encoding(data.folder).roles for data in prepared}
    assert (roles.numeric, roles.multi_valued) == (("price", "share"), ("tags",))
    assert all(vocabularies(data) == vocabularies(prepared[0]) for data in prepared)


HEADER = "y," + ",".join(COLUMNS) + "\n"
GOOD = "1,7,7,1,True,FALSE,2024-02-29,Köln,7|0,3,0.7\n"


@pytest.mark.parametrize(
    ("row", "refusal"),
    [
        (",,,,,,,,,,\n,,\n\n  \n", None),
        (GOOD.replace(",3,", ",\N{MINUS SIGN}3,"), None),
        (GOOD.replace(",3,", ",True,"), None),
        (
            GOOD.replace("1,7,", "1,1.23E+18,"),
            "line 3: 'user_id' is '1.23E.18', an id that has lost",
        ),
        (GOOD.replace(",3,", ",1_000,"), "line 3: 'price' is '1_000', not a number"),
        (GOOD.replace(",3,", ",1e999,"), "line 3: 'price' is '1e999', too large"),
        (GOOD.replace(",1,True", ",-1,True"), "line 3: 'slot' is '-1', not a row from 0 to 4"),
        ("1,7\n", "line 3: 2 fields where 11 are expected"),
    ],
)
def test_the_exported_script_skips_and_refuses_as_predict_does(trained, capsys, row, refusal):
    text = HEADER + GOOD + row + GOOD
    if refusal is None:
        theirs = trained.scores_of_script(text, capsys)
        assert theirs == pytest.approx(trained.scores(text), abs=1e-6)
        return
    with pytest.raises(ShardwrightError, match=refusal):
        trained.scores(text)
    with pytest.raises(ValueError, match=refusal):
        trained.scores_of_script(text, capsys)


def test_an_id_in_another_spelling_is_warned_of(trained, capsys):
    text = HEADER + GOOD.replace("1,7,", "1,007,") * 3 + GOOD
    data = trained.encode(text)
    assert "Unknown ids in the scored rows: user_id 75.0%, hashed 0.0%, slot 0.0%," in said(data)
    [warning] = summary.warnings_of(data.folder)
    assert warning.startswith("75.0% of the ids in 'user_id' are unknown to the run, against 0.0%")
    trained.script = Model(trained.folder / "run/export")
    trained.scores_of_script(text, capsys)
    shares, warning = trained.script.unknown_ids()
    assert "user_id 75.0%" in shares and "75.0% of the ids in 'user_id'" in warning


def test_a_warm_start_on_new_users_warns_with_the_remedy(trained):
    rows = [row | {"user_id": 1000 + row["user_id"]} for row in sample_rows(60)]
    (trained.folder / "next.csv").write_text(as_csv(rows, random.Random(0).choice))
    settings = ["data.path=next.csv", "checkpoint.warm_start=run", "run_dir=next"]
    done = commands.shardwright("train", *trained.overrides, *settings, cwd=trained.folder)
    [warning] = commands.summary(trained.folder / "next")["warnings"]
    assert "100.0% of the ids in 'user_id'" in warning and "checkpoint.continue_from" in warning
    assert f"warning: {warning}" in done.stderr
    assert "training rows: user_id 100.0%, mobile 0.0%" in done.stdout
    assert commands.summary(trained.folder / "run")["warnings"] == []


@pytest.mark.parametrize("ids", ["vocabulary", "hash", "identity", "dynamic"])
def test_unknown_ids_are_counted_in_every_kind_of_table(ids, tmp_path):
    def users(numbers):
        return "y,user\n" + "".join(f"{number % 2},{number}\n" for number in numbers)

    def share(data):
        line = next(line for line in said(data).splitlines() if line.startswith("Unknown"))
        return float(line.split()[-1].removesuffix("%"))

    keys = {"label": "y", "categorical": "user", "ids": ids, "max_table_rows": 10**5}
    run = prepare(tmp_path, users([*range(27_000), *range(24_600, 27_600)]), **keys)
    assert share(run) == pytest.approx(20, abs=0 if ids == "vocabulary" else 5)
    reuse = Reuse(run.folder, scoring=True)
    for start, expected in ((19_500, 25), (25_000, 80)):
        scored = prepare(tmp_path, users(range(start, start + 10_000)), reuse=reuse, **keys)
        assert share(scored) == pytest.approx(expected, abs=0 if ids == "vocabulary" else 5)
        assert ("are unknown to the run" in said(scored)) == (expected == 80)


def test_a_run_keeps_its_rules_and_a_new_one_takes_the_latest(tmp_path):
    content = "y,mobile\n1,True\n0,true\n"
    keys = {"label": "y", "categorical": "mobile", "eval_fraction": 0}
    for rules, known in ((1, {"True", "true"}), (2, {"true"})):
        earlier = prepare(tmp_path, content, rules=rules, **keys)
        assert set(vocabularies(earlier)["mobile"]) == known
        warm = prepare(tmp_path, "y,mobile\n1,TRUE\n", reuse=Reuse(earlier.folder), **keys)
        assert read_encoding(warm.folder).rules == rules
        assert all_rows(warm).ids.tolist() == [rules - 1]
    config = load_config(["data=table", f"data.path={__file__}", "data.label=y"]).data
    assert order_for(config, None)[0] != order_for(config, None, rules=1)[0]
    meta = warm.folder / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"rules": LATEST + 1}))
    with pytest.raises(ShardwrightError, match="later release"):
        read_encoding(warm.folder)
