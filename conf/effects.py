"""Finds the overrides that a command would ignore.

Only typed ones count, since a YAML file or a preset serves many commands. `plan`, `prepare` and
`calibrate` are given a training job's overrides, so they take all that `train` does.
"""

from collections.abc import Iterator, Sequence

from shardwright.conf.overrides import key_of
from shardwright.conf.schema import Config
from shardwright.errors import listing
from shardwright.planner.specs.hardware import load_hardware

_FOR_A_JOB = ("train", "tune", "plan", "prepare", "calibrate")
_SCORING = ("evaluate", "predict", "recommend", "export")
# The commands that read a key or a section. Every command takes those that are not here.
_READERS = {
    "input": _SCORING,
    "input_cache_dir": _SCORING,
    "to": ("predict", "recommend", "export", "report"),
    "k": ("recommend",),
    "output": ("plan", "evaluate"),
    "export": ("export",),
    "tune": ("tune",),
    "watch": _FOR_A_JOB,
    "checkpoint": _FOR_A_JOB,
    "runtime": _FOR_A_JOB,
    "kernel": (*_FOR_A_JOB, *_SCORING),
    "cluster": (*_FOR_A_JOB, *_SCORING),
    "planner": (*_FOR_A_JOB, *_SCORING),
    "planner.explain": ("plan",),
    "planner.dense": ("plan",),
}


def idle_overrides(command: str, overrides: Sequence[str], config: Config) -> list[str]:
    """A sentence for each of these overrides that has no effect."""
    reasons = dict(_overruled(config))
    for key, readers in _READERS.items():
        if command not in readers:
            jobs = ["training"] if "train" in readers else []
            others = (f"`{name}`" for name in readers if not (jobs and name in _FOR_A_JOB))
            users = listing([*jobs, *others])
            reasons[key] = f"on `{command}`: it is for {users}"
    if command == "plan" and config.cluster.hardware:  # a run takes the device, and says so
        device = load_hardware(config.cluster.hardware).device
        if device != config.cluster.device:
            reasons["cluster.device"] = f"on `plan`: cluster.hardware is for {device}"
    sentences = []
    for key in dict.fromkeys(map(key_of, overrides)):
        if key == "data.numeric_features" and config.planner.dense:
            continue  # the model over a file of tables has so many
        if reason := reasons.get(key) or reasons.get(key.partition(".")[0]):
            sentences.append(f"{key} has no effect {reason}")
    return sentences


def _overruled(config: Config) -> Iterator[tuple[str, str]]:
    """Each key or section that other settings leave with nothing to do, and why."""
    planner = config.planner
    if planner.tables:
        yield "data", "with planner.tables, which takes the place of the data"
        if not planner.dense:
            for key in ("model", "optim.dense.name", "train.fsdp", "train.precision"):
                yield key, "on a file of tables without planner.dense=true"
    else:
        yield "planner.dense", "without planner.tables"
    if planner.batch_per_rank:
        yield "train.batch_size", "with planner.batch_per_rank"
    if config.output != "text" or isinstance(config.cluster.world_size, tuple):
        yield "planner.explain", "unless one world size is printed as text"
    if config.train.max_steps:
        yield "train.epochs", "with train.max_steps"
    if config.optim.schedule.decay == "constant":
        yield "optim.schedule.power", "without optim.schedule.decay=polynomial"
    if config.watch.port is None:
        yield "watch.host", "without watch.port"
        yield "watch.stall_seconds", "without watch.port"
    if config.cluster.device == "cpu" and config.cluster.hardware in (None, "cpu"):
        for key in ("cluster.host_memory_per_rank", "train.tf32", "train.streams"):
            yield key, "on CPUs"
