"""`train.compile`, with aot_eager in place of inductor, which tests/full has."""

import pytest
from torch._dynamo.testing import CompileCounterWithBackend

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.libraries import INDUCTOR_BYTES, compiler_bytes
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from tests.trainer.training import CPU, SMALL, assert_same_run, train, train_plainly, with_backend

COMPILED = [*SMALL, "train.compile=true"]


def train_counted(rank, size, overrides):
    counter = CompileCounterWithBackend("aot_eager")
    with with_backend(counter):
        result = train(rank, size, overrides)
    return result, {str(node.target) for graph in counter.graphs for node in graph.graph.nodes}


def test_matches_a_plain_loop_with_ddp_and_prefetches(pool):
    overrides = [*COMPILED, "planner.sharding=row_wise"]
    for result, ops in pool.run(2, train_counted, overrides, ranks_per_host=1):
        assert_same_run(result, train_plainly(SMALL))
        assert any("linear" in op for op in ops)


def build_without_tools_on_rank_1(rank, size):
    def backend(graph, inputs):
        if rank == 1:
            raise OSError("no g++")
        return graph

    with with_backend(backend), pytest.raises(ShardwrightError) as caught:
        build_trainer(load_config(COMPILED), Communicator(CPU))
    return str(caught.value)


def test_a_host_that_cannot_compile_stops_all_ranks(pool):
    for message in pool.run(2, build_without_tools_on_rank_1):
        assert "train.compile=true needs a C++ compiler" in message and "no g++" in message


def test_the_plan_counts_the_compiler_once_with_ddp_or_without():
    config = load_config(COMPILED)
    job = describe_job(config, load_task_spec(config), 2)
    libraries = job.library_bytes - 38_000 * len(job.tables)  # less each saved table's records
    assert (libraries, job.ddp_library_bytes) == (compiler_bytes() + INDUCTOR_BYTES, 0)


def test_torchrec_refuses_it():
    config = load_config([*COMPILED, "runtime=torchrec"])
    with pytest.raises(ShardwrightError, match=r"runtime=torchrec cannot run train\.compile"):
        describe_job(config, load_task_spec(config), 2)
