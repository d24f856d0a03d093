"""How the command for a GPU host meets failures. tests/oldest runs the whole of it."""

import time
from unittest import mock

import psutil
import pytest

from benchmarks.gpu_host import jobs
from benchmarks.gpu_host.findings import findings
from benchmarks.gpu_host.jobs import Job, run_jobs
from benchmarks.gpu_host.stages import Host, first_stage, later_stages
from shardwright.conf.compose import load_config

PROGRAM = """
import json, os, sys, time
print("RECORD", json.dumps({"pid": os.getpid()}))
if "wrong" in sys.argv:
    print("RECORD", json.dumps({"error": "wrong result"}))
if "crash" in sys.argv and os.environ["RANK"] == "0":
    sys.exit("out of memory")
if "hang" in sys.argv:
    open(sys.argv[-1], "w").close()
    time.sleep(600)
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return "program"


def test_a_failed_job_is_recorded_and_the_rest_go_on(program, tmp_path):
    fallback = Job("fallback", program, [])
    crash = Job("crash", program, ["crash", "hang", str(tmp_path / "hangs")], 2, fallback=fallback)
    unreadable = Job("unreadable", program, [], read=lambda folder: (folder / "none").read_text())
    stage = [crash, Job("wrong", program, ["wrong"]), unreadable]
    outcomes = run_jobs(stage, time.monotonic() + 300, at_once=1)
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {
        **dict.fromkeys(["crash", "wrong", "unreadable"], "failed"),
        "fallback": "passed",
    }
    assert "out of memory" in outcomes["crash"]["output"]
    assert None not in outcomes["crash"]["exit_codes"]


def test_a_job_out_of_time_is_ended_and_keeps_its_records(program, tmp_path):
    hangs = tmp_path / "hangs"
    clock = mock.Mock(monotonic=lambda: 2 if hangs.exists() else 0, sleep=time.sleep)
    stage = [Job("hang", program, ["hang", str(hangs)]), Job("late", program, [])]
    with mock.patch.object(jobs, "time", clock):
        outcomes = run_jobs(stage, deadline=1, at_once=1)
    assert [outcome["status"] for outcome in outcomes.values()] == ["timed out"] * 2
    [record] = outcomes["hang"]["records"]
    assert not psutil.pid_exists(record["pid"])
    assert 'program.py", line' in outcomes["hang"]["output"]


@pytest.mark.slow
def test_the_stages_on_a_card_fit_in_8_minutes_and_have_valid_settings():
    host = Host("cuda", tiny=False, cards=2, torchrec=True)
    stages = [first_stage(host), *later_stages(host)]
    assert sum(stage.seconds for stage in stages) <= 8 * 60 - 10
    runs = [job for stage in stages for job in stage.jobs if job.read]
    assert len(runs) > 8
    for job in runs:
        load_config(job.arguments)


@pytest.mark.parametrize(
    ("loss", "peak", "passed"), [(0.7, 104, True), (0.7001, 106, False), (float("nan"), 94, False)]
)
def test_losses_and_memory_are_held_to_their_limits(loss, peak, passed):
    summary = {"estimated_peak_bytes": [100], "peak_device_bytes": [peak]}
    outcomes = {
        "training: LAMB, on the CPU": {"records": [{"losses": [0.8, 0.7]}]},
        "training: LAMB, 2 cards": {"records": [{"losses": [0.8, loss]}]},
        "bench_kaggle: triton": {"records": [{"summary": summary}]},
    }
    assert [finding["passed"] for finding in findings(outcomes)] == [passed] * 2
