"""The jobs that time tables alone on one rank: whole steps, and the forward pass beside a copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

import shardwright as sw
from benchmarks.bag_peer import SparseBags
from benchmarks.gpu_host.jobs import Record
from benchmarks.gpu_host.worker import attempt
from benchmarks.table_shapes import RATE, SHAPES, Shape, Step, draw_ids, stepper
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.kernels.choice import make_kernel

# At the other shapes a card mostly waits for the host.
_SHAPES = SHAPES | {"large_batch": Shape(tables=26, dim=128, ids_a_bag=20, batch=16384)}
_TINY_SHAPES = {"tiny": Shape(tables=3, dim=8, ids_a_bag=2, batch=4, all_rows=300)}
_BATCHES = 3
_TURNS = 5
_SECONDS_A_TURN = 0.1

_ROW_BYTES = 8 * 2**30
_DIM = 128
_BAGS = 2**16
_IDS_A_BAG = 128


class _Model(nn.Module):
    """Tables and a linear layer, which give a loss."""

    def __init__(self, bags: nn.Module, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.bags = bags
        self.head = nn.Linear(shape.tables * shape.dim, 1, device=device)

    def forward(self, batch: sw.JaggedBatch) -> Tensor:
        return self.head(self.bags(batch)).square().mean()


def steps(device: torch.device, contender: str, tiny: bool) -> Iterator[Record]:
    """`contender` is `torchrec`, `embedding_bag`, or one of our kernels."""

    def measure(shape: Shape) -> Record:
        step, make_batch = _build(contender, shape, device)
        torch.manual_seed(0)
        drawn = (draw_ids(shape, ranks=1) for _ in range(_BATCHES))
        batches = cycle([make_batch(shape.keys, *tensors).to(device) for tensors in drawn])
        return {"step_ms": _milliseconds(lambda: step(next(batches)), device)}

    for name, shape in (_TINY_SHAPES if tiny else _SHAPES).items():
        yield attempt({"shape": name, **shape._asdict()}, measure, shape)


def _build(contender: str, shape: Shape, device: torch.device) -> tuple[Step, Callable[..., Any]]:
    """A step, and the class or function that makes its batch from keys, ids and lengths."""
    if contender == "torchrec":
        from benchmarks.torchrec_models import TablesAlone, keyed_batch, under_torchrec

        return under_torchrec(TablesAlone(shape, device), shape.batch, device), keyed_batch
    if contender == "embedding_bag":
        model = _Model(SparseBags([shape.rows] * shape.tables, shape.dim, device), shape, device)
        table_optimizer = torch.optim.SGD(model.bags.parameters(), lr=RATE)
    else:
        tables = [sw.TableConfig(key, shape.rows, shape.dim) for key in shape.keys]
        model = _Model(sw.EmbeddingBagCollection(tables, device="meta"), shape, device)
        sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=RATE), kernel=contender)
        table_optimizer = sw.get_fused_optimizers(model)
    dense_optimizer = torch.optim.Adagrad(model.head.parameters(), lr=RATE)
    return stepper(model, [table_optimizer, dense_optimizer]), sw.JaggedBatch


@torch.no_grad()
def bandwidth(device: torch.device, kernel: str, tiny: bool) -> Iterator[Record]:
    """The forward pass over long bags of uniform ids. All rates count bytes read and written."""
    rows, bag_count, length = 64, 4, 4
    if not tiny:
        free_bytes, _ = torch.accelerator.get_memory_info(device)
        rows = min(_ROW_BYTES, free_bytes // 3) // (4 * _DIM)  # the rows are held twice
        bag_count, length = _BAGS, _IDS_A_BAG
    weight = torch.rand(rows, _DIM, device=device)
    copy = torch.empty_like(weight)
    copy_ms = _milliseconds(lambda: copy.copy_(weight), device)
    copy_rate = 2 * weight.nbytes / copy_ms["median"] / 1e6
    copy = None
    yield {"what": "copy", "row_bytes": weight.nbytes, "gb_per_second": copy_rate}

    ids = torch.randint(rows, (bag_count * length,), device=device)
    offsets = torch.arange(0, len(ids) + 1, length, device=device)
    moved_bytes = ids.nbytes + (len(ids) + bag_count) * 4 * _DIM
    expected = nn.functional.embedding_bag(ids, weight, offsets[:-1], mode="sum")

    def measure(forward: Callable[[], Tensor]) -> Record:
        torch.testing.assert_close(forward().view_as(expected), expected, atol=0, rtol=1e-5)
        timing = _milliseconds(forward, device)
        rate = moved_bytes / timing["median"] / 1e6
        return {"ms": timing, "gb_per_second": rate, "share_of_copy": rate / copy_rate}

    bag = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum")
    yield attempt({"what": "nn.EmbeddingBag"}, measure, lambda: bag(ids, offsets[:-1]))
    sw.shard(bag, optimizer=sw.TableOptimizer("sgd", lr=RATE), sharding="table_wise", kernel=kernel)
    yield attempt({"what": "our whole lookup"}, measure, lambda: bag(ids, offsets[:-1]))
    bags = Bags(
        starts=offsets.new_tensor([0, bag_count]),
        offsets=offsets,
        positions=torch.arange(bag_count, device=device) * _DIM,
        message_size=bag_count * _DIM,
        ids=ids,
        weights=None,
        occurrences=None,
    )
    table = bag.weight.table
    table_kernel = make_kernel(kernel, [table], list(table.local_shards), torch.float32)
    yield attempt({"what": "our kernel alone"}, measure, lambda: table_kernel.pool(bags))


def _milliseconds(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """The time of a call, over several turns. The host waits for the device only after a turn."""

    def seconds_a_call(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - started) / calls

    seconds_a_call(_BATCHES)  # Triton compiles, and the allocator fills
    calls = 1 + min(int(_SECONDS_A_TURN / seconds_a_call(1)), 100)
    turns = [1e3 * seconds_a_call(calls) for _ in range(_TURNS)]
    return {"median": statistics.median(turns), "least": min(turns), "most": max(turns)}
