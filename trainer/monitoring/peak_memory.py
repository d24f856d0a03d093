"""Each rank's measured peak memory, beside the plan's estimate of the same thing."""

from typing import Any

import torch

from shardwright.planner.cost.overheads import OUTSIDE_ALLOCATOR
from shardwright.planner.plan import Plan, RankPlan
from shardwright.sharding.api.device import device_identity
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.runtime.process import peak_rss_bytes
from shardwright.units import format_size

_RANKS_SHOWN = 4
# The parts of a device's memory: their names in summary.json, and in the log.
_PARTS = {
    "allocated": "tensors",
    "reserved": "held by the allocator",
    "outside": "outside the allocator",
}


def peak_memory(plan: Plan, comm: Communicator) -> dict[str, Any]:
    """The fields of summary.json on memory, each a list by rank. Collective."""
    fields: dict[str, Any] = {
        "peak_rss_bytes": comm.all_gather_json(peak_rss_bytes()),
        "estimated_peak_bytes": [rank.peak_bytes for rank in plan.ranks],
    }
    if comm.device.type != "cpu":
        fields["estimated_host_bytes"] = [rank.host_bytes for rank in plan.ranks]
        measured = _measured_parts(comm)
        fields["peak_device_bytes"] = [parts["reserved"] + parts["outside"] for parts in measured]
        fields["device_bytes"] = measured
        fields["estimated_device_bytes"] = [_estimated_parts(rank) for rank in plan.ranks]
    return fields


def _measured_parts(comm: Communicator) -> list[dict[str, int]]:
    """The allocator's peaks, and what the device now holds outside it, by rank. Collective.

    The driver reports a whole device, so ranks that share one each get an equal part of what lies
    outside their allocators. Other programs' memory counts there too.
    """
    device = comm.device
    free, total = torch.accelerator.get_memory_info(device)
    reports = comm.all_gather_json(
        {
            "device": device_identity(device),
            "used_now": total - free,
            "reserved_now": torch.accelerator.memory_reserved(device),
            "allocated": torch.accelerator.max_memory_allocated(device),
            "reserved": torch.accelerator.max_memory_reserved(device),
        }
    )
    reserved_by_device: dict[str, list[int]] = {}
    for report in reports:
        reserved_by_device.setdefault(report["device"], []).append(report["reserved_now"])
    parts = []
    for report in reports:
        sharers = reserved_by_device[report["device"]]
        outside = max(0, report["used_now"] - sum(sharers)) // len(sharers)
        parts.append(
            {"allocated": report["allocated"], "reserved": report["reserved"], "outside": outside}
        )
    return parts


def _estimated_parts(rank: RankPlan) -> dict[str, int]:
    outside = sum(rank.items.get(item, 0) for item in OUTSIDE_ALLOCATOR)
    reserved = rank.peak_bytes - outside
    allocated = reserved - rank.items.get("allocator", 0)
    return {"allocated": allocated, "reserved": reserved, "outside": outside}


def describe_peaks(summary: dict[str, Any]) -> list[str]:
    """Lines on the fullest ranks, from the fields of `peak_memory`."""
    rss = summary["peak_rss_bytes"]
    estimates = summary["estimated_peak_bytes"]
    peaks = summary.get("peak_device_bytes", rss)
    lines = []
    for rank in sorted(range(len(peaks)), key=lambda rank: -peaks[rank])[:_RANKS_SHOWN]:
        lines.append(f"Peak memory of rank {rank}: {_beside(peaks[rank], estimates[rank])}")
        if "device_bytes" in summary:
            measured = summary["device_bytes"][rank]
            estimated = summary["estimated_device_bytes"][rank]
            for part, label in _PARTS.items():
                lines.append(f"  {label}: {_beside(measured[part], estimated[part])}")
            host_estimate = summary["estimated_host_bytes"][rank]
            lines.append(f"  besides, on its host: {_beside(rss[rank], host_estimate)}")
    return lines


def _beside(measured: int, estimate: int) -> str:
    error = f" ({estimate / measured - 1:+.1%})" if measured else ""
    return f"{format_size(measured)}, estimated {format_size(estimate)}{error}"
