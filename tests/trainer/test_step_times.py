"""A run ends with its step's time by part, beside the prediction."""

import itertools
import json

import pytest

from shardwright import stopwatch
from shardwright.trainer.monitoring.report import report_page
from tests.support.commands import summary
from tests.support.faults import outcome
from tests.trainer.training import SMALL


def test_each_moment_counts_for_the_innermost_part_that_is_not_in_an_undivided_one(monkeypatch):
    monkeypatch.setattr(stopwatch, "perf_counter", itertools.count().__next__)
    watch = stopwatch.Stopwatch(undivided=frozenset({"dense_sync"}))
    with watch.running("rest"):
        with stopwatch.LOOKUPS, stopwatch.EXCHANGE:
            pass
        with stopwatch.DENSE_SYNC, stopwatch.EXCHANGE:
            pass
    with stopwatch.UPDATES:  # nobody listens
        pass
    assert watch.seconds == {"rest": 3, "lookups": 2, "exchange": 1, "dense_sync": 3}


@pytest.mark.parametrize(
    ("ranks", "keys", "own_parts"),
    [
        (1, [], {"dense_compute"}),
        (2, [], {"dense_compute", "dense_sync", "exchange"}),
        (2, ["train.fsdp=true"], {"dense_compute_and_sync", "exchange"}),
    ],
)
def test_the_parts_sum_to_the_step_and_are_in_the_report(pool, tmp_path, ranks, keys, own_parts):
    job = [*SMALL, *keys, "train.max_steps=5", f"run_dir={tmp_path}"]
    assert pool.run(ranks, outcome, "train", job) == [None] * ranks
    times = summary(tmp_path)["step_seconds"]
    planned = json.loads((tmp_path / "plan.json").read_text())["ranks"][times["rank"]]
    assert times["steps"] == 2
    assert times["predicted"]["step"] == pytest.approx(planned["step_seconds"])
    assert all(seconds > 0 for seconds in times["measured"].values())
    for parts in (times["measured"], times["predicted"]):
        assert parts.pop("step") == pytest.approx(sum(parts.values()))
        assert parts.keys() >= {"data", "lookups", "updates", *own_parts}
    assert f"The mean step of rank {times['rank']}" in report_page(tmp_path)
