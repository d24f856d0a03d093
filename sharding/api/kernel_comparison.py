"""Compares the Triton kernels with the portable ones on a device, through whole training steps.

Two kinds of run find two kinds of fault. Gradients in eighths sum exactly in any order, so the two
kernels must then agree closely even on a hot row. Gradients at full precision do not, so Triton
repeats its own bits only if no race decides the order of a sum.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.planner.plan import Plan, ShardPlan, TablePlan, block_ranges
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.api.clip import clip_grad_norm_
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.api.shard import shard
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.modules.table_config import TableConfig
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables import split_bf16
from shardwright.sharding.tables.table import LOWER_HALF

SAMPLES = 4096  # gives a table some 16,000 ids, half of them for one hot row
REPEATS = 3

_TOLERANCE = 1e-5
_BF16_TOLERANCE = 2**-6  # a weight and an output may each round the other way
_BAG_LENGTHS = (0, 1, 2, 4, 8, 8)  # a mean over a power of two is exact
_FEW_ROWS = 3
_PASSES_BY_STEP = (1, 1, 2)  # the last step accumulates, and is clipped

_ADAPTIVE = {"lr": 0.05, "eps": 1e-3}
_DECAY = {"weight_decay": 0.1}
_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "rowwise_adagrad": ("rowwise_adagrad", _ADAPTIVE),
    "sgd": ("sgd", {"lr": 0.05}),
    "lamb": ("lamb", _ADAPTIVE | _DECAY),
    "adam": ("adam", _ADAPTIVE),
    "adagrad": ("adagrad", _ADAPTIVE),
    "sgd_with_momentum": ("sgd", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "lazy": True}),
    "rowwise_adagrad_with_decay": ("rowwise_adagrad", _ADAPTIVE | _DECAY | {"lazy": True}),
    "adamw": ("adam", _ADAPTIVE | _DECAY | {"decoupled_weight_decay": True}),
    "adam_on_all_rows": ("adam", _ADAPTIVE | {"lazy": False}),
    "lamb_on_all_rows": ("lamb", _ADAPTIVE | {"lazy": False}),
}


@dataclass(frozen=True)
class Case:
    """A model with a table for each of `rules`, and one more of very few rows."""

    widths: tuple[int, ...]  # taken by the tables in turn
    rules: tuple[str, ...] = tuple(_RULES)
    weighted: bool = False
    sequences: bool = False
    sample_share: float = 1
    parts: int = 1  # into which each table is cut both ways, as on several ranks


CASES = {
    "bags of width 128": Case((128,)),
    "weighted bags of odd widths": Case((7, 36, 1), weighted=True),
    "tables in a grid": Case((36, 7), ("rowwise_adagrad", "lamb"), weighted=True, parts=2),
    "bags of width 1,280": Case((1280,), ("rowwise_adagrad", "lamb"), sample_share=0.25),
    "sequences": Case((128,), ("rowwise_adagrad", "adam"), sequences=True),
}


class _Pass(NamedTuple):
    """The input of one forward and backward pass."""

    ids: Tensor  # [ids]
    lengths: Tensor  # [tables * samples]
    weights: Tensor | None  # [ids]
    gradient: Tensor  # [samples, sum of the widths]


class _Sequences(nn.Module):
    """An `nn.Embedding` for each table, for batches with one id a bag."""

    def __init__(self, tables: list[TableConfig]) -> None:
        super().__init__()
        for table in tables:
            self.add_module(table.name, nn.Embedding(table.rows, table.dim))

    def forward(self, batch: JaggedBatch) -> Tensor:
        ids = batch.values().view(-1, batch.stride())
        return torch.cat([table(own) for table, own in zip(self.children(), ids, strict=True)], 1)


def compare_kernels(
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    *,
    samples: int = SAMPLES,
    repeats: int = REPEATS,
) -> str | None:
    """The first difference that shows the Triton kernels to be wrong, or None.

    Call it in a process of its own: it seeds torch, and needs one rank.
    """
    samples = math.ceil(samples * case.sample_share)
    tables = _tables(case, samples)
    torch.manual_seed(0)
    passes = [_draw_pass(case, tables, samples) for _ in range(sum(_PASSES_BY_STEP))]
    exact = [each._replace(gradient=(8 * each.gradient).round() / 8) for each in passes]

    expected = dict(_train(case, tables, exact, "portable", device, dtype))
    for name, actual in _train(case, tables, exact, "triton", device, dtype):
        if difference := _difference(actual, expected.pop(name)):
            return f"{name} differs from the portable kernels' by {difference:.3g}"

    runs = (_train(case, tables, passes, "triton", device, dtype) for _ in range(repeats))
    first = dict(next(runs, ()))
    for run in runs:
        for name, actual in run:
            if not torch.equal(actual, first[name]):
                return f"{name} differs between two runs on the same input"
    return None


def _tables(case: Case, samples: int) -> list[TableConfig]:
    """Named after their rules. A lookup fetches the last one's rows, and pools them itself."""
    rows = dict.fromkeys(case.rules, 4 * samples) | {"few_rows": _FEW_ROWS}
    tables = []
    for number, (name, count) in enumerate(rows.items()):
        width = case.widths[number % len(case.widths)]
        mean = number % 3 == 1 and not case.weighted
        pooling: Literal["sum", "mean"] = "mean" if mean else "sum"
        tables.append(TableConfig(name, count, width, pooling=pooling, init_std=0.3))
    return tables


def _grid(table: TableConfig, parts: int) -> TablePlan:
    cells = product(block_ranges(table.rows, parts), block_ranges(table.dim, parts))
    shards = tuple(ShardPlan(0, rows, columns) for rows, columns in cells)
    return TablePlan(table.name, table.rows, table.dim, "grid", shards)


def _draw_pass(case: Case, tables: list[TableConfig], samples: int) -> _Pass:
    choices = torch.tensor([1] if case.sequences else _BAG_LENGTHS)
    lengths = choices[torch.randint(len(choices), (len(tables), samples))]
    ids = []
    for table, count in zip(tables, lengths.sum(1).tolist(), strict=True):
        hot = torch.rand(count) < 0.5
        ids.append(torch.randint(table.rows, (count,)).masked_fill(hot, table.rows // 2))
    weights = torch.randint(-8, 9, (int(lengths.sum()),)) / 8 if case.weighted else None
    gradient = torch.empty(samples, sum(table.dim for table in tables)).uniform_(-1, 1)
    return _Pass(torch.cat(ids), lengths.view(-1), weights, gradient)


def _train(
    case: Case,
    tables: list[TableConfig],
    passes: list[_Pass],
    kernel: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """Each result of a few steps, with its name, on the CPU."""
    names = [table.name for table in tables]
    optimizers = {}
    for name in names:
        rule, settings = _RULES.get(name, _RULES["rowwise_adagrad"])
        optimizers[name] = TableOptimizer(rule, dense_rows=_FEW_ROWS, **settings)
    torch.manual_seed(0)
    model = _Sequences(tables) if case.sequences else EmbeddingBagCollection(tables)
    plan = Plan(1, tuple(_grid(table, case.parts) for table in tables))
    shard(model.to(device, dtype), optimizer=optimizers, plan=plan, kernel=kernel)
    optimizer = get_fused_optimizers(model)

    remaining = iter(passes)
    for step, count in enumerate(_PASSES_BY_STEP, 1):
        for number in range(1, count + 1):
            ids, lengths, weights, gradient = next(remaining)
            if weights is not None:
                weights = weights.to(device, dtype, copy=True).requires_grad_(step == 2)
            output = model(JaggedBatch(names, ids.to(device), lengths.to(device), weights))
            output.backward(gradient.to(device, output.dtype))
            yield f"output {number} of step {step}", output.detach().to("cpu", dtype)
            if weights is not None and weights.grad is not None:
                yield "the gradient of the ids' weights", weights.grad.cpu()
        if count > 1:
            norm = clip_grad_norm_(model, math.inf).cpu()
            yield "the gradient's norm", norm
            clip_grad_norm_(model, float(norm) / 2)
        optimizer.step()
        optimizer.zero_grad()

    for parameter in table_parameters(model).values():
        values = parameter.whole()
        if dtype == torch.bfloat16:
            values = split_bf16.join(values, optimizer.state[parameter][LOWER_HALF].whole())
        yield f"table '{parameter.table.name}'", values


def _difference(actual: Tensor, expected: Tensor) -> float:
    """The largest difference beyond the tolerance, or 0. A row's largest value sets its scale."""
    tolerance = _BF16_TOLERANCE if expected.dtype == torch.bfloat16 else _TOLERANCE
    scale = expected.float().abs().amax(-1, keepdim=True).clamp(min=1)
    errors = (actual.float() - expected.float()).abs()
    within = errors <= tolerance * scale  # not so for a NaN
    return float(errors.masked_fill(within, 0).max())
