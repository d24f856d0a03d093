"""A small model to save after two steps and resume, and its five steps in plain PyTorch."""

from dataclasses import dataclass, replace

import torch
from torch import nn

import shardwright as sw
from shardwright.planner.plan import ShardPlan, even_ranges
from tests.support import reference

SAMPLES = 12
RULES = {
    "sgd": {"lr": 0.1, "momentum": 0.9},
    "adagrad": {"lr": 0.1, "eps": 1e-3, "lr_decay": 0.1},
    "rowwise_adagrad": {"lr": 0.1, "eps": 1e-3},
    "adam": {"lr": 0.05, "eps": 1e-3, "lazy": False},
    "lamb": {"lr": 0.05, "eps": 1e-3, "lazy": False},
}
DENSE = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.05, eps=1e-3),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-3),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05),
}


@dataclass(frozen=True)
class Setup:
    size: int
    sharding: str  # or "blocks", for several on each rank; or "cached"
    fsdp: bool = False


class Net(nn.Module):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        self.items = nn.Embedding(20, 6)
        self.tags = nn.EmbeddingBag(200, 6)
        self.body = nn.Sequential(nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 6))
        self.tied = nn.Linear(6, 20)
        self.tied.weight = self.items.weight

    def forward(self, items, tags):
        hidden = self.body(torch.cat([self.items(items), self.tags(tags)], 1))
        return nn.functional.cross_entropy(self.tied(hidden).float(), tags[:, 0] % 20)


def plan_of(model, setup, rule):
    """In "blocks", a table is 3 stripes of 2 shards, and rank 0 has both shards of the first."""
    kind = setup.sharding if setup.sharding not in ("blocks", "cached") else "row_wise"
    plan = sw.plan(model, optimizer=rule, world_size=setup.size, sharding=kind)

    def changed(table):
        if setup.sharding == "cached" and table.name == "tags":
            return replace(table, cache_rows=40 * setup.size)
        if setup.sharding != "blocks":
            return table
        shards = [
            ShardPlan((stripe + (stripe > 0) * column) % setup.size, rows, columns)
            for stripe, rows in enumerate(even_ranges(table.rows, 3))
            for column, columns in enumerate([(0, 4), (4, 6)])
        ]
        return replace(table, sharding="grid", shards=tuple(shards))

    return replace(plan, tables=tuple(map(changed, plan.tables)))


def build(setup, rule, dense="adamw", *, seed, dtype=torch.float32, device="cpu"):
    """The model under DDP or FSDP2, and its optimizer."""
    model = Net(seed).to(device, dtype)
    optimizer = sw.TableOptimizer(rule, **RULES[rule])
    sw.shard(model, optimizer=optimizer, plan=plan_of(model, setup, optimizer))
    if setup.fsdp:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        tables = {model.items.weight, model.tags.weight}
        fully_shard(model, mesh=init_device_mesh("cpu", (setup.size,)), ignored_params=tables)
    elif device == "cpu":
        model = nn.parallel.DistributedDataParallel(model)
    if dtype == torch.bfloat16:
        others = sw.SplitMaster(sw.dense_parameters(model), DENSE[dense])
    else:
        others = DENSE[dense](sw.dense_parameters(model))
    return model, sw.CombinedOptimizer([sw.get_fused_optimizers(model), others])


def build_plain(rule, dense="adamw", *, seed):
    model = Net(seed)
    tables = reference.table_optimizer([model.items.weight, model.tags.weight], rule, RULES[rule])
    return model, [tables, DENSE[dense]([*model.body.parameters(), model.tied.bias])]


def train(model, optimizers, steps, rank=0, size=1):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        items = torch.randint(20, (SAMPLES,), generator=generator)
        tags = torch.randint(200, (SAMPLES, 3), generator=generator)
        model(items[rank::size], tags[rank::size]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def plain_state(rule, dense="adamw", steps=5):
    model, optimizers = build_plain(rule, dense, seed=0)
    train(model, optimizers, range(steps))
    return model.state_dict()
