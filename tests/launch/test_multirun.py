"""--multirun: the grammar, the folders, and sweeps on ranks."""

import contextlib
import json
import re

import pytest
import yaml

from shardwright import ShardwrightError
from shardwright.launch import multirun
from shardwright.launch.arguments import Arguments
from tests.support.commands import metrics, shardwright

SMALL = ("data.rows=600", "data.table_rows=[9,7]", "watch.tensorboard=false", "train.log_every=1")


def swept(*argv, command="train"):
    return [" ".join(point.swept) for point in Arguments(command, "", ["-m", *argv]).sweep()]


def folders(*argv):
    with contextlib.ExitStack() as cleanup:
        jobs = multirun._make_jobs(Arguments("train", "", ["-m", *argv]), cleanup)
    return [job.folder for job in jobs]


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["seed=1", "model.top=[8,4]"], [""]),
        (
            ["seed=range(2)", "model=choice(dlrm,dcnv2)"],
            [f"seed={seed} model={model}" for seed in (0, 1) for model in ("dlrm", "dcnv2")],
        ),
        (["model.top=[8,4],[]"], ["model.top=[8,4]", "model.top=[]"]),
        (["model=glob(d*,exclude=deep*)"], ["model=dcnv2", "model=dlrm"]),
        (["+experiment=glob(bench_k*)"], ["+experiment=bench_kaggle"]),
        (["cluster.world_size=1,2"], ["cluster.world_size=1", "cluster.world_size=2"]),
        (["run_dir='a,b',c", "to=é (1).csv"], ["run_dir='a,b'", "run_dir=c"]),
        (["+optim.per_table.é.lr=1,2"], ["+optim.per_table.é.lr=1", "+optim.per_table.é.lr=2"]),
    ],
)
def test_each_form_of_a_sweep_gives_its_points(argv, expected):
    assert swept(*argv) == expected


def test_a_file_can_hold_the_sweep(tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text("hydra:\n sweeper:\n  params:\n   seed: 1,2\n   model.dim: range(4,6)")
    assert swept(f"--config-name={file}", "model.dim=3") == ["seed=1", "seed=2"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["seed=interval(0,1)"], "an interval cannot be swept"),
        (["seed=range(1,"], "cannot read the sweep"),
        (["seed=range(0)"], "has no values"),
        (["seed=range(1000000000000)"], "more than 1,000 runs"),
        (["train.epochs=1,0"], "train.epochs=0 is not valid"),
        (["seed=1,2", "run_dir=a,b"], "one run_dir for the whole sweep"),
        (["seed=1,2", "to=a"], "would overwrite it"),
    ],
)
def test_a_bad_sweep_starts_nothing(argv, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardwrightError, match=message):
        folders(*argv)
    assert not list(tmp_path.iterdir())


def test_a_point_keeps_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert folders("seed=5,6", "run_dir=d") == ["d/0", "d/1"]
    assert folders("seed=4,6,5", "hydra.sweep.dir=d") == ["d/2", "d/1", "d/0"]
    assert folders("seed=5,6", "run_dir=s${seed}") == ["s5", "s6"]
    assert re.fullmatch(r"multirun/[\d-]+/1", folders("seed=5,6")[1])


def test_cfg_shows_each_point():
    text = Arguments("train", "", ["-m", "seed=3,4", "--cfg", "job"]).text_to_show()
    assert [config["seed"] for config in yaml.safe_load_all(text)] == [3, 4]


def test_plan_sweeps_all_but_the_world_sizes_that_it_compares():
    argv = ["model.dim=4,8", "cluster.world_size=1,2", "output=json", *SMALL]
    printed = shardwright("plan", "-m", *argv).stdout
    first, end = json.JSONDecoder().raw_decode(printed)
    plans = [*first, *json.loads(printed[end:])]
    found = [(plan["tables"][0]["dim"], plan["world_size"]) for plan in plans]
    assert found == [(4, 1), (4, 2), (8, 1), (8, 2)]


@pytest.mark.slow
def test_on_ranks_a_sweep_outlives_a_failed_run_and_resumes(tmp_path):
    sweep = ["train", "--multirun", *SMALL, "run_dir=d", "optim.dense.name=sgd"]
    done = shardwright(*sweep, "optim.dense.lr=1e30,0.1", ranks=2, cwd=tmp_path, ok=False)
    assert done.stderr.count("training diverged") == 1
    assert re.search(r"d/0 +1e\+30 +failed *\nd/1 +0.1 +done +0\.\d{4}", done.stdout)
    before = metrics(tmp_path / "d/1")
    done = shardwright(*sweep, "optim.dense.lr=choice(0.1)", "train.epochs=2", cwd=tmp_path)
    assert "Resumed from step 3 of 6" in done.stdout
    assert metrics(tmp_path / "d/1")[:3] == before
