"""From the config to the job that the planner sees. The dry run and the trainer share this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.conf.schema import Config, OptimizerSettings, TableException
from shardwright.planner.cluster import Cluster, host_memory
from shardwright.planner.errors import ShardwrightError, suggest
from shardwright.planner.job import DenseModel, Job, TableSpec, allowed_kinds
from shardwright.planner.optimizer import TableOptimizer
from shardwright.planner.sizes import MIB
from shardwright.trainer import torchrec_limits

_RUNTIME_BYTES = 340 * MIB
_DENSE_STATES = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2, "lamb": 2}
_BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class Setup:
    """The sizes of a model and its data."""

    tables: tuple[TableSpec, ...]
    dense: DenseModel
    train_rows: int
    eval_rows: int
    data_bytes: int


def given_settings(settings: OptimizerSettings | TableException) -> dict[str, Any]:
    """The settings that are not left to their defaults."""
    return {key: value for key, value in vars(settings).items() if value is not None}


def table_optimizers(config: Config, names: Sequence[str]) -> dict[str, TableOptimizer]:
    common = given_settings(config.optim.tables)
    optimizers = dict.fromkeys(names, TableOptimizer(**common))
    for name, exception in config.optim.per_table.items():
        if name not in optimizers:
            raise ShardwrightError(f"optim.per_table: '{name}' is no table. {suggest(name, names)}")
        inherited = common if exception.name in (None, common["name"]) else {"lr": common["lr"]}
        optimizers[name] = TableOptimizer(**inherited | given_settings(exception))
    return optimizers


def describe_job(config: Config, setup: Setup, world_size: int) -> Job:
    train, kinds = config.train, allowed_kinds(config.planner.sharding)
    optimizers = table_optimizers(config, [table.name for table in setup.tables])
    tables = tuple(
        replace(
            table,
            update=optimizers[table.name].for_planner(),
            weight_bytes=_BYTES[train.table_precision],
            kinds=kinds,
        )
        for table in setup.tables
    )
    states = _DENSE_STATES[config.optim.dense.name] + bool(config.optim.dense.momentum)
    per_parameter = 4 * (1 + states) + 2 * _BYTES[train.dense_precision]
    job = Job(
        tables,
        min(train.batch_size, setup.train_rows),
        train.accumulation_steps,
        dense=replace(setup.dense, bytes_per_parameter=per_parameter),
        data_bytes=setup.data_bytes,
        runtime_bytes=_RUNTIME_BYTES,
        wire_bytes=_BYTES[train.exchange_precision],
        reads_gradients=train.clip_norm is not None or train.precision == "fp16",
    )
    return (
        torchrec_limits.restrict(config, job, world_size) if config.runtime == "torchrec" else job
    )


def describe_cluster(config: Config, detected: Cluster | None = None) -> Cluster:
    """The cluster of the config. What it leaves open is as `detected`, or as on this host."""
    wanted = config.cluster
    if detected is None:
        world_size = wanted.world_size or 1
        share = host_memory() // min(wanted.ranks_per_host or world_size, world_size)
        detected = Cluster((share,) * world_size, wanted.device)
    if wanted.memory_per_rank is None:
        return detected
    return replace(detected, memory=(wanted.memory_per_rank,) * detected.world_size)
