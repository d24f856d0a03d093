"""A model whose two tables are dynamic or cached, and a dictionary of rows that it must equal."""

import functools
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

import shardwright as sw
from shardwright.planner.specs.job import DENSE_ROWS
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables.init import draw_for_keys
from tests.support import reference

DIM, SAMPLES, STEPS = 5, 12, 6
NAMES = ["user", "seen", "next"]
RULES = {
    "sgd": {"lr": 0.3},
    "adagrad": {"lr": 0.1, "initial_accumulator_value": 0.2},
    "rowwise_adagrad": {"lr": 0.1, "eps": 1e-3},
    "adam": {"lr": 0.05, "eps": 1e-3},
    "lamb": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1},
}


@dataclass(frozen=True)
class Case:
    rule: str = "rowwise_adagrad"
    sharding: str = "row_wise"
    dynamic: bool = True
    rows: int = 400
    admit_after: int = 1
    eviction: str | None = None
    cache_rows: int | None = None
    passes: int = 1
    clip: float | None = None
    kernel: str = "auto"
    dtype: torch.dtype = torch.float32
    backing: str = "disk"
    device: str = "cpu"
    dense_rows: int = DENSE_ROWS


def samples_of(step, case):
    """For each sample and feature, a bag of ids. Keys cover all 64 bits."""
    rng = random.Random(step)

    def draw():
        row = int(400 ** rng.random()) - 1
        return (row * 0x9E3779B97F4A7C15 % 2**64 - 2**63) if case.dynamic else row * 7 % 400

    return [[[draw() for _ in range(n)] for n in (1, rng.randrange(3), 1)] for _ in range(SAMPLES)]


def jagged(samples, device="cpu"):
    bags = [sample[feature] for feature in range(3) for sample in samples]
    ids = torch.tensor([key for bag in bags for key in bag], dtype=torch.int64)
    lengths = torch.tensor(list(map(len, bags)), dtype=torch.int64)
    return sw.JaggedBatch(NAMES, ids.to(device), lengths.to(device))


def loss_of(pooled):
    factors = torch.linspace(-2, 3, 3 * DIM).to(pooled.device)
    return (pooled.float() * factors).sum(1).add(1).square().sum() / SAMPLES


def build(case, size, seed=0, mesh=None):
    torch.manual_seed(seed)
    kind, more = sw.TableConfig, {"init_std": 0.3}
    if case.dynamic:
        kind = sw.DynamicTableConfig
        more |= {"admit_after": case.admit_after, "eviction": case.eviction}
    tables = [
        kind("user", case.rows, DIM, **more),
        kind("item", case.rows, DIM, features=NAMES[1:], pooling="mean", **more),
    ]
    model = sw.EmbeddingBagCollection(tables, dtype=case.dtype)
    rule = sw.TableOptimizer(case.rule, **RULES[case.rule], dense_rows=case.dense_rows)
    constraints = {name: {"cache_rows": case.cache_rows} for name in ("user", "item")}
    where = {"sharding": case.sharding, "constraints": constraints, "disk_per_rank": "1MiB"}
    replicas = mesh.size(0) if mesh else 1
    plan = sw.plan(model, optimizer=rule, world_size=size, replicas=replicas, **where)
    plan = replace(plan, tables=tuple(replace(t, backing=case.backing) for t in plan.tables))
    sw.shard(model, optimizer=rule, plan=plan, kernel=case.kernel, device=case.device, mesh=mesh)
    return model, sw.get_fused_optimizers(model)


def advance(rank, size, case, model, optimizer, steps):
    for step in steps:
        own = samples_of(step, case)[rank::size]
        for index in range(case.passes):
            loss = loss_of(model(jagged(own[index :: case.passes], case.device)))
            upcoming = samples_of(step + 1 + step % 2, case)  # the next batch, or a wrong one
            model.prefetch(jagged(upcoming[rank::size], case.device))
            (loss * size).backward()
        if case.clip:
            assert sw.clip_grad_norm_(model, case.clip) > case.clip
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model)


def train(rank, size, case):
    model, optimizer = build(case, size)
    return advance(rank, size, case, model, optimizer, range(STEPS))


@functools.cache
def train_dictionary(case):
    """A row is appended when its key is admitted. Rows that are not yet there are zeros."""
    firsts = {p.table.name: p.table.initial for p in table_parameters(build(case, 1)[0]).values()}
    weights = {name: torch.zeros(400, DIM, requires_grad=True) for name in firsts}
    rows, sightings, touched = {n: {} for n in firsts}, {n: Counter() for n in firsts}, {}
    optimizer = reference.table_optimizer(
        list(weights.values()), case.rule, RULES[case.rule], touched
    )
    homes = ["user", "item", "item"]
    for step in range(STEPS):
        samples = samples_of(step, case)
        for name, weight in weights.items():
            seen = [
                k
                for s in samples
                for home, bag in zip(homes, s, strict=True)
                if home == name
                for k in bag
            ]
            for key in seen:
                if key not in rows[name] and sightings[name][key] >= case.admit_after - 1:
                    rows[name][key] = len(rows[name])
                    weight.data[rows[name][key]] = draw_for_keys(
                        *firsts[name], np.array([key]), DIM
                    )
            sightings[name].update(seen)
            touched[weight] = torch.tensor(
                sorted({rows[name][k] for k in seen if k in rows[name]}), dtype=torch.int64
            )
        pooled = [
            sum(
                (weights[home][rows[home][k]] for k in bag if k in rows[home]), 0 * weights[home][0]
            )
            / max(1, len(bag))
            for sample in samples
            for home, bag in zip(homes, sample, strict=True)
        ]
        loss_of(torch.cat(pooled).view(SAMPLES, -1)).backward()
        if case.clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), case.clip)
        optimizer.step()
        optimizer.zero_grad()
    state = {}
    for name, own in rows.items():
        state[f"tables.{name}.weight"] = weights[name].detach()[[own[key] for key in sorted(own)]]
    return state | {f"tables.{name}.keys": torch.tensor(sorted(own)) for name, own in rows.items()}


def step_on(keys, model, optimizer):
    """One step on a sample for each of the `keys` of table "user"."""
    loss_of(model(jagged([[[key], [], []] for key in keys]))).backward()
    optimizer.step()
    optimizer.zero_grad()


def save_after_three(rank, size, case, folder):
    model, optimizer = build(case, size)
    advance(rank, size, case, model, optimizer, range(3))
    sw.save_checkpoint(folder, {"optimizer": optimizer, "model": model})


def resume(rank, size, case, folder):
    model, optimizer = build(case, size, seed=1)
    advance(rank, size, case, model, optimizer, [9])  # what it holds is replaced
    sw.load_checkpoint(folder, {"optimizer": optimizer, "model": model})
    return advance(rank, size, case, model, optimizer, range(3, STEPS))
