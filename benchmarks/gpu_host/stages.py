"""What runs on the host, in which order, and for how long."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from benchmarks.gpu_host.jobs import Job, Record
from shardwright.trainer.monitoring.run_folder import read_metrics

PRESETS = ("bench_kaggle", "bench_multihot", "bench_terabyte", "bench_small_batch")
TRAINING_PREFIX = "training: "
CPU_REFERENCE = "on the CPU"

_RUN = "run"  # the run folder, within a job's own folder
_TINY_SIZES = [
    "data.max_table_rows=50",
    "data.rows=1000",
    "data.eval_fraction=0.004",
    "train.batch_size=4",
]
# Adaptive rules amplify rounding at a smaller eps.
_SHORT_RUN = ["train.max_steps=5", "optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]
_TABLE_KINDS = {
    "LAMB": ["optim.tables.name=lamb", "train.clip_norm=0.1"],
    "dynamic tables": ["data.ids=dynamic"],
}


class Stage(NamedTuple):
    """Its jobs may run at once. Seconds that a stage leaves unused go to the next."""

    seconds: int
    jobs: list[Job]


@dataclass(frozen=True)
class Host:
    device: str
    tiny: bool
    cards: int = 1
    torchrec: bool = False

    @property
    def timed_kernels(self) -> list[str]:
        return ["auto"] if self.device == "cpu" else ["triton", "portable"]


def first_stage(host: Host) -> Stage:
    return Stage(30, [_worker(host, "stack", "checks:stack", backend="none")])


def later_stages(host: Host) -> Iterator[Stage]:
    """With the first, they have 465 seconds. A job that is timed has the host to itself."""
    yield Stage(150, [*_comparisons(host), *_equivalences(host), *_training_runs(host)])

    best, *slower = (_tables_alone(host, kernel) for kernel in host.timed_kernels)
    peer = _tables_alone(host, "embedding_bag")
    if host.torchrec:
        peer = replace(_tables_alone(host, "torchrec"), fallback=peer)
    yield Stage(35, [best])
    yield Stage(20, [peer])
    kernel = host.timed_kernels[0]
    yield Stage(20, [_worker(host, "bandwidth", "tables:bandwidth", kernel=kernel, tiny=host.tiny)])

    for preset in PRESETS[:1] if host.tiny else PRESETS:
        ours, *fallbacks = (
            _preset(host, preset, kernel, harness.TRAINER, f"kernel={kernel}")
            for kernel in host.timed_kernels
        )
        peer = _preset(host, preset, "embedding_bag", "benchmarks.bag_peer")
        if host.torchrec:
            torchrec = _preset(host, preset, "torchrec", "benchmarks.torchrec_peer")
            peer = replace(torchrec, fallback=peer)
        yield Stage(30, [replace(ours, fallback=next(iter(fallbacks), None))])
        yield Stage(18, [peer])
    yield Stage(18, slower)


def _worker(
    host: Host, name: str, function: str, ranks: int = 1, backend: str = "default", **keywords: Any
) -> Job:
    arguments = [f"benchmarks.gpu_host.{function}", host.device, backend, json.dumps(keywords)]
    return Job(name, "benchmarks.gpu_host.worker", arguments, ranks)


def _comparisons(host: Host) -> Iterator[Job]:
    for dtype in ["bfloat16"] if host.tiny else ["float32", "bfloat16"]:
        name = f"Triton beside portable: {dtype}"
        yield _worker(host, name, "checks:kernels", dtype=dtype, tiny=host.tiny)


def _equivalences(host: Host) -> Iterator[Job]:
    groups = {"2 ranks over gloo": (2, "gloo")}
    if not host.tiny:
        groups["1 rank"] = (1, "default")
    if host.cards > 1:
        groups["2 cards"] = (2, "default")
    for kernel in ["triton"] if host.tiny else ["triton", "portable"]:
        for title, (ranks, backend) in groups.items():
            name = f"equivalence: {kernel}, {title}"
            keywords = {"kernel": kernel, "tiny": host.tiny}
            yield _worker(host, name, "checks:equivalence", ranks, backend, **keywords)


def _training_runs(host: Host) -> Iterator[Job]:
    """Short runs of the trainer, whose losses must be those of the same run on the CPU."""
    on_device = [f"cluster.device={host.device}", f"kernel={host.timed_kernels[0]}"]
    over_gloo = [*on_device, "cluster.backend=gloo"]
    cache_rows = 16 if host.tiny else 1024  # four batches' worth
    in_host_memory = f"+planner.constraints.cat_0={{backing:host,cache_rows:{cache_rows}}}"
    runs = [("LAMB", CPU_REFERENCE, 1, []), ("LAMB", "2 ranks over gloo", 2, over_gloo)]
    if host.device != "cpu":
        runs += [
            ("dynamic tables", CPU_REFERENCE, 1, []),
            ("dynamic tables", "1 rank", 1, on_device),
            ("LAMB", "a table in host memory", 1, [*on_device, in_host_memory]),
            ("LAMB", "streams", 1, [*on_device, "train.streams=true"]),
            ("LAMB", "streams on 2 ranks over gloo", 2, [*over_gloo, "train.streams=true"]),
        ]
    if host.cards > 1:
        runs.append(("LAMB", "2 cards", 2, on_device))
        runs.append(("LAMB", "streams on 2 cards", 2, [*on_device, "train.streams=true"]))
    for kind, title, ranks, keys in runs:
        keys = [*_SHORT_RUN, *_TABLE_KINDS[kind], *keys, "train.log_every=1", f"run_dir={_RUN}"]
        if host.tiny:
            keys += _TINY_SIZES
        yield Job(f"{TRAINING_PREFIX}{kind}, {title}", harness.TRAINER, keys, ranks, _read_losses)


def _read_losses(folder: Path) -> Record:
    return {"losses": [line["loss"] for line in read_metrics(folder / _RUN)]}


def _tables_alone(host: Host, contender: str) -> Job:
    name = f"tables alone: {contender}"
    return _worker(host, name, "tables:steps", contender=contender, tiny=host.tiny)


def _preset(host: Host, preset: str, contender: str, module: str, *keys: str) -> Job:
    overrides = [f"+experiment={preset}", f"cluster.device={host.device}", f"run_dir={_RUN}", *keys]
    if host.tiny:
        overrides += [*_TINY_SIZES, "train.max_steps=8", "train.log_every=1"]
    else:
        overrides += ["train.max_steps=120", "train.log_every=10"]
    return Job(f"{preset}: {contender}", module, overrides, read=_read_timed_run)


def _read_timed_run(folder: Path) -> Record:
    run = harness.read_run(folder / _RUN, started=0)
    steps = [1e3 * seconds for seconds in run.step_seconds]
    timing = {"median": statistics.median(steps), "least": min(steps), "most": max(steps)}
    return {"step_ms": timing, "summary": run.summary}
