"""The dry run as an answer to a capacity question: headroom, one description of a job, and why."""

import json
import random
import re

import pytest

from shardwright.conf.compose import load_config
from shardwright.conf.effects import idle_overrides
from shardwright.errors import ShardwrightError
from shardwright.launch import plan as plan_command
from shardwright.planner import make_plan
from shardwright.planner.alternatives import runners_up
from shardwright.planner.plan import Plan
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.planning import describe_cluster
from shardwright.units import GIB
from tests.support.marks import slow

H100 = "cluster.hardware=h100_80gb"


@pytest.fixture
def dry_run(capsys):
    def printed(*overrides):
        assert plan_command.main(overrides) == 0
        return capsys.readouterr().out

    return printed


@pytest.fixture
def planned(dry_run):
    return lambda *overrides: Plan.from_json(dry_run(*overrides, "output=json"))


@pytest.fixture
def tables(tmp_path):
    def write(*lines, header="name,rows,dim,pooling"):
        (tmp_path / "tables.csv").write_text("\n".join([header, *lines]))
        return f"planner.tables={tmp_path}/tables.csv"

    return write


@pytest.fixture
def uneven(tables):
    """One vast table that is seldom read, among many busy ones."""
    rng = random.Random(0)
    busy = (f"t{n},{rng.randrange(10**4, 10**7)},64,{rng.randint(1, 40)}" for n in range(80))
    return [tables("vast,500000000,128,1", *busy), H100, "planner.batch_per_rank=4096"]


def test_a_percent_of_the_step_buys_even_memory(uneven, planned, monkeypatch):
    even = planned(*uneven, "cluster.world_size=32")
    monkeypatch.setattr(make_plan, "evener_solutions", lambda *_: [])
    fastest = planned(*uneven, "cluster.world_size=32")
    assert even.step_seconds <= 1.01 * fastest.step_seconds
    assert even.fullest.peak_bytes < 0.8 * fastest.fullest.peak_bytes


def test_a_preset_implies_its_device_and_auto_gives_whole_hosts(tables, planned):
    job = [tables("vast,1500000000,128,1"), H100, "cluster.world_size=auto"]
    plan = planned(*job)
    assert (plan.world_size, plan.ranks_per_host) == (16, 8)
    assert planned(*job, "cluster.device=cuda") == plan


def test_the_reserve_is_used_only_if_nothing_else_fits(tables, dry_run, planned):
    job = [tables("a,130000000,128,1"), H100, "+planner.constraints.a.backing=device"]
    assert "tight" not in dry_run(*job)
    assert planned(*job).fullest.reserve_bytes == 8 * 10**9
    text = " ".join(dry_run(*job, "cluster.reserve=0.2").split())
    assert "short of the reserve of 14.9 GiB" in text and "The plan is tight" in text
    spilled = planned(*job[:2], "cluster.reserve=0.2")
    assert spilled.tables[0].cache_rows and not spilled.uses_reserve


def test_a_file_of_tables_is_joined_with_a_model_that_is_given(tables, planned):
    file = tables("a,1000,8,1", "b,1000,24,3")
    assert planned(file).ranks[0].items["dense_model"] == 0
    joined = planned(file, "model=dcnv2", "train.batch_size=64")
    own_tables = ["data.table_rows=[1000,1000]", "+model.dims={cat_0:8,cat_1:24}"]
    whole = planned("model=dcnv2", "train.batch_size=64", *own_tables)
    for item in ("dense_model", "activations", "weights"):
        assert joined.ranks[0].items[item] == whole.ranks[0].items[item] > 0
    assert [table.name for table in joined.tables] == ["a", "b"]
    assert planned(file, "model=dcnv2", "planner.dense=false") == planned(file)
    with pytest.raises(ShardwrightError, match="model=bert cannot take tables from a file"):
        planned(file, "model=bert", "data=text", "data.path=x", "planner.dense=true")


def test_a_file_states_each_tables_optimizer_and_precision(tables, planned):
    lines = "a,1000,8,,", "b,1000,8,Adam,", "c,1000,8,Row-wise Adagrad,BF16"
    file = tables(*lines, header="name,rows,dim,optimizer,precision")
    plan = planned(file, "optim.tables.name=sgd")
    assert [table.size_bytes for table in plan.tables] == [32_000, 96_000, 36_000]
    assert plan.ranks[0].items["weights"] == 80_000
    assert planned(file, "+optim.per_table.b={name:sgd}").table("b").size_bytes == 32_000


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("optimizer", "adamm", "optimizer cannot be 'adamm'. Did you mean 'adam'"),
        slow("precision", "int4", "precision cannot be 'int4'"),
        slow("skew", "80", "from 0 to 4, not 80"),
        slow("optimiser", "adam", "Did you mean 'optimizer'"),
    ],
)
def test_an_optional_cell_that_cannot_be_read_is_a_note_and_is_warned_of(
    tables, capsys, column, cell, message
):
    file = tables(f"a,10,4,{cell}", f"b,10,4,{cell}", header=f"name,rows,dim,{column}")
    assert plan_command.main([file]) == 0
    noted = capsys.readouterr()
    (warning,) = noted.err.splitlines()
    assert re.search(f"^warning: .*ignored as a note: table 'a'.*{message}", warning)
    assert plan_command.main([tables("a,10,4,1", "b,10,4,1")]) == 0
    assert noted.out == capsys.readouterr().out


def test_a_runner_up_must_fit_the_disk_too(tables, dry_run):
    keys = [tables("a,3000000,64,1"), "cluster.world_size=2", "cluster.disk_per_rank=500MiB"]
    keys += ["+planner.constraints.a={backing:disk,cache_rows:100000}", "planner.explain=a"]
    assert "Not table_wise: does not fit a rank's host memory or disk" in dry_run(*keys)


def test_the_page_says_that_no_world_size_fits(tables, capsys):
    keys = [tables("a,10,4,1"), "cluster.world_size=auto", "cluster.memory_per_rank=10MiB"]
    with pytest.raises(ShardwrightError, match="finds no size"):
        plan_command.main([*keys, "output=html"])
    assert "finds no size that fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "overrides", "idle"),
    [
        ("plan", "optim.dense.lr=1 run_dir=a watch.port=0 watch.host=a output=json", []),
        ("plan", "planner.tables=a data.rows=9 model.dim=8 data.numeric_features=2", ["data.rows"]),
        ("plan", "planner.tables=a model=dcnv2 planner.dense=false", ["model"]),
        ("plan", "planner.explain=a output=json", ["planner.explain"]),
        ("plan", f"{H100} cluster.host_memory_per_rank=1GiB", []),
        ("plan", f"{H100} cluster.device=cpu", ["cluster.device"]),
        ("plan", f"{H100} cluster.device=cuda", []),
        ("train", "cluster.host_memory_per_rank=1GiB", ["cluster.host_memory_per_rank"]),
        ("train", "to=a export.precision=int8 train.max_steps=2", ["to", "export.precision"]),
        ("predict", "k=3 input=a cluster.world_size=2 checkpoint.keep=1", ["k", "checkpoint.keep"]),
    ],
)
def test_an_override_without_effect_is_reported(command, overrides, idle):
    sentences = idle_overrides(command, overrides.split(), load_config(overrides.split()))
    assert [sentence.partition(" has no effect ")[0] for sentence in sentences] == idle


def test_the_parts_sum_to_the_step_and_a_slow_link_is_the_limit(dry_run, planned, tmp_path):
    hardware = json.loads(describe_cluster(load_config([]), 1).hardware.to_json())
    (tmp_path / "slow.json").write_text(json.dumps(hardware | {"network_bandwidth": 1e6}))
    job = ["+experiment=bench_multihot", "cluster.world_size=4", "cluster.memory_per_rank=1TiB"]
    on_slow_link = [*job, "cluster.ranks_per_host=2", f"cluster.hardware={tmp_path}/slow.json"]
    on_slow_link.append("model.top=[8]")
    for rank in planned(*on_slow_link).ranks:
        assert sum(rank.step_items.values()) == pytest.approx(rank.step_seconds)
        assert rank.hidden_items["exchange_between_hosts"] > 0
    assert "Its limit is dense compute" in " ".join(dry_run(*job).split())
    assert re.search(
        "Its limit is (exchange between|dense sync)", " ".join(dry_run(*on_slow_link).split())
    )


@pytest.mark.slow
def test_a_runner_up_is_the_plan_that_its_constraint_gives(uneven, dry_run, planned):
    job = [*uneven, "cluster.world_size=16"]
    config = load_config(job)
    plan = planned(*job)
    described = describe_job(config, load_task_spec(config), 16)
    others = runners_up(described, describe_cluster(config, 16), plan, "vast")
    by_kind = {other.kind: other for other in others}
    assert len(by_kind) == 4 and plan.table("vast").sharding not in by_kind
    assert by_kind["table_wise"].obstacle == "does not fit"
    for kind, other, _ in others:
        if other:
            forced = planned(*job, f"+planner.constraints.vast.sharding={kind}")
            assert other.table("vast").sharding == kind
            assert other.step_seconds == pytest.approx(forced.step_seconds, rel=0.03)
    assert "Not table_wise: does not fit." in dry_run(*job, "planner.explain=vast")
    with pytest.raises(ShardwrightError, match="Did you mean 'vast'"):
        dry_run(*job, "planner.explain=vas")


def test_a_sweep_has_meshes_of_whole_hosts_and_their_efficiency(tables, dry_run, planned):
    job = [tables("a,1000000,64,20", "b,50000,64,5"), H100, "planner.batch_per_rank=1024"]
    lines = dry_run(*job, "cluster.world_size=16,32").splitlines()
    rows = {line.split()[1]: line for line in lines[2 : lines.index("")]}
    assert list(rows) == ["1x16", "2x8", "1x32", "2x16", "4x8"]
    first = planned(*job, "cluster.world_size=16").step_seconds
    mesh = planned(*job, "cluster.world_size=32", "cluster.replicas=4").step_seconds
    assert f" {32 * 1024 / mesh:,.0f} " in rows["4x8"] and f" {first / mesh:.0%} " in rows["4x8"]


@pytest.mark.slow
def test_the_remedies_include_host_memory_and_disk(tables, planned, capsys):
    job = [tables("vast,1000000000,128,1"), H100]
    with pytest.raises(ShardwrightError) as raised:
        plan_command.main([*job, "output=html"])
    assert "<h2>It does not fit</h2>" in capsys.readouterr().out
    for key in ("host_memory_per_rank", "disk_per_rank"):
        (remedy,) = re.findall(rf"^  (cluster\.{key}=\S+)$", str(raised.value), re.MULTILINE)
        rank = planned(*job, remedy).ranks[0]
        assert rank.host_bytes + rank.disk_bytes > 400 * GIB
