"""Mirrors, data and outputs under a URL, here file://. tests/full has a real S3 server."""

import os
import shutil
import threading

import pytest
import torch

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.launch.arguments import Arguments
from shardwright.trainer.checkpoint.mirror import Mirror
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.checkpoint.stored_run import StoredRun
from shardwright.trainer.data.files import find_files
from shardwright.trainer.remote import store
from shardwright.trainer.remote.downloads import local_copy
from shardwright.trainer.tasks.click.standalone.model import Model
from shardwright.trainer.trainer import Trainer
from tests.support.commands import metrics, shardwright, summary
from tests.support.days import day_rows, exported, settings, stored_tensors, succeed, write_days
from tests.support.faults import cut, outcome


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Eight steps, with a checkpoint after every second."""
    rows = write_days(tmp_path_factory.mktemp("rows") / "0.csv", 0)
    keys = ["train.max_steps=8", "checkpoint.every_steps=2", "data.eval_fraction=0"]
    return settings(f"file://{rows}", *keys, "planner.sharding=row_wise")


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    succeed("train", [*job, f"run_dir={run}"])
    return stored_tensors(run)


@pytest.fixture
def mirrored(job, tmp_path):
    return lambda run, *more: [
        *job,
        f"checkpoint.mirror=file://{tmp_path}/mirror",
        f"run_dir={tmp_path / run}",
        *more,
    ]


def test_a_new_host_resumes_from_the_newest_whole_checkpoint(mirrored, unbroken, tmp_path, capsys):
    succeed("train", mirrored("first", "train.max_steps=6", "checkpoint.background=true"))
    mirror = tmp_path / "mirror"
    assert list(saved_steps(mirror)) == [4, 6] and summary(mirror)["steps"] == 6
    unpublished = shutil.copytree(saved_steps(mirror)[6], mirror / "checkpoints/step_00000007")
    (unpublished / "checkpoint.json").unlink()
    cut(next(saved_steps(mirror)[6].glob("rank_*")))
    succeed("train", mirrored("second"))
    assert "is cut short. Going on from step 4" in capsys.readouterr().err
    assert [line["step"] for line in metrics(tmp_path / "second")] == list(range(1, 9))
    assert list(saved_steps(mirror)) == [6, 8]
    for run in (tmp_path / "second", f"file://{mirror}"):
        torch.testing.assert_close(stored_tensors(run), unbroken, atol=0, rtol=0)
    cut(next(saved_steps(tmp_path / "second")[8].glob("rank_*")))
    succeed("train", mirrored("second"))
    assert "Going on from step 8" in capsys.readouterr().err


def on_own_host(rank, size, hosts, overrides):
    """The relative run_dir is another folder on each host."""
    before = os.getcwd()
    os.makedirs(hosts[rank], exist_ok=True)
    os.chdir(hosts[rank])
    try:
        return outcome(rank, size, "train", overrides)
    finally:
        os.chdir(before)


def test_hosts_that_share_no_folder(pool, job, unbroken, tmp_path):
    given = [*job, f"checkpoint.mirror=file://{tmp_path}/mirror", "run_dir=run"]
    for hosts, steps in (("a", 2), ("abb", 3), ("cd", 5), ("ced", 8)):
        folders = [tmp_path / host for host in hosts]
        done = pool.run(len(hosts), on_own_host, folders, [*given, f"train.max_steps={steps}"])
        assert done == [None] * len(hosts)
    assert list(saved_steps(tmp_path / "mirror")) == [6, 8]
    assert list(saved_steps(tmp_path / "c/run")) == [8]
    assert not os.listdir(tmp_path / "d/run/checkpoints")
    torch.testing.assert_close(stored_tensors(tmp_path / "c/run"), unbroken, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("keep", [1, 2])
def test_training_and_saving_go_on_during_an_upload(mirrored, monkeypatch, tmp_path, keep):
    step_7 = threading.Event()
    upload, queue_step = StoredRun.upload_files, Trainer.queue_step
    uploaded = []

    def slow_upload(self, step, folder):
        assert step_7.wait(60) and step not in self.published()
        assert (folder / "checkpoint.json").exists()
        uploaded.append(step)
        upload(self, step, folder)

    def noting_step(self, step):
        if step == 7:
            assert 6 in saved_steps(tmp_path / "run")
            step_7.set()
        return queue_step(self, step)

    monkeypatch.setattr(StoredRun, "upload_files", slow_upload)
    monkeypatch.setattr(Trainer, "queue_step", noting_step)
    succeed("train", mirrored("run", f"checkpoint.keep={keep}"))
    assert uploaded[0] == 2
    for folder in ("mirror", "run"):
        assert list(saved_steps(tmp_path / folder)) == [6, 8][-keep:]


def test_each_run_of_a_sweep_has_its_own_mirror(mirrored, tmp_path):
    shardwright("train", "-m", *mirrored("sweep", "optim.tables.lr=0.001,0.3"))
    first, second = (stored_tensors(tmp_path / "mirror" / name) for name in "01")
    torch.testing.assert_close(second, stored_tensors(tmp_path / "sweep/1"), atol=0, rtol=0)
    assert any(not torch.equal(first[key], second[key]) for key in first)
    shared = shardwright("train", "-m", *mirrored("a,b"), ok=False)
    assert "another mirror for each run" in shared.stderr


@pytest.mark.slow
def test_the_earlier_run_is_no_mirror_and_cannot_be_swapped(job, tmp_path):
    for name in ("a", "b"):
        succeed("train", [*job, f"run_dir={tmp_path}/{name}"])
    before = sorted((tmp_path / "a").rglob("*"))
    day = [*job, f"run_dir={tmp_path}/c", f"checkpoint.continue_from={tmp_path}/a"]
    error = outcome(0, 1, "train", [*day, f"checkpoint.mirror={tmp_path}/b/../a/"])
    assert "give another checkpoint.mirror" in error
    assert sorted((tmp_path / "a").rglob("*")) == before
    succeed("train", day)
    error = outcome(0, 1, "train", [*day, f"checkpoint.continue_from={tmp_path}/b"])
    assert "checkpoint.continue_from was" in error


def test_a_url_that_lacks_a_slash_is_not_taken_for_a_path():
    with pytest.raises(ShardwrightError, match="to: a URL begins with s3://, not s3:/"):
        load_config(["to=s3:/bucket/model"])


def test_a_store_that_stays_down_loses_no_step(mirrored, unbroken, monkeypatch, tmp_path, capsys):
    attempts = []

    def fail(source, target, size):
        if not source.read(1):  # the empty file by which a run tries its mirror
            return
        attempts.append(source)
        raise OSError("Couldn't connect to server")

    def start_after_the_last_upload(mirror, kept, start=Mirror.start):
        """Else the number of uploads would depend on how fast the steps are."""
        mirror.wait()
        start(mirror, kept)

    succeed("train", mirrored("run", "train.max_steps=2"))
    with monkeypatch.context() as patch:
        patch.setattr(store, "RETRY_SECONDS", 0.3)
        patch.setattr(StoredRun, "download_manifest", lambda *_: None)
        patch.setattr("shardwright.trainer.checkpoint.resume_checks.changes_since", lambda *_: "")
        patch.setattr(store.shutil, "copyfileobj", fail)
        patch.setattr(Mirror, "start", start_after_the_last_upload)
        error = outcome(0, 1, "train", mirrored("run"))
    assert "in 2 attempts" in error and f"The last checkpoint is in {tmp_path}/run" in error
    assert len(attempts) == 6 and "warning: checkpoint.mirror: cannot" in capsys.readouterr().err
    assert StoredRun(str(tmp_path / "mirror"), "").published() == [2]
    succeed("train", mirrored("run"))
    torch.testing.assert_close(stored_tensors(tmp_path / "mirror"), unbroken, atol=0, rtol=0)


def test_another_runs_mirror_is_neither_resumed_nor_replaced(mirrored, tmp_path):
    succeed("train", mirrored("first"))
    before = sorted((tmp_path / "mirror").rglob("*"))
    assert "holds another run: seed was 0" in outcome(0, 1, "train", mirrored("second", "seed=1"))
    assert sorted((tmp_path / "mirror").rglob("*")) == before
    assert not saved_steps(tmp_path / "second") and not list(tmp_path.glob("second/*.jsonl"))
    url = f"file://{tmp_path}/mirror"
    error = outcome(0, 1, "train", mirrored("third", f"checkpoint.continue_from={url}"))
    assert "give another checkpoint.mirror" in error
    assert "checkpoint.mirror=" in outcome(0, 1, "train", [*mirrored("x")[:-2], f"run_dir={url}"])


@pytest.mark.slow
def test_a_day_that_has_nothing_but_the_store(mirrored, tmp_path):
    url = f"file://{tmp_path}"
    succeed("train", mirrored("first"))
    shutil.rmtree(tmp_path / "first")
    exported(f"{url}/mirror", f"{url}/base")
    day = settings(f"{url}/1.*", f"checkpoint.continue_from={url}/mirror")
    write_days(tmp_path / "1.csv", 1)
    succeed("train", [*day, f"run_dir={tmp_path}/second"])
    for _ in range(2):  # as a scheduler retries
        exported(tmp_path / "second", f"{url}/delta", f"export.since={url}/base")
    with pytest.raises(ShardwrightError, match="exists already"):
        exported(f"{url}/mirror", f"{url}/delta", f"export.since={url}/base")
    exported(tmp_path / "second", f"{url}/none", f"export.since={url}/delta")
    succeed("predict", [f"run_dir={tmp_path}/second", f"input={url}/1.csv", f"to={url}/scores"])
    scores = list(map(float, (tmp_path / "scores").read_text().split()[1:]))
    model = Model(tmp_path / "base", tmp_path / "delta", tmp_path / "none")
    assert model(day_rows(1)) == pytest.approx(scores, abs=1e-6)
    for command, to, message in (
        ("export", "base", "exists already"),
        ("predict", "1.csv", "is among the inputs"),
    ):
        assert message in outcome(0, 1, command, [f"run_dir={tmp_path}/second", f"to={url}/{to}"])


@pytest.mark.parametrize("pattern", ["", "a=1/x.csv", "*/x.csv", "**/*.csv", "a=*", "a=?/[xy].*"])
def test_a_url_stands_for_the_files_that_its_path_would(tmp_path, pattern):
    root = tmp_path / "data"
    for name in ("a=1/x.csv", "a=1/deep/x.csv", "a=2/y.csv", "top.csv", "_SUCCESS", "a=3/x.csv"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    for _ in range(2):
        copy = local_copy(f"file://{root}/{pattern}", "data.path", str(tmp_path / "cache"))
        ours, theirs = (find_files(name, "") for name in (copy, f"{root}/{pattern}"))
        assert [file.read_text() for file in ours] == [file.read_text() for file in theirs]
        assert all(str(a).endswith(str(b)) for a, b in zip(ours, theirs, strict=True))
        shutil.rmtree(root / "a=3", ignore_errors=True)
        (root / "a=1/x.csv").write_text("changed")


@pytest.mark.parametrize(
    "url",
    ["s3://key:hunter2@bucket/a", "s3://key:a/hunter2@bucket", "abfs://c@a.net/x?sv=1&sig=hunter2"],
)
def test_a_credential_in_a_url_is_refused_and_not_repeated(url, monkeypatch):
    monkeypatch.setenv("PLACE", url)
    for read in (
        lambda: Arguments("train", "", [f"checkpoint.mirror={url}", "--cfg"]),
        lambda: load_config(["checkpoint.mirror=${oc.env:PLACE}"]),
    ):
        with pytest.raises(
            ShardwrightError, match=r"checkpoint\.mirror: the URL may hold"
        ) as raised:
            read()
        assert "hunter2" not in str(raised.value)
    assert load_config(["to='s3://bucket/a@b?endpoint_override=127.0.0.1:9000&scheme=http'"]).to
