"""Our plans on TorchRec's own sharded modules."""

import functools

import pytest
import torch
from torch import nn
from torchrec.distributed.shard import shard_modules

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from tests.sharding.test_drop_in import SGD, bags, sequences
from tests.support.marks import slow
from tests.support.reference import flat_scores
from tests.support.scenario import KINDS
from tests.trainer.training import CPU, SMALL

TORCHREC = [*SMALL, "model.dim=8", "data.table_rows=[300,40,5]", "runtime=torchrec"]


def losses(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    return [
        *(trainer.step(step)[0] for step in range(1, 6)),
        *flat_scores(trainer.evaluate()).values(),
    ]


@functools.cache
def native_losses(*overrides):
    return losses(0, 1, [*overrides, "runtime=native"])


@pytest.mark.parametrize("sharding", [*KINDS, "auto"])
@pytest.mark.parametrize("size", [slow(1), 2, slow(3)])
def test_trains_as_the_native_runtime_does(pool, size, sharding):
    rule = "adagrad" if sharding == "column_wise" else "rowwise_adagrad"
    overrides = [*TORCHREC, f"optim.tables.name={rule}", "optim.tables.lr=0.3"]
    overrides.append(f"model.pooling={'mean' if size == 2 else 'sum'}")
    found = pool.run(size, losses, [*overrides, f"planner.sharding={sharding}"])[0]
    assert found == pytest.approx(native_losses(*overrides), abs=1e-5)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.accumulation_steps=2", "train.accumulation_steps"),
        ("train.clip_norm=1", "train.clip_norm"),
        ("optim.tables.name=adam", "optim.tables.name=adam"),
        ("optim.tables.weight_decay=0.1", "optim.tables.weight_decay"),
        ("train.table_precision=bf16", "train.table_precision"),
        ("model.dim=6", "model.dim=6"),
        ("planner.sharding=column_wise", "table 'cat_0' as column_wise"),
    ],
)
def test_what_it_cannot_do_is_refused(override, named):
    with pytest.raises(sw.ShardwrightError, match=f"runtime=torchrec cannot run {named}"):
        build_trainer(load_config([*TORCHREC, override]), Communicator(CPU))


def test_plans_that_it_cannot_run_are_refused():
    plan = sw.plan(sequences(), optimizer=SGD, world_size=2, sharding="table_wise")
    with pytest.raises(sw.ShardwrightError, match=r"table 'x' as table_wise: .* multiple of 4"):
        sw.to_torchrec_plan(plan, sequences())


def mixed_model(rank, size):
    import torchrec

    tables = [torchrec.EmbeddingBagConfig(10, 4, "x")]
    theirs = nn.ModuleDict({"bags": torchrec.EmbeddingBagCollection(tables, device="meta")})
    plan = sw.plan(theirs, optimizer=SGD, world_size=size, sharding="row_wise")
    shard_modules(theirs, device=CPU, plan=sw.to_torchrec_plan(plan, theirs))
    model = nn.ModuleDict({"theirs": theirs, "ours": sw.shard(bags(), optimizer=SGD)})
    optimizer = sw.get_fused_optimizers(model)
    optimizer.load_state_dict(optimizer.state_dict())
    assert not list(sw.dense_parameters(model))
    with pytest.raises(sw.ShardwrightError, match=r"'theirs\.bags' was sharded by TorchRec"):
        sw.clip_grad_norm_(model, 1)
    batch = torchrec.KeyedJaggedTensor(["x"], torch.tensor([3]), lengths=torch.tensor([1]))
    optimizer.param_groups[-1]["lr"] = 0.25  # with no step() or zero_grad() after it
    before = theirs["bags"](batch).values()
    before.sum().backward()
    torch.testing.assert_close(theirs["bags"](batch).values(), before - 0.25)
    return len(optimizer.param_groups), sorted(optimizer.state_dict()["state"])


def test_get_fused_optimizers_collects_theirs_too(pool):
    groups, keys = pool.run(2, mixed_model)[0]
    assert groups == 3
    assert keys == [
        "ours.embedding_bags.x.weight",
        "ours.embedding_bags.y.weight",
        "theirs.bags.embedding_bags.x.weight",
    ]
