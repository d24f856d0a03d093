"""The cache command, and the health of a run."""

import os
import time
import urllib.error
import urllib.request

from shardwright.trainer import cache_entries
from shardwright.trainer.monitoring import pulse
from shardwright.trainer.monitoring.endpoint import Endpoint
from tests.support.commands import shardwright
from tests.support.days import settings, succeed, write_days


def test_pruning_leaves_what_is_in_use_what_is_recent_and_what_is_not_ours(tmp_path):
    cache = tmp_path / "cache"
    key = f"data.cache_dir={cache}"
    for day in range(2):
        shardwright("prepare", *settings(write_days(tmp_path / f"{day}.csv", day), key))
    succeed("train", settings(write_days(tmp_path / "2.csv", 2), key, f"run_dir={tmp_path}/run"))
    (cache / "notes").mkdir()
    oldest, recent, in_use = cache_entries.entries(cache)
    os.utime(cache / ".uses" / oldest.folder.name, (0, time.time() - 3 * 86400))
    *lines, total = shardwright("cache", key).stdout.splitlines()
    assert ["in use" in line for line in lines] == [False, False, True] and "3 folders" in total
    assert lines[0].endswith("0.csv")
    assert "Removed 1 folder" in shardwright("cache", key, "--prune", "--older-than=2").stdout
    assert recent.folder.exists() and not oldest.folder.exists()
    shardwright("cache", "--prune", key)
    assert set(os.listdir(cache)) == {".uses", "notes", in_use.folder.name}
    assert "give --prune" in shardwright("cache", "prune", ok=False).stderr


def test_a_save_that_cannot_be_in_the_background_says_so(tmp_path, capsys):
    given = settings(write_days(tmp_path / "0.csv", 0), "checkpoint.background=true")
    for ids in ("vocabulary", "dynamic"):
        succeed("train", [*given, f"data.ids={ids}", f"run_dir={tmp_path}/{ids}"])
        assert ("checkpoint.background is off" in capsys.readouterr().err) == (ids == "dynamic")


def test_health_fails_when_steps_have_stopped(monkeypatch):
    clock = [0]
    monkeypatch.setattr(pulse, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    beats = pulse.Pulse(limit=None)
    endpoint = Endpoint("127.0.0.1", 0, beats)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def health_after(seconds):
        clock[0] += seconds
        try:
            return direct.open(f"{endpoint.url}/health", timeout=10).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code} {error.read().decode()}"

    try:
        assert health_after(500) == "ok\n"  # the first step may compile
        beats.beat()
        assert health_after(29) == "ok\n"
        assert health_after(2) == "503 stalled: no step for 31 s\n"
        beats.beat()
        assert health_after(300) == "ok\n"  # steps have been slow
        with beats.other_work():
            assert health_after(3000) == "ok\n"
        assert health_after(311).startswith("503")
    finally:
        endpoint.close()
