"""`train.fsdp`, against plain loops over the unsharded models."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.planner.cost.fsdp import local_values
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.weights.dtensors import local
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.checkpoint.saved_runs import step_folder
from shardwright.trainer.inference.export import export
from shardwright.trainer.job import describe_job
from shardwright.trainer.models.cpu_kernels import dense as cpu_kernels
from tests.support.marks import slow
from tests.support.planning import planned
from tests.support.pretend import fsdp as pretend_fsdp
from tests.support.reference import assert_same_state
from tests.trainer import bert
from tests.trainer.on_device import CLICKS, estimate_over_peak, losses_and_scores
from tests.trainer.training import (
    CPU,
    SMALL,
    assert_same_run,
    interrupted_copy,
    run_to_last_weights,
    train,
    train_from_start,
    train_plainly,
)

FSDP = "train.fsdp=true"
DCN = ["model=dcnv2", "model.cross_rank=2"]  # fewer rows than 3 ranks


@pytest.mark.parametrize(
    ("size", "model", "shared_memory"),
    [(2, [], False), (3, [], True), slow(3, DCN, True)],
)
def test_a_click_model_matches_a_plain_loop(pool, size, model, shared_memory):
    """On 3 ranks, some micro-batches are empty, and those do not take the C kernels."""
    overrides = [*SMALL, *model, "train.accumulation_steps=2", "train.clip_norm=0.01"]
    plain = train_plainly(overrides, clip=0.01)
    for result in pool.run(size, train, [*overrides, FSDP], shared_memory=shared_memory):
        assert_same_run(result, plain)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_bert_matches_transformers(pool, corpus, in_transformers, size):
    overrides = [FSDP, "planner.sharding=row_wise", "train.accumulation_steps=2"]
    results = pool.run(size, train_from_start, bert.settings(corpus, *overrides))
    bert.assert_as_in_transformers(results[-1], in_transformers)


def check_blocks(rank, size, overrides):
    config = load_config(overrides)
    trainer, _ = build_trainer(config, Communicator(CPU))
    dense = describe_job(config, load_task_spec(config), size).dense

    def shapes(module):
        return Counter((len(p), math.prod(p.shape[1:])) for p in sw.dense_parameters(module))

    blocks = [shapes(block) for block in trainer.task.dense_blocks(trainer.model)]
    # The planner lists them as they run, and the task as the model holds them.
    assert sorted(sorted(block.elements()) for block in blocks) == sorted(map(sorted, dense.blocks))
    assert shapes(trainer.model) == sum(blocks, Counter(dense.root))
    if rank == 0:  # its parts have no padding
        held = sum(local(parameter).numel() for parameter in sw.dense_parameters(trainer.model))
        assert held == local_values(dense, size) < 0.55 * dense.parameters


def test_the_planner_knows_the_blocks_and_a_ranks_part(pool, corpus):
    for model in (SMALL, [*SMALL, *DCN], [*SMALL, "model.top=[]"], bert.settings(corpus)):
        pool.run(2, check_blocks, [*model, FSDP])


def kernel_calls(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    with mock.patch.object(cpu_kernels, "mlp_backward", wraps=cpu_kernels.mlp_backward) as spy:
        trainer.step(1)
    return spy.call_count


@pytest.mark.skipif(not cpu_kernels.serves(torch.ones(1)), reason="needs the C kernels")
def test_both_mlps_keep_their_c_kernels(pool):
    assert pool.run(2, kernel_calls, [*SMALL, FSDP]) == [2, 2]


def stored_state(run_dir, step):
    folder = step_folder(run_dir, step)
    manifest = read_manifest(folder)
    keys = sorted(key for key in manifest["tensors"] if key.startswith(("model/", "optimizer/")))
    return {key: read_tensor(folder, manifest, key) for key in keys}


@pytest.mark.parametrize(
    "case",
    [
        "optim.dense.name=adam checkpoint.background=true",
        slow("optim.dense.name=adagrad"),
        slow("optim.dense.name=sgd optim.dense.eps=null optim.dense.momentum=0.9"),
    ],
)
def test_a_run_resumes_with_the_key_changed_and_exports(pool, tmp_path, case):
    """Each run evaluates just before it saves, which leaves the root's parameters gathered."""
    common = [*SMALL, *case.split(), "data.rows=212", "data.eval_fraction=0.283"]
    common += ["train.max_steps=7", "train.eval_every=5", "watch.tensorboard=false"]
    common += ["checkpoint.every_steps=5", "checkpoint.keep=3"]
    pool.run(2, run_to_last_weights, [*common, f"run_dir={tmp_path}/plain"])
    pool.run(2, run_to_last_weights, [*common, FSDP, f"run_dir={tmp_path}/fsdp"])
    to_plain = interrupted_copy(tmp_path / "fsdp", tmp_path / "to_plain")
    pool.run(2, run_to_last_weights, [*common, to_plain])
    to_fsdp = interrupted_copy(tmp_path / "plain", tmp_path / "to_fsdp")
    pool.run(3, run_to_last_weights, [*common, FSDP, to_fsdp])
    final = stored_state(tmp_path / "plain", 7)
    for name in ("fsdp", "to_plain", "to_fsdp"):
        assert_same_state(stored_state(tmp_path / name, 7), final)
    if "adam" in case:
        folders = [export(load_config([f"run_dir={tmp_path}/{n}"])) for n in ("fsdp", "plain")]
        assert_same_state(*(load_file(folder / "dense.safetensors") for folder in folders))


@pytest.mark.parametrize(
    "narrow",
    [
        slow("train.precision=fp16"),
        "train.precision=bf16 train.dense_precision=bf16",
    ],
)
def test_narrow_types_give_the_losses_of_a_run_without_it(pool, narrow):
    """Two ranks' gradients have one order in which to be summed, so bf16 rounds them alike."""
    overrides = [*SMALL, *narrow.split()]
    assert_same_run(pool.run(2, train, [*overrides, FSDP])[0], pool.run(2, train, overrides)[0])


def test_the_dry_run_trades_memory_for_time_and_offers_the_key():
    job = ["model=dcnv2", "model.dim=256", "model.cross_layers=24", "cluster.world_size=8"]
    whole, sharded = (planned(*job, *key).ranks[0] for key in ([], [FSDP]))
    assert sharded.items["dense_model"] < whole.items["dense_model"] / 3
    assert sharded.step_seconds > whole.step_seconds
    with pytest.raises(sw.ShardwrightError, match=r"Each of these fits:(.|\n)*train.fsdp=true"):
        planned(*job, f"cluster.memory_per_rank={sum(sharded.items.values()) + 2**25}")
    assert planned(FSDP, "cluster.world_size=1").ranks == planned("cluster.world_size=1").ranks


@pytest.mark.parametrize("other", ["train.compile=true", "runtime=torchrec"])
def test_what_it_does_not_run_with_is_refused(other):
    with pytest.raises(sw.ShardwrightError, match=r"train\.fsdp"):
        planned(FSDP, other, "cluster.world_size=2")


def on_device(rank, size, function, overrides):
    pretend_fsdp.install()
    return function(rank, size, [*overrides, FSDP, "kernel=portable"])


@pytest.mark.slow
def test_the_pretend_device_matches_a_plain_loop(device_pool):
    overrides = [*SMALL, "train.clip_norm=0.01"]
    losses, scores = device_pool.run(2, on_device, losses_and_scores, overrides)[0]
    plain_losses, _, plain_scores = train_plainly(overrides, clip=0.01)
    assert losses == pytest.approx(plain_losses, abs=1e-5)
    assert {key: scores[key] for key in plain_scores} == pytest.approx(plain_scores, abs=2e-5)


@pytest.mark.parametrize(("batch", "excess"), [(32, 0.02), (512, 0.12)])
@pytest.mark.parametrize(
    "model",
    [
        "model.top=[512,512,256]",
        slow("model=dcnv2 model.cross_rank=256"),
    ],
)
def test_the_tensors_on_a_device_are_as_estimated(device_pool, model, batch, excess):
    """The estimate adds the peaks of the activations and of the blocks, which need not meet."""
    overrides = [*CLICKS, *model.split(), f"train.batch_size={batch}"]
    overrides += ["data.table_rows=[300,200,50,40]"]
    ratios = device_pool.run(2, on_device, estimate_over_peak, overrides)
    assert all(0.98 < ratio < 1 + excess for ratio in ratios), ratios
