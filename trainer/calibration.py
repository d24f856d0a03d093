"""Measures what the planner's cost model needs to know. All ranks work at once, as in training."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from shardwright.conf.compose import load_config
from shardwright.planner.plan import Plan, ShardPlan, TablePlan
from shardwright.planner.specs.hardware import Hardware, load_hardware
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.api.plan import detect_cluster
from shardwright.sharding.api.shard import shard
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.modules.collection import EmbeddingBagCollection, TableConfig
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.build import build_trainer
from shardwright.trainer.runtime.process import peak_rss_bytes

_IDS, _TABLE_VALUES, _MESSAGE_BYTES, _REPEATS = 2**15, 2**24, 2**22, 9


def calibrate(comm: Communicator, kernel: str) -> Hardware:
    """Collective. A link that this job does not have keeps the preset's figures."""
    device, assumed = comm.device, load_hardware(None, comm.device.type)
    runtime = _runtime_bytes(comm) if device.type == "cpu" else assumed.runtime_bytes
    matrix, small = torch.randn(768, 768, device=device), torch.ones(8, device=device)
    flops = 2 * len(matrix) ** 3 / _seconds(comm, lambda: matrix @ matrix)
    call = _seconds(comm, lambda: [small[1:5].add(1) for _ in range(200)]) / 200
    # An id costs a fixed time and four passes over its row; a distinct row, a time and two more.
    few_rows, narrow, wide = (
        _lookup_seconds(comm, kernel, *shape)
        for shape in ((64, 16), (_TABLE_VALUES // 16, 16), (_TABLE_VALUES // 128, 128))
    )
    per_byte = max(wide - narrow, wide / 100) / (6 * 4 * (128 - 16))
    measured = replace(
        assumed,
        device=device.type,
        flops=flops,
        call_seconds=call,
        memory_bandwidth=1 / per_byte,
        id_seconds=max(few_rows - 4 * 64 * per_byte, few_rows / 10),
        row_seconds=max(narrow - few_rows - 2 * 64 * per_byte, narrow / 10),
        runtime_bytes=runtime,
        memory_bytes=None,
        ranks_per_host=None,
    )
    per_host, unmeasured = detect_cluster(comm).ranks_per_host, []
    neighbours = [other // per_host == comm.rank // per_host for other in range(comm.size)]
    if per_host > 1:
        latency, bandwidth = _link(comm, neighbours)
        measured = replace(measured, host_latency=latency, host_bandwidth=bandwidth)
    else:
        unmeasured.append("inside a host")
    if per_host < comm.size:
        latency, bandwidth = _link(comm, [not near for near in neighbours])
        measured = replace(
            measured, network_latency=latency, network_bandwidth=bandwidth * per_host
        )
    else:
        unmeasured.append("between hosts")
    note = f"; links {' and '.join(unmeasured)} are assumed" if unmeasured else ""
    return replace(
        measured,
        source=f"measured on {comm.size} {device.type} rank{'s' * (comm.size > 1)}{note}",
    )


def _seconds(comm: Communicator, work: Callable[[], object]) -> float:
    """The median time of `work` on the slowest rank."""
    times = []
    for _ in range(_REPEATS):
        comm.all_reduce_(torch.zeros(1, device=comm.device)).item()  # start together
        started = time.perf_counter()
        work()
        if comm.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return float(max(comm.all_gather_json(statistics.median(times))))


def _runtime_bytes(comm: Communicator) -> int:
    """The peak of a tiny training run, less what the plan puts down to the model."""
    config = load_config(["data.max_table_rows=100", "checkpoint.keep=0"])
    trainer, plan = build_trainer(config, comm)
    for step in range(1, 4):
        trainer.step(step)
    own = plan.ranks[comm.rank]
    rest = own.peak_bytes - load_hardware(None).runtime_bytes
    return int(max(comm.all_gather_json(peak_rss_bytes() - rest)))


def _lookup_seconds(comm: Communicator, kernel: str, rows: int, dim: int) -> float:
    """For one id: lookup and update, where each rank asks for rows of a table of its own."""
    names = [f"t{rank}" for rank in range(comm.size)]
    tables = (
        TablePlan(n, rows, dim, "table_wise", (ShardPlan(r, (0, rows), (0, dim)),))
        for r, n in enumerate(names)
    )
    model = EmbeddingBagCollection([TableConfig(name, rows, dim) for name in names], device="meta")
    shard(
        model,
        optimizer=TableOptimizer("rowwise_adagrad", lr=0.01),
        plan=Plan(comm.size, tuple(tables)),
        kernel=kernel,
    )
    optimizer, bags = get_fused_optimizers(model), 64  # few bags, so that little is exchanged
    lengths = torch.zeros(comm.size, bags, dtype=torch.int64)
    lengths[comm.rank] = _IDS // bags
    batches = iter(
        [
            JaggedBatch(names, torch.randint(rows, (_IDS,)), lengths.view(-1)).to(comm.device)
            for _ in range(_REPEATS)
        ]
    )

    def step() -> None:
        model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return _seconds(comm, step) / _IDS


def _link(comm: Communicator, peers: list[bool]) -> tuple[float, float]:
    """The latency and a rank's bandwidth, when every rank exchanges with its `peers`."""
    peers = [wanted and other != comm.rank for other, wanted in enumerate(peers)]

    def exchange(size: int) -> tuple[float, int]:
        sizes = [size * wanted for wanted in peers]
        message = torch.zeros(sum(sizes), dtype=torch.uint8, device=comm.device)
        return _seconds(comm, lambda: comm.all_to_all(message, sizes, sizes)), sum(sizes)

    (latency, _), (seconds, sent) = exchange(8), exchange(max(2**16, _MESSAGE_BYTES // comm.size))
    return latency, max(comm.all_gather_json(sent)) / max(seconds - latency, seconds / 2)
