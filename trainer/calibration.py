"""Measures what the planner's cost model needs to know. All ranks work at once, as in training."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch

from shardwright.conf.compose import load_config
from shardwright.errors import counted
from shardwright.host import host_memory
from shardwright.planner.plan import Plan, ShardPlan, TablePlan
from shardwright.planner.specs.hardware import Hardware, load_hardware
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.api.plan import detect_cluster
from shardwright.sharding.api.shard import shard
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.modules.table_config import TableConfig
from shardwright.sharding.transfer import pins_memory
from shardwright.trainer.build import build_trainer
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.runtime.precision import allow_tf32, computing_in
from shardwright.trainer.runtime.process import keep_freed_memory, peak_rss_bytes

_IDS = 2**15  # the ids that a rank looks up in a timed step
_TABLE_VALUES = 2**24  # of a table that is too large for the CPU's caches
_MESSAGE_BYTES = 2**22  # that a rank sends in all, to measure bandwidth
_UPLOAD_BYTES = 2**25
_NEW_BYTES = 2**26  # of a block that malloc maps
_CPU_MATRIX = 768  # rows and columns
_DEVICE_MATRIX = 4096
_MLP_WIDTHS = (512, 512, 256, 128)
_REPEATS = 9
_NARROW_DIM = 16
_WIDE_DIM = 128


def calibrate(comm: Communicator, kernel: str) -> Hardware:
    """Collective. A link that this job does not have keeps the preset's figures."""
    device = comm.device
    preset = load_hardware(None, device.type)
    keep_freed_memory()
    runtime_bytes = _runtime_bytes(comm, preset)
    small = torch.ones(8, device=device)
    call_seconds = _seconds(comm, lambda: [small[1:5].add(1) for _ in range(200)]) / 200
    hardware = replace(
        preset,
        device=device.type,
        call_seconds=call_seconds,
        fault_bandwidth=_NEW_BYTES / _seconds(comm, lambda: torch.ones(_NEW_BYTES // 4)),
        runtime_bytes=runtime_bytes,
        memory_bytes=None,
        ranks_per_host=None,
    )
    if device.type != "cpu":
        hardware = with_device_memory(hardware, comm)
    hardware = _with_dense_speeds(hardware, comm)
    hardware = _with_lookup_costs(hardware, comm, kernel)
    hardware, unmeasured = _with_links(hardware, comm)
    source = f"measured on {counted(comm.size, f'{device.type} rank')}"
    if unmeasured:
        source += f"; links {' and '.join(unmeasured)} are assumed"
    return replace(hardware, source=source)


def with_device_memory(hardware: Hardware, comm: Communicator) -> Hardware:
    """The hardware with both memories and the link between them, after a tiny run. Collective."""
    device = comm.device
    free, total = torch.accelerator.get_memory_info(device)
    outside = total - free - torch.accelerator.memory_reserved(device)
    if comm.size == 1 and outside > 0:  # with more ranks, NCCL's buffers lie there too
        hardware = replace(hardware, context_bytes=outside)
    on_host = torch.zeros(_UPLOAD_BYTES, dtype=torch.uint8, pin_memory=pins_memory(device))
    on_device = torch.empty_like(on_host, device=device)
    cluster = detect_cluster(comm)
    return replace(
        hardware,
        memory_bytes=min(cluster.memory),
        host_memory_bytes=host_memory() // cluster.ranks_per_host,
        pcie_bandwidth=_UPLOAD_BYTES / _seconds(comm, lambda: on_device.copy_(on_host)),
    )


def _with_dense_speeds(hardware: Hardware, comm: Communicator) -> Hardware:
    values = torch.zeros(2, _TABLE_VALUES // 4, device=comm.device)
    on_cpu = comm.device.type == "cpu"
    allow_tf32(not on_cpu)
    tf32_flops = None if on_cpu else _matmul_flops(comm, torch.float32)
    allow_tf32(False)
    return replace(
        hardware,
        flops=_matmul_flops(comm, torch.float32),
        bf16_flops=_matmul_flops(comm, torch.bfloat16),
        fp16_flops=_matmul_flops(comm, torch.float16),
        tf32_flops=tf32_flops,
        mlp_flops=_mlp_flops(comm, torch.float32) if on_cpu else None,
        bf16_mlp_flops=_mlp_flops(comm, torch.bfloat16) if on_cpu else None,
        stream_bandwidth=3 * values[0].nbytes / _seconds(comm, lambda: values[0].add_(values[1])),
    )


def _matmul_flops(comm: Communicator, dtype: torch.dtype) -> float:
    """As the trainer computes in `dtype`, which on some CPUs it emulates."""
    size = _CPU_MATRIX if comm.device.type == "cpu" else _DEVICE_MATRIX
    matrix = torch.randn(size, size, device=comm.device)
    with computing_in(dtype, comm.device):
        return 2 * size**3 / _seconds(comm, lambda: torch.nn.functional.linear(matrix, matrix))


def _mlp_flops(comm: Communicator, dtype: torch.dtype) -> float:
    """Forward and backward."""
    mlp = Mlp(_MLP_WIDTHS)
    inputs = torch.randn(_CPU_MATRIX, _MLP_WIDTHS[0], requires_grad=True)

    def train() -> None:
        with computing_in(dtype, comm.device):
            outputs = mlp(inputs)
        outputs.sum().backward()

    products = sum(inputs * outputs for inputs, outputs in pairwise(_MLP_WIDTHS))
    return 6 * _CPU_MATRIX * products / _seconds(comm, train)


def _with_lookup_costs(hardware: Hardware, comm: Communicator, kernel: str) -> Hardware:
    """An id costs a fixed time and four passes over its row; a distinct row, a time and two more.

    Three tables tell these apart: one of few rows, and two large ones of different widths.
    """
    few_rows = _lookup_seconds(comm, kernel, rows=64, dim=_NARROW_DIM)
    narrow = _lookup_seconds(comm, kernel, rows=_TABLE_VALUES // _NARROW_DIM, dim=_NARROW_DIM)
    wide = _lookup_seconds(comm, kernel, rows=_TABLE_VALUES // _WIDE_DIM, dim=_WIDE_DIM)
    narrow_row_bytes = 4 * _NARROW_DIM
    wide_row_bytes = 4 * _WIDE_DIM
    byte_seconds = max(wide - narrow, wide / 100) / (6 * (wide_row_bytes - narrow_row_bytes))
    return replace(
        hardware,
        memory_bandwidth=1 / byte_seconds,
        id_seconds=max(few_rows - 4 * narrow_row_bytes * byte_seconds, few_rows / 10),
        row_seconds=max(narrow - few_rows - 2 * narrow_row_bytes * byte_seconds, narrow / 10),
    )


def _with_links(hardware: Hardware, comm: Communicator) -> tuple[Hardware, list[str]]:
    """The hardware with this job's links measured, and the names of the links that it lacks."""
    per_host = detect_cluster(comm).ranks_per_host
    same_host = [rank // per_host == comm.rank // per_host for rank in range(comm.size)]
    unmeasured = []
    if per_host > 1:
        latency, bandwidth = _link(comm, same_host)
        hardware = replace(hardware, host_latency=latency, host_bandwidth=bandwidth)
    else:
        unmeasured.append("inside a host")
    if per_host < comm.size:
        latency, bandwidth = _link(comm, [not same for same in same_host])
        hardware = replace(
            hardware, network_latency=latency, network_bandwidth=bandwidth * per_host
        )
    else:
        unmeasured.append("between hosts")
    return hardware, unmeasured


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


def _runtime_bytes(comm: Communicator, preset: Hardware) -> int:
    """The peak of a tiny training run, less what the plan puts down to the model."""
    config = load_config(
        ["data.max_table_rows=100", "checkpoint.keep=0", f"cluster.device={comm.device.type}"]
    )
    trainer, plan = build_trainer(config, comm)
    for step in range(1, 4):
        trainer.step(step)
    rank = plan.ranks[comm.rank]
    model_bytes = (rank.host_bytes if plan.accelerated else rank.peak_bytes) - preset.runtime_bytes
    return int(max(comm.all_gather_json(peak_rss_bytes() - model_bytes)))


def _lookup_seconds(comm: Communicator, kernel: str, rows: int, dim: int) -> float:
    """For one id: lookup and update, where each rank asks for rows of a table of its own."""
    names = [f"t{rank}" for rank in range(comm.size)]
    tables = (
        TablePlan(name, rows, dim, "table_wise", (ShardPlan(rank, (0, rows), (0, dim)),))
        for rank, name in enumerate(names)
    )
    model = EmbeddingBagCollection([TableConfig(name, rows, dim) for name in names], device="meta")
    shard(
        model,
        optimizer=TableOptimizer("rowwise_adagrad", lr=0.01),
        plan=Plan(comm.size, tuple(tables)),
        kernel=kernel,
    )
    optimizer = get_fused_optimizers(model)
    bags = 64  # few, so that little is exchanged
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


def _link(comm: Communicator, is_peer: list[bool]) -> tuple[float, float]:
    """The latency and a rank's bandwidth, when every rank exchanges with its peers."""

    def exchange(size: int) -> tuple[float, int]:
        """The seconds that it takes to send `size` bytes to each peer, and the bytes sent."""
        sizes = [size if is_peer[rank] and rank != comm.rank else 0 for rank in range(comm.size)]
        message = torch.zeros(sum(sizes), dtype=torch.uint8, device=comm.device)
        # Without a header, which the cost model counts as an exchange of its own.
        seconds = _seconds(comm, lambda: comm.all_to_all_announced(message, sizes, sizes).wait())
        return seconds, sum(sizes)

    latency, _ = exchange(8)
    seconds, sent_bytes = exchange(max(2**16, _MESSAGE_BYTES // comm.size))
    return latency, max(comm.all_gather_json(sent_bytes)) / max(seconds - latency, seconds / 2)
