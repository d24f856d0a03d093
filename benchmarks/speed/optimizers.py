"""The tables' `step()` under each optimizer, beside PyTorch's sparse Adam, in one process."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import shardwright as sw
from benchmarks import harness
from benchmarks.table_shapes import SHAPES, Shape, draw_ids

_STEPS = 12
_PEER = "`torch.optim.SparseAdam`"

Contender = tuple[Callable[[Tensor, Tensor], Tensor], torch.optim.Optimizer]


def _ours(shape: Shape, rule: str) -> Contender:
    tables = [sw.TableConfig(key, shape.rows, shape.dim) for key in shape.keys]
    bags = sw.EmbeddingBagCollection(tables, device="meta")
    sw.shard(bags, optimizer=sw.TableOptimizer(rule, lr=0.01))

    def look_up(ids: Tensor, lengths: Tensor) -> Tensor:
        return bags(sw.JaggedBatch(shape.keys, ids, lengths))

    return look_up, sw.get_fused_optimizers(bags)


def _sparse_adam(shape: Shape) -> Contender:
    bags = nn.ModuleList(
        nn.EmbeddingBag(shape.rows, shape.dim, mode="sum", sparse=True) for _ in shape.keys
    )

    def look_up(ids: Tensor, lengths: Tensor) -> Tensor:
        by_table = ids.view(shape.tables, shape.batch, shape.ids_a_bag)
        return torch.cat([bag(own) for bag, own in zip(bags, by_table, strict=True)], 1)

    return look_up, torch.optim.SparseAdam(list(bags.parameters()), lr=0.01)


def _time_shape(shape: Shape) -> dict[str, list[float]]:
    """The seconds of backward and the step together: both sum a part of the gradient."""
    contenders = {f"`{rule}`": _ours(shape, rule) for rule in ("rowwise_adagrad", "adam", "lamb")}
    contenders[_PEER] = _sparse_adam(shape)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gradient = torch.randn(shape.batch, shape.tables * shape.dim)
    for step in range(_STEPS + 2):
        batch = draw_ids(shape, ranks=1)
        for name, (look_up, optimizer) in contenders.items():
            output = look_up(*batch)
            started = time.perf_counter()
            output.backward(gradient)
            optimizer.step()
            optimizer.zero_grad()
            if step >= 2:
                seconds[name].append(time.perf_counter() - started)
    return seconds


def compare() -> None:
    torch.set_num_threads(1)
    names = "one_id", "long_bags"
    results = [_time_shape(SHAPES[name]) for name in names]
    titles = (title for name in names for title in (f"`{name}`, ms", "lead"))
    harness.print_row("backward and step of", *titles, header=True)
    for optimizer in results[0]:
        cells = []
        for seconds in results:
            own = seconds[optimizer]
            cells += [harness.milliseconds(own), harness.ratio(seconds[_PEER], own)]
        harness.print_row(optimizer, *cells)
