"""From the config to the job that the planner sees. The dry run and the trainer share this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwright.conf.schema import Config, given_settings
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.constraints import constrained
from shardwright.planner.cost.fsdp import local_values
from shardwright.planner.specs.cluster import shard_group_size
from shardwright.planner.specs.hardware import load_hardware, presets
from shardwright.planner.specs.job import DenseModel, Job, TableSpec, allowed_kinds
from shardwright.planner.specs.libraries import CHECKPOINTING_BYTES, INDUCTOR_BYTES, compiler_bytes
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.text_encoding import DETECTOR_BYTES
from shardwright.trainer import torchrec_limits
from shardwright.trainer.models.cpu_kernels.winner import winner
from shardwright.trainer.tasks.spec import TaskSpec

# Tensors of optimizer state for each dense parameter, without momentum.
_DENSE_STATES = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2, "lamb": 2}
# An update takes as long as so many sweeps over each parameter, and torch ops for each tensor.
_DENSE_UPDATES = {
    "sgd": (2, 2),
    "adagrad": (4, 4),
    "adam": (5, 4),
    "adamw": (5, 4),
    "lamb": (20, 16),
}
_DENSE_TEMPORARIES = {"adagrad": 2, "lamb": 1}
_BUNDLE_VALUES = 2**22  # that Lamb and SplitMaster work on at once
_TABLE_BYTES = 18_000  # its config, its plan and its modules
_SAVED_TABLE_BYTES = 20_000  # its entries in the state dicts and in the manifest
_BYTES_PER_VALUE = {"fp32": 4, "bf16": 2}


def table_optimizers(
    config: Config, names: Sequence[str], stated: Mapping[str, str] | None = None
) -> dict[str, TableOptimizer]:
    """Each table's optimizer: optim.tables, or the rule `stated` for it, under optim.per_table."""
    common = given_settings(config.optim.tables)
    optimizers = dict.fromkeys(names, TableOptimizer(**common))
    overrides: dict[str, dict[str, Any]] = {
        name: {"name": rule} for name, rule in (stated or {}).items()
    }
    for name, override in config.optim.per_table.items():
        if name not in optimizers:
            raise ShardwrightError(f"optim.per_table: '{name}' is no table. {suggest(name, names)}")
        overrides[name] = overrides.get(name, {}) | given_settings(override)
    for name, settings in overrides.items():
        # From an optimizer of another kind, only the rate carries over.
        same_kind = settings.get("name") in (None, common["name"])
        inherited = common if same_kind else {"lr": common["lr"]}
        optimizers[name] = TableOptimizer(**inherited | settings)
    return optimizers


def _library_bytes(config: Config, spec: TaskSpec, dense: DenseModel) -> int:
    """The memory of the libraries that this run will import, beyond the bare runtime."""
    if config.train.compile:
        return spec.library_bytes + compiler_bytes() + INDUCTOR_BYTES
    split_master = config.train.dense_precision != "fp32"
    if spec.library_bytes or config.runtime != "native" or split_master or dense.sharded:
        return spec.library_bytes + compiler_bytes()
    return CHECKPOINTING_BYTES if config.checkpoint.keep or config.checkpoint.source else 0


def _text_reader_bytes(config: Config) -> int:
    """Every rank reads a hardware file, and so loads the library that finds its encoding."""
    return 0 if config.cluster.hardware in (None, *presets()) else DETECTOR_BYTES


def _record_bytes(config: Config, spec: TaskSpec) -> int:
    """Of the Python objects that describe each table, on every rank."""
    return len(spec.tables) * (_TABLE_BYTES + (_SAVED_TABLE_BYTES if config.checkpoint.keep else 0))


def _on_cpu(config: Config) -> bool:
    """A dry run for GPUs may name their hardware alone."""
    return load_hardware(config.cluster.hardware, config.cluster.device).device == "cpu"


def _activation_share(config: Config) -> float:
    """The activations' size as a share of that in fp32.

    Where a narrow type is emulated, rounded fp32 copies are kept as well.
    """
    precision = config.train.precision
    if precision == "fp32":
        return 1
    cpuinfo = Path("/proc/cpuinfo")
    flag = "avx512bw" if precision == "bf16" else "avx512_fp16"
    if not _on_cpu(config) or (cpuinfo.exists() and flag in cpuinfo.read_text()):
        return 0.7
    return 1.25  # emulated


def _table_specs(config: Config, spec: TaskSpec) -> tuple[TableSpec, ...]:
    """The task's tables, with the config's optimizers, precision and constraints."""
    kinds = allowed_kinds(config.planner.sharding)
    optimizers = table_optimizers(config, [table.name for table in spec.tables], spec.optimizers)
    tables = tuple(
        replace(
            table,
            update=table.update and optimizers[table.name].for_planner(),
            weight_bytes=_BYTES_PER_VALUE[
                spec.precisions.get(table.name, config.train.table_precision)
            ],
            kinds=kinds,
        )
        for table in spec.tables
    )
    return constrained(constrained(tables, spec.constraints), config.planner.constraints)


def _dense_model(config: Config, spec: TaskSpec, group_size: int) -> DenseModel:
    """The task's dense model, with the config's optimizer and precision."""
    train = config.train
    states = _DENSE_STATES[config.optim.dense.name]
    if config.optim.dense.momentum:
        states += 1
    gradient_bytes = _BYTES_PER_VALUE[train.dense_precision]
    dense = replace(spec.dense, sharded=train.uses_fsdp(group_size))
    on_cpu = _on_cpu(config)
    uses_tf32 = train.tf32 and train.precision == "fp32" and not on_cpu
    has_kernels = on_cpu and config.kernel != "portable" and winner(train.precision) != "torch"
    activation_bytes = dense.activation_bytes * _activation_share(config)
    if has_kernels and dense.kernel_activation_bytes is not None:
        activation_bytes = dense.kernel_activation_bytes
    sweeps, calls = _DENSE_UPDATES[config.optim.dense.name]
    return replace(
        dense,
        update_sweeps=sweeps,
        update_calls=calls,
        precision="tf32" if uses_tf32 else train.precision,
        mlp_flops=dense.mlp_flops if has_kernels else 0,
        activation_bytes=activation_bytes,
        scratch=dense.scratch if has_kernels else (),
        bytes_per_parameter=4 * (1 + states) + gradient_bytes,
        bucket_bytes=gradient_bytes,
        cast_bytes=0 if train.precision == train.dense_precision else 2,
        update_bytes=_dense_update_bytes(config, local_values(dense, group_size)),
    )


def _dense_update_bytes(config: Config, parameters: int) -> int:
    """The temporaries of the dense optimizer on an accelerator. A fused one has none."""
    copies = _DENSE_TEMPORARIES.get(config.optim.dense.name, 0)
    if config.train.dense_precision == "bf16":  # weights and gradients in fp32
        return 4 * (copies + 2) * min(parameters, _BUNDLE_VALUES)
    if config.optim.dense.name == "lamb":
        parameters = min(parameters, _BUNDLE_VALUES)
    return 4 * copies * parameters


def describe_job(config: Config, spec: TaskSpec, world_size: int) -> Job:
    train = config.train
    on_cpu = _on_cpu(config)
    native = config.runtime == "native"
    compiled = config.kernel != "portable"
    replicas = config.cluster.replicas
    if config.planner.batch_per_rank:
        batch_size = config.planner.batch_per_rank * world_size
    else:
        batch_size = min(train.batch_size, spec.train_rows or spec.eval_rows)
    pass_samples = math.ceil(batch_size / world_size / train.accumulation_steps)
    spec = spec.for_pass(pass_samples, on_cpu=on_cpu)
    dense = _dense_model(config, spec, shard_group_size(world_size, replicas))
    library_bytes = _library_bytes(config, spec, dense)
    tables = _table_specs(config, spec)
    in_background = config.checkpoint.background and not any(table.remapped for table in tables)
    job = Job(
        tables=tables,
        batch_size=batch_size,
        accumulation_steps=train.accumulation_steps,
        dense=dense,
        data_bytes=spec.data_bytes + spec.scored_row_bytes * spec.eval_rows // world_size,
        loading=spec.loading,
        library_bytes=library_bytes + _text_reader_bytes(config) + _record_bytes(config, spec),
        ddp_library_bytes=max(0, spec.library_bytes + compiler_bytes() - library_bytes),
        fused_kernels=on_cpu and compiled and train.table_precision == "fp32",
        holds_passes=native and config.kernel != "fbgemm",
        saves_a_copy=in_background and config.checkpoint.keep > 0,
        weighted_ids=spec.weighted_ids,
        wire_bytes=_BYTES_PER_VALUE[train.exchange_precision],
        reads_gradients=train.clip_norm is not None or train.precision == "fp16",
        sparse_exchange=native,
        compiled_router=compiled,
        prefetches=native and all(table.pooled or table.in_own_collection for table in spec.tables),
        streams=train.streams and not on_cpu,
        replicas=replicas,
    )
    if config.runtime == "torchrec":
        return torchrec_limits.restrict(config, job, world_size)
    return job
