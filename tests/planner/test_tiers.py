"""Plans for GPUs: the choice among device, host and disk, and the account of both memories."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

import shardwright as sw
from shardwright.planner.io.plan_page import plan_page
from shardwright.planner.io.terminal import describe
from shardwright.planner.make_plan import adopt_plan, find_plan
from shardwright.planner.remedies import smallest_memory
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.hardware import load_hardware, preset
from shardwright.planner.specs.job import DENSE_ROWS, Dynamic, Job, TableSpec
from tests.support.commands import ROOT
from tests.support.planning import TABLE_SPECS, meta_tables, planned, remedies_in

GB = 10**9
MIB = 2**20
SGD = sw.TableOptimizer("sgd", lr=0.1)
A100 = preset("a100_80gb")
# Tables of 8, 4 and 0.004 GB, for a card of 6 GB.
JOB = [
    "data.table_rows=[20000000,10000000,10000]",
    "data.rows=4096",
    "model.dim=100",
    "optim.tables.name=sgd",
    "cluster.hardware=a100_80gb",
    "cluster.memory_per_rank=6GB",
]


def backings(plan):
    return [table.backing if table.cache_rows else "device" for table in plan.tables]


def gpus(count, per_host=8, hardware=A100):
    return Cluster((80 * GB,) * count, per_host, hardware, host_memory=200 * GB)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["cluster.memory_per_rank=16GB"], ["device", "device"]),
        (["cluster.memory_per_rank=3GB"], ["host", "host"]),
        (["cluster.memory_per_rank=3GB", "cluster.disk_per_rank=1TB"], ["host", "host"]),
        (["cluster.host_memory_per_rank=10GB"], ["host", "device"]),
        (
            [
                "cluster.memory_per_rank=3GB",
                "cluster.host_memory_per_rank=6GB",
                "cluster.disk_per_rank=1TB",
            ],
            ["disk", "host"],
        ),
        (["+planner.constraints.cat_1.backing=device"], ["host", "device"]),
        (
            ["+planner.constraints.cat_0.backing=disk", "cluster.disk_per_rank=1TB"],
            ["disk", "device"],
        ),
        (
            ["+planner.constraints.cat_1.backing=host", "cluster.memory_per_rank=80GB"],
            ["device", "host"],
        ),
    ],
)
def test_the_device_comes_before_the_host_and_the_host_before_the_disk(overrides, expected):
    plan = planned(*JOB, *overrides)
    assert backings(plan) == [*expected, "device"]
    (rank,) = plan.ranks
    sizes = dict.fromkeys(["device", "host", "disk"], 0)
    for table, backing in zip(plan.tables, backings(plan), strict=True):
        sizes[backing] += 4 * table.rows * table.dim
    assert rank.items["weights"] == sizes["device"]
    assert (rank.host_items["tables"], rank.disk_bytes) == (sizes["host"], sizes["disk"])
    assert sum(rank.items.values()) == rank.peak_bytes <= rank.memory_bytes
    assert sum(rank.host_items.values()) == rank.host_bytes <= rank.host_memory_bytes
    assert sw.Plan.from_json(plan.to_json()) == plan


def test_a_table_is_striped_over_hosts_that_cannot_hold_it_whole():
    plan = sw.plan(
        meta_tables(a=(10**8, 100)),
        optimizer=SGD,
        world_size=4,
        memory_per_rank="6GB",
        host_memory_per_rank="12GB",
    )
    assert backings(plan) == ["host"]
    assert [rank.host_items["tables"] for rank in plan.ranks] == [10 * GB] * 4


@pytest.mark.parametrize(
    ("short", "keys"),
    [
        (
            "cluster.host_memory_per_rank=5GB",
            ["memory_per_rank", "world_size", "host_memory_per_rank", "disk_per_rank"],
        ),
        ("cluster.host_memory_per_rank=1GB", ["host_memory_per_rank"]),
        ("cluster.memory_per_rank=400MB", ["memory_per_rank"]),
    ],
)
def test_every_remedy_fits_both_memories(short, keys):
    with pytest.raises(sw.ShardwrightError, match="no plan fits 1 rank") as refusal:
        planned(*JOB, short)
    assert ("of host memory short" in str(refusal.value)) == ("host" in short)
    needs = "needs on its host: runtime" if "host" in short else "needs: context"
    assert f"Every rank also {needs}" in str(refusal.value)
    remedies = remedies_in(refusal.value)
    assert [first.partition("=")[0] for first, *_ in remedies] == [f"cluster.{k}" for k in keys]
    for remedy in remedies:
        planned(*JOB, short, *remedy)


@settings(max_examples=20)
@given(
    st.lists(TABLE_SPECS, min_size=1, max_size=6),
    st.sampled_from([1, 2, 3, 9]),
    st.integers(1, 3),
    st.booleans(),
)
def test_the_least_device_memory_gives_a_plan_that_fits(tables, size, passes, triton):
    job = Job(tuple(tables), 512, passes, compiled_router=triton)
    cluster = replace(gpus(size), memory=(smallest_memory(job, gpus(size)),) * size)
    plan = find_plan(job, cluster)
    assert set(backings(plan)) == {"device"}
    assert adopt_plan(job, cluster, plan).ranks == plan.ranks  # checks cover, kinds and fit


def test_auto_counts_on_host_memory_only_where_it_is_given():
    alone = planned(*JOB, "cluster.world_size=auto", "cluster.host_memory_per_rank=64GB")
    several = planned(*JOB, "cluster.world_size=auto")
    assert alone.world_size == 1 < several.world_size
    assert set(backings(several)) == {"device"}


def test_auto_counts_on_host_memory_if_no_size_fits_without_it():
    """Each table takes 160 GB and must lie whole on one rank, whose host has room for one."""
    whole = ["data.table_rows=[400000000,400000000]", "planner.sharding=table_wise"]
    plan = planned(*JOB, *whole, "cluster.world_size=auto")
    assert plan.world_size == 2 and backings(plan) == ["host", "host"]


def test_a_saved_plan_keeps_its_backing_and_must_fit_the_host(tmp_path):
    plan = planned(*JOB)
    (tmp_path / "plan.json").write_text(plan.to_json())
    saved = [*JOB, f"planner.plan={tmp_path}/plan.json"]
    assert planned(*saved).ranks == plan.ranks
    with pytest.raises(sw.ShardwrightError, match=r"raise cluster\.host_memory_per_rank"):
        planned(*saved, f"cluster.host_memory_per_rank={plan.ranks[0].host_bytes - 1}")
    with pytest.raises(sw.ShardwrightError, match="'cat_0' has the backing host, but"):
        planned(*saved, "+planner.constraints.cat_0.backing=device")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+planner.constraints.cat_0.cache_rows=9"], "is to lie on disk.*backing=host"),
        (["+planner.constraints.cat_0={cache_rows:9,backing:device}"], "must be host or disk"),
        (["+planner.constraints.cat_0={sharding:grid,backing:host}"], "be in host memory"),
        (["+planner.constraints.cat_0.backing=ram"], "'device', 'host' or 'disk'"),
        (["+planner.constraints.cat_0.backing=host", "runtime=torchrec"], "behind a cache"),
        (["runtime=torchrec"], "no plan fits"),
    ],
)
def test_a_backing_that_cannot_be_is_refused(overrides, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(*JOB, *overrides)


def test_on_the_cpu_a_table_on_the_host_counts_in_the_one_memory():
    constraints = {"a": {"backing": "host", "cache_rows": 10}}
    plan = sw.plan(meta_tables(a=(1000, 8)), optimizer=SGD, world_size=1, constraints=constraints)
    (rank,) = plan.ranks
    assert (rank.items["weights"], rank.items["cache"]) == (1000 * 32, 10 * 32)
    assert (rank.host_bytes, rank.host_items) == (0, {})


def test_a_miss_costs_its_bytes_over_the_host_link_both_ways():
    table = TableSpec("a", 10**6, 256, update=None, cache_rows=10**5, backing="host")
    plan = find_plan(Job((table,), 4096), gpus(1, hardware=replace(A100, pcie_bandwidth=1000)))
    assert plan.tables[0].hit_rate == pytest.approx(0.1, abs=0.002)
    assert plan.step_seconds == pytest.approx(0.9 * 4096 * 2 * 1024 / 1000, rel=0.02)


def test_what_lives_on_the_host_is_not_counted_on_the_device():
    table = TableSpec("a", 10**6, 8, dynamic=Dynamic(eviction="lru"))
    job = Job((table,), 512, data_bytes=GB, saves_a_copy=True)
    (gpu,) = find_plan(job, gpus(1)).ranks
    (cpu,) = find_plan(job, Cluster((80 * GB,), 1, preset("cpu"))).ranks
    for item in ("key_index", "checkpoint_copy", "data", "runtime"):
        assert gpu.items[item] < MIB < cpu.items[item] <= gpu.host_items[item]


def test_nccl_has_buffers_for_each_peer_of_a_host_and_none_for_one_rank():
    def nccl_mib(cluster):
        plan = find_plan(Job((TableSpec("a", 100, 8),), 512), cluster)
        return plan.ranks[0].items["nccl_buffers"] / MIB

    assert nccl_mib(gpus(1)) == nccl_mib(replace(gpus(2), nccl=False)) == 0
    assert nccl_mib(gpus(8)) - nccl_mib(gpus(2)) == 6 * 32 * 12
    assert nccl_mib(gpus(16)) == nccl_mib(gpus(64)) < nccl_mib(gpus(8))


@pytest.mark.parametrize(
    ("fields", "copied"),
    [
        ({"rows": DENSE_ROWS}, True),
        ({}, False),
        ({"update": None}, True),
        ({"projected": 1, "pooled": False}, True),
        ({"kinds": ("replicated",)}, True),
    ],
)
def test_a_gpu_replicates_only_tables_whose_gradient_is_dense(fields, copied):
    """The link is so slow that on the CPU copies pay in every case."""
    table = TableSpec(**{"name": "a", "rows": DENSE_ROWS + 1, "dim": 8, **fields})
    table = replace(table, features=64, pooling=64) if table.pooled else table
    job = Job((table,), 2**17)
    slow = replace(A100, host_bandwidth=10**6)
    on_cpu = Cluster((80 * GB,) * 2, 2, replace(slow, device="cpu"))
    assert find_plan(job, on_cpu).tables[0].sharding == "replicated"
    on_gpu = find_plan(job, gpus(2, hardware=slow))
    assert (on_gpu.tables[0].sharding == "replicated") == copied


def test_both_memories_are_shown():
    plan = planned(*JOB, "cluster.host_memory_per_rank=10GB")
    console = Console(width=200)
    with console.capture() as captured:
        console.print(describe(plan, "a test"))
    text = captured.get()
    assert "of 5.59 GiB on its device" in text and "of 9.31 GiB on its host" in text
    assert "In host memory: 1 table." in text and "context 381 MiB" in text
    device, host = plan_page(plan, "a test").split("<h2>Host memory</h2>")
    assert "context: 381 MiB" in device and "tables: 7.45 GiB" in host


def test_files_of_earlier_versions_open(tmp_path):
    stored = sw.Plan.from_json((ROOT / "tests/stored/format_2/plan.json").read_text())
    assert "disk" in backings(stored) and not stored.accelerated
    assert json.loads(stored.to_json())["format_version"] == 3
    fields = json.loads(A100.to_json())
    first = list(fields)[: list(fields).index("host_memory_bytes")]
    path = tmp_path / "hardware.json"
    path.write_text(json.dumps({key: fields[key] for key in first} | {"format_version": 1}))
    assert load_hardware(str(path)) == replace(A100, format_version=1, host_memory_bytes=None)
