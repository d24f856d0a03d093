"""From the config to the job that the planner sees. The dry run and the trainer share this."""

from dataclasses import dataclass, replace
from typing import Any

from shardwright.conf.schema import Config, OptimizerSettings
from shardwright.planner.cluster import Cluster, host_memory
from shardwright.planner.job import DenseModel, Job, TableSpec, allowed_kinds
from shardwright.planner.optimizer import TableOptimizer
from shardwright.planner.sizes import MIB

_RUNTIME_BYTES = 340 * MIB
_DENSE_STATES = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2}


@dataclass(frozen=True)
class Setup:
    """The sizes of a model and its data."""

    tables: tuple[TableSpec, ...]
    dense: DenseModel
    train_rows: int
    eval_rows: int
    data_bytes: int


def given_settings(settings: OptimizerSettings) -> dict[str, Any]:
    """The settings that are not left to the optimizer's defaults."""
    keys = ("lr", "weight_decay", "eps", "betas", "momentum")
    return {key: value for key in keys if (value := getattr(settings, key)) is not None}


def table_optimizer(config: Config) -> TableOptimizer:
    return TableOptimizer(config.optim.tables.name, **given_settings(config.optim.tables))


def describe_job(config: Config, setup: Setup) -> Job:
    update, kinds = table_optimizer(config).for_planner(), allowed_kinds(config.planner.sharding)
    states = _DENSE_STATES[config.optim.dense.name] + bool(config.optim.dense.momentum)
    return Job(
        tuple(replace(table, update=update, kinds=kinds) for table in setup.tables),
        min(config.train.batch_size, setup.train_rows),
        dense=replace(setup.dense, bytes_per_parameter=4 * (3 + states)),
        data_bytes=setup.data_bytes,
        runtime_bytes=_RUNTIME_BYTES,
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
