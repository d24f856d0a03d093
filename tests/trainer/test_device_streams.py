"""`train.streams` on the pretend accelerator, which notices a race between two streams."""

import pytest

from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for
from shardwright.trainer.runtime import streams
from tests.support.marks import slow
from tests.support.pretend import training
from tests.support.reference import assert_same_state
from tests.trainer.on_device import DLRM, ON_CPU, train_on_streams


def test_streams_do_not_race_and_change_no_bit(device_pool):
    overrides = [*DLRM, "planner.sharding=row_wise", "train.accumulation_steps=2"]
    plain = device_pool.run(2, train_on_streams, overrides)[0]
    assert plain[3] == set()
    for results, weights, races, side_files in device_pool.run(
        2, train_on_streams, [*overrides, "train.streams=true"]
    ):
        assert results == plain[0] and races == {}
        assert_same_state(weights, plain[1], atol=0)
        assert {"sharding/transfer.py", "sharding/comm/process_group.py"} <= side_files


@pytest.mark.parametrize(
    "table",
    [
        "data.ids=dynamic",
        slow("+planner.constraints.cat_0={cache_rows:120,backing:host}"),
    ],
)
def test_streams_do_not_race_with_a_row_store(device_pool, table):
    overrides = [*DLRM, table, "train.streams=true"]
    _, _, races, side_files = device_pool.run(1, train_on_streams, overrides)[0]
    assert races == {} and "sharding/transfer.py" in side_files


@pytest.mark.parametrize("without", ["record_stream", "wait_stream", "wait_event", "second stream"])
def test_streams_would_race_without(device_pool, without):
    _, _, races, _ = device_pool.run(1, train_on_streams, [*DLRM, "train.streams=true"], without)[0]
    assert races


def test_the_plan_counts_the_prefetch_that_streams_bring():
    def batch_bytes(*overrides):
        config = training.load_config([*DLRM, "cluster.hardware=a100_80gb", *overrides])
        spec = load_task_spec(config)
        return plan_for(config, spec, describe_cluster(config, 1)).ranks[0].items["data"]

    assert batch_bytes("train.streams=true") == 2 * batch_bytes()


def test_streams_are_not_made_on_the_cpu():
    trainer = training.trainer_of([*DLRM, "train.streams=true", ON_CPU])
    assert type(trainer.streams) is streams.OneStream and not trainer.prefetches
