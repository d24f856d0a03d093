"""A user's own model through the commands, and that a stored run imports nothing."""

import json
import shutil
import sys

import pytest
import yaml

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.launch import report
from shardwright.sharding.checkpoint import manifest
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.inference.export import export
from shardwright.trainer.inference.scoring import evaluate, predict
from shardwright.trainer.run import Run
from tests.support.commands import BIN, ROOT, call, metrics, shardwright, summary
from tests.support.marks import slow
from tests.trainer.training import CPU

DATA = ["data.rows=400", "data.table_rows=[300,40,3]", "train.batch_size=50"]
DATA += ["watch.tensorboard=false", "train.log_every=1"]


def test_the_example_is_planned_trained_on_2_ranks_resumed_on_3_and_exported(tmp_path):
    source = ROOT / "examples/own_model.py"
    assert len(source.read_text().splitlines()) < 60
    shutil.copy(source, tmp_path)
    target = "model._target_=own_model.Ranker"
    job = [target, "+model.hidden=8", *DATA, "optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]
    plan = shardwright("plan", *job, "cluster.world_size=2", "output=json", cwd=tmp_path)
    assert json.loads(plan.stdout)["ranks"][0]["items"]["activations"] > 0
    shardwright("train", *job, "run_dir=run", "train.max_steps=3", ranks=2, cwd=tmp_path)
    shardwright("train", *job, "run_dir=run", "train.max_steps=5", ranks=3, cwd=tmp_path)
    shardwright("train", *job, "run_dir=alone", "train.max_steps=5", cwd=tmp_path)
    losses = [[line["loss"] for line in metrics(tmp_path / run)] for run in ("run", "alone")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    refused = shardwright("export", "run_dir=run", cwd=tmp_path, ok=False)
    assert refused.stderr.endswith(f"{target}\n")
    shardwright("export", target, "run_dir=run", cwd=tmp_path)
    assert (tmp_path / "run/export/model.pt2").exists()


def test_a_traced_estimate_is_near_the_measured_peak(tmp_path):
    shutil.copy(ROOT / "tests/support/rankers.py", tmp_path)
    job = ["model._target_=rankers.Wide", "+model.width=2048", *DATA, "data.rows=17000"]
    job += ["data.eval_fraction=0", "train.batch_size=8192", "train.max_steps=2", "run_dir=run"]
    call(BIN / "shardwright", "train", *job, cwd=tmp_path)  # a fork would not count its libraries
    result = summary(tmp_path / "run")
    assert result["estimated_peak_bytes"] == pytest.approx(result["peak_rss_bytes"], rel=0.05)
    items = json.loads((tmp_path / "run/plan.json").read_text())["ranks"][0]["items"]
    assert items["activations"] > 0.4 * result["peak_rss_bytes"][0]


def documented(page, text):
    """The page's block of Python that has this text."""
    blocks = [part.partition("```")[0] for part in page.split("```python\n")[1:]]
    return next(block for block in blocks if text in block)


def test_stated_sizes_plan_without_torch_and_must_be_true(tmp_path):
    page = (ROOT / "docs/models.md").read_text()
    (tmp_path / "ranker.py").write_text(documented(page, "Ranker(nn.Module)"))
    sizes = documented(page, "Ranker(sw.ModelSizes)")
    (tmp_path / "ranker_sizes.py").write_text(sizes)
    job = ["model._target_=ranker.Ranker", *DATA]
    done = call(sys.executable, "-X", "importtime", BIN / "shardwright", "plan", *job, cwd=tmp_path)
    assert " shardwright.trainer.planning\n" in done.stderr and " torch\n" not in done.stderr
    (tmp_path / "ranker_sizes.py").write_text(sizes.replace("=parameters,", "=parameters + 1,"))
    refused = shardwright("train", *job, cwd=tmp_path, ok=False)
    assert "ranker_sizes.Ranker does not describe the model: it has 4,033 dense" in refused.stderr


@pytest.fixture(scope="module")
def built_in_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("stored") / "run"
    Run(load_config([*DATA, f"run_dir={run}", "train.max_steps=1"]), Communicator(CPU)).train()
    return run


OWN = "tests.support.rankers.Mixed"


@pytest.mark.parametrize(
    ("section", "fields", "given", "printed"),
    [
        ("model", {"_target_": "planted.A"}, [], "model._target_=planted.A"),
        ("model", {"_target_": "planted.A"}, [f"model._target_={OWN}"], "model._target_=planted.A"),
        ("task", {"_target_": "planted.A"}, [], "task._target_=planted.A"),
        slow(
            "model",
            {"_target_": OWN, "head": {"_target_": "planted.A"}},
            [f"model._target_={OWN}"],
            f"model._target_={OWN} model.head._target_=planted.A",
        ),
        slow(
            "model",
            {"_target_": OWN, "heads": [{"_target_": "planted.A"}]},
            [f"model._target_={OWN}"],
            f"model._target_={OWN} 'model.heads=[{{_target_:planted.A}}]'",
        ),
    ],
)
def test_a_doctored_run_imports_nothing(
    built_in_run, tmp_path, monkeypatch, section, fields, given, printed
):
    run = shutil.copytree(built_in_run, tmp_path / "run")
    for name in ("planted", "planted_sizes"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load((run / "config.yaml").read_text())
    config[section] |= fields
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (path,) = run.glob("checkpoints/*/checkpoint.json")
    stored = json.loads(path.read_text())
    del stored["digest"]
    stored["state"]["run"] = json.dumps(json.loads(stored["state"]["run"]) | {"config": config})
    body = json.dumps(stored).encode()[1:]
    path.write_bytes(manifest._digest_line(body) + b"\n" + body)
    on_run = [*given, f"run_dir={run}"]
    comm = Communicator(CPU)
    commands = [
        lambda: evaluate(load_config(on_run), comm),
        lambda: predict(load_config(on_run), comm),
        lambda: export(load_config(on_run)),
        lambda: report.main(on_run),
        lambda: Run(load_config([*DATA, *on_run]), comm),
    ]
    if section == "model":
        warm = [*DATA, *given, f"checkpoint.warm_start={run}"]
        commands.append(lambda: Run(load_config(warm), comm))
    for command in commands:
        with pytest.raises(sw.ShardwrightError) as caught:
            command()
        assert str(caught.value).endswith(f"in the command: {printed}")
    assert not (tmp_path / "imported").exists()


def test_sizes_are_taken_only_from_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_model_sizes.py").write_text("open('imported', 'w')")
    assert load_task_spec(load_config([*DATA, "model._target_=own_model.Ranker"])).stated_by is None
    assert not (tmp_path / "imported").exists() and str(tmp_path) not in sys.path


def test_a_command_cannot_put_another_model_on_a_run(built_in_run):
    with pytest.raises(sw.ShardwrightError, match=r"which has no model\._target_"):
        export(load_config([f"model._target_={OWN}", f"run_dir={built_in_run}"]))
