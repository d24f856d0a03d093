"""Measures what the planner's cost model needs to know. All ranks work at once, as in training.

A probe is some work to time. The probes take turns for a few seconds, so that all meet the same
changes in the host's speed, and each finds the caches as cold as a part of a step does.
"""

import mmap
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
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

Probe = Callable[[], object]

_ROUNDS = 24
_SLOWEST_ROUNDS = 2  # are left out, as other programs' doing
_CALLS = 200
_IDS = 2**16  # that a rank looks up in a timed step
_QUICK_IDS = 2**19  # in a table of few rows, where each takes little time
_FEW_ROWS = 1024
_BAGS = 64  # few, so that little is exchanged
_TABLE_VALUES = 2**24  # of a table that is too large for the CPU's caches
_STREAM_VALUES = 2**22
_NEW_BYTES = 2**24
_MESSAGE_BYTES = 2**22  # that a rank sends in all, to measure bandwidth
_UPLOAD_BYTES = 2**25
_CPU_MATRIX = 768  # rows and columns
_DEVICE_MATRIX = 4096
_MLP_WIDTHS = (512, 512, 256, 128)
_NARROW_DIM = 16
_WIDE_DIM = 128
_LINKS = {"host": "inside a host", "network": "between hosts"}


class _Link(NamedTuple):
    name: str  # with which its fields in `Hardware` begin
    is_peer: list[bool]  # by rank
    messages: int  # that share its bandwidth in an exchange


def calibrate(comm: Communicator, kernel: str) -> Hardware:
    """Collective. A link that this job does not have keeps the preset's figures."""
    device = comm.device
    preset = load_hardware(None, device.type)
    keep_freed_memory()
    hardware = replace(
        preset,
        device=device.type,
        runtime_bytes=_runtime_bytes(comm, preset),
        memory_bytes=None,
        ranks_per_host=None,
    )
    if device.type != "cpu":
        hardware = with_device_memory(hardware, comm)
    small = torch.ones(8, device=device)
    rates = _rate_probes(device)
    links = _links(comm)
    probes: dict[str, Probe] = {
        "calls": lambda: [small[1:5].add(1) for _ in range(_CALLS)],
        **{name: probe for name, (_, probe) in rates.items()},
        **_lookup_probes(comm, kernel),
    }
    for link in links:
        probes[f"{link.name} latency"] = _exchange(comm, link.is_peer, 8)
        probes[link.name] = _exchange(comm, link.is_peer, _peer_bytes(comm))
    seconds = _mean_seconds(comm, probes)
    speeds: dict[str, Any] = {name: amount / seconds[name] for name, (amount, _) in rates.items()}
    speeds |= _lookup_costs(seconds)
    for link in links:
        latency, took = seconds[f"{link.name} latency"], seconds[link.name]
        speeds[f"{link.name}_latency"] = latency
        speeds[f"{link.name}_bandwidth"] = (
            link.messages * _peer_bytes(comm) / max(took - latency, took / 2)
        )
    source = f"measured on {counted(comm.size, f'{device.type} rank')}"
    measured = {link.name for link in links}
    if assumed := [words for name, words in _LINKS.items() if name not in measured]:
        source += f"; links {' and '.join(assumed)} are assumed"
    return replace(hardware, source=source, call_seconds=seconds["calls"] / _CALLS, **speeds)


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
    seconds = _mean_seconds(comm, {"upload": lambda: on_device.copy_(on_host)})
    return replace(
        hardware,
        memory_bytes=min(cluster.memory),
        host_memory_bytes=host_memory() // cluster.ranks_per_host,
        pcie_bandwidth=_UPLOAD_BYTES / seconds["upload"],
    )


def _mean_seconds(comm: Communicator, probes: Mapping[str, Probe]) -> dict[str, float]:
    """A round of a probe takes as long as on the slowest rank, for which a step would wait."""
    times = np.zeros((_ROUNDS, len(probes)))
    for number in (0, *range(_ROUNDS)):  # the first allocates, and is taken again
        for column, probe in enumerate(probes.values()):
            comm.all_reduce_(torch.zeros(1, device=comm.device)).item()  # start together
            started = time.perf_counter()
            probe()
            if comm.device.type != "cpu":
                torch.accelerator.synchronize()
            times[number, column] = time.perf_counter() - started
    slowest = np.max(comm.all_gather_json(times.tolist()), axis=0)
    means = np.sort(slowest, axis=0)[:-_SLOWEST_ROUNDS].mean(axis=0)
    return dict(zip(probes, means.tolist(), strict=True))


def _rate_probes(device: torch.device) -> dict[str, tuple[float, Probe]]:
    """By the field of `Hardware`: the flops or bytes of a probe, and the probe."""
    values = torch.zeros(2, _STREAM_VALUES, device=device)
    probes: dict[str, tuple[float, Probe]] = {
        "flops": _matmul(device, torch.float32),
        "bf16_flops": _matmul(device, torch.bfloat16),
        "fp16_flops": _matmul(device, torch.float16),
        "fault_bandwidth": (_NEW_BYTES, _fill_new_pages),
        "stream_bandwidth": (3 * values[0].nbytes, lambda: values[0].add_(values[1])),
    }
    if device.type != "cpu":
        return probes | {"tf32_flops": _matmul(device, torch.float32, tf32=True)}
    return probes | {"mlp_flops": _mlp(torch.float32), "bf16_mlp_flops": _mlp(torch.bfloat16)}


def _fill_new_pages() -> None:
    """Mapped here, since malloc may hand out pages that it has."""
    np.frombuffer(mmap.mmap(-1, _NEW_BYTES, mmap.MAP_PRIVATE), np.uint8).fill(1)


def _matmul(device: torch.device, dtype: torch.dtype, *, tf32: bool = False) -> tuple[float, Probe]:
    """As the trainer computes in `dtype`, which on some CPUs it emulates."""
    size = _CPU_MATRIX if device.type == "cpu" else _DEVICE_MATRIX
    matrix = torch.randn(size, size, device=device)

    def multiply() -> None:
        allow_tf32(tf32)
        with computing_in(dtype, device):
            torch.nn.functional.linear(matrix, matrix)

    return 2 * size**3, multiply


def _mlp(dtype: torch.dtype) -> tuple[float, Probe]:
    """Forward and backward, on the CPU."""
    mlp = Mlp(_MLP_WIDTHS)
    values = torch.randn(_CPU_MATRIX, _MLP_WIDTHS[0], requires_grad=True)

    def train() -> None:
        with computing_in(dtype, values.device):
            outputs = mlp(values)
        outputs.sum().backward()

    products = sum(inputs * outputs for inputs, outputs in pairwise(_MLP_WIDTHS))
    return 6 * _CPU_MATRIX * products, train


def _lookup_probes(comm: Communicator, kernel: str) -> dict[str, Probe]:
    return {
        "few ids": _lookup(comm, kernel, rows=_FEW_ROWS, dim=_NARROW_DIM, ids=_BAGS),
        "few rows": _lookup(comm, kernel, rows=_FEW_ROWS, dim=_NARROW_DIM, ids=_QUICK_IDS),
        "narrow": _lookup(comm, kernel, rows=_TABLE_VALUES // _NARROW_DIM, dim=_NARROW_DIM),
        "wide": _lookup(comm, kernel, rows=_TABLE_VALUES // _WIDE_DIM, dim=_WIDE_DIM),
    }


def _lookup_costs(seconds: Mapping[str, float]) -> dict[str, float]:
    """An id costs a fixed time and passes over its row; a distinct row, a time and two more.

    Three tables tell these apart: one of few rows, and two large ones of different widths. A lookup
    of few ids shows what any lookup costs.
    """
    few_rows, narrow, wide = (
        max(seconds[name] - seconds["few ids"], seconds[name] / 10) / ids
        for name, ids in (("few rows", _QUICK_IDS), ("narrow", _IDS), ("wide", _IDS))
    )
    narrow_row_bytes = 4 * _NARROW_DIM
    wide_row_bytes = 4 * _WIDE_DIM
    byte_seconds = max(wide - narrow, wide / 100) / (6 * (wide_row_bytes - narrow_row_bytes))
    return {
        "memory_bandwidth": 1 / byte_seconds,
        "id_seconds": max(few_rows - narrow_row_bytes * byte_seconds, few_rows / 2),
        "row_seconds": max(narrow - few_rows - 2 * narrow_row_bytes * byte_seconds, narrow / 10),
    }


def _links(comm: Communicator) -> list[_Link]:
    """Those that this job has."""
    per_host = detect_cluster(comm).ranks_per_host
    near = [rank // per_host == comm.rank // per_host for rank in range(comm.size)]
    links = (
        _Link("host", near, per_host - 1),
        _Link("network", [not is_near for is_near in near], per_host * (comm.size - per_host)),
    )
    return [link for link in links if link.messages]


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


def _lookup(comm: Communicator, kernel: str, rows: int, dim: int, ids: int = _IDS) -> Probe:
    """Lookup and update, where each rank asks for rows of a table of its own."""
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
    lengths = torch.zeros(comm.size, _BAGS, dtype=torch.int64)
    lengths[comm.rank] = ids // _BAGS
    batch = JaggedBatch(names, torch.randint(rows, (ids,)), lengths.view(-1)).to(comm.device)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _peer_bytes(comm: Communicator) -> int:
    return max(2**16, _MESSAGE_BYTES // comm.size)


def _exchange(comm: Communicator, is_peer: list[bool], size: int) -> Probe:
    """Every rank sends `size` bytes to each peer, with no header: the cost model counts that."""
    sizes = [size if is_peer[rank] and rank != comm.rank else 0 for rank in range(comm.size)]
    message = torch.zeros(sum(sizes), dtype=torch.uint8, device=comm.device)
    return lambda: comm.all_to_all_announced(message, sizes, sizes).wait()
