"""`shardwright tune`, which needs Optuna."""

import json
import math
import shlex
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from shardwright.conf.compose import given_keys, load_config
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.tuning import sampling
from shardwright.trainer.tuning.journal import Trial, ranked, trials_shown
from shardwright.trainer.tuning.space import space_for
from tests.support import interactions
from tests.support.commands import BIN, metrics, shardwright, summary

ROWS = 1000
TRIALS = 12
ONE_AT_A_TIME = "cluster.threads_per_rank=1"
TWO_AT_A_TIME = "cluster.threads_per_rank=2"


def write_rows(path, *, other_held_out=False):
    """The file's order is not that of `time`. The latest tenth is held out."""
    rng = np.random.default_rng(0)
    user = rng.integers(40, size=ROWS)
    price = rng.lognormal(size=ROWS)
    label = (rng.logistic(size=ROWS) < 2 * rng.normal(size=40)[user] + np.log(price)).astype(int)
    times = rng.permutation(ROWS)
    if other_held_out:
        late = times >= 0.9 * ROWS
        label[late] = 1 - label[late]
        user[late] += 20
        price[late] *= 50
    rows = zip(label, user, price, times, strict=True)
    path.write_text("label,user,price,time\n" + "".join("{},u{},{},{}\n".format(*r) for r in rows))
    keys = ["data.label=label", "data.time=time", "watch.tensorboard=false", "train.batch_size=100"]
    return ["data=table", f"data.path={path}", *keys]


def journal(run):
    return json.loads((run / "tuning/search.json").read_text())


def results(run):
    return [trial | {"seconds": None} for trial in journal(run)["trials"]]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    keys = [*write_rows(folder / "rows.csv"), f"tune.trials={TRIALS}"]
    done = shardwright("tune", *keys, ONE_AT_A_TIME, f"run_dir={folder}/run")
    return folder / "run", keys, done.stdout


def test_the_folder_ends_as_a_run_of_the_winner_which_the_printed_command_repeats(tuned, tmp_path):
    run, _, printed = tuned
    trials = journal(run)["trials"]
    losses = [trial["scores"]["loss"] for trial in trials if trial["state"] == "complete"]
    assert len(trials) == TRIALS and journal(run)["winner"]["scores"]["loss"] == min(losses) < 0.6
    assert f"trial {TRIALS}/{TRIALS}" in printed and "on 900 rows" in printed
    assert [line["eval"]["rows"] for line in metrics(run) if "eval" in line] == [100]
    _, *command = shlex.split(printed.splitlines()[-1])
    shardwright(*command, f"run_dir={tmp_path}")
    assert summary(tmp_path)["eval"] == summary(run)["eval"]


def test_trials_depend_neither_on_the_held_out_rows_nor_on_the_cores(tuned, tmp_path):
    run, _, _ = tuned
    keys = write_rows(tmp_path / "rows.csv", other_held_out=True)
    done = shardwright("tune", *keys, f"tune.trials={TRIALS}", TWO_AT_A_TIME, f"run_dir={tmp_path}")
    assert "2 at a time" in done.stdout
    assert results(tmp_path) == results(run)
    assert summary(tmp_path)["eval"]["loss"] > summary(run)["eval"]["loss"] + 0.1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_search_leaves_no_process_and_resumes(tuned, tmp_path, stop):
    run, keys, _ = tuned
    command = ["tune", *keys, f"run_dir={tmp_path}"]
    with subprocess.Popen([BIN / "shardwright", *command, TWO_AT_A_TIME]) as process:
        while not (tmp_path / "tuning/search.json").exists() or len(results(tmp_path)) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
    assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    before = journal(tmp_path)["trials"]
    assert len(before) < TRIALS
    refused = shardwright(*command, "seed=1", ok=False)
    assert "seed was 0 and is now 1" in refused.stderr
    shardwright(*command, ONE_AT_A_TIME)
    assert all(trial in journal(tmp_path)["trials"] for trial in before)
    assert results(tmp_path) == results(run)
    assert summary(tmp_path)["eval"] == summary(run)["eval"]


def test_on_ranks_the_trials_are_the_same(tuned, tmp_path):
    run, keys, _ = tuned
    shardwright("tune", *keys, "tune.trials=2", f"run_dir={tmp_path}", ranks=2)
    for trial, alone in zip(results(tmp_path), results(run)[:2], strict=True):
        assert trial["scores"]["loss"] == pytest.approx(alone["scores"]["loss"], abs=1e-5)


def test_a_search_that_has_ended_is_not_reopened(tuned):
    run, keys, _ = tuned
    before = journal(run)
    done = shardwright("tune", *keys, "tune.trials=50", ONE_AT_A_TIME, f"run_dir={run}")
    assert "has ended already" in done.stdout and journal(run) == before


def test_a_budget_that_is_spent_at_once_still_has_a_winner(tmp_path):
    keys = write_rows(tmp_path / "rows.csv")
    shardwright("tune", *keys, "tune.minutes=0.001", ONE_AT_A_TIME, f"run_dir={tmp_path}")
    assert len(results(tmp_path)) == 1 and summary(tmp_path)["eval"]["auc"] > 0.7


OWN_MODEL = """
import torch
import shardwright as sw

class Fragile(torch.nn.Module):
    '''It diverges on features that have been cut into `most` buckets or more.'''

    def __init__(self, features, most):
        super().__init__()
        tables = features.tables(2)
        self.embeddings = sw.EmbeddingBagCollection(tables)
        self.output = torch.nn.Linear(2 * len(tables), len(features.labels))
        self.scale = float("nan") if max(table.rows for table in tables) >= most else 1.0

    def forward(self, batch):
        return self.scale * self.output(self.embeddings(batch.ids))
"""


def test_a_users_model_stays_and_a_diverged_trial_is_only_a_bad_one(tmp_path):
    (tmp_path / "fragile.py").write_text(OWN_MODEL)
    (tmp_path / "mine.yaml").write_text("model: {_target_: fragile.Fragile, most: 100}")
    keys = write_rows(tmp_path / "rows.csv")
    keys += ["-cn", "mine", "data.label=[label,time]", "+data.per_label.time={kind:number}"]
    keys += ["data.time=null", "tune.trials=8", ONE_AT_A_TIME, "train.epochs=1"]
    shardwright("tune", *keys, "run_dir=run", cwd=tmp_path)
    trials = results(tmp_path / "run")
    assert any("diverged" in (trial["error"] or "") for trial in trials)
    varied = {override.partition("=")[0] for trial in trials for override in trial["overrides"]}
    assert not any(key.startswith(("model", "train")) for key in varied)
    assert set(summary(tmp_path / "run")["eval"]["tasks"]) == {"label", "time"}
    refused = shardwright("tune", *keys, "model.most=1", "run_dir=b", cwd=tmp_path, ok=False)
    assert "every trial has failed. The first: the loss is NaN" in refused.stderr


def test_what_would_spoil_the_held_out_score_or_another_run_is_refused(tmp_path):
    keys = [*write_rows(tmp_path / "rows.csv"), f"run_dir={tmp_path}"]
    assert "held-out rows" in shardwright("tune", *keys, "train.patience=1", ok=False).stderr
    (tmp_path / "checkpoints/step_00000001").mkdir(parents=True)
    assert "holds a run already" in shardwright("tune", *keys, ok=False).stderr


@pytest.fixture(scope="module")
def space():
    config = load_config([])
    return space_for(config, load_task_spec(config), given_keys([]))


def test_the_sampler_improves_on_its_starts(space):
    def loss(point):
        return abs(np.log(point["optim.dense.lr"] / 0.0005)) + abs(point["train.epochs"] - 12) / 12

    history = []
    for number in range(50):
        point = sampling.propose(space, 0, number, history)
        history.append(Trial(number, point, [], "complete", scores={"loss": loss(point)}))
    assert len({json.dumps(trial.point) for trial in history}) == 50
    assert loss(ranked(history)[0].point) < min(map(loss, space.starts)) / 3


@pytest.mark.parametrize("free", [["optim.tables.lr"], ["optim.dense.lr", "model.dim"]])
def test_a_small_space_is_tried_once_and_in_full(space, free):
    dimensions = {name: space.dimensions[name][:5] for name in free}
    start = {name: values[0] for name, values in dimensions.items()}
    space = replace(space, dimensions=dimensions, starts=[start])
    history = []
    for number in range(26):
        point = sampling.propose(space, 0, number, history[: trials_shown(number, 1)])
        if point is None:
            break
        history.append(Trial(number, point, [], "complete", scores={"loss": number % 3}))
    points = {json.dumps(trial.point) for trial in history}
    assert len(points) == len(history) == math.prod(map(len, dimensions.values()))


def test_only_weak_trials_are_pruned(space):
    trial = Trial(0, space.starts[0], [], "complete", scores={"loss": 0.4})
    history = [replace(trial, number=n, curve=[0.5 + n / 100] * 2) for n in range(5)]
    assert sampling.should_prune(space, history, [0.6])
    assert not sampling.should_prune(space, history, [0.52])
    assert not sampling.should_prune(space, [], [0.6])


@pytest.mark.parametrize("model", ["two_tower", "sasrec"])
def test_a_retrieval_model_is_chosen_by_its_own_validation_split(model, tmp_path):
    log = interactions.write_log(tmp_path / "log.csv", interactions.walks())
    keys = interactions.settings(log, model, "tune.trials=5", "watch.tensorboard=false")
    done = shardwright("tune", *keys, ONE_AT_A_TIME, f"run_dir={tmp_path}/run")
    search = journal(tmp_path / "run")
    scores = [t["scores"]["ndcg@20"] for t in search["trials"] if t["state"] == "complete"]
    assert search["winner"]["scores"]["ndcg@20"] == max(scores) > min(scores)
    assert summary(tmp_path / "run")["validation"]["ndcg@20"] >= max(scores)
    assert done.stdout.count("Held out") == 1
