"""Tables that are sharded in the rows of a mesh, and replicated across them."""

import copy
import json
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwright as sw
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.storage.disk import RowFile
from tests.sharding import row_stores, test_fsdp
from tests.sharding.row_stores import Case
from tests.support.marks import slow
from tests.support.meshes import mesh_of
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS, Model, Scenario, Table, compare
from tests.support.scenario import check as check_on_ranks
from tests.support.weights import USES, Net, batch_of

TABLES = (
    Table(50, 8, features=2),
    Table(3, 1, pooling="mean"),
    Table(23, 3, module="bag", padding=0),
    Table(9, 4, module="embedding", padding=1),
    Table(5, 2, module="bag", frozen=True),
)
# The two largest tables send the rows touched, and the others all rows.
RULES = {
    "sgd": ("sgd", {"lr": 0.3, "momentum": 0.5, "dense_rows": 10}),
    "adagrad": ("adagrad", {"lr": 0.1, "eps": 1e-3, "dense_rows": 10}),
    "rowwise_adagrad": ("rowwise_adagrad", {"lr": 0.1, "eps": 1e-3, "dense_rows": 10}),
    "adam": ("adam", {"lr": 0.05, "eps": 1e-3, "dense_rows": 10, "lazy": False}),
    "lazy adam": ("adam", {"lr": 0.05, "eps": 1e-3, "dense_rows": 10}),
    "lamb": ("lamb", {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1, "dense_rows": 10}),
}
SGD = sw.TableOptimizer("sgd", lr=0.1, dense_rows=0)


def check(pool, scenario, shape=(2, 2)):
    assert check_on_ranks(pool, shape[0] * shape[1], scenario, mesh_shape=shape) > 0.01


@pytest.mark.parametrize("sharding", KINDS)
def test_adam_with_clipping_matches_plain_pytorch(pool, sharding):
    check(pool, Scenario(TABLES, *RULES["adam"], sharding, clip=0.1))


@pytest.mark.parametrize(
    ("rule", "sharding", "more"),
    [
        ("sgd", "auto", {}),
        ("adagrad", "table_wise", {"kernel": "portable"}),
        ("rowwise_adagrad", "row_wise", {"prefetch": True}),
        slow("rowwise_adagrad", "column_wise", {"micro_batches": 2}),
        ("lazy adam", "row_wise", {"micro_batches": 3, "clip": 0.1}),
        ("lamb", "column_wise", {}),
        slow("lamb", "replicated", {}),
    ],
)
def test_every_rule_matches_plain_pytorch(pool, rule, sharding, more):
    check(pool, Scenario(TABLES, *RULES[rule], sharding, **more))


@pytest.mark.parametrize("shape", [(4, 1), (1, 4)])
def test_one_rank_a_replica_and_one_replica(pool, shape):
    check(pool, Scenario(TABLES, *RULES["lamb"], "row_wise", clip=0.1), shape)


def on_meshes_of_some_ranks(rank, size):
    scenario = Scenario(TABLES, *RULES["lamb"], "row_wise", clip=0.1)
    by_columns = DeviceMesh("cpu", [[0, 2], [1, 3]])
    assert compare(rank, size, scenario, mesh=by_columns)[1] > 0.01

    row = mesh_of(2, 2)["shard"]
    assert compare(rank % 2, 2, replace(scenario, seed=rank // 2), row.get_group(), row)[1] > 0.01

    three = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("stage", "replicate", "shard"))
    with pytest.raises(sw.ShardwrightError, match=r"1-D, or 2-D .* not of shape \(2, 2, 1\)"):
        sw.shard(Model(TABLES), optimizer=SGD, mesh=three)
    own = replace(scenario, seed=rank // 2)
    assert compare(rank % 2, 2, own, three.get_group(1), three["replicate", "shard"])[1] > 0.01

    dist.new_group([1, 2])  # so that the members below have made unequally many groups
    without_first = DeviceMesh("cpu", [[1], [2], [3]])
    if rank == 0:
        with pytest.raises(sw.ShardwrightError, match="rank 0 is not in the mesh"):
            sw.shard(Model(TABLES), optimizer=SGD, mesh=without_first)
    else:
        assert compare(rank - 1, 3, scenario, without_first.get_group(0), without_first)[1] > 0.01


def test_sub_meshes_and_meshes_of_some_ranks(pool):
    pool.run(4, on_meshes_of_some_ranks)


def train_with_weight_ops(rank, size, kind):
    """Tied products, whole-table gradients and lookups, with a read of `.grad` between passes."""
    names = ["products", "cosines", "rows of a result", "embedding", "norms", "two tables"]
    names += ["joined by rows", "new axes", "flat", "extremes"]

    def use(m, h, i):
        return torch.cat([USES[name](m, h, i).flatten() for name in names])

    plain = Net(use)
    kinds = {"items": kind, "others": "table_wise", "biases": "row_wise"}
    model = sw.shard(copy.deepcopy(plain), optimizer=SGD, sharding=kinds, mesh=mesh_of(2, 2))
    wrapped = nn.parallel.DistributedDataParallel(model)
    dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.1)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(5):
        for part in range(2):
            batches = [batch_of(r, 2 * step + part) for r in range(size)]
            loss, _ = wrapped(*batches[rank])
            loss.backward()
            (sum(plain(*batch)[0] for batch in batches) / size).backward()
            seen = torch.zeros(plain.w.shape).copy_(model.w.grad)
            torch.testing.assert_close(seen, plain.w.grad, atol=1e-6, rtol=0)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    state = sw.full_state_dict(model)
    assert_same_state(state, plain.state_dict())
    return state


@pytest.mark.parametrize("kind", ["row_wise", slow("column_wise"), slow("replicated")])
def test_ops_on_a_weight_and_reads_of_its_gradient(pool, kind):
    first, *others = pool.run(4, train_with_weight_ops, kind)
    for state in others:
        assert_same_state(state, first, atol=0)


def train_with_hsdp(rank, size):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_of(2, 2)
    rule = sw.TableOptimizer("adagrad", **test_fsdp.TABLES, dense_rows=0)
    model = sw.shard(test_fsdp.fresh(rank), optimizer=rule, sharding="row_wise", mesh=mesh)
    fully_shard(model.body, mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(table_parameters(model).values()))
    norms = test_fsdp.train(model, test_fsdp.optimizer_of(model, "lamb"), range(5), rank, size)
    expected, expected_norms = test_fsdp.plain_run("lamb")
    torch.testing.assert_close(norms, expected_norms)
    assert_same_state(sw.full_state_dict(model), expected)


def test_hsdp_on_the_same_mesh_with_a_tied_layer(pool):
    pool.run(4, train_with_hsdp)


def scale_and_weigh(rank, size):
    """Per-sample weights learn. In step 2 one rank's loss overflows, which all ranks must skip."""
    torch.manual_seed(0)
    plain = nn.EmbeddingBag(12, 4, mode="sum")
    model = sw.shard(copy.deepcopy(plain), optimizer=SGD, sharding="row_wise", mesh=mesh_of(2, 2))
    optimizer = sw.get_fused_optimizers(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for step in range(5):
        ids = torch.randint(12, (size, 2, 3))
        weights = torch.rand(size, 2, 3, requires_grad=True)
        own_weights = weights[rank].detach().requires_grad_()
        loss = model(ids[rank], per_sample_weights=own_weights).sin().sum()
        scale = scaler.get_scale()
        scaler.scale(loss * (torch.inf if (step, rank) == (2, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step != 2:
            pooled = plain(ids.view(-1, 3), per_sample_weights=weights.view(-1, 3))
            (pooled.sin().sum() / size).backward()
            torch.testing.assert_close(own_weights.grad / scale / size, weights.grad[rank])
            plain_optimizer.step()
            plain_optimizer.zero_grad()
    assert scaler.get_scale() == 4
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


def test_loss_scaling_and_per_sample_weights(pool):
    pool.run(4, scale_and_weigh)


def from_meta(seed, mesh):
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = Model(TABLES)
    return sw.shard(model, optimizer=SGD, sharding="row_wise", mesh=mesh)


def set_and_copy(rank, size):
    model = from_meta(rank, mesh_of(2, 2))
    first = sw.full_state_dict(model)
    assert_same_state(first, sw.full_state_dict(from_meta(0, None)), atol=0)

    clone = copy.deepcopy(model)
    torch.manual_seed(rank)
    nn.init.trunc_normal_(model.single["t3"].weight)
    drawn = sw.full_state_dict(model)["single.t3.weight"]
    clone.single["t3"](torch.tensor([rank + 2])).sum().backward()
    sw.get_fused_optimizers(clone).step()
    moved = first["single.t3.weight"] - sw.full_state_dict(clone)["single.t3.weight"]
    torch.testing.assert_close(moved[:, 0], torch.tensor([0, 0, 1, 1, 1, 1, 0, 0, 0]) * 0.025)

    model.load_state_dict(clone.state_dict())
    assert_same_state(sw.full_state_dict(model), sw.full_state_dict(clone), atol=0)
    model.load_state_dict(first)
    assert_same_state(sw.full_state_dict(model), first, atol=0)
    return drawn


def test_initial_values_copies_and_loading(pool):
    first, *others = pool.run(4, set_and_copy)
    assert all(torch.equal(first, other) for other in others)


def train_remapped(rank, size, case, replicas):
    mesh = mesh_of(replicas, size // replicas) if replicas > 1 else None
    model, optimizer = row_stores.build(case, size, mesh=mesh)
    return row_stores.advance(rank, size, case, model, optimizer, range(row_stores.STEPS))


@pytest.mark.parametrize(
    "case",
    [slow(Case("adam", admit_after=3, passes=2)), Case("lamb", admit_after=2, cache_rows=80)],
)
def test_a_dynamic_table_matches_a_dictionary(pool, case):
    expected = row_stores.train_dictionary(case)
    first, *others = pool.run(4, train_remapped, case, 2)
    assert_same_state(first, expected)
    for state in others:
        assert_same_state(state, first, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        slow(Case(sharding="table_wise", rows=30, eviction="lru")),
        Case(sharding="table_wise", rows=30, eviction="lfu", clip=0.5),
        Case(dynamic=False, cache_rows=60),
    ],
)
def test_replicas_evict_as_one_rank_does(pool, case):
    expected = train_remapped(0, 1, case, 1)
    with_rows = replace(case, dense_rows=0)
    for state in (
        *pool.run(4, train_remapped, case, 2),
        *pool.run(4, train_remapped, with_rows, 2),
    ):
        assert_same_state(state, expected)


def lose_a_disk(rank, size):
    case = Case(dynamic=False, cache_rows=60)
    model, _ = row_stores.build(case, size, mesh=mesh_of(2, 2))
    batch = row_stores.jagged(row_stores.samples_of(0, case)[rank::size])
    broken = mock.patch.object(RowFile, "read", side_effect=sw.ShardwrightError("a bad disk"))
    with (
        broken if rank == 3 else nullcontext(),
        pytest.raises(sw.ShardwrightError, match="bad disk"),
    ):
        model(batch)
    with pytest.raises(sw.ShardwrightError, match="replicas of table 'user' hold different rows"):
        model(batch)


def test_replicas_that_an_error_has_parted_do_not_train_on(pool):
    pool.run(4, lose_a_disk)


def make_mistakes(rank, size, shape):
    """The last rank alone makes each mistake, and all go on afterwards."""
    wrong = rank == size - 1
    torch.manual_seed(0)
    model = nn.ModuleDict({"a": nn.Embedding(6, 4), "b": nn.Embedding(6, 4)})
    sw.shard(model, optimizer=SGD, sharding="row_wise", mesh=mesh_of(*shape))
    optimizer = sw.get_fused_optimizers(model)
    ids = torch.tensor([rank])
    weight = model.a.weight

    def raises(match):
        return pytest.raises(sw.ShardwrightError, match=match)

    with raises("id 6 is out of range for table 'a'"):
        model.a(ids + 3 * wrong)
    with raises("'a' on rank 0, 1, 2; the lookup of 'b' on rank 3"):
        model["b" if wrong else "a"](ids)
    with raises("takes vectors of 4 values"):
        torch.ones(1, 4 + wrong) @ weight.T
    with raises("out of range"):
        (weight * 2)[ids + 3 * wrong]
    with raises("different values"), torch.no_grad():
        weight[torch.tensor([1])] = float(rank // 2)  # the same within a row of 2 x 2
    (model.a(ids) + model.b(ids)).sum().backward()
    if rank >= 2:
        model.b.weight.grad = None
    with raises("the replicas' exchange of gradients"):
        optimizer.step()
    optimizer.zero_grad()

    before = sw.full_state_dict(model)["a.weight"]
    model.a(ids).sum().backward()
    optimizer.step()
    moved = before - sw.full_state_dict(model)["a.weight"]
    torch.testing.assert_close(moved[:, 0], torch.tensor([1, 1, 1, 1, 0, 0]) * 0.025)


@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
def test_a_mistake_in_one_group_raises_in_all(pool, shape):
    pool.run(4, make_mistakes, shape)


def save_and_load(rank, size, folder, stock):
    """Saved on a mesh, and loaded without one and on another. Row-wise state is among it."""
    import torch.distributed.checkpoint as dcp

    def build(seed, mesh, sharding):
        torch.manual_seed(seed)
        rule = sw.TableOptimizer("rowwise_adagrad", lr=0.1)
        model = sw.shard(nn.Embedding(5000, 16), optimizer=rule, sharding=sharding, mesh=mesh)
        return model, sw.get_fused_optimizers(model)

    def step(model, optimizer):
        model(torch.tensor([rank, 7])).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return sw.full_state_dict(model)

    model, optimizer = build(0, mesh_of(2, 2), "column_wise")
    step(model, optimizer)
    if stock:
        dcp.save({"model": model, "tables": optimizer}, checkpoint_id=folder)
    else:
        sw.save_checkpoint(folder, {"model": model, "tables": optimizer})
    expected = step(model, optimizer)
    for mesh in (None, mesh_of(2, 2), mesh_of(4, 1)):
        model, optimizer = build(1, mesh, "row_wise")
        if stock:
            dcp.load({"model": model, "tables": optimizer}, checkpoint_id=folder)
        else:
            sw.load_checkpoint(folder, {"model": model, "tables": optimizer})
        assert_same_state(step(model, optimizer), expected)


@pytest.mark.parametrize("stock", [False, True])
def test_a_checkpoint_has_each_row_once_and_loads_on_any_mesh(pool, tmp_path, stock):
    pool.run(4, save_and_load, tmp_path / "saved", stock)
    stored = sum(path.stat().st_size for path in (tmp_path / "saved").rglob("*"))
    assert 1 < stored / (5000 * 17 * 4) < 1.3


def give_bad_arguments(rank, size):
    def refused(match, **arguments):
        with pytest.raises(sw.ShardwrightError, match=match):
            sw.shard(nn.Embedding(6, 4), optimizer=SGD, **arguments)

    def plan(**arguments):
        return sw.plan(nn.Embedding(6, 4), optimizer=SGD, **arguments)

    mesh = mesh_of(2, 2)
    refused("a mesh or a process_group, not both", mesh=mesh, process_group=dist.group.WORLD)
    refused("mesh must be a DeviceMesh", mesh=(2, 2))
    refused("must ascend", mesh=DeviceMesh("cpu", [[0, 3], [2, 1]]))
    refused("shape of the mesh on rank 3 differs", mesh=None if rank == 3 else mesh)
    refused("for 2 ranks, .* world_size=4, replicas=2", mesh=mesh, plan=plan(world_size=2))
    refused("for 1 replica of the tables, but the ranks form 2", mesh=mesh, plan=plan(world_size=4))
    refused("for 2 replicas", plan=plan(world_size=4, replicas=2))


def test_a_mesh_that_does_not_suit_the_ranks_or_the_plan_is_refused(pool):
    pool.run(4, give_bad_arguments)


@pytest.mark.parametrize("ranks_per_host", [slow(2), 3])
def test_a_mesh_over_several_hosts_equals_plain_pytorch(pool, ranks_per_host):
    """With 3 ranks on a host, one group has shared memory and the other has not."""
    hosts = {"ranks_per_host": ranks_per_host, "prefetch": True, "clip": 0.1}
    check(pool, Scenario(TABLES, *RULES["lamb"], "row_wise", **hosts))


def test_a_plan_with_replicas_has_a_version_of_its_own():
    def plan(replicas):
        return sw.plan(Model(TABLES), optimizer=SGD, world_size=4, replicas=replicas)

    assert sw.Plan.from_json(plan(2).to_json()) == plan(2)
    fields = json.loads(plan(2).to_json())
    assert (fields["format_version"], fields["replicas"], len(fields["ranks"])) == (4, 2, 4)
    assert {shard.rank for table in plan(2).tables for shard in table.shards} <= {0, 1}
    assert "replica_bytes" not in plan(1).to_json() and '"replicas"' not in plan(1).to_json()
    with pytest.raises(sw.ShardwrightError, match="4 ranks cannot form 3 replicas"):
        plan(3)
    for replicas in (0, 3):
        with pytest.raises(sw.ShardwrightError, match="must divide"):
            sw.Plan.from_json(json.dumps(fields | {"replicas": replicas}))
