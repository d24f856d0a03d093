"""From the config to the job that the planner sees. The dry run and the trainer share this."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardwright.conf.schema import Config, given_settings
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.constraints import constrained
from shardwright.planner.specs.job import (
    CHECKPOINTING_BYTES,
    COMPILER_BYTES,
    Job,
    allowed_kinds,
)
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.trainer import torchrec_limits
from shardwright.trainer.tasks.spec import TaskSpec

_DENSE_STATES = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2, "lamb": 2}
_BYTES = {"fp32": 4, "bf16": 2}


def table_optimizers(config: Config, names: Sequence[str]) -> dict[str, TableOptimizer]:
    common = given_settings(config.optim.tables)
    optimizers = dict.fromkeys(names, TableOptimizer(**common))
    for name, exception in config.optim.per_table.items():
        if name not in optimizers:
            raise ShardwrightError(f"optim.per_table: '{name}' is no table. {suggest(name, names)}")
        inherited = common if exception.name in (None, common["name"]) else {"lr": common["lr"]}
        optimizers[name] = TableOptimizer(**inherited | given_settings(exception))
    return optimizers


def _library_bytes(config: Config, spec: TaskSpec) -> int:
    if spec.library_bytes or config.runtime != "native" or config.train.dense_precision != "fp32":
        return spec.library_bytes + COMPILER_BYTES
    return CHECKPOINTING_BYTES if config.checkpoint.keep or config.checkpoint.warm_start else 0


def _activation_share(config: Config) -> float:
    """Of the fp32 size. Where a narrow type is emulated, rounded fp32 copies are kept as well."""
    precision = config.train.precision
    if precision == "fp32":
        return 1
    info, flag = Path("/proc/cpuinfo"), "avx512bw" if precision == "bf16" else "avx512_fp16"
    emulated = config.cluster.device == "cpu" and not (info.exists() and flag in info.read_text())
    return 1.25 if emulated else 0.7


def describe_job(config: Config, spec: TaskSpec, world_size: int) -> Job:
    train, kinds = config.train, allowed_kinds(config.planner.sharding)
    optimizers = table_optimizers(config, [table.name for table in spec.tables])
    tables = tuple(
        replace(
            table,
            update=optimizers[table.name].for_planner(),
            weight_bytes=_BYTES[train.table_precision],
            kinds=kinds,
        )
        for table in spec.tables
    )
    on_cpu = config.cluster.device == "cpu"
    fused = on_cpu and config.kernel != "portable" and train.table_precision == "fp32"
    states = _DENSE_STATES[config.optim.dense.name] + bool(config.optim.dense.momentum)
    gradient = _BYTES[train.dense_precision]
    per_rank = config.planner.batch_per_rank
    job = Job(
        constrained(constrained(tables, spec.constraints), config.planner.constraints),
        per_rank * world_size
        if per_rank
        else min(train.batch_size, spec.train_rows or spec.eval_rows),
        train.accumulation_steps,
        dense=replace(
            spec.dense,
            activation_bytes=spec.dense.activation_bytes * _activation_share(config),
            bytes_per_parameter=4 * (1 + states) + gradient,
            bucket_bytes=gradient,
        ),
        data_bytes=spec.data_bytes if on_cpu else 0,
        library_bytes=_library_bytes(config, spec),
        fused_kernels=fused,
        saves_a_copy=config.checkpoint.background and config.checkpoint.keep > 0,
        wire_bytes=_BYTES[train.exchange_precision],
        reads_gradients=train.clip_norm is not None or train.precision == "fp16",
    )
    return (
        torchrec_limits.restrict(config, job, world_size) if config.runtime == "torchrec" else job
    )
