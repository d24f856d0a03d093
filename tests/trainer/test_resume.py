"""Checkpoints: resuming at any size, damage, and warm starts."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.checkpoint import manifest
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint, saved_steps
from shardwright.trainer.run import Run
from tests.sharding.test_optimizers import IDS, Pair
from tests.support.commands import metrics, summary
from tests.support.faults import remove
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.trainer import bert
from tests.trainer.training import (
    BF16,
    CPU,
    LONGER,
    SMALL,
    interrupted_copy,
    losses_of_longer,
    run,
    whole_state,
)


def after_five_steps(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    for step in range(1, 6):
        trainer.step(step)
    return whole_state(trainer)


CASES = {
    "optim.tables.name=sgd optim.tables.eps=null optim.tables.momentum=0.9": 1e-5,
    "optim.tables.name=adagrad optim.dense.name=adagrad checkpoint.background=true": 1e-5,
    "optim.tables.name=rowwise_adagrad optim.schedule.decay=polynomial": 1e-5,
    "optim.tables.name=adam train.precision=fp16": 1e-3,
    "optim.tables.name=lamb optim.dense.name=lamb": 1e-5,
    BF16: 3e-3,
    "bert": 1e-5,
}


@pytest.mark.parametrize(
    "case",
    [case if "rowwise_adagrad" in case else slow(case) for case in CASES],
)
def test_saved_on_four_ranks_and_resumed_on_three_and_one(pool, case, corpus, tmp_path):
    common = [*(bert.settings(corpus) if case == "bert" else SMALL + case.split()), *LONGER]
    first = [*common, "planner.sharding=grid", f"run_dir={tmp_path}/4"]
    saved = pool.run(4, after_five_steps, first)[0]
    pool.run(4, run, first)
    for size, sharding in ((3, "column_wise"), (1, "replicated")):
        folder = interrupted_copy(tmp_path / "4", tmp_path / str(size))
        for restored in pool.run(size, run, [*common, f"planner.sharding={sharding}", folder]):
            assert_same_state(restored, saved, atol=0)
        assert losses_of_longer(tmp_path / str(size)) == pytest.approx(
            losses_of_longer(tmp_path / "4"), abs=CASES[case]
        )


@pytest.fixture(scope="module")
def original(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    pool.run(1, run, [*SMALL, *LONGER, f"run_dir={folder}"])
    return folder


@pytest.fixture
def finished(original, tmp_path):
    """The overrides and the folder of the test's own copy of a finished run."""
    folder = shutil.copytree(original, tmp_path / "run")
    return [*SMALL, *LONGER, f"run_dir={folder}"], folder


def refusal(rank, size, overrides):
    with pytest.raises(sw.ShardwrightError) as caught:
        Run(load_config(overrides), Communicator(CPU))
    return str(caught.value)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def cut_to_999_bytes(path):
    path.write_bytes(path.read_bytes()[:999])


@pytest.mark.parametrize("file", ["rank_0.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", [flip, cut_to_999_bytes, remove])
def test_damage_is_found_and_an_older_checkpoint_is_used(pool, finished, file, harm):
    overrides, folder = finished
    expected = losses_of_longer(folder)
    harm(saved_steps(folder)[15] / file)
    pool.run(1, run, overrides)
    assert (
        losses_of_longer(folder) == expected
        and (folder / "checkpoints/step_00000015.damaged").exists()
    )
    for path in saved_steps(folder).values():
        harm(path / file)
    assert "is damaged" in pool.run(1, refusal, overrides)[0]
    assert len(saved_steps(folder)) == 3 and losses_of_longer(folder) == expected


def test_a_changed_run_is_refused_and_a_longer_one_is_not(pool, finished):
    overrides, folder = finished
    for change, named in (
        ("model.dim=8", "model.dim was 6 and is now 8"),
        ("seed=3", "seed was 0"),
        ("train.batch_size=49", "train.batch_size was 50"),
        ("train.shuffle=false", "train.shuffle was True"),
        ("train.table_precision=bf16", "train.table_precision was fp32"),
        ("optim.dense.name=adamw", "optim.dense.name was adam"),
        ("optim.tables.name=adagrad", "optim.tables.name was rowwise_adagrad"),
    ):
        assert named in pool.run(1, refusal, [*overrides, change])[0]
    before = summary(folder)["eval"]
    pool.run(1, run, overrides)  # nothing is left to do
    assert summary(folder)["eval"] == before and len(metrics(folder)) == 15
    pool.run(1, run, [*overrides, "train.max_steps=40", "checkpoint.keep=1"])
    assert len(metrics(folder)) == 40
    assert set(saved_steps(folder)) == {40, summary(folder)["best_step"]}


def test_a_resumed_run_takes_its_rates_from_the_new_config(pool, finished):
    overrides, _ = finished
    start = pool.run(1, run, [*overrides, "optim.tables.lr=0.5", "optim.dense.lr=0.25"])[0]
    assert start["rates"].tolist() == [0.5, 0.5, 0.5, 0.25]


def run_with_aucs(rank, size, overrides, aucs):
    job = Run(load_config(overrides), Communicator(CPU))
    evaluate, remaining = job._trainer.evaluate, iter(aucs)
    job._trainer.evaluate = lambda *split: evaluate(*split) | {"auc": next(remaining)}
    job.train()


def test_the_best_and_the_initial_checkpoint_outlive_later_ones(pool, tmp_path):
    keys = ["train.eval_every=1", "checkpoint.every_steps=2", "checkpoint.keep=1"]
    overrides = [*SMALL, *keys, "checkpoint.initial=true", f"run_dir={tmp_path}"]
    pool.run(1, run_with_aucs, overrides, [0.6, 0.5, 0.8, 0.7, 0.8])
    saved = saved_steps(tmp_path)
    assert summary(tmp_path)["best_step"] == 3 and list(saved) == [0, 3, 5]
    assert find_checkpoint(f"{tmp_path}/best", "run_dir") == saved[3]
    assert find_checkpoint(str(tmp_path), "run_dir") == saved[5]


def test_patience_counts_evaluations_since_the_best_across_a_resume(pool, tmp_path):
    def stopped(patience, aucs):
        keys = ["train.eval_every=2", f"train.patience={patience}", f"run_dir={tmp_path}"]
        pool.run(1, run_with_aucs, [*SMALL, *LONGER, *keys], aucs)
        return [summary(tmp_path)[key] for key in ("steps", "best_step", "stopped_early")]

    assert stopped(2, [0.6, 0.5, 0.7, 0.7, 0.6]) == [10, 6, True]
    assert stopped(2, [0.6]) == [10, 6, True]
    assert stopped(3, [0.6]) == [12, 6, True]
    assert stopped(4, [0.8, 0.6]) == [15, 14, False]


def test_a_damaged_vocabulary_is_found(pool, tmp_path):
    (tmp_path / "a.csv").write_text("y,id\n" + "0,a\n1,b\n" * 9)
    data = ["data=table", f"data.path={tmp_path}/a.csv", "data.label=y", "data.categorical=id"]
    overrides = [*data, f"run_dir={tmp_path}/run"]
    pool.run(1, run, overrides)
    (vocabulary,) = saved_steps(tmp_path / "run")[1].glob("assets/*.arrow")
    flip(vocabulary)
    assert f"{vocabulary.name} is missing or changed" in pool.run(1, refusal, overrides)[0]


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        sw.save_checkpoint(tmp_path / "saved", {"step": 1})
    with pytest.raises(sw.ShardwrightError, match="upgrade Shardwright"):
        sw.load_checkpoint(tmp_path / "saved", {"step": 0})


@pytest.mark.slow
def test_a_run_that_reached_its_target_goes_on_to_a_higher_one(pool, tmp_path):
    for target, steps in ((0.01, 1), (0.01, 1), (0.99, 15)):
        pool.run(1, run, [*SMALL, *LONGER, f"train.target={target}", f"run_dir={tmp_path}"])
        assert summary(tmp_path)["steps"] == steps


def test_changed_data_and_warm_starts(pool, tmp_path):
    rows = "y,id\n" + "0,a\n1,b\n1,c\n" * 7
    (tmp_path / "a.csv").write_text(rows)
    data = ["data=table", f"data.path={tmp_path}/a.csv", "data.label=y", "data.categorical=id"]
    pool.run(1, run, [*data, f"run_dir={tmp_path}/a", "checkpoint.initial=true"])
    assert list(saved_steps(tmp_path / "a")) == [0, 1]
    (tmp_path / "a.csv").write_text(rows)  # saved again, unchanged
    trained = pool.run(1, run, [*data, f"run_dir={tmp_path}/a"])[0]
    (tmp_path / "a.csv").write_text(rows.replace("a", "new"))
    assert (
        "a.csv) or data.eval_path has changed"
        in pool.run(1, refusal, [*data, f"run_dir={tmp_path}/a"])[0]
    )

    key, fresh = (
        "model/embeddings.tables.id.weight",
        [*data, "planner.sharding=row_wise", "checkpoint.keep=0"],
    )
    warm = pool.run(
        2, run, [*fresh, f"checkpoint.warm_start={tmp_path}/a", f"run_dir={tmp_path}/b"]
    )
    assert torch.equal(warm[1][key], trained[key])
    vectors = torch.randn(4, 16)
    np.save(tmp_path / "v.npy", vectors.numpy())
    save_file({"any": vectors}, tmp_path / "v.safetensors")
    for name in ("v.npy", "v.safetensors"):
        given = [*fresh, f"+checkpoint.tables.id={tmp_path}/{name}", f"run_dir={tmp_path}/c"]
        assert torch.equal(pool.run(2, run, given)[0][key], vectors)
    assert "shape [4, 16], and the table [4, 8]" in pool.run(2, refusal, [*given, "model.dim=8"])[0]


def own_loop(rank, size, sharding, folder, resume):
    model = sw.shard(
        Pair(), optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.1, eps=1e-3), sharding=sharding
    )
    dense = torch.optim.AdamW(sw.dense_parameters(model), eps=1e-3)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
    state = {"model": DistributedDataParallel(model), "optimizer": optimizer, "schedule": schedule}
    notes = {"step": 3, "seen": Counter({(1, "a"): 2.5}), "none": torch.empty(0)}
    torch.manual_seed(rank + resume)
    if resume:
        torch.testing.assert_close(
            sw.load_checkpoint(folder, state | {"notes": None}), {"notes": notes}
        )
    for step in range(3 * resume, 6):
        if step == 3 and not resume:
            sw.save_checkpoint(folder, state | {"notes": notes})
        model(IDS).backward()
        for each in (optimizer, schedule):
            each.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model), torch.rand(1).item()


def test_a_users_own_loop_resumes_on_other_ranks_with_its_schedule_and_notes(pool, tmp_path):
    unbroken = pool.run(3, own_loop, "table_wise", tmp_path / "saved", False)
    assert_same_state(
        pool.run(2, own_loop, "column_wise", tmp_path / "saved", True)[1][0], unbroken[0][0]
    )
    again = pool.run(3, own_loop, "table_wise", tmp_path / "saved", True)
    assert [draw for _, draw in again] == [draw for _, draw in unbroken]
    with pytest.raises(sw.ShardwrightError, match="exists already"):
        sw.save_checkpoint(tmp_path / "saved", {})


def test_loading_runs_no_pickle(tmp_path, monkeypatch):
    sw.save_checkpoint(tmp_path / "saved", {"model": Pair()})
    for name in ("pickle.load", "pickle.loads", "pickle.Unpickler", "torch.load"):
        monkeypatch.setattr(name, None)
    model = Pair()
    model.head.reset_parameters()
    sw.load_checkpoint(tmp_path / "saved", {"model": model})
    assert_same_state(model.state_dict(), Pair().state_dict(), atol=0)


def test_a_background_copy_is_planned():
    _, plan = build_trainer(load_config(["checkpoint.background=true"]), Communicator(CPU))
    items = plan.ranks[0].items
    assert items["checkpoint_copy"] > items["weights"] + items["optimizer_state"]
