"""Narrow tables, deltas, and the predictor that applies them."""

import json
import os
import shutil
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from shardwright.errors import ShardwrightError
from shardwright.trainer.tasks.click.export_tables import SourceTable, encoded
from shardwright.trainer.tasks.click.standalone.model import Model
from shardwright.trainer.tasks.click.standalone.table_rows import TableRows, decoded
from tests.support.commands import ROOT, call
from tests.support.days import day_rows, exported, settings, succeed, write_days
from tests.trainer.predicting import scores

ROWS = [row for day in range(4) for row in day_rows(day)]
KINDS = {
    "vocabulary": ["data.numeric=x", "model=deepfm"],
    "dynamic": ["data.ids=dynamic", "data.expire_after=5"],
}
OWN = "model._target_=tests.support.rankers.Tied"


def trained_days(folder, kind):
    for day in range(3):
        given = settings(write_days(folder / f"{day}.csv", day))
        given = [key for key in given if kind == "dynamic" or not key.startswith("model.")]
        given += [*KINDS[kind], f"run_dir={folder}/{day}"]
        succeed("train", given + [f"checkpoint.continue_from={folder}/{day - 1}"] * (day > 0))
    return folder


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Three runs, the first one's export, and a delta for each of the others."""
    folder = trained_days(tmp_path_factory.mktemp("days"), "vocabulary")
    exported(folder / "0", folder / "base")
    exported(folder / "1", folder / "delta_1", f"export.since={folder}/base")
    exported(folder / "2", folder / "delta_2", f"export.since={folder}/delta_1")
    return folder


def test_a_base_and_its_deltas_score_as_the_run_and_bit_for_bit_as_a_whole_export(days, tmp_path):
    model = Model(str(days / "base"), days / "delta_1")
    model.apply(str(days / "delta_2"))
    whole = Model(exported(days / "2", tmp_path / "whole"))
    assert model(ROWS) == whole(ROWS) != Model(days / "base")(ROWS) and model.id == whole.id
    rows = write_days(tmp_path / "rows.csv", 0, 1, 2, 3)
    succeed("predict", [f"run_dir={days}/2", f"input={rows}", f"to={tmp_path}/scores.csv"])
    assert model(ROWS) == pytest.approx(scores((tmp_path / "scores.csv").read_text()), abs=1e-6)
    new_users = {row["user"] for row in day_rows(2)} - {row["user"] for row in ROWS[:120]}
    assert set(json.loads((days / "delta_2/vocabulary_0.json").read_text())) == set(
        map(str, new_users)
    )
    assert len(load_file(days / "delta_2/table_0.safetensors")["ids"]) <= 21

    blocked = tmp_path / "blocked"  # the script may import nothing of ours
    blocked.mkdir()
    (blocked / "shardwright.py").write_text("raise ImportError")
    command = sys.executable, days / "base/predict.py", rows, days / "delta_1", days / "delta_2"
    shown = call(*command, env=os.environ | {"PYTHONPATH": str(blocked)}, cwd=tmp_path)
    assert list(map(float, shown.stdout.split()[1:])) == pytest.approx(model(ROWS), abs=1e-6)


@pytest.mark.slow
def test_narrow_deltas_of_dynamic_tables_drop_keys(tmp_path, capsys):
    days = trained_days(tmp_path, "dynamic")
    exact = Model(exported(days / "2", days / "fp32"))(day_rows(2))
    for precision in ("int8", "bf16"):
        key = f"export.precision={precision}"
        model = Model(exported(days / "0", days / f"{precision}_0", key))
        for day in (1, 2):
            since = f"export.since={days}/{precision}_{day - 1}"
            model.apply(exported(days / str(day), days / f"{precision}_{day}", since))
        assert model(ROWS) == Model(exported(days / "2", days / precision, key))(ROWS)
        assert len(load_file(days / f"{precision}_2/table_0.safetensors")["dropped"]) > 0
        changes = abs(np.array(model(day_rows(2))) - exact)
        reported = json.loads((days / f"{precision}_2/model.json").read_text())["score_change"]
        assert 0 < changes.max() == pytest.approx(reported["largest"], abs=1e-6)
        assert f"In {precision}, the scores of 60 training rows move" in capsys.readouterr().out


@pytest.mark.slow
def test_a_table_that_the_model_reads_itself_takes_deltas_too(tmp_path):
    keys = ["data.ids=hash", "data.max_table_rows=50", OWN]
    for day in range(2):
        given = [k for k in settings(write_days(tmp_path / f"{day}.csv", day)) if "model." not in k]
        given += [f"checkpoint.continue_from={tmp_path}/0"] * day
        succeed("train", [*given, *keys, f"run_dir={tmp_path}/{day}"])
    base = exported(tmp_path / "0", tmp_path / "base", OWN)
    delta = exported(tmp_path / "1", tmp_path / "delta", f"export.since={base}", OWN)
    whole = exported(tmp_path / "1", tmp_path / "whole", OWN)
    assert json.loads((whole / "model.json").read_text())["whole_tables"]
    assert Model(base, delta)(ROWS) == Model(whole)(ROWS) != Model(base)(ROWS)


def test_a_delta_is_refused_on_any_other_base_and_changes_nothing(days, tmp_path):
    model = Model(days / "base")
    before = model(ROWS)
    cut = shutil.copytree(days / "delta_1", tmp_path / "cut")
    os.truncate(cut / "table_1.safetensors", 10)
    for folder, message in (("delta_2", "in order"), ("base", "whole export"), (cut, "cut short")):
        with pytest.raises((ValueError, OSError), match=message):
            model.apply(days / folder)
    assert model(ROWS) == before
    with pytest.raises(ValueError, match="is a delta: load"):
        Model(days / "delta_1")


def test_what_cannot_be_a_base(days, tmp_path):
    succeed(
        "train", [*settings(days / "1.csv"), *KINDS["vocabulary"][:1], f"run_dir={tmp_path}/run"]
    )
    alone = shutil.copytree(days / "delta_1", tmp_path / "alone/delta")
    released = ROOT / "tests/stored/format_1/export"
    for run, keys, message in (
        (tmp_path / "run", [f"export.since={days}/base"], "does not continue it"),
        (days / "2", [f"export.since={days}/base", "export.precision=int8"], "in fp32, not int8"),
        (days / "2", [f"export.since={alone}"], "there is no export in .*alone/base"),
        (days / "2", [f"export.since={released}"], "another format"),
    ):
        with pytest.raises(ShardwrightError, match=message):
            exported(run, tmp_path / "delta", *keys)
        assert not (tmp_path / "delta").exists()


def test_each_call_sees_one_version_while_deltas_are_applied(days):
    deltas = [days / "delta_1", days / "delta_2"]
    versions = [Model(days / "base", *deltas[:count])(ROWS) for count in range(3)]
    model = Model(days / "base")
    applying = threading.Thread(target=lambda: list(map(model.apply, deltas)))
    seen = [versions.index(model(ROWS))]
    applying.start()
    while applying.is_alive():
        seen.append(versions.index(model(ROWS)))
    seen.append(versions.index(model(ROWS)))
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 2)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=9))
def test_int8_is_within_half_a_step_of_each_value(values):
    rows = torch.tensor([values])
    error = (decoded(encoded(rows, "int8"), slice(None)) - rows).abs().max()
    assert error <= rows.abs().max() / 253.9 + 1e-40


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_bytes_of_narrow_tables_and_of_deltas(tmp_path, dynamic):
    torch.manual_seed(0)
    tensors = {"weight": torch.randn(20_000, 64)}
    tensors |= {"keys": torch.randperm(20_000) * 7 - 50_000} if dynamic else {}
    save_file(tensors, tmp_path / "before")
    tensors["weight"][::100] += 0.5
    save_file(tensors, tmp_path / "after")
    sizes = {}
    for precision in ("fp32", "int8"):
        SourceTable(tmp_path / "before").write_whole(tmp_path / precision, precision)
        base = TableRows(tmp_path / precision)
        change = SourceTable(tmp_path / "after").write_change(tmp_path / "delta", precision, base)
        sizes[precision] = (tmp_path / precision).stat().st_size
        assert change == (20_000, 200, 0)
        assert (tmp_path / "delta").stat().st_size < 0.03 * sizes[precision]
    assert sizes["int8"] <= 0.3 * sizes["fp32"]


def test_a_table_is_mapped_and_not_read(tmp_path):
    save_file({"weight": torch.ones(2**17, 128)}, tmp_path / "table")
    before = psutil.Process().memory_info().rss
    table = TableRows(tmp_path / "table")
    assert table.take(torch.tensor([5, 70_000])).sum() == 256
    assert psutil.Process().memory_info().rss - before < 2**24


@pytest.mark.slow
def test_the_last_checkpoint_does_not_ship_in_silence_if_another_is_the_best(tmp_path, capsys):
    run = tmp_path / "my run"
    keys = ["train.epochs=8", "train.eval_every=2", "data.eval_fraction=0.4", "optim.dense.lr=0.05"]
    succeed("train", settings(write_days(tmp_path / "0.csv", 0), *keys, f"run_dir={run}"))
    assert "scored best. For that one: shardwright export 'run_dir=" in capsys.readouterr().out
    for command in ("export", "predict"):
        succeed(command, [f"run_dir={run}"])
        assert f"For that one: shardwright {command} " in capsys.readouterr().err
        succeed(command, [f"run_dir='{run}/best'", f"to={tmp_path}/{command}"])
        assert "scored best" not in capsys.readouterr().err
