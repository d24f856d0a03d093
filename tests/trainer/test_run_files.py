"""A run knows its data, and a file that is damaged or cannot be written gives one clear error."""

import json
import os
import shutil

import pytest

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.launch.arguments import Arguments
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint, run_metadata, saved_steps
from shardwright.trainer.inference.scoring import evaluate
from shardwright.trainer.run import Run
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.commands import metrics, summary
from tests.support.days import settings, succeed, write_days
from tests.support.faults import ROWS, cut, outcome, read_only, remove, training, write_table
from tests.support.marks import slow
from tests.trainer.training import CPU, SMALL

LAST = "checkpoints/step_00000003"


@pytest.fixture(scope="module")
def original(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_table(folder / "rows.csv")
    overrides = [*training(folder), "checkpoint.every_steps=2", f"run_dir={folder}/run"]
    assert pool.run(1, outcome, "train", overrides) == [None]
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original / "run", tmp_path / "run")


@pytest.fixture
def command(pool, original, run):
    """Runs a command on the test's copy of the run, and returns its error or None."""

    def call(name, *overrides, **limit):
        job = training(original) if name == "train" else []
        given = [*job, f"run_dir={run}", *overrides]
        return pool.run(1, outcome, name, given, *limit.values())[0]

    return call


def test_held_out_rows_are_scored_only_while_the_data_is_the_same(pool, tmp_path):
    write_table(tmp_path / "rows.csv")
    run = [f"run_dir={tmp_path}/run"]
    pool.run(1, outcome, "train", [*training(tmp_path), *run])
    write_table(tmp_path / "rows.csv")  # saved again, unchanged
    assert pool.run(1, outcome, "evaluate", run) == [None]
    write_table(tmp_path / "rows.csv", ROWS[::-1])
    for name in ("evaluate", "predict"):
        (error,) = pool.run(1, outcome, name, run)
        assert "rows.csv) has changed since the run" in error and "input=FILE" in error
    (tmp_path / "rows.csv").unlink()
    (error,) = pool.run(1, outcome, "evaluate", run)
    assert "rows.csv' does not exist" in error and "input=FILE" in error


@pytest.mark.slow
def test_held_out_rows_are_scored_with_their_own_share_of_unknown_ids(pool, tmp_path, capsys):
    write_table(tmp_path / "rows.csv", [*ROWS[:57], "0,x,1\n", "1,y,1\n", "0,z,1\n"])
    run = f"run_dir={tmp_path}/run"
    assert pool.run(1, outcome, "train", [*training(tmp_path), run]) == [None]
    assert outcome(0, 1, "evaluate", [run]) is None
    assert capsys.readouterr().err.endswith("Unknown ids in the scored rows: user 50.0%\n")


def test_scoring_prepares_its_rows_in_the_cache_that_it_is_given(original, run, tmp_path):
    before = os.listdir(original / "cache")
    argv = [f"run_dir={run}", f"data.cache_dir={tmp_path}/other"]
    config = Arguments("evaluate", "", argv).config_or_show()
    assert evaluate(config, Communicator(CPU)) == 0
    assert len(list(tmp_path.glob("other/[!.]*"))) == 1
    assert os.listdir(original / "cache") == before


@pytest.mark.slow
def test_rows_that_cross_the_split_are_other_data(pool, tmp_path):
    """Hashed ids and unscaled records are then the same bytes as before."""
    hashed = ["data.ids=hash", "data.max_table_rows=50", f"data.eval_path={tmp_path}/eval.csv"]
    overrides = [*training(tmp_path), *hashed, f"run_dir={tmp_path}/run"]
    errors = []
    for split in (50, 40):
        write_table(tmp_path / "rows.csv", ROWS[:split])
        write_table(tmp_path / "eval.csv", ROWS[split:])
        errors += pool.run(1, outcome, "train", overrides)
    assert errors[0] is None and "data.eval_path has changed" in errors[1]


def test_a_resume_checks_the_optimizer_of_each_table(pool, tmp_path):
    sgd = ["optim.tables.name=sgd", "optim.tables.eps=null", f"run_dir={tmp_path}"]

    def train(*per_table):
        overrides = [*SMALL, *sgd, *(f"+optim.per_table.{each}" for each in per_table)]
        return pool.run(1, outcome, "train", overrides)[0]

    assert train("cat_0.name=adam") is None
    # Adam and LAMB have the same state, so one would load into the other.
    assert "optim.per_table.cat_0.name was adam and is now lamb" in train("cat_0.name=lamb")
    assert "optim.per_table.cat_0.name was adam and is now sgd" in train()
    assert "momentum of table 'cat_1' was 0.0" in train("cat_0.name=adam", "cat_1.momentum=0.9")
    assert train("cat_0={name:adam,lr:0.5}", "cat_1.name=sgd") is None


@pytest.mark.slow
def test_a_resume_names_a_setting_that_was_dropped(pool, original, tmp_path):
    common = [*training(original), f"run_dir={tmp_path}", "+data.per_column.x.transform=sqrt"]
    pool.run(1, outcome, "train", [*common, "+data.per_column.user.min_count=1"])
    (error,) = pool.run(1, outcome, "train", common)
    assert "data.per_column.user.min_count was 1 and is now None" in error


@pytest.mark.slow
def test_a_warm_started_run_outlives_its_source(command, run, tmp_path):
    warm = f"checkpoint.warm_start={run}", f"run_dir={tmp_path}/warm"
    assert command("train", *warm) is None
    shutil.rmtree(run)
    assert command("train", *warm, "train.epochs=2") is None
    assert [line["step"] for line in metrics(tmp_path / "warm")] == [1, 2, 3, 4, 5, 6]
    assert "there is no checkpoint" in command("train", warm[0], f"run_dir={tmp_path}/new")


def train_without_cache(rank, size, overrides, cache):
    job = Run(load_config(overrides), Communicator(CPU))
    shutil.rmtree(cache)
    return job.train()


@pytest.mark.slow
def test_a_run_saves_after_the_cache_is_cleared(pool, original, tmp_path):
    shutil.copy(original / "rows.csv", tmp_path)
    overrides = [*training(tmp_path), f"run_dir={tmp_path}/run"]
    assert pool.run(1, train_without_cache, overrides, tmp_path / "cache") == [0]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_00000003"]
    for name in ("meta.json", "vocabulary_0.arrow"):
        ours, theirs = (folder / "run" / LAST / "assets" / name for folder in (tmp_path, original))
        assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("checkpoint.json", cut),
        slow("rank_0.safetensors", remove),
        ("assets/meta.json", cut),
        ("assets/vocabulary_0.arrow", cut),
        ("assets/vocabulary_0.arrow", remove),
    ],
)
def test_a_damaged_checkpoint_is_named_and_another_is_offered(command, run, name, harm):
    harm(run / LAST / name)
    for error in (command("predict"), command("export")):
        assert str(run / LAST / name) in error and "step_00000002" in error
    warm = f"checkpoint.warm_start={run}", f"run_dir={run.parent}/warm"
    assert str(run / LAST / name) in command("train", *warm)
    assert not list(run.glob("*export*")) and not list(run.glob("*predictions*"))


@pytest.mark.parametrize("content", ["[]", '{"format_version": 2}', '{"format_version": 9}'])
def test_a_resume_takes_its_rules_from_whole_assets(original, run, content):
    config = load_config([*training(original), f"run_dir={run}"])
    for checkpoint in saved_steps(run).values():
        (checkpoint / "assets/meta.json").write_text(content)
        assert load_task_spec(config).digest == run_metadata(run / LAST)["data"]


def test_a_best_checkpoint_that_is_gone_is_not_replaced_by_the_last(command, run):
    assert command("train", "train.max_steps=4", "train.eval_every=1", "checkpoint.keep=9") is None
    best = summary(run)["best_step"]
    assert command("train", "train.max_steps=5", "optim.dense.lr=0", "optim.tables.lr=0") is None
    assert summary(run)["best_step"] == best
    shutil.rmtree(saved_steps(run)[best])
    with pytest.raises(ShardwrightError, match=f"step_0000000{best}, is missing"):
        find_checkpoint(f"{run}/best", "run_dir")


def test_a_resume_mends_the_files_that_a_report_needs(command, run):
    for name, harm in (("summary.json", cut), ("plan.json", cut), ("plan.json", remove)):
        harm(run / name)
        error = command("report")
        assert str(run / name) in error and "`train` command writes it anew" in error
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 4, "lo{"step": 5, "loss": 1.0}\n\0\0\xff}\n{}\n{"step": 6, "l')
    cut(run / "config.yaml")
    assert command("train", "train.max_steps=4") is None
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
    remove(run / "metrics.jsonl")
    assert command("report") is None
    assert "4 steps at" in (run / "report.html").read_text()


def train_with_a_log_that_fails(rank, size, overrides, log):
    job = Run(load_config(overrides), Communicator(CPU))
    if rank == 0:
        log.symlink_to("/dev/full")
    with pytest.raises(ShardwrightError) as caught:
        job.train()
    return str(caught.value)


def test_a_run_whose_log_fails_saves_before_it_ends(pool, tmp_path):
    overrides = [*SMALL, "train.log_every=2", f"run_dir={tmp_path}"]
    for error in pool.run(2, train_with_a_log_that_fails, overrides, tmp_path / "metrics.jsonl"):
        assert "metrics.jsonl: No space left on device" in error
    assert list(saved_steps(tmp_path)) == [2]


def test_a_write_that_fails_leaves_what_was_there(command, run):
    outputs = {"predict": "predictions.csv", "report": "report.html"}
    for name in outputs.values():
        (run / name).write_text("earlier")
    before = sorted(run.rglob("*"))
    assert command("predict", f"to={run.parent}/scores.csv") is None  # the rows are now prepared
    for name, file in outputs.items():
        assert f"cannot write {run / file}: File too large" in command(name, largest_file=20)
        assert (run / file).read_text() == "earlier"
    assert f"cannot write {run}/export" in command("export", largest_file=20)
    assert "File too large" in command("train", "train.epochs=2", largest_file=20)
    assert sorted(run.rglob("*")) == before


@pytest.mark.slow
def test_a_read_only_run_is_scored_but_not_trained(command, original, run, tmp_path):
    with read_only(run), read_only(original / "cache"):
        assert "Read-only file system" in command("train", "train.epochs=2")
        for name in ("predict", "export", "report"):
            assert "Read-only file system. to=PATH writes elsewhere" in command(name)
        assert command("predict", f"to={tmp_path}/scores.csv") is None
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 6


def test_predict_refuses_to_overwrite_what_it_reads(command, original, run, tmp_path):
    (tmp_path / "in").mkdir()
    new = shutil.copy(original / "rows.csv", tmp_path / "in")
    (tmp_path / "link.csv").symlink_to(new)
    for *overrides, target in (
        (f"input={tmp_path}/in", new),
        (f"input={tmp_path}/in/*.csv", tmp_path / "link.csv"),
        (f"input={new}", original / "rows.csv"),
        (run / "metrics.jsonl",),
        (run / LAST / "rank_0.safetensors",),
    ):
        assert "would be overwritten" in command("predict", *overrides, f"to={target}")
    shutil.rmtree(run / "checkpoints")
    assert "would be overwritten" in command("report", f"to={original}/rows.csv")


def test_the_exported_script_names_a_file_that_is_damaged(command, run):
    assert command("export") is None
    listed = json.loads((run / "export/model.json").read_text())["file_bytes"]
    assert {*listed, "model.json", "predict.py"} == set(os.listdir(run / "export"))
    for name in (*listed, "model.json"):
        path = run / "export" / name
        content = path.read_bytes()
        for harm in (cut, remove):
            harm(path)
            with pytest.raises(OSError, match=f"{name} is missing or cut short"):
                Model(run / "export")
        path.write_bytes(content)


def test_a_save_that_cannot_be_in_the_background_says_so(tmp_path, capsys):
    given = settings(write_days(tmp_path / "0.csv", 0), "checkpoint.background=true")
    for ids in ("vocabulary", "dynamic"):
        succeed("train", [*given, f"data.ids={ids}", f"run_dir={tmp_path}/{ids}"])
        assert ("checkpoint.background is off" in capsys.readouterr().err) == (ids == "dynamic")
