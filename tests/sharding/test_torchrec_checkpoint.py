"""Checkpoints of TorchRec's DistributedModelParallel, which go on training as they would there."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import shardwright as sw
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint
from tests.support.marks import slow
from tests.support.reference import assert_same_state

SAMPLES = 12
TABLES = {"users": (30, 8), "films": (21, 20), "tags": (9, 4)}
SETTINGS = {"lr": 0.1, "eps": 1e-3}
THEIR_RULES = {"rowwise_adagrad": RowWiseAdagrad, "adagrad": torch.optim.Adagrad}


class Net(nn.Module):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(*shape, name) for name, shape in TABLES.items()]
        self.sparse = torchrec.EmbeddingBagCollection(tables)
        self.head = nn.Linear(32, 1)

    def forward(self, features):
        return (self.head(self.sparse(features).values().tanh()) - 1).square().mean()


def train(model, optimizer, steps, rank, size):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        ids = [torch.randint(n, (SAMPLES, 2), generator=generator) for n, _ in TABLES.values()]
        values = torch.cat([each[rank::size].flatten() for each in ids])
        lengths = torch.full((len(values) // 2,), 2)
        optimizer.zero_grad()
        model(torchrec.KeyedJaggedTensor(list(TABLES), values, lengths=lengths)).backward()
        optimizer.step()


def run_torchrec(rank, size, rule, split_columns, saved_after, folder):
    """Saves after some steps, and again after five, with the weights alone."""
    model = Net(seed=0)
    start = {key: value.clone() for key, value in model.state_dict().items()}
    _apply_optimizer_in_backward(THEIR_RULES[rule], model.sparse.parameters(), dict(SETTINGS))
    fused = {"compute_kernel": "fused"}
    films = plans.table_wise(rank=1, **fused)
    if split_columns:
        films = plans.column_wise(ranks=[0, 1], size_per_rank=[8, 12], **fused)
    placements = {
        "users": plans.row_wise(**fused),
        "films": films,
        "tags": plans.data_parallel(),
    }
    sharder = EmbeddingBagCollectionSharder()
    plan = plans.construct_module_sharding_plan(
        model.sparse, placements, sharder, local_size=size, world_size=size, device_type="cpu"
    )
    model = torchrec.distributed.DistributedModelParallel(
        model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    dcp.save(start, checkpoint_id=folder / "start")
    dcp.load(model.state_dict(), checkpoint_id=folder / "start")
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, **SETTINGS),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    train(model, optimizer, range(saved_after), rank, size)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state | {"fused": model.fused_optimizer.state_dict()}, checkpoint_id=folder / "saved")
    train(model, optimizer, range(saved_after, 5), rank, size)
    dcp.save(model.state_dict(), checkpoint_id=folder / "end")


def ours(rule, sharding, seed=1):
    """TorchRec leaves a data-parallel table to the dense optimizer."""
    rules = dict.fromkeys(["users", "films"], sw.TableOptimizer(rule, **SETTINGS))
    rules["tags"] = sw.TableOptimizer("adam", lazy=False, **SETTINGS)
    model = sw.shard(Net(seed), optimizer=rules, sharding=sharding)
    dense = torch.optim.Adam(sw.dense_parameters(model), **SETTINGS)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    return nn.parallel.DistributedDataParallel(model), optimizer


def load(model, optimizer, folder, options=None):
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=folder, planner=sw.TorchRecLoadPlanner())
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)


def check_resumed(rank, size, rule, folder):
    end = Net(seed=2).state_dict()
    dcp.load(end, checkpoint_id=folder / "end")
    for sharding in ("row_wise", "column_wise", "table_wise", "replicated"):
        model, optimizer = ours(rule, sharding)
        load(model, optimizer, folder / "saved")
        train(model, optimizer, range(2, 5), rank, size)
        assert_same_state(sw.full_state_dict(model), end)


def check_refusals(rank, size, rule, folder):
    other = "adagrad" if rule == "rowwise_adagrad" else "rowwise_adagrad"
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    for loading, options, message in (
        (other, None, f"table 'users' has {other} state of"),
        ("adam", None, "no state 'exp_avg' for table 'users'"),
        (rule, flat, "leave out flatten_optimizer_state_dict"),
    ):
        with pytest.raises(dcp.CheckpointException, match=message):
            load(*ours(loading, "table_wise"), folder / "saved", options)


@pytest.mark.parametrize("rule", ["rowwise_adagrad", slow("adagrad")])
def test_training_goes_on_as_in_torchrec(pool, tmp_path, rule):
    pool.run(2, run_torchrec, rule, rule == "adagrad", 2, tmp_path)
    pool.run(3, check_resumed, rule, tmp_path)
    pool.run(3, check_refusals, rule, tmp_path)


def check_column_blocks(rank, size, folder):
    """After one step the gradients, and so the means over whole rows, are those of any plan."""
    expected, optimizer = ours("rowwise_adagrad", "table_wise", seed=0)
    train(expected, optimizer, range(1), rank, size)
    model = Net(seed=1)
    model.sparse.embedding_bags["tags"].requires_grad_(False)  # it is not among the fused ones
    sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", **SETTINGS), sharding="row_wise")
    fused = sw.get_fused_optimizers(model)
    dcp.load({"fused": fused}, checkpoint_id=folder / "saved", planner=sw.TorchRecLoadPlanner())
    for name in ("users", "films"):
        found = fused.state[model.sparse.embedding_bags[name].weight]["sum"].whole()
        sums = optimizer.state[expected.module.sparse.embedding_bags[name].weight]["sum"].whole()
        assert sums.max() > 1e-5
        torch.testing.assert_close(found, sums, atol=0, rtol=1e-4)


def test_rowwise_state_of_unequal_column_blocks_is_joined(pool, tmp_path):
    pool.run(2, run_torchrec, "rowwise_adagrad", True, 1, tmp_path)
    pool.run(2, check_column_blocks, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_our_own_loaders_leave_its_pickle_alone(tmp_path, monkeypatch):
    model = nn.Linear(2, 2)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    for name in ("pickle.load", "pickle.loads", "pickle.Unpickler", "torch.load"):
        monkeypatch.setattr(name, None)
    with pytest.raises(sw.ShardwrightError, match=r"call dcp\.load .*TorchRecLoadPlanner"):
        sw.load_checkpoint(tmp_path, {"model": model})
    with pytest.raises(sw.ShardwrightError, match=r"call dcp\.load .*TorchRecLoadPlanner"):
        find_checkpoint(str(tmp_path), "checkpoint.warm_start")
