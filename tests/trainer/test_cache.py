"""The cache of prepared data, after damage, a kill, a power cut or a full disk."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.criteo_text import write_criteo
from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.prepared import open_files
from shardwright.trainer.data.prepare import entry
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue
from tests.support.commands import BIN, ROOT, shardwright
from tests.support.faults import ROWS, cut, files_of_at_most, remove, training, write_table
from tests.support.preparing import prepare

CONTENT = "y,user,tags\n" + "0,a,p|q\n1,b,q\n" * 10
ROLES = {"categorical": ["user"], "multi_valued": ["tags"]}


@pytest.mark.parametrize("harm", [cut, remove])
def test_any_damaged_file_of_an_entry_is_noticed(tmp_path, harm):
    hashed = {"user": {"ids": "hash", "max_table_rows": 9}}
    folder = prepare(tmp_path, CONTENT, per_column=hashed, **ROLES).folder
    assert {"seen.arrow", "unknown.json", "sizes"} < set(os.listdir(folder))
    for name in os.listdir(folder):
        copy = shutil.copytree(folder, tmp_path / name)
        assert entry.is_whole(copy)
        harm(copy / name)
        assert not entry.is_whole(copy)


@pytest.mark.parametrize("name", ["rows.bin", "vocabulary_2.arrow", "meta.json", "digest"])
def test_an_entry_without_sizes_is_checked_by_its_digest(tmp_path, name):
    stored = ROOT / "tests/stored/format_2/adam/prepared"
    assert entry.is_whole(shutil.copytree(stored, tmp_path / "whole"))
    cut(shutil.copytree(stored, tmp_path / "cut") / name)
    assert not entry.is_whole(tmp_path / "cut")


def test_preparation_outlives_a_full_disk_and_mends_a_damaged_entry(tmp_path, capsys):
    write_table(tmp_path / "rows.csv", ROWS * 100)
    data = load_config(training(tmp_path)).data
    with pytest.raises(ShardwrightError, match="File too large"), files_of_at_most(10):
        open_files(data)
    folder = open_files(data).folder
    vocabulary = (folder / "vocabulary_0.arrow").read_bytes()
    cut(folder / "vocabulary_0.arrow")
    assert open_files(data).folder == folder
    assert (folder / "vocabulary_0.arrow").read_bytes() == vocabulary
    assert "is damaged, and is prepared anew" in capsys.readouterr().err
    assert list(folder.parent.glob("[!.]*")) == [folder]


def test_tasks_with_a_damaged_marker_or_file_are_free_again(tmp_path):
    queue = FileTaskQueue(tmp_path / "entry")
    queue.recover()
    tasks = ["whole", "cut", "missing", "torn"]
    for task in tasks:
        queue.once(task, lambda task=task: queue.writes(queue.scratch / task).write_text("rows"))
    cut(queue.scratch / "cut")
    remove(queue.scratch / "missing")
    cut(queue.scratch / "torn.json")
    queue.recover()
    assert list(filter(queue.done, tasks)) == ["whole"] and queue.result("whole") == 4


def test_data_is_on_disk_before_it_counts_as_done(tmp_path, monkeypatch):
    flushed = {}  # the size and time of each file at its last flush, by inode
    checked = set()
    real_fsync, real_replace, real_rename = os.fsync, Path.replace, Path.rename

    def fsync(descriptor):
        real_fsync(descriptor)
        status = os.fstat(descriptor)
        flushed[status.st_ino] = status.st_size, status.st_mtime_ns

    def check(files):
        for file in files:
            status = file.stat()
            assert flushed.get(status.st_ino) == (status.st_size, status.st_mtime_ns), file
            checked.add(file.name)

    def replace(source, target):
        if target.suffix == ".json":  # a task's marker
            scratch = (file for file in target.parent.glob("[ip]*_*") if not file.suffix)
            check([*scratch, *target.parent.glob("output/*")])
        return real_replace(source, target)

    def rename(source, target):
        check(source.iterdir())
        return real_rename(source, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(Path, "rename", rename)
    prepare(tmp_path, CONTENT, **ROLES)
    assert {"piece_0_0", "index_0", "rows.bin", "digest"} <= checked


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_preparation_resumes_after_a_kill_and_ranks_share_it(tmp_path):
    write_criteo(tmp_path / "day_0", 150_000)
    keys = ["data=criteo", f"data.path={tmp_path}/day_0"]
    command = [BIN / "shardwright", "prepare", *keys, f"data.cache_dir={tmp_path}/killed"]
    with subprocess.Popen(command) as first:
        for _ in range(6000):
            if done := list(tmp_path.glob("killed/*.partial/piece_*.json")):
                break
            time.sleep(0.005)
        workers = psutil.Process(first.pid).children()
        for worker in workers[1:]:
            worker.kill()
        first.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline, "a worker has outlived its parent"
        time.sleep(0.01)
    assert not list(tmp_path.glob("killed/*/digest"))
    (witness := tmp_path / "witness").hardlink_to(done[0].with_suffix(""))
    written = witness.stat().st_mtime_ns
    assert "135,000 rows to train on" in shardwright(*command[1:]).stdout
    assert witness.stat().st_mtime_ns == written  # the piece was not parsed again
    shared = shardwright("prepare", *keys, f"data.cache_dir={tmp_path}/shared", ranks=2)
    assert shared.stdout.count("rows to train on") == 1
    (resumed,), (whole,) = (list(tmp_path.glob(f"{name}/[!.]*")) for name in ("killed", "shared"))
    assert (resumed / "digest").read_text() == (whole / "digest").read_text()
