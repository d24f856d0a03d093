import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from benchmarks import planner_oracle, planner_scale
from shardwright.conf.compose import load_config
from shardwright.host import host_memory
from shardwright.planner.constraints import Constraint, constrained
from shardwright.planner.cost.parts import StepTime
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.io.workload import read_workload
from shardwright.planner.make_plan import adopt_plan, find_plan
from shardwright.planner.remedies import smallest_memory
from shardwright.planner.search.solve import solve
from shardwright.planner.specs.cluster import Cluster, shared_memory_slot_bytes
from shardwright.planner.specs.hardware import preset
from shardwright.planner.specs.job import DenseModel, Job, TableSpec
from shardwright.planner.specs.libraries import compiler_bytes
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.click.skew import measure_skew
from shardwright.trainer.job import describe_job
from tests.support.planning import TABLE_SPECS, meta_tables, planned, remedies_in
from tests.support.scenario import KINDS

ADAGRAD = sw.TableOptimizer("adagrad", lr=0.1)


@pytest.mark.parametrize("sharding", KINDS)
def test_a_forced_kind_round_trips_through_json(sharding):
    plan = sw.plan(
        meta_tables(a=(1000, 8), b=(2, 3)), optimizer=ADAGRAD, world_size=3, sharding=sharding
    )
    assert {table.sharding for table in plan.tables} == {sharding}
    assert sw.Plan.from_json(plan.to_json()) == plan
    copies = 3 if sharding == "replicated" else 1
    for item in ("weights", "optimizer_state"):
        assert sum(rank.items[item] for rank in plan.ranks) == copies * 4 * 8006
    assert all(rank.peak_bytes == sum(rank.items.values()) for rank in plan.ranks)


def test_a_table_larger_than_a_rank_is_split():
    model = meta_tables(huge=(10**7, 64), small=(10, 8))
    plan = sw.plan(model, optimizer=ADAGRAD, world_size=4, memory_per_rank="2GB")
    assert len(plan.tables[0].shards) > 2
    assert max(rank.peak_bytes for rank in plan.ranks) <= 2 * 10**9


def test_no_fit_names_the_table_the_shortfall_and_a_remedy():
    with pytest.raises(sw.ShardwrightError, match=r"(?s)(?=.*huge)(?=.*GiB short).*world_size"):
        sw.plan(
            meta_tables(huge=(39_062_500, 64)),
            optimizer=ADAGRAD,
            world_size=2,
            memory_per_rank="1GB",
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
    plan = sw.plan(meta_tables(a=(10, 4)), optimizer=ADAGRAD, world_size=2, sharding="row_wise")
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


@pytest.mark.parametrize("seed", range(0, 200, 5))
def test_within_a_percent_of_an_exact_solver(seed):
    problem = planner_oracle.small_case(seed)
    exact, ours = planner_oracle.optimum(problem), solve(problem)
    # Uneven stripes can fit where the solver's options do not, but in none of these cases.
    assert (ours is None) == (exact is None)
    if exact is not None:
        assert ours.seconds <= exact * 1.01
        assert ours.lower_bound <= exact * (1 + 1e-4)
    assert (ours is None) == (solve(problem, any_will_do=True) is None)


@settings(max_examples=40)
@given(
    st.lists(TABLE_SPECS, min_size=1, max_size=14),
    st.sampled_from([1, 2, 3, 7, 24]),
    st.integers(1, 3),
)
def test_the_least_memory_gives_a_valid_plan_that_fits(tables, size, passes):
    job = Job(tuple(tables), 512, passes)
    cluster = Cluster((1,) * size, min(size, 4), preset("cpu"))
    cluster = replace(cluster, memory=(smallest_memory(job, cluster),) * size)
    plan = find_plan(job, cluster)
    assert adopt_plan(job, cluster, plan).ranks == plan.ranks  # checks cover, kinds and fit
    assert plan.lower_bound_seconds <= plan.step_seconds
    assert plan == find_plan(job, cluster)


def test_a_slow_link_costs_the_bytes_of_one_direction():
    batch, dim, bandwidth = 4096, 256, 1000
    specs = tuple(TableSpec(name, 10**6, dim, kinds=("table_wise",)) for name in "ab")
    hardware = replace(preset("cpu"), network_bandwidth=bandwidth)
    plan = find_plan(Job(specs, batch), Cluster((2**33,) * 2, 1, hardware))
    sent = 2 * (batch // 2) * dim * 4  # vectors of its own table, and gradients for the other
    assert plan.step_seconds == pytest.approx(sent / bandwidth, rel=0.02)


def test_ranks_of_unequal_memory():
    plan = planned("+experiment=bench_kaggle", "cluster.memory_per_rank=[500MiB,700MiB,2300MiB]")
    small, middle, large = (rank.peak_bytes / 2**20 for rank in plan.ranks)
    assert small <= 500 < middle <= 700 and large <= 2300
    assert large - plan.ranks[2].items["runtime"] / 2**20 > 1673


@pytest.mark.parametrize("name", planner_scale.CRITEO)
@pytest.mark.parametrize(("size", "room"), [(8, 1.02), (64, 1.10)])
def test_criteo_fits_in_little_more_than_the_mean(shared, name, size, room):
    assert planner_scale.tightest(shared / f"workloads/{name}.json", size)[0] <= room


@pytest.mark.parametrize("size", [64, 512])
def test_the_vertical_split_puts_all_ranks_to_work(shared, size):
    job, cluster = planner_scale.workload(
        shared / "workloads/mlperf_dlrm_dcnv2.json",
        size,
        "cluster.memory_per_rank=32GiB",
        "planner.sharding=column_wise",
    )
    busy = {shard.rank for table in find_plan(job, cluster).tables for shard in table.shards}
    assert len(busy) > 0.9 * size


@pytest.mark.parametrize(("size", "hardware"), [(64, "a100_80gb"), (512, "cpu")])
def test_auto_puts_all_ranks_to_work(shared, size, hardware):
    job, cluster = planner_scale.workload(
        shared / "workloads/mlperf_dlrm_v1.json",
        size,
        "cluster.memory_per_rank=80GiB",
        f"cluster.hardware={hardware}",
    )
    plan = find_plan(job, cluster)
    sharded = [table for table in plan.tables if table.sharding != "replicated"]
    assert len({shard.rank for table in sharded for shard in table.shards}) == size
    assert plan.step_seconds < 1.05 * plan.lower_bound_seconds


def test_row_wise_costs_a_rank_the_same_on_any_number_of_ranks():
    def first_rank(size):
        job = Job((TableSpec("a", 10**9, 64, kinds=("row_wise",)),), 4096 * size)
        return find_plan(job, Cluster((2**40,) * size, 1, preset("cpu"))).ranks[0]

    few, many = first_rank(8), first_rank(512)
    assert many.exchange_bytes == pytest.approx(2 * 4096 * 64 * 4, rel=0.01)
    assert many.items["exchange_buffers"] < 1.2 * few.items["exchange_buffers"]
    assert many.step_seconds < 1.2 * few.step_seconds


def test_under_torchrec_every_stripe_answers_for_every_bag():
    job = ["data.table_rows=[1000]", "planner.sharding=row_wise", "cluster.world_size=4"]
    plan = planned(*job, "train.batch_size=400", "model.dim=8", "runtime=torchrec")
    assert plan.ranks[0].exchange_bytes == 2 * 300 * 8 * 4


def test_between_hosts_a_prefetch_takes_memory_and_hides_the_ids():
    specs = (TableSpec("a", 10**8, 4, pooling=100, kinds=("row_wise",)),)

    def first_rank(ranks_per_host, prefetches):
        cluster = Cluster((2**40,) * 4, ranks_per_host, preset("cpu"))
        return find_plan(Job(specs, 4096, prefetches=prefetches), cluster).ranks[0]

    assert first_rank(4, True) == first_rank(4, False)
    early, late = first_rank(2, True), first_rank(2, False)
    slots = 4 * shared_memory_slot_bytes(2)
    assert early.items["exchange_buffers"] > late.items["exchange_buffers"] + slots
    assert early.items["data"] == 3 * late.items["data"]  # the next batch, and its copy
    assert early.step_seconds < late.step_seconds


@pytest.mark.parametrize(("precision", "more"), [("fp32", compiler_bytes()), ("bf16", 0)])
def test_between_hosts_ddp_loads_the_compiler_unless_it_is_loaded(precision, more):
    job = ["cluster.world_size=2", "checkpoint.keep=0"]
    job += [f"train.precision={precision}", f"train.dense_precision={precision}"]
    apart, together = (planned(*job, f"cluster.ranks_per_host={n}").ranks[0] for n in (1, 2))
    assert apart.items["runtime"] - together.items["runtime"] == more


@pytest.mark.parametrize(("ranks_per_host", "hidden"), [(1, 1e-3), (2, 0)])
def test_between_hosts_vectors_travel_during_the_bottom_mlp(ranks_per_host, hidden):
    cluster = Cluster((2**40,) * 2, ranks_per_host, preset("cpu"))
    flops = 1e-3 * cluster.hardware.flops / 4096

    def seconds(overlapped):
        dense = DenseModel(flops=flops, overlapped_flops=overlapped)
        return find_plan(
            Job((TableSpec("a", 10**7, 128),), 8192, dense=dense), cluster
        ).step_seconds

    assert seconds(0) - seconds(flops) == pytest.approx(hidden)


@pytest.mark.parametrize("samples", [16, 300, 3000])
def test_the_skew_gives_the_distinct_ids_of_a_smaller_batch(samples):
    data = load_task_spec(load_config(["data.table_rows=[2000]"])).data
    (skew,) = measure_skew(data)
    batches = data.take(np.arange(50 * samples)).ids.reshape(50, samples)
    counted = np.mean([len(np.unique(ids)) for ids in batches])
    assert skew.distinct(samples) == pytest.approx(counted, rel=0.04)


def test_a_slow_network_makes_small_tables_replicated():
    config = load_config(["+experiment=bench_terabyte"])
    job = describe_job(config, load_task_spec(config), 8)

    def copies(bandwidth):
        cluster = Cluster((2**33,) * 8, 4, replace(preset("cpu"), network_bandwidth=bandwidth))
        return [table.sharding for table in find_plan(job, cluster).tables].count("replicated")

    assert copies(bandwidth=10**7) > copies(bandwidth=10**10)


def test_another_cost_model_can_be_plugged_in():
    class FreeCopies(CostModel):
        def owner_time(self, shard, **options):
            return StepTime() if shard.replicated else super().owner_time(shard, **options)

    job = Job((TableSpec("a", 10**5, 8),), 64)
    cluster = Cluster((2**32,) * 2, 2, preset("cpu"))
    assert find_plan(job, cluster).tables[0].sharding != "replicated"
    assert find_plan(job, cluster, FreeCopies).tables[0].sharding == "replicated"


def test_constraints_are_honoured():
    overrides = [f"+planner.constraints.cat_{i}.ranks=1" for i in range(3)]
    overrides += [f"+planner.constraints.cat_{i}.group=g" for i in (3, 4)]
    overrides += ["+planner.constraints.cat_5={sharding:row_wise,ranks:[0,2]}"]
    plan = planned("cluster.world_size=4", *overrides)
    homes = [[shard.rank for shard in table.shards] for table in plan.tables]
    assert homes[:3] == [[1]] * 3 and homes[3] == homes[4] and homes[5] == [0, 2]
    assert plan.tables[5].sharding == "row_wise"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cat_1.ranks=2"], "'cat_1' is pinned to rank 2"),
        (["cat_1={sharding:replicated,ranks:0}"], "'cat_1' is to be replicated"),
        (["cat_1={sharding:row_wise,group:g}"], "'cat_1' must lie whole"),
        (["cat_1={ranks:0,group:g}", "cat_2={ranks:1,group:g}"], "'cat_1', 'cat_2' of group 'g'"),
        (["cat_1.sharding=rowwise"], "'cat_1': unknown sharding"),
        (["cat1.ranks=0"], "Did you mean 'cat_1'"),
    ],
)
def test_contradictory_constraints_name_the_table(overrides, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(
            "cluster.world_size=2", *(f"+planner.constraints.{override}" for override in overrides)
        )


def test_every_remedy_fits_and_auto_finds_the_world_size():
    job = ["+experiment=bench_kaggle", "optim.tables.name=adam", "cluster.memory_per_rank=1600MiB"]
    with pytest.raises(sw.ShardwrightError, match=r"cat_2 1\.81 GiB") as refusal:
        planned(*job, "cluster.world_size=2")
    remedies = remedies_in(refusal.value)
    assert ["optim.tables.name=rowwise_adagrad"] in remedies
    _, more_ranks, *_ = [planned(*job, "cluster.world_size=2", *remedy) for remedy in remedies]
    assert planned(*job, "cluster.world_size=auto").world_size == more_ranks.world_size
    with pytest.raises(sw.ShardwrightError, match="no plan fits"):
        planned(*job, f"cluster.world_size={more_ranks.world_size - 1}")


def test_a_plan_edited_by_hand_is_used_if_it_fits(tmp_path):
    fields = json.loads(planned("cluster.world_size=2", "planner.sharding=table_wise").to_json())
    for table in fields["tables"]:
        table["shards"][0]["rank"] = 1
    (tmp_path / "plan.json").write_text(json.dumps(fields), encoding="utf-16")
    plan = planned(f"planner.plan={tmp_path}/plan.json")
    assert [rank.items["weights"] > 0 for rank in plan.ranks] == [False, True]
    with pytest.raises(sw.ShardwrightError, match=r"rank 1 needs .* short\. It holds cat_0"):
        planned(
            f"planner.plan={tmp_path}/plan.json",
            f"cluster.memory_per_rank={plan.ranks[1].peak_bytes - 1}",
        )


WORKLOADS = {
    "a.json": '{"tables": [{"name": "007", "rows": 1e6, "dim": 8, "pooling": 2.5, "ranks": [0]}]}',
    "a.yaml": "a: &a {dim: 8, pooling: 2.5}\ntables:\n"
    "- {<<: *a, name: 007, rows: 1_000_000, ranks: 0, group: null}",
    "a.csv": "\ufeffTitle\r\nName; Rows;DIM;pooling;ranks;\r\n007;1 000 000;8;2,5;0;\r\n;;;\r\n",
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_formats(name, tmp_path):
    (tmp_path / name).write_text(WORKLOADS[name], encoding="utf-8")
    expected = (TableSpec("007", 10**6, 8, 2.5),), {"007": Constraint(ranks=(0,))}
    assert read_workload(str(tmp_path / name))[:2] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,0,8", "'b': rows must be from 1"),
        ("b,5,-8", "'b': dim must be from 1"),
        ("b,1e18,8", "'b': rows must be from 1"),
        ("b,1e999999,8", "'b': rows is far too large"),
        ("b,10.000,8", "'b': rows must be a plain number"),
        ("b,2.5,8", "'b': rows must be a whole number"),
        ("b,5", "'b': dim is missing"),
        ("Total,5,8", "'Total' is the sum"),
        ("a,5,8", "2 tables are named 'a'"),
    ],
)
def test_bad_workloads_name_the_table(row, message, tmp_path):
    (tmp_path / "t.csv").write_text(f"name,rows,dim\na,5,8\n{row}\n")
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(f"planner.tables={tmp_path}/t.csv")


def test_the_first_of_many_unknown_keys_is_named_whatever_the_hash_seed():
    keys = [f"key_{number:02}" for number in range(100)]
    with pytest.raises(sw.ShardwrightError, match="'key_00'"):
        sw.TableOptimizer("sgd", lr=1, **dict.fromkeys(keys))
    with pytest.raises(sw.ShardwrightError, match="'key_00'"):
        constrained([], dict.fromkeys(keys))
