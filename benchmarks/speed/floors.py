"""The time of a step's bare work: its matrix products, and its reads and writes of random rows."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed.works import RANKS, TABLES_ALONE, overrides
from benchmarks.table_shapes import SHAPES, draw_ids
from shardwright.conf.compose import load_config
from shardwright.sharding import torch_private
from shardwright.sharding.storage.host_memory import map_pages
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.tasks.click.spec import click_spec

_TABLE_BYTES = 2**30  # far more than a CPU's caches
_ROW_VISITS = 2  # one in the lookup, and one in the update. The write is taken to be free.


def _best_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(20):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


@functools.cache
def matmul_rates(precision: str) -> dict[str, float]:
    """FLOP/s of one core with the other idle, on matrices without zeros, by library."""
    torch.set_num_threads(1)
    layer = Mlp([1024, 1024]).requires_grad_(False)
    inputs = torch.randn(1024, 1024)
    packed = [each.to_mkldnn() for each in (inputs, layer[0].weight)]
    routes = {
        "MKL": lambda: inputs @ inputs,
        "oneDNN": lambda: torch.nn.functional.linear(*packed),
        "ours": lambda: layer(inputs),
    }
    if precision == "bf16":  # the routes in fp32 stay, for a CPU on which they are faster
        narrow = inputs.bfloat16()
        routes["ours in bf16"] = torch.autocast("cpu", torch.bfloat16)(routes["ours"])
        if torch_private.cpu_has_fast_matmul(torch.bfloat16):
            routes["oneDNN in bf16"] = lambda: torch.nn.functional.linear(narrow, narrow)
    return {name: 2 * 1024**3 / _best_seconds(route) for name, route in routes.items()}


@functools.cache
def row_bandwidth(dim: int) -> float:
    """Bytes a second at which one core sums uniform rows of a table, by torch's op."""
    torch.set_num_threads(1)
    table = torch.frombuffer(map_pages(_TABLE_BYTES), dtype=torch.float32).fill_(1).view(-1, dim)
    bags = iter(torch.randint(len(table), (20, 64, 2048)))
    seconds = _best_seconds(
        lambda: torch.nn.functional.embedding_bag(next(bags), table, mode="sum")
    )
    return 64 * 2048 * dim * 4 / seconds


def floor_seconds(work: str, precision: str) -> tuple[float, float]:
    """One rank's share of a step: of its dense products, and of its distinct rows."""
    if work in TABLES_ALONE:
        shape = SHAPES[work]
        ids, _ = draw_ids(shape, ranks=1)
        return 0.0, _row_seconds(ids.chunk(shape.tables), shape.dim)
    config = load_config(overrides(work, precision))
    dense = click_spec(config).dense
    weights = sum(a * b for unit in (dense.root, *dense.blocks) for a, b in unit if b > 1)
    flops = 6 * weights * config.train.batch_size  # forward, and the two products of backward
    batch = SyntheticClicks(config.data, config.seed).take(np.arange(config.train.batch_size))
    by_table = torch.from_numpy(batch.ids).split(batch.lengths.sum(1).tolist())
    matmuls = flops / RANKS / max(matmul_rates(precision).values())
    return matmuls, _row_seconds(by_table, config.model.dim)


def _row_seconds(ids_by_table: tuple[Tensor, ...], dim: int) -> float:
    rows = sum(len(ids.unique()) for ids in ids_by_table)
    return _ROW_VISITS * rows * dim * 4 / RANKS / row_bandwidth(dim)
