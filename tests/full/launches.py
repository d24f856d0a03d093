"""Takes steps at dim 128 in Triton's interpreter, and describes each distinct launch."""

import math
from unittest import mock

import torch
from torch import nn
from triton.runtime.interpreter import GridExecutor

import shardwright as sw

_MOST_PROGRAMS = 40  # of a launch on vectors that is run. No later launch depends on its values.


def step_of_bags(rules, sharding, dtype, *, ids=8, weighted=False, keyed=False, lazy=True):
    config = sw.DynamicTableConfig if keyed else sw.TableConfig
    dim = 256 if sharding == "column_wise" else 128
    bags = sw.EmbeddingBagCollection([config(rule, 20, dim) for rule in rules], dtype=dtype)
    optimizers = {rule: sw.TableOptimizer(rule, lr=1, lazy=lazy) for rule in rules}
    sw.shard(bags, optimizer=optimizers, sharding=sharding, kernel="triton")
    values = torch.arange(ids * len(rules)) % 4
    weights = torch.ones(len(values), requires_grad=True) if weighted else None
    bags(sw.JaggedBatch(rules, values, torch.full((len(rules),), ids), weights)).sum().backward()
    sw.clip_grad_norm_(bags, 0.1)
    sw.get_fused_optimizers(bags).step()


def take_steps():
    """Between them they reach every branch that a constant chooses, but for odd norms."""
    every_state = ["adam", "rowwise_adagrad"]
    step_of_bags(every_state, "row_wise", torch.float32, weighted=True)
    step_of_bags(every_state, "row_wise", torch.bfloat16, keyed=True)
    step_of_bags(["rowwise_adagrad"], "column_wise", torch.float32)
    step_of_bags(["lamb"], "row_wise", torch.float32, lazy=False)
    step_of_bags(["sgd"], "replicated", torch.float32, ids=1024)
    words = nn.Embedding(2000, 128)
    rule = sw.TableOptimizer("sgd", lr=1, dense_rows=0)
    sw.shard(words, optimizer=rule, sharding="replicated", kernel="triton")
    words(torch.arange(4)).sum().backward()
    sw.get_fused_optimizers(words).step()


def describe(value):
    """A tensor as its dtype and its distance from an aligned address. Other values stay."""
    if not isinstance(value, torch.Tensor):
        return value
    return [str(value.dtype).removeprefix("torch."), value.data_ptr() % 16 // value.itemsize]


def record(rank, size):
    launches = []
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        named = dict(zip(executor.arg_names, args, strict=False)) | kwargs
        described = {name: describe(value) for name, value in named.items()}
        launches.append([executor.fn.__module__, executor.fn.__name__, described])
        if "COLUMNS" not in named or math.prod(executor.grid) <= _MOST_PROGRAMS:
            interpret(executor, *args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", launch):
        take_steps()
    return launches
