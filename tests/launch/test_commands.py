"""The real entry points."""

import json
import os
import pty
import subprocess
import sys

import pytest
import yaml

from tests.support.commands import (
    BIN,
    call,
    metrics,
    movietweetings,
    plan_without_torch,
    shardwright,
    summary,
    torchrun,
)
from tests.support.marks import slow
from tests.trainer.training import run


@pytest.mark.slow
def test_movietweetings_under_torchrun(shared, tmp_path):
    done = torchrun(2, *movietweetings(shared), "run_dir=first", cwd=tmp_path)
    folder = tmp_path / "first"
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    result = summary(folder)
    assert result["eval"]["auc"] >= 0.76
    assert (result["steps"], result["eval"]["rows"]) == (352, 10_000)
    assert len(result["peak_rss_bytes"]) == 2
    assert [line["step"] for line in metrics(folder)] == [*range(10, 352, 10), 352]
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["label"] == "label"
    dry_run = shardwright("plan", *movietweetings(shared), "cluster.world_size=2", "output=json")
    assert json.loads(dry_run.stdout) == json.loads((folder / "plan.json").read_text())
    assert "Unknown ids in the held-out rows: user_id" in done.stdout
    assert done.stdout.count("Training dlrm") == 1 and "\x1b" not in done.stdout
    assert all("torch/distributed/run.py" in line for line in done.stderr.splitlines())


ONE_LINERS = {
    "criteo-terabyte/day_0.gz": ("data=criteo", 26, 100),
    "movielens/ratings.csv": ("data=table data.label=rating data.label_threshold=4", 2, 10_000),
    "movietweetings/ratings.csv.gz": ("data=table data.label=label", 4, 10_000),
    "movietweetings/ratings.dat": (
        "data=table data.columns=[user,movie,rating,time] data.label=rating data.label_threshold=8",
        2,
        10_000,
    ),
    "open-bandit/random_men.csv": ("data=table data.label=click", 6, 1000),
}


@pytest.mark.parametrize(
    "file",
    [
        "criteo-terabyte/day_0.gz",
        slow("movielens/ratings.csv"),
        slow("movietweetings/ratings.csv.gz"),
        slow("movietweetings/ratings.dat"),
        slow("open-bandit/random_men.csv"),
    ],
)
def test_real_files_train_with_one_line(file, shared, pool, tmp_path):
    keys, tables, held = ONE_LINERS[file]
    where = [f"data.path={shared}/data/{file}", f"run_dir={tmp_path}", "train.max_steps=20"]
    pool.run(1, run, [*keys.split(), *where])
    assert summary(tmp_path)["eval"]["rows"] == held
    assert len(json.loads((tmp_path / "plan.json").read_text())["tables"]) == tables


def test_a_terminal_gets_one_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [BIN / "shardwright", "train", "train.max_steps=200", f"run_dir={tmp_path}"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal ends
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    bars = [line for line in shown.decode().split("\n") if "step 200/200" in line]
    assert "━" in bars[-1] and "samples/s" in bars[-1]
    parts_of_a_step = shown.count(b", predicted ")
    assert shown.count(b"\n") - parts_of_a_step < 8


def test_plan_never_imports_torch():
    shown = plan_without_torch("cluster.world_size=3").stdout
    assert "cat_7" in shown and "optimizer" in shown


@pytest.mark.slow
def test_training_loads_no_more_of_torch_than_the_dry_run_counts(tmp_path):
    script = (
        "import sys; from shardwright.launch import train; assert not train.main(sys.argv[1:]);"
        "assert not {'torch._dynamo', 'torch.distributed.checkpoint'} & set(sys.modules);"
        "assert not {'torch.distributed.fsdp', 'torch.distributed.tensor'} & set(sys.modules)"
    )
    keys = ["train.max_steps=2", "data.eval_fraction=0.001", "checkpoint.keep=0"]
    keys += ["train.clip_norm=1", "optim.dense.name=lamb"]
    call(sys.executable, "-c", script, *keys, cwd=tmp_path)


@pytest.mark.parametrize("flags", [["--help"], ["--cfg", "job", "train.batch_size=77"]])
def test_rank_zero_alone_prints(flags, tmp_path):
    shown = shardwright("train", *flags, ranks=2, cwd=tmp_path).stdout
    assert shown.count("batch_size: 77" if flags[1:] else "batch_size: 256") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data=criteo", "data.path=nowhere.tsv"], "data.path: 'nowhere.tsv' does not exist"),
        slow(["cluster.memory_per_rank=100MiB"], "cluster.memory_per_rank"),
        (["optim.dense.name=sgd", "optim.dense.lr=1e30"], "training diverged"),
        slow(["train.batchsize=3"], "Did you mean 'train.batch_size'?"),
    ],
)
def test_every_rank_exits_after_one_message(overrides, cause, tmp_path):
    done = shardwright("train", *overrides, ranks=2, cwd=tmp_path, ok=False)
    assert done.returncode == 1
    errors = done.stderr
    assert errors.count("error: ") == 1 and cause in errors and "Traceback" not in errors


def test_a_failure_of_one_rank_is_reported_once():
    done = call(BIN / "shardwright", "train", "cluster.world_size=2", "run_dir=/proc/no", ok=False)
    assert done.stderr.startswith("error: run_dir: cannot write") and done.stderr.count("\n") == 1


@pytest.mark.slow
def test_train_starts_torchrun_and_hides_its_traceback(tmp_path):
    (tmp_path / "a.csv").write_text("label,id\n1,a\n2,b\n")
    overrides = ["data=table", "data.path=a.csv", "data.label=label", "data.categorical=[id]"]
    done = shardwright("train", "cluster.world_size=2", *overrides, cwd=tmp_path, ok=False)
    assert done.stderr.count("\n") == 1
    assert done.stderr.startswith("error: a.csv, line 3: 'label' is '2', not 0 or 1")
