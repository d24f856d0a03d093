"""Trains a small model twice, sharded and in plain PyTorch, and compares the weights."""

import copy
import functools
import random
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.support import reference
from tests.support.meshes import mesh_of

KINDS = ["table_wise", "row_wise", "column_wise", "replicated"]
STEPS = 5
FBGEMM = "fbgemm" if find_spec("fbgemm_gpu") else "auto"  # `make test-oldest` has none


@dataclass(frozen=True)
class Table:
    rows: int
    dim: int
    module: str = "collection"  # or "bag", or "embedding"
    pooling: str = "sum"
    features: int = 1
    padding: int | None = None
    frozen: bool = False


@dataclass(frozen=True)
class Scenario:
    tables: tuple
    optimizer: str = "sgd"
    settings: dict = field(default_factory=lambda: {"lr": 0.1})
    sharding: str = "auto"
    plan: sw.Plan | None = None
    kernel: str = "auto"
    samples: int = 12
    longest_bag: int = 4
    micro_batches: int = 1
    clip: float | None = None
    ddp: bool = True
    shared_memory: bool = True
    ranks_per_host: int | None = None
    prefetch: bool = False
    seed: int = 0
    device: str = "cpu"  # of the sharded model; the plain one is on the CPU


class Model(nn.Module):
    """A sample is, for each table and feature, a list of ids."""

    def __init__(self, tables):
        super().__init__()
        self.specs = {f"t{i}": table for i, table in enumerate(tables)}
        configs = [
            sw.TableConfig(
                name,
                t.rows,
                t.dim,
                features=[f"{name}_{f}" for f in range(t.features)],
                pooling=t.pooling,
                init_std=0.5,
            )
            for name, t in self.specs.items()
            if t.module == "collection"
        ]
        self.collection = sw.EmbeddingBagCollection(configs) if configs else None
        self.single = nn.ModuleDict()
        for name, t in self.specs.items():
            if t.module == "bag":
                self.single[name] = nn.EmbeddingBag(
                    t.rows, t.dim, mode=t.pooling, padding_idx=t.padding
                )
            elif t.module == "embedding":
                self.single[name] = nn.Embedding(t.rows, t.dim, padding_idx=t.padding)
            self.weight_of(name).requires_grad_(not t.frozen)
        self.head = nn.Linear(sum(t.dim * t.features for t in tables), 1)

    def weight_of(self, name):
        return (self.single[name] if name in self.single else self.collection.bag(name)).weight

    def names(self):
        """The planner's name for each table."""
        return [f"single.{name}" if name in self.single else name for name in self.specs]

    def batch(self, samples):
        keys = self.collection.feature_names[::-1]
        ids, lengths = map(torch.cat, zip(*(jagged(samples, key) for key in keys), strict=True))
        return sw.JaggedBatch(keys, ids, lengths).to(self.head.weight.device)

    def forward(self, samples):
        outputs, device = [], self.head.weight.device
        if self.collection is not None:
            outputs.append(self.collection(self.batch(samples)))
        for name, module in self.single.items():
            for feature in range(self.specs[name].features):  # the module is called for each
                ids, lengths = (t.to(device) for t in jagged(samples, f"{name}_{feature}"))
                if isinstance(module, nn.EmbeddingBag):
                    outputs.append(module(ids, lengths.cumsum(0) - lengths))
                else:
                    sums = torch.zeros(len(samples), module.embedding_dim, device=device)
                    owners = torch.repeat_interleave(lengths)
                    outputs.append(sums.index_add(0, owners, module(ids).sin()))
        return self.head(torch.cat(outputs, 1).tanh()).squeeze(1)


def jagged(samples, key):
    bags = [sample[key] for sample in samples]
    ids = torch.tensor([i for bag in bags for i in bag], dtype=torch.int64)
    return ids, torch.tensor([len(bag) for bag in bags], dtype=torch.int64)


def draw_samples(scenario, rng):
    return [
        {
            "target": rng.uniform(-1, 1),
            **{
                f"t{i}_{f}": [
                    int(t.rows * rng.random() ** 2)
                    for _ in range(rng.randint(0, scenario.longest_bag))
                ]
                for i, t in enumerate(scenario.tables)
                for f in range(t.features)
            },
        }
        for _ in range(scenario.samples)
    ]


def loss_sum(model, samples):
    scores = model(samples)
    return (scores - scores.new_tensor([s["target"] for s in samples])).square().sum()


class PlainRun(NamedTuple):
    """What the unsharded model was given at each step, and what came of it."""

    batches: list  # the samples, and the cuts between the ranks' micro-batches
    norms: list  # of the gradient, if it is clipped
    start: dict
    final: dict


def plain_run(scenario, pieces):
    """Scenarios that differ only in how they are sharded share one run."""
    names = ("optimizer", "samples", "longest_bag", "clip", "ddp", "seed")
    relevant = Scenario(scenario.tables, **{name: getattr(scenario, name) for name in names})
    return _train_plainly(replace(relevant, settings=tuple(scenario.settings.items())), pieces)


@functools.lru_cache(maxsize=8)
def _train_plainly(scenario, pieces):
    torch.default_generator.manual_seed(scenario.seed)
    plain = Model(scenario.tables)
    plain.head.requires_grad_(scenario.ddp)
    start = copy.deepcopy(plain.state_dict())
    touched = {}
    weights = [plain.weight_of(name) for name in plain.specs]
    optimizers = [
        reference.table_optimizer(weights, scenario.optimizer, scenario.settings, touched),
        torch.optim.SGD(plain.head.parameters(), lr=0.1),
    ]
    rng = random.Random(scenario.seed)
    batches, norms = [], []
    for _ in range(STEPS):
        samples = draw_samples(scenario, rng)
        cuts = [0, *sorted(rng.randint(0, len(samples)) for _ in range(pieces - 1)), len(samples)]
        batches.append((samples, cuts))
        (loss_sum(plain, samples) / len(samples)).backward()
        for (name, table), weight in zip(plain.specs.items(), weights, strict=True):
            ids = {i for s in samples for f in range(table.features) for i in s[f"{name}_{f}"]}
            touched[weight] = torch.tensor(sorted(ids - {table.padding}), dtype=torch.int64)
        if scenario.clip:
            norms.append(nn.utils.clip_grad_norm_(plain.parameters(), scenario.clip))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return PlainRun(batches, norms, start, plain.state_dict())


def compare(rank, size, scenario, group=None, mesh=None):
    """Ranks and micro-batches get unequal shares of each batch, some of them none.

    With a `mesh`, `group` has all its ranks, for DistributedDataParallel.
    """
    plain = plain_run(scenario, size * scenario.micro_batches)
    torch.default_generator.manual_seed(scenario.seed + rank)  # only rank 0's weights may matter
    model = sw.shard(
        Model(scenario.tables).to(scenario.device),
        optimizer=sw.TableOptimizer(scenario.optimizer, **scenario.settings),
        plan=scenario.plan,
        sharding=scenario.sharding,
        kernel=scenario.kernel,
        process_group=group if mesh is None else None,
        mesh=mesh,
    )
    reference.assert_same_state(sw.full_state_dict(model), plain.start, atol=0)

    wrapped = DistributedDataParallel(model, process_group=group) if scenario.ddp else model
    model.head.requires_grad_(scenario.ddp)
    dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.1)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(wrapped), dense])
    for step, (samples, cuts) in enumerate(plain.batches):
        for micro in range(scenario.micro_batches):
            own = samples[cuts[micro * size + rank] : cuts[micro * size + rank + 1]]
            if scenario.prefetch:
                model.collection.prefetch(model.batch(own))
            early = scenario.ddp and micro < scenario.micro_batches - 1
            with wrapped.no_sync() if early else nullcontext():
                (loss_sum(wrapped, own) * size / len(samples)).backward()
        if scenario.clip:
            norm = sw.clip_grad_norm_(wrapped, scenario.clip)
            torch.testing.assert_close(norm.cpu(), plain.norms[step], atol=1e-5, rtol=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    final = sw.full_state_dict(wrapped)
    reference.assert_same_state(final, plain.final)
    return final, max(
        float((final[key] - plain.start[key]).abs().max()) for key in final if "head" not in key
    )


def _compare_on_mesh(rank, size, scenario, mesh_shape):
    return compare(rank, size, scenario, mesh=mesh_of(*mesh_shape) if mesh_shape else None)


def check(pool, size, scenario, mesh_shape=None):
    """All ranks match plain PyTorch, and each other bit for bit. Returns how far tables moved.

    On a mesh each rank gathers its own replica, so the replicas have the same bits too.
    """
    results = pool.run(
        size,
        _compare_on_mesh,
        scenario,
        mesh_shape,
        shared_memory=scenario.shared_memory,
        ranks_per_host=scenario.ranks_per_host,
    )
    for state, _ in results[1:]:
        reference.assert_same_state(state, results[0][0], atol=0)
    return results[0][1]
