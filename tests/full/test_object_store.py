"""A daily job against a real S3 server on loopback."""

import os
import shutil
import sys
import threading

import pytest

from benchmarks.object_store import BUCKET, SECRET, ObjectStore
from shardwright.errors import ShardwrightError
from shardwright.trainer.remote import store as stores
from shardwright.trainer.remote.store import Store
from tests.support.commands import ROOT, call, shardwright
from tests.support.days import settings, write_days

pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on the PATH")
URL = f"s3://{BUCKET}"


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ObjectStore(tmp_path / "server")
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def test_a_run_from_and_to_the_store_shows_no_credential(server, tmp_path):
    Store(URL, "data").upload(write_days(tmp_path / "rows", 0), "clicks/day=1/a b.csv")
    given = settings(f"{URL}/clicks", f"checkpoint.mirror={URL}/run", f"run_dir={tmp_path}/run")
    done = [
        shardwright("train", *given, ranks=2),
        shardwright("predict", f"run_dir={URL}/run", f"input={URL}/clicks/*/*.csv"),
        shardwright("export", f"run_dir={URL}/run/best", f"to={URL}/model"),
    ]
    stored = Store(URL, "").files()
    assert {"run/predictions.csv", "run/summary.json", "model/predict.py"} <= stored.keys()
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in file.read_bytes() for file in files)
    assert not any(SECRET in each.stdout + each.stderr for each in done)


def test_a_refusal_is_one_error_at_once(server, tmp_path, monkeypatch):
    def error_of(path, *more):
        shown = shardwright("train", *settings(path, *more), f"run_dir={tmp_path}/run", ok=False)
        assert len(shown.stderr.splitlines()) == 1 and "attempts" not in shown.stderr
        return shown.stderr

    rows = write_days(tmp_path / "rows.csv", 0)
    assert f"data.path: '{URL}/none' does not exist" in error_of(f"{URL}/none")
    assert "checkpoint.mirror: cannot" in error_of(rows, "checkpoint.mirror=s3://none/run")
    assert "cannot open ftp://127.0.0.1/a" in error_of("ftp://127.0.0.1/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    error = error_of(f"{URL}/clicks")
    assert "ACCESS_DENIED" in error and "a-wrong-secret" not in error


def test_a_request_outlasts_an_outage_but_not_its_bound(server, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(os.urandom(12 * 2**20))  # it takes several parts
    store = Store(URL, "to")
    server.stop()
    with monkeypatch.context() as patch:
        patch.setattr(stores, "RETRY_SECONDS", 0)
        with pytest.raises(ShardwrightError, match=f"to: cannot upload {URL}/a in 1 attempt"):
            store.upload(tmp_path / "file", "a")
    restart = threading.Timer(8, server.start)  # later than the library's own attempts
    restart.start()
    store.upload(tmp_path / "file", "b")
    restart.join()
    store.download("b", tmp_path / "copy")
    assert list(store.files()) == ["b"]
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "file").read_bytes()


def test_a_store_that_never_answers_is_an_error(server, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECONDS", 0)
    monkeypatch.setattr(stores, "SILENCE_SECONDS", 1)
    store = Store(URL, "to")
    server.freeze()
    with pytest.raises(ShardwrightError, match=f"to: cannot read {URL}/a in 1 attempt"):
        store.file("a")


def test_a_short_soak():
    shown = call(sys.executable, "-m", "benchmarks.daily_soak", "--kills=3", cwd=ROOT, timeout=600)
    assert "ended bit-equal" in shown.stdout
