"""What `runtime=torchrec` can run. The rest is refused before anything is built."""

from dataclasses import replace

from shardwright.conf.model_schema import ClickModel
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.planner.plan import block_ranges
from shardwright.planner.specs.job import Job, Kind, TableSpec


def restrict(config: Config, job: Job, world_size: int) -> Job:
    """The job, with only those layouts left open that TorchRec runs correctly."""
    train = config.train
    tables = config.optim.tables
    in_backward = "TorchRec updates its tables during backward"
    unsupported = "its fused CPU tables lack it"
    # For each setting: whether this job has it, and why TorchRec cannot run it.
    refused = {
        f"model={config.model.name}": (
            not isinstance(config.model, ClickModel),
            "it runs click models alone, and only built-in ones",
        ),
        "weighted ids": (job.weighted_ids, "only the native lookups are given their weights"),
        "train.accumulation_steps": (train.accumulation_steps > 1, in_backward),
        "train.fsdp": (train.fsdp, "FSDP2 has been tried beside native tables alone"),
        "cluster.replicas": (job.replicas > 1, "only native tables exchange their gradients"),
        "train.clip_norm": (train.clip_norm is not None, in_backward),
        "train.compile": (train.compile, "only the native lookups stay out of the compiler"),
        "train.precision=fp16": (train.precision == "fp16", in_backward),
        "train.table_precision=bf16": (train.table_precision != "fp32", unsupported),
        "train.exchange_precision=bf16": (train.exchange_precision != "fp32", unsupported),
        f"optim.tables.name={tables.name}": (tables.name in ("adam", "lamb"), unsupported),
        "optim.tables.weight_decay": (bool(tables.weight_decay), unsupported),
        "optim.tables.momentum": (bool(tables.momentum), unsupported),
        "optim.per_table": (bool(config.optim.per_table), "all tables share one optimizer there"),
        "checkpoint.continue_from": (bool(config.checkpoint.continue_from), "it saves nothing"),
        "checkpoint.warm_start": (
            bool(config.checkpoint.warm_start or config.checkpoint.tables),
            "checkpoints are of native tables",
        ),
        "data.ids=dynamic": (any(table.dynamic for table in job.tables), unsupported),
        "cluster.disk_per_rank": (bool(config.cluster.disk_per_rank), unsupported),
        "a table behind a cache": (any(table.tier for table in job.tables), unsupported),
        "kernel=portable": (config.kernel == "portable", "it runs on FBGEMM alone"),
    }
    for setting, (is_set, reason) in refused.items():
        if is_set:
            raise _refusal(setting, reason)
    specs = tuple(_restrict_table(table, world_size) for table in job.tables)
    return replace(job, tables=specs, uniform_shards=True)


def without_checkpoints(config: Config) -> Config:
    """Turn saving off under TorchRec, since checkpoints are of native tables."""
    if config.runtime != "torchrec":
        return config
    if config.checkpoint.mirror:
        raise _refusal("checkpoint.mirror", "it saves nothing")
    return replace(config, checkpoint=replace(config.checkpoint, keep=0))


def _restrict_table(table: TableSpec, world_size: int) -> TableSpec:
    if table.dim % 4:
        raise _refusal(
            f"model.dim={table.dim}", f"its kernels need a multiple of 4, for '{table.name}'"
        )
    obstacles: dict[Kind, str] = {"grid": "it has no such layout"}
    if table.update and table.update.name == "rowwise_adagrad":
        obstacles["column_wise"] = "its row-wise Adagrad would see only a part of each row"
    if len(block_ranges(table.rows, world_size)) < world_size:
        obstacles["row_wise"] = f"{table.rows} rows would leave a rank an empty shard"
    kinds = tuple(kind for kind in table.kinds if kind not in obstacles)
    if not kinds:
        raise _refusal(f"table '{table.name}' as {table.kinds[0]}", obstacles[table.kinds[0]])
    return replace(table, kinds=kinds, backing="device")


def _refusal(setting: str, reason: str) -> ShardwrightError:
    return ShardwrightError(f"runtime=torchrec cannot run {setting}: {reason}. Use runtime=native.")
