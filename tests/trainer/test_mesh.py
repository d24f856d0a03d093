"""`cluster.replicas`, in the trainer and in the dry run."""

import io
import json
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.launch import plan as plan_command
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.state_dict import table_parameters
from shardwright.trainer.build import build_trainer
from shardwright.trainer.inference import scoring
from shardwright.trainer.inference.export import export
from tests.support.marks import slow
from tests.support.planning import planned
from tests.support.reference import assert_same_state
from tests.trainer.on_device import CLICKS, estimate_over_peak
from tests.trainer.training import (
    CPU,
    SMALL,
    assert_same_run,
    interrupted_copy,
    run_to_last_weights,
    train,
    with_backend,
)

TWO = "cluster.replicas=2"
JOB = [*SMALL, "optim.tables.dense_rows=50", "train.accumulation_steps=2", "train.clip_norm=0.01"]


@pytest.mark.parametrize(
    "case",
    [
        slow(f"{TWO} planner.sharding=column_wise"),
        f"{TWO} planner.sharding=row_wise train.fsdp=true",
        slow("cluster.replicas=4 train.fsdp=true"),
    ],
)
def test_four_ranks_train_as_one_does(pool, case):
    expected = train(0, 1, JOB)
    results = pool.run(4, train, [*JOB, *case.split()])
    for result in results:
        assert_same_run(result, expected)
        assert_same_state(result[1], results[0][1], atol=0)


def train_compiled(rank, size, overrides):
    with with_backend("aot_eager"):
        return train(rank, size, [*overrides, "train.compile=true"])


@pytest.mark.slow
def test_compiled_with_a_replica_on_each_host(pool):
    expected = train(0, 1, SMALL)
    for result in pool.run(2, train_compiled, [*SMALL, TWO], ranks_per_host=1):
        assert_same_run(result, expected)


def score(rank, size, overrides):
    """What `evaluate` prints. `predict` writes its file too."""
    config = load_config([*overrides, "output=json"])
    with redirect_stdout(io.StringIO()) as printed:
        scoring.evaluate(config, Communicator(CPU))
    scoring.predict(config, Communicator(CPU))
    return printed.getvalue()


def resumable(*overrides):
    common = [*JOB, *overrides, "data.rows=212", "data.eval_fraction=0.283", "train.max_steps=7"]
    return [*common, "checkpoint.every_steps=5", "watch.tensorboard=false"]


@pytest.mark.slow
@pytest.mark.parametrize("ids", ["identity", "dynamic"])
def test_a_run_resumes_with_other_replicas(pool, tmp_path, ids):
    common = resumable(f"data.ids={ids}", "planner.sharding=row_wise")
    expected = run_to_last_weights(0, 1, [*common, f"run_dir={tmp_path}/alone"])
    on_mesh = pool.run(4, run_to_last_weights, [*common, TWO, f"run_dir={tmp_path}/two"])[-1]
    assert_same_state(on_mesh, expected)
    summaries = [json.loads((tmp_path / n / "summary.json").read_text()) for n in ("two", "alone")]
    assert summaries[0].get("tables") == summaries[1].get("tables")

    def resumed(source, name):
        return [*common, interrupted_copy(tmp_path / source, tmp_path / name)]

    assert_same_state(run_to_last_weights(0, 1, resumed("two", "to_alone")), expected)
    for state in pool.run(4, run_to_last_weights, [*resumed("two", "to_two"), TWO]):
        assert_same_state(state, on_mesh, atol=0)
    for state in pool.run(
        4, run_to_last_weights, [*resumed("alone", "to_four"), "cluster.replicas=4"]
    ):
        assert_same_state(state, expected)


@pytest.mark.slow
def test_a_run_with_fsdp_is_scored_and_exported(pool, tmp_path):
    folder = f"run_dir={tmp_path}/run"
    with_fsdp = resumable(TWO, "train.fsdp=true", folder)
    state = pool.run(4, run_to_last_weights, with_fsdp)[0]
    on_mesh = pool.run(4, score, [folder, TWO, f"to={tmp_path}/mesh.csv"])[0]
    alone = score(0, 1, [folder, f"to={tmp_path}/alone.csv"])
    for key in ("rows", "loss", "auc"):
        assert json.loads(on_mesh)[key] == pytest.approx(json.loads(alone)[key], abs=2e-5)
    predictions = [np.loadtxt(tmp_path / name, skiprows=1) for name in ("mesh.csv", "alone.csv")]
    np.testing.assert_allclose(*predictions, atol=1e-5)
    exported = load_file(export(load_config([folder])) / "table_0.safetensors")["weight"]
    assert torch.equal(exported, state["embeddings.tables.cat_0.weight"])


def hold_and_send(rank, size, overrides):
    """The bytes of this rank's weights, and those that it sends its replica in the mean step."""
    trainer, plan = build_trainer(load_config(overrides), Communicator(CPU))
    tables = [parameter.table for parameter in table_parameters(trainer.model).values()]
    held = sum(shard.weight.nbytes for table in tables for shard in table.local_shards)
    assert held == plan.ranks[rank].items["weights"]
    gather = Communicator.all_gather_announced
    with mock.patch.object(
        Communicator, "all_gather_announced", autospec=True, side_effect=gather
    ) as spy:
        for step in range(1, 4):
            trainer.step(step)
    return sum(call.args[1].nbytes for call in spy.call_args_list) / 3, plan.ranks[rank]


def test_the_dry_run_says_what_a_rank_holds_and_sends(pool):
    job = ["data.table_rows=[20000,9000]", "data.ids_per_sample=[1,4]", "train.batch_size=2048"]
    job += ["data.rows=20000", "planner.sharding=row_wise", "model.top=[8]", TWO]
    for sent, estimate in pool.run(4, hold_and_send, job):
        assert sent == pytest.approx(estimate.replica_bytes, rel=0.15)


@pytest.mark.slow
def test_the_tensors_on_a_device_are_as_estimated(device_pool):
    job = [*CLICKS, TWO, "kernel=portable", "planner.sharding=row_wise"]
    job += ["data.ids_per_sample=8", "optim.tables.dense_rows=600"]
    ratios = device_pool.run(4, estimate_over_peak, job)
    assert ratios == pytest.approx([1] * 4, abs=0.05)


def test_the_dry_run_counts_the_exchange():
    job = ["data.table_rows=[200000,90000]", "planner.sharding=row_wise"]
    group = planned(*job, "cluster.world_size=2", "train.batch_size=4096").ranks[0]
    plan = planned(*job, TWO, "cluster.world_size=4", "train.batch_size=8192")
    first = plan.ranks[0]
    assert [rank.rank for rank in plan.ranks] == [0, 1, 2, 3]
    assert plan.ranks[2].items == first.items
    assert first.items["weights"] == group.items["weights"]
    assert first.exchange_bytes == group.exchange_bytes
    assert first.replica_bytes > 0 == group.replica_bytes
    buffers = first.items["exchange_buffers"] - group.items["exchange_buffers"]
    assert buffers > 2 * first.replica_bytes
    assert first.items["gradients"] > group.items["gradients"]
    assert first.step_seconds > group.step_seconds


def test_the_dry_run_prints_replicas_and_sizes_the_job(capsys, tmp_path):
    def printed(*overrides):
        assert plan_command.main(overrides) == 0
        return capsys.readouterr().out

    text = " ".join(printed(TWO, "cluster.world_size=6").split())
    assert "2 replicas of 3 ranks each hold all tables" in text and "It fits 6 ranks" in text
    assert "To its replicas a rank sends up to" in text

    large = ["data.table_rows=[20000000]", "cluster.memory_per_rank=1GiB", "output=json"]
    alone = json.loads(printed(*large, "cluster.world_size=auto"))["world_size"]
    (tmp_path / "plan.json").write_text(printed(*large, TWO, "cluster.world_size=auto"))
    assert json.loads((tmp_path / "plan.json").read_text())["world_size"] == 2 * alone > 2
    saved = f"planner.plan={tmp_path}/plan.json"
    assert json.loads(printed(*large, TWO, saved))["replicas"] == 2
    with pytest.raises(sw.ShardwrightError, match="the plan is for 2 replicas"):
        printed(*large, saved)
    remedies = rf"fits:(.|\n)*world_size={4 * alone} (.|\n)*cluster.replicas=2"
    with pytest.raises(sw.ShardwrightError, match=remedies):
        printed(*large, "cluster.replicas=4", f"cluster.world_size={2 * alone}")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("cluster.world_size=3", "cluster.replicas=2 must divide the world size, 3"),
        ("runtime=torchrec", "cannot run cluster.replicas"),
    ],
)
def test_what_cannot_run_is_refused(other, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(TWO, "cluster.world_size=4", other)
