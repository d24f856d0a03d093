"""Signals, kills, stalls, a full disk and a lost host, on real processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import soak
from benchmarks.hosts import two_hosts
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.monitoring.run_folder import read_metrics
from tests.support.commands import BIN, call, shardwright, summary
from tests.support.faults import small_disk

ENDLESS = [
    "train.max_steps=100000",
    "train.log_every=1",
    "data.max_table_rows=1000",
    "data.eval_fraction=0.001",
]


@contextlib.contextmanager
def started(*command, cwd=None):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | {"PYTHONUNBUFFERED": "1"}, **options
    ) as job:
        try:
            yield job
        finally:
            kill(job)


def kill(job):
    if job.poll() is None:
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def wait_for_step(run, step, job):
    deadline = time.monotonic() + 120
    while len(read_metrics(run)) < step:
        assert job.poll() is None, job.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [[], ["-m", "seed=1,2"]], ids=["run", "sweep"])
def test_a_stopped_job_that_named_no_folder_says_how_to_go_on(tmp_path, sweep):
    command = [BIN / "shardwright", "train", *sweep, *ENDLESS]
    with started(*command, cwd=tmp_path) as job:
        assert any(line.startswith("step ") for line in job.stdout)
        job.send_signal(signal.SIGINT)
        shown, _ = job.communicate(timeout=60)
    advice = re.search(r"add (run_dir=\S+) to the same command", shown)[1]
    with started(*command, advice, cwd=tmp_path) as job:
        first = next(line for line in job.stdout if line.startswith(("Resumed", "step ")))
    assert first.startswith("Resumed from step")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_kill_is_named_as_the_cause_unless_torchrun_sent_it(tmp_path, fault):
    cluster = ["cluster.world_size=2", "cluster.timeout_seconds=15"]
    with started(BIN / "shardwright", "train", *ENDLESS, f"run_dir={tmp_path}", *cluster) as job:
        wait_for_step(tmp_path, 3, job)
        children = psutil.Process(job.pid).children(recursive=True)
        next(child for child in children if child.environ().get("RANK") == "1").send_signal(fault)
        _, errors = job.communicate(timeout=180)
    assert job.returncode == 1 and errors.count("error:") == 1
    named = "rank 1 was ended by SIGKILL, perhaps for lack of memory" in errors
    assert named == (fault == signal.SIGKILL)


def test_a_running_job_is_watched_locked_and_stopped_by_signals(tmp_path):
    command = ["train", *ENDLESS, f"run_dir={tmp_path}"]
    with started(BIN / "shardwright", *command, "cluster.world_size=2", "watch.port=0") as job:
        wait_for_step(tmp_path, 3, job)
        url = re.search(r"http://127\.0\.0\.1:\d+", job.stdout.readline())[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        pages = {
            page: direct.open(f"{url}/{page}", timeout=10).read().decode()
            for page in ("health", "status", "metrics")
        }
        assert "another job is running" in shardwright(*command, ok=False).stderr
        job.send_signal(signal.SIGINT)
        shown, errors = job.communicate(timeout=60)
    status = json.loads(pages["status"])
    assert pages["health"] == "ok\n" and status["step"] >= 2 and status["seconds_left"] > 0
    assert status["ranks"][1]["phase_seconds"]["backward"] > 0
    families = {family.name: family for family in text_string_to_metric_families(pages["metrics"])}
    assert [sample.value > 1e8 for sample in families["shardwright_rss_bytes"].samples] == [
        True
    ] * 2
    stopped = max(saved_steps(tmp_path))
    assert (job.returncode, errors) == (130, "") and f"Stopped at step {stopped:,}" in shown
    assert stopped == len(read_metrics(tmp_path))

    with started(BIN / "shardwright", *command) as job:
        wait_for_step(tmp_path, stopped + 3, job)
        job.terminate()
        assert job.wait(60) == 143
    steps = [line["step"] for line in read_metrics(tmp_path)]
    assert steps == list(range(1, max(saved_steps(tmp_path)) + 1))


@pytest.mark.slow
def test_killed_ranks_end_with_the_unbroken_runs_bits(tmp_path):
    soak.soak(tmp_path, runs=1, kills=2, seed=0)


def test_a_stalled_rank_ends_in_a_time_out(tmp_path):
    overrides = [
        *ENDLESS,
        f"run_dir={tmp_path}",
        "cluster.world_size=2",
        "cluster.timeout_seconds=5",
    ]
    with started(BIN / "shardwright", "train", *overrides) as job:
        wait_for_step(tmp_path, 2, job)
        ranks = {p.environ()["RANK"]: p for p in psutil.Process(job.pid).children()}
        ranks["1"].suspend()
        message = job.stderr.readline()
    assert "rank 1 has stalled" in message and "cluster.timeout_seconds" in message


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    with small_disk(tmp_path, "30m"):  # a checkpoint takes 19 MB
        command = ["train", "train.max_steps=6", "checkpoint.every_steps=3", f"run_dir={tmp_path}"]
        done = shardwright(*command, ranks=2, ok=False)
        assert done.stderr.count("\n") == 1 and "No space left on device" in done.stderr
        assert os.listdir(tmp_path / "checkpoints") == ["step_00000003"]
        call("mount", "-o", "remount,size=60m", tmp_path)
        assert "Resumed from step 3" in shardwright(*command).stdout


@pytest.fixture
def hosts():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    with two_hosts() as both:
        yield both


@pytest.mark.slow
def test_the_job_finishes_on_one_host_when_the_other_is_lost(hosts, tmp_path):
    def on(index):
        name, address = hosts[index]
        patience = "last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=5"
        return started(
            *("ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=link0", BIN / "torchrun"),
            *("--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=3", f"--local-addr={address}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0][1]}:29400", "--rdzv-id=lost"),
            *(f"--rdzv-conf=is_host={1 - index},{patience}", "-m", "shardwright.launch.train"),
            *(*ENDLESS, "train.max_steps=200", "checkpoint.every_steps=10", f"run_dir={tmp_path}"),
            *("cluster.timeout_seconds=10", "cluster.threads_per_rank=1"),
        )

    with on(0) as first, on(1) as second:
        wait_for_step(tmp_path, 25, first)
        assert json.loads((tmp_path / "plan.json").read_text())["world_size"] == 2
        call("ip", "-n", hosts[1][0], "link", "set", "link0", "down")  # so that it says no goodbye
        kill(second)
        shown, errors = first.communicate(timeout=180)
    assert first.returncode == 0, errors
    assert "Resumed from step" in shown and len(summary(tmp_path)["peak_rss_bytes"]) == 1
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 201))
