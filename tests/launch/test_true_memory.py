"""The memory estimate against what is held, and what it rests on: the heap and the libraries."""

import json
import os
import platform
import sys

import pytest
import torch

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.launch import plan as plan_command
from shardwright.planner.cost import heap
from shardwright.planner.specs.hardware import load_hardware
from shardwright.planner.specs.libraries import GPU_BUILD_BYTES, TRITON_BYTES
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.planning import describe_cluster
from shardwright.units import MIB
from tests.support.commands import BIN, call, summary
from tests.trainer.training import CPU, SMALL

RESTARTING = """
import os, sys
from shardwright.launch.restart import restart_with_compact_heap
print(os.getpid(), flush=True)
restart_with_compact_heap()
print(os.environ.get("GLIBC_TUNABLES"), *sys.argv[1:])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_process_restarts_once_in_place_and_keeps_the_users_settings(tmp_path):
    (tmp_path / "shardwright").write_text(RESTARTING)
    theirs = "glibc.malloc.tcache_count=3"
    environment = os.environ | {"GLIBC_TUNABLES": theirs}
    done = call(sys.executable, tmp_path / "shardwright", "a b", env=environment)
    first, second, settings = done.stdout.splitlines()
    assert first == second
    assert settings.startswith("glibc.malloc.tcache_count=0:")
    assert settings.endswith(f":{theirs} a b")


@pytest.mark.parametrize(("name", "start"), [("own.py", ""), ("shardwright", "import torch")])
def test_another_program_is_not_run_twice(tmp_path, name, start):
    (tmp_path / "torch.py").touch()
    (tmp_path / name).write_text(start + RESTARTING)
    environment = {key: value for key, value in os.environ.items() if key != "GLIBC_TUNABLES"}
    assert call(sys.executable, tmp_path / name, env=environment).stdout.split()[1:] == ["None"]


def test_the_dry_run_counts_the_torch_that_is_installed(tmp_path):
    """These packages cannot be imported."""

    def runtime_bytes(*files):
        for name in files:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("raise SystemExit('imported')")
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        keys = "cluster.world_size=2", "cluster.ranks_per_host=1", "output=json"  # so with DDP
        done = call(BIN / "shardwright", "plan", *keys, env=os.environ | {"PYTHONPATH": path})
        return json.loads(done.stdout)["ranks"][0]["items"]["runtime"]

    cpu_build = runtime_bytes("torch/__init__.py")
    pypi_build = runtime_bytes("torch/lib/libtorch_cuda.so", "triton/__init__.py")
    assert pypi_build - cpu_build == GPU_BUILD_BYTES + TRITON_BYTES


def job_of(*keys):
    config = load_config(keys)
    return describe_job(config, load_task_spec(config, quiet=True), world_size=1)


def test_a_large_block_is_faulted_in_and_leaves_no_hole():
    job = job_of("model=dcnv2", "model.dim=128", "model.top=[8]", "model.bottom=[8]")
    cluster = describe_cluster(load_config([]), 1)
    outputs = 4 * job.outputs
    below, above = int(20 * MIB / outputs), int(40 * MIB / outputs)
    assert heap.mapped_bytes(job, cluster, below) == 0
    assert heap.mapped_bytes(job, cluster, above) > 10 * 40 * MIB
    assert heap.hole_bytes(job, cluster, above) < heap.hole_bytes(job, cluster, below) / 4


def test_held_out_rows_and_each_table_take_memory():
    few, many = (job_of(f"data.rows={rows}") for rows in (1000, 10**8))
    assert many.data_bytes - few.data_bytes > 5 * 10**7  # 5 bytes or more for a tenth of the rows
    wide = job_of(f"data.table_rows=[{','.join(['10'] * 1008)}]", "data.rows=1000")
    assert wide.library_bytes - few.library_bytes > 1000 * 30_000


def test_a_cache_that_cannot_hold_a_steps_rows_does_not_fit():
    keys = ["cluster.disk_per_rank=1GiB", "train.batch_size=4096"]
    with pytest.raises(ShardwrightError, match="table 'cat_0' holds 50 rows, and one step needs"):
        plan_command.main([*keys, "+planner.constraints.cat_0.cache_rows=50"])
    assert plan_command.main([*keys, "+planner.constraints.cat_0.cache_rows=4096"]) == 0


def test_what_is_planned_for_adam_is_held():
    table, adam = torch.nn.Embedding(10**6, 64, device="meta"), sw.TableOptimizer("adam", lr=1)
    items = sw.plan(table, optimizer=adam, world_size=1).ranks[0].items
    (shard,) = sw.shard(table, optimizer=adam).weight.table.shards.values()
    held = sum(slot.buffer.nbytes for slot in shard.views.values())
    assert items["weights"] + items["optimizer_state"] == held == 768_000_000


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad", "lamb"])
def test_what_is_planned_for_a_bf16_table_is_held(rule):
    table, optimizer = torch.nn.Embedding(100, 6).bfloat16(), sw.TableOptimizer(rule, lr=1)
    items = sw.plan(table, optimizer=optimizer, world_size=1).ranks[0].items
    (shard,) = sw.shard(table, optimizer=optimizer).weight.table.shards.values()
    held = sum(slot.matrix.nbytes for slot in shard.views.values())
    assert items["weights"] + items["optimizer_state"] == held


def test_the_dense_model_is_planned_with_its_gradients_and_adams_moments():
    trainer, plan = build_trainer(load_config(SMALL), Communicator(CPU))
    weights = sum(parameter.nbytes for parameter in sw.dense_parameters(trainer.model))
    assert plan.ranks[0].items["dense_model"] == 4 * weights


def test_only_a_gradient_that_is_summed_by_row_is_planned():
    def planned_bytes(dtype):
        table = torch.nn.EmbeddingBag(10**6, 64, device="meta", dtype=dtype)
        optimizer = sw.TableOptimizer("adam", lr=1)
        plan = sw.plan(table, optimizer=optimizer, world_size=1, batch_size=1000)
        return plan.ranks[0].items["gradients"]

    assert planned_bytes(torch.float32) == 0  # a fused kernel applies it
    assert planned_bytes(torch.bfloat16) == pytest.approx(1000 * (64 * 4 + 8), rel=0.01)


@pytest.mark.slow
def test_a_calibrated_estimate_is_near_the_measured_peak(tmp_path):
    command = BIN / "shardwright"  # not a fork, which would not count all that it has loaded
    call(command, "calibrate", "cluster.world_size=2", cwd=tmp_path)
    hardware = load_hardware(str(tmp_path / "hardware.json"))
    assert hardware.source.startswith("measured on 2 cpu ranks")
    overrides = ["+experiment=bench_kaggle", "data.max_table_rows=1000000", "train.max_steps=3"]
    cluster = ["cluster.world_size=2", "cluster.hardware=hardware.json"]
    done = call(command, "train", *overrides, *cluster, "run_dir=run", cwd=tmp_path)
    result = summary(tmp_path / "run")
    assert result["estimated_peak_bytes"] == pytest.approx(result["peak_rss_bytes"], rel=0.05)
    assert done.stdout.count("estimated") == 2 and "predicted" in done.stdout
