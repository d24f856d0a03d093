"""The trainer on 1 to 4 ranks, against a plain loop over the unsharded model."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.conf.schema import Schedule
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.data.sampler import Sampler
from shardwright.trainer.optim import rate_factor
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS
from tests.trainer.training import CPU, SMALL, assert_same_run, run, train, train_plainly


def train_across_hosts(rank, size, overrides, prefetch):
    """With an evaluation between two steps. Returns the results, and the prefetches made."""
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    trainer.prefetches &= prefetch
    bags = trainer.model.embeddings
    with mock.patch.object(bags, "prefetch", wraps=bags.prefetch) as spy:
        results = [trainer.step(1), trainer.step(2), trainer.evaluate(), trainer.step(3)]
    return results, sw.full_state_dict(trainer.model), spy.call_count


def test_between_hosts_the_trainer_prefetches_and_no_bit_changes(pool):
    overrides = [*SMALL, "train.accumulation_steps=2", "planner.sharding=row_wise"]
    plain, overlapped = (
        pool.run(3, train_across_hosts, overrides, prefetch, ranks_per_host=2)[0]
        for prefetch in (False, True)
    )
    assert (plain[2], overlapped[2]) == (0, 6) and plain[0] == overlapped[0]
    assert_same_state(overlapped[1], plain[1], atol=0)


@pytest.mark.parametrize(
    ("size", "shared_memory"),
    [
        (1, True),
        (2, False),
        (3, True),
        slow(1, False),
        slow(2, True),
        slow(3, False),
        slow(4, True),
        slow(4, False),
    ],
)
def test_matches_a_plain_loop(pool, size, shared_memory):
    expected = train_plainly(SMALL)
    for sharding in KINDS:
        overrides = [*SMALL, f"planner.sharding={sharding}"]
        for result in pool.run(size, train, overrides, shared_memory=shared_memory):
            assert_same_run(result, expected)


def test_dcnv2_with_bags_matches_a_plain_loop(pool):
    overrides = [*SMALL, "model=dcnv2", "model.cross_rank=3", "data.ids_per_sample=3"]
    assert_same_run(pool.run(3, train, overrides)[0], train_plainly(overrides))


def test_repeats_bit_for_bit(pool):
    first, second = (pool.run(3, train, [*SMALL, "planner.sharding=row_wise"])[0] for _ in range(2))
    assert first[0] == second[0]
    assert_same_state(first[1], second[1], atol=0)


def test_a_weight_counts_like_copies_of_the_row(tmp_path):
    rows = [(n % 3 == 0, n % 5, n % 4) for n in range(24)]
    (tmp_path / "weighted").write_text("y,id,w\n" + "".join("{},{},{}\n".format(*r) for r in rows))
    (tmp_path / "copies").write_text("y,id\n" + "".join(f"{y},{id}\n" * w for y, id, w in rows))
    common = ["data=table", "data.label=y", "data.categorical=id", "data.ids=identity"]
    weighted, copies = (
        train(0, 1, [*common, f"data.path={file}", f"data.eval_path={file}", *more])
        for file, more in ((tmp_path / "weighted", ["data.weight=w"]), (tmp_path / "copies", []))
    )
    assert weighted[0] == pytest.approx(copies[0], abs=1e-5)
    assert weighted[2] | {"rows": 36} == pytest.approx(copies[2], abs=1e-5)


def test_a_trace_has_the_phases_by_name(pool, tmp_path):
    pool.run(2, run, [*SMALL, "train.max_steps=8", "watch.trace_steps=2", f"run_dir={tmp_path}"])
    names = [
        event["name"]
        for event in json.loads((tmp_path / "trace_1.json").read_text())["traceEvents"]
    ]
    assert [
        names.count(phase) for phase in ("data", "forward", "backward", "reduction", "optimizer")
    ] == [2] * 5


def test_evaluation_of_one_class_says_so(tmp_path):
    (tmp_path / "a.csv").write_text("y,id\n" + "0,a\n1,b\n" * 9 + "1,b\n" * 2)
    overrides = ["data=table", f"data.path={tmp_path}/a.csv", "data.label=y", "data.categorical=id"]
    scores = train(0, 1, overrides)[2]
    assert scores["auc"] is None and "same label" in scores["note"]


@pytest.mark.parametrize("size", [1, 3])
def test_accumulation_and_clipping_match_one_large_batch(pool, size):
    overrides = [*SMALL, "train.accumulation_steps=4", "train.clip_norm=0.02"]
    assert_same_run(pool.run(size, train, overrides)[0], train_plainly(SMALL, clip=0.02))


@pytest.fixture(scope="module")
def fp32_losses(pool):
    losses, _, _ = pool.run(2, train, SMALL)[0]
    return losses


@pytest.mark.parametrize(
    "overrides",
    [
        "train.precision=bf16",
        "train.precision=fp16 train.clip_norm=5",
        "train.precision=bf16 train.dense_precision=bf16 train.table_precision=bf16",
        "train.exchange_precision=bf16 planner.sharding=row_wise",
    ],
)
def test_narrow_types_follow_fp32(pool, fp32_losses, overrides):
    losses, _, _ = pool.run(2, train, [*SMALL, *overrides.split()])[0]
    assert losses != fp32_losses
    assert losses == pytest.approx(fp32_losses, abs=5e-3)


def test_a_table_can_have_its_own_optimizer():
    exceptions = ["+optim.per_table.cat_1={name:sgd,lr:0.5}", "+optim.per_table.cat_2.lr=0.1"]
    trainer, _ = build_trainer(load_config([*SMALL, *exceptions]), Communicator(CPU))
    groups = trainer.optimizer.param_groups[:3]
    assert [(g["initial_lr"], g.get("eps")) for g in groups] == [
        (0.02, 1e-3),
        (0.5, None),
        (0.1, 1e-3),
    ]


def test_the_order_of_rows_follows_the_config():
    def first_rows(*overrides):
        trainer, _ = build_trainer(load_config([*SMALL, *overrides]), Communicator(CPU))
        return trainer.sampler.batch(0)[1].tolist()

    assert first_rows("train.shuffle=false") == list(range(50))
    assert first_rows("seed=1") != first_rows("seed=2")


def test_epochs_set_the_steps_unless_max_steps_does():
    order = Sampler(152, 50, seed=0, shuffle=True)
    assert total_steps(load_config(["train.epochs=3"]), order) == 12
    assert total_steps(load_config(["train.epochs=3", "train.max_steps=5"]), order) == 5


def test_the_model_is_in_eval_mode_for_evaluation_alone():
    trainer, _ = build_trainer(load_config(SMALL), Communicator(CPU))
    modes = []
    trainer.model.register_forward_pre_hook(lambda model, inputs: modes.append(model.training))
    trainer.evaluate()
    trainer.step(1)
    assert set(modes[:-1]) == {False} and modes[-1]


def random_draws_of_two_steps(rank, size):
    trainer, _ = build_trainer(load_config(SMALL), Communicator(CPU))
    draws = []
    trainer.model.register_forward_pre_hook(lambda *_: draws.append(torch.rand(1).item()))
    for step in (1, 2):
        trainer.step(step)
    return draws


def test_dropout_would_differ_by_rank_and_by_step(pool):
    first, second = pool.run(2, random_draws_of_two_steps)
    assert len({*first, *second}) == 4


def test_the_evaluation_loss_is_a_mean_by_the_held_out_rows_own_weights(tmp_path):
    (tmp_path / "train").write_text("y,id,w\n0,0,1\n1,1,1\n")
    (tmp_path / "held").write_text("y,id,w\n0,0,2\n1,0,7\n1,1,3\n")
    keys = ["data=table", "data.label=y", "data.categorical=id", "data.weight=w"]
    paths = [f"data.path={tmp_path}/train", f"data.eval_path={tmp_path}/held"]
    trainer, _ = build_trainer(load_config([*keys, *paths]), Communicator(CPU))
    batch = trainer.task.batch(np.arange(2, 5), 0)
    scores = trainer.model(batch).detach().double().sigmoid()
    expected = log_loss(batch.labels, scores, sample_weight=[2, 7, 3])
    assert trainer.evaluate()["loss"] == pytest.approx(expected, abs=1e-6)


def test_the_rate_warms_up_and_then_stays_or_decays():
    def factors(*schedule):
        return [rate_factor(Schedule(*schedule), 6, done) for done in range(6)]

    assert factors(2, "constant", 1) == [0.5, 1, 1, 1, 1, 1]
    assert factors(2, "polynomial", 1) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors(4, "polynomial", 2) == [0.25, 0.5, 0.75, 1, 1, 0.25]
