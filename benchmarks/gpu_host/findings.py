"""Reads the jobs' outcomes together: losses, memory estimates, and speeds beside the peers'."""

from collections.abc import Iterator, Mapping

from benchmarks.gpu_host.jobs import Record
from benchmarks.gpu_host.stages import CPU_REFERENCE, TRAINING_PREFIX

_LOSS_TOLERANCE = 1e-5
_MEMORY_TOLERANCE = 0.05
_PEERS = ("torchrec", "embedding_bag")


def findings(outcomes: Mapping[str, Record]) -> list[Record]:
    """Each has `what` and `value`, and `passed` if it is held to a limit."""
    records = {
        name: [record for record in outcome["records"] if "error" not in record]
        for name, outcome in outcomes.items()
    }
    return [*_losses(records), *_memory(records), *_speeds(records)]


def _losses(records: Mapping[str, list[Record]]) -> Iterator[Record]:
    for name, own in records.items():
        if not name.startswith(TRAINING_PREFIX) or name.endswith(CPU_REFERENCE):
            continue
        reference = records.get(f"{name.partition(', ')[0]}, {CPU_REFERENCE}")
        if own and reference:
            pairs = zip(own[0]["losses"], reference[0]["losses"], strict=True)
            errors = [abs(actual - expected) for actual, expected in pairs]
            yield {
                "what": f"{name}: largest difference from the CPU's losses",
                "value": max(errors),
                "passed": all(error <= _LOSS_TOLERANCE for error in errors),
            }


def _memory(records: Mapping[str, list[Record]]) -> Iterator[Record]:
    for name, own in records.items():
        for summary in (record.get("summary", {}) for record in own):
            if "peak_device_bytes" in summary:
                error = summary["estimated_peak_bytes"][0] / summary["peak_device_bytes"][0] - 1
                yield {
                    "what": f"{name}: error of the estimate of the device's peak",
                    "value": error,
                    "passed": abs(error) <= _MEMORY_TOLERANCE,
                }


def _speeds(records: Mapping[str, list[Record]]) -> Iterator[Record]:
    steps = {}  # by work and contender
    for name, own in records.items():
        work, _, contender = name.partition(": ")
        for record in own:
            if "step_ms" in record:
                title = f"{work}, {record['shape']}" if "shape" in record else work
                steps[title, contender] = record["step_ms"]["median"]
            elif "gb_per_second" in record:
                yield {"what": f"{record['what']}: GB/s", "value": record["gb_per_second"]}
    for (work, contender), step in steps.items():
        yield {"what": f"{work}: {contender}, ms a step", "value": step}
        for peer in _PEERS:
            if contender not in _PEERS and (work, peer) in steps:
                speed_up = steps[work, peer] / step
                yield {"what": f"{work}: {contender}, speed-up over {peer}", "value": speed_up}
