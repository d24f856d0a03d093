"""`shardwright cache`."""

import os
import time

from shardwright.trainer import cache_entries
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
