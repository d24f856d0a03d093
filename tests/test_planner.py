import json

import pytest
import torch

import shardwright as sw
from shardwright.planner.cluster import host_memory
from tests.scenario import KINDS

ADAGRAD = sw.TableOptimizer("adagrad", lr=0.1)


def tables(**shapes):
    configs = [sw.TableConfig(name, *shape) for name, shape in shapes.items()]
    return sw.EmbeddingBagCollection(configs, device="meta")


@pytest.mark.parametrize("sharding", KINDS)
def test_a_forced_kind_round_trips_through_json(sharding):
    plan = sw.plan(
        tables(a=(1000, 8), b=(2, 3)), optimizer=ADAGRAD, world_size=3, sharding=sharding
    )
    assert {table.sharding for table in plan.tables} == {sharding}
    assert sw.Plan.from_json(plan.to_json()) == plan
    copies = 3 if sharding == "replicated" else 1
    for item in ("weights", "optimizer_state"):
        assert sum(rank.items[item] for rank in plan.ranks) == copies * 4 * 8006
    assert all(rank.peak_bytes == sum(rank.items.values()) for rank in plan.ranks)


def test_a_table_larger_than_a_rank_is_split():
    model = tables(huge=(10**7, 64), small=(10, 8))
    plan = sw.plan(model, optimizer=ADAGRAD, world_size=4, memory_per_rank="2GB")
    assert len(plan.tables[0].shards) > 2
    assert max(rank.peak_bytes for rank in plan.ranks) <= 2 * 10**9


def test_no_fit_names_the_table_the_shortfall_and_a_remedy():
    with pytest.raises(sw.ShardwrightError, match=r"(?s)(?=.*huge)(?=.*GiB short).*world_size"):
        sw.plan(
            tables(huge=(39_062_500, 64)), optimizer=ADAGRAD, world_size=2, memory_per_rank="1GB"
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"rows": [1, 5]}, "leaves row 0 on no rank"),
        ({"columns": [0, 3]}, "leaves row 0, column 3 on no rank"),
        ({"rows": [0, 6]}, "overlap at row 5"),
        ({"rows": [0, 11]}, "outside"),
        ({"rank": 2}, "names rank 2"),
        ({"rank": "first"}, "malformed at tables.0.shards.0.rank"),
    ],
)
def test_an_edited_plan_is_checked(edit, message):
    plan = sw.plan(tables(a=(10, 4)), optimizer=ADAGRAD, world_size=2, sharding="row_wise")
    fields = json.loads(plan.to_json())
    fields["tables"][0]["shards"][0] |= edit
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.Plan.from_json(json.dumps(fields))


def test_a_plan_for_another_model_is_refused():
    plan = sw.plan(torch.nn.EmbeddingBag(10, 4), optimizer=ADAGRAD, world_size=1)
    with pytest.raises(sw.ShardwrightError, match="is 11 x 4, but the plan is for 10 x 4"):
        sw.shard(torch.nn.EmbeddingBag(11, 4), optimizer=ADAGRAD, plan=plan)


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/jobs/ours", "jobs/memory.max"),
        ("4:cpu,memory:/ours", "memory/ours/memory.limit_in_bytes"),
    ],
)
def test_container_limits(membership, file, tmp_path):
    for path, text in (("proc/self/cgroup", membership), (f"sys/fs/cgroup/{file}", "123456\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert host_memory(tmp_path) == 123456
