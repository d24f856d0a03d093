"""The config's types and limits. Defaults, and what each key means, are in the YAML files."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    with_config,
)

from shardwright.conf.data_schema import AnyData
from shardwright.conf.field_types import (
    Amount,
    Count,
    Fraction,
    Size,
    TableRule,
    WorldSize,
)
from shardwright.conf.model_schema import AnyModel
from shardwright.conf.targets import Target, read_task, yaml_fields
from shardwright.errors import ShardwrightError
from shardwright.planner.constraints import Constraint, as_list

# All other models train on all other kinds of data.
_MODELS_OF_DATA = {"text": ("bert",), "interactions": ("two_tower", "sasrec")}


@dataclass(frozen=True)
class Train:
    batch_size: Annotated[int, Field(ge=1, le=2**30)]
    accumulation_steps: Annotated[int, Field(ge=1, le=2**16)]
    epochs: Count
    max_steps: Count | None
    shuffle: bool
    clip_norm: Annotated[float, Field(gt=0)] | None
    precision: Literal["fp32", "bf16", "fp16"]
    dense_precision: Literal["fp32", "bf16"]
    table_precision: Literal["fp32", "bf16"]
    exchange_precision: Literal["fp32", "bf16"]
    tf32: bool
    compile: bool
    streams: bool
    fsdp: bool
    log_every: Count
    eval_every: Count | None
    target: Annotated[float, Field(gt=0, le=1)] | None
    patience: Count | None
    label_weights: dict[str, Amount]

    def __post_init__(self) -> None:
        if self.dense_precision == "bf16" and self.precision != "bf16":
            raise ShardwrightError("train.dense_precision=bf16 needs train.precision=bf16")
        if self.fsdp and self.compile:
            raise ShardwrightError("train.fsdp and train.compile do not run together yet: set one")

    def uses_fsdp(self, group_size: int) -> bool:
        """A shard group of one rank has nothing to shard."""
        return self.fsdp and group_size > 1


@dataclass(frozen=True)
class OptimizerSettings:
    lr: Amount
    weight_decay: Amount
    eps: Amount | None
    betas: tuple[Fraction, Fraction] | None
    momentum: Amount | None


@dataclass(frozen=True)
class DenseOptimizer(OptimizerSettings):
    name: Literal["sgd", "adagrad", "adam", "adamw", "lamb"]


@dataclass(frozen=True)
class TablesOptimizer(OptimizerSettings):
    name: TableRule
    lazy: bool | None
    dense_rows: Annotated[int, Field(ge=0)] | None


@dataclass(frozen=True)
class TableOverride:
    """What is not given comes from `optim.tables`. Under another `name`, only the rate does."""

    name: TableRule | None = None
    lr: Amount | None = None
    weight_decay: Amount | None = None
    eps: Amount | None = None
    betas: tuple[Fraction, Fraction] | None = None
    momentum: Amount | None = None
    lazy: bool | None = None
    dense_rows: Annotated[int, Field(ge=0)] | None = None


@dataclass(frozen=True)
class Schedule:
    warmup_steps: Annotated[int, Field(ge=0)]
    decay: Literal["constant", "polynomial"]
    power: Amount


@dataclass(frozen=True)
class Optim:
    dense: DenseOptimizer
    tables: TablesOptimizer
    per_table: dict[str, TableOverride]
    schedule: Schedule


@dataclass(frozen=True)
class Tune:
    trials: Annotated[int, Field(ge=1, le=1000)] | None
    minutes: Annotated[float, Field(gt=0)] | None


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Count
    keep: Annotated[int, Field(ge=0)]
    initial: bool
    background: bool
    warm_start: str | None
    continue_from: str | None
    mirror: str | None
    tables: dict[str, str]

    def __post_init__(self) -> None:
        if self.warm_start and self.continue_from:
            raise ShardwrightError(
                "give checkpoint.warm_start or checkpoint.continue_from, not both"
            )
        if self.mirror and not self.keep:
            raise ShardwrightError("checkpoint.mirror has nothing to copy under checkpoint.keep=0")

    @property
    def source(self) -> tuple[str, str] | None:
        """The run that the first weights come from, if any, and the key that names it."""
        if self.continue_from:
            return self.continue_from, "checkpoint.continue_from"
        return (self.warm_start, "checkpoint.warm_start") if self.warm_start else None


@dataclass(frozen=True)
class Export:
    precision: Literal["fp32", "bf16", "int8"] | None
    since: str | None


@dataclass(frozen=True)
class Watch:
    tensorboard: bool
    port: Annotated[int, Field(ge=0, le=65535)] | None
    host: str
    stall_seconds: Annotated[float, Field(gt=0)] | None
    trace_steps: Annotated[int, Field(ge=0, le=1000)]


@dataclass(frozen=True)
class Planner:
    sharding: Literal["auto", "table_wise", "row_wise", "column_wise", "grid", "replicated"]
    constraints: dict[str, Constraint]
    plan: str | None
    tables: str | None
    batch_per_rank: Annotated[int, Field(ge=1, le=2**30)] | None
    dense: bool | None
    explain: str | None


@dataclass(frozen=True)
class ClusterConfig:
    world_size: (
        WorldSize | Literal["auto"] | Annotated[tuple[WorldSize, ...], Field(min_length=1)] | None
    )
    replicas: WorldSize
    ranks_per_host: WorldSize | None
    memory_per_rank: (
        Annotated[tuple[Size, ...], BeforeValidator(as_list), Field(min_length=1)] | None
    )
    reserve: Annotated[float, Field(ge=0, lt=1)] | None
    host_memory_per_rank: Size | None
    disk_per_rank: Size | None
    disk_dir: str | None
    hardware: str | None
    device: str
    backend: str | None
    threads_per_rank: Annotated[int, Field(ge=1, le=4096)] | None
    timeout_seconds: Annotated[float, Field(gt=0, le=1e7)]

    def __post_init__(self) -> None:
        if self.device.lower() in ("gpu", "rocm", "hip"):
            raise ShardwrightError(
                f"cluster.device={self.device}: torch calls the GPUs of NVIDIA and AMD cuda"
            )


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))
@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    run_dir: str | None
    input: str | None
    input_cache_dir: str | None
    to: str | None
    k: Count
    kernel: Literal["auto", "fbgemm", "portable", "triton"]
    runtime: Literal["native", "torchrec"]
    output: Literal["text", "json", "html"]
    data: AnyData
    model: AnyModel
    task: Annotated[Target | None, BeforeValidator(read_task), PlainSerializer(yaml_fields)]
    train: Train
    optim: Optim
    tune: Tune
    checkpoint: CheckpointConfig
    export: Export
    watch: Watch
    planner: Planner
    cluster: ClusterConfig

    def __post_init__(self) -> None:
        for data, models in _MODELS_OF_DATA.items():
            if (self.model.name in models) != (self.data.name == data):
                raise ShardwrightError(
                    f"model={self.model.name} cannot train on data={self.data.name}: "
                    f"model={' or model='.join(models)} and data={data} go together"
                )
        if self.task and self.data.name in _MODELS_OF_DATA:
            raise ShardwrightError(
                f"task._target_ replaces the losses on rows, not on data={self.data.name}"
            )


def given_settings(settings: OptimizerSettings | TableOverride) -> dict[str, Any]:
    """The settings that are not left to their defaults."""
    return {key: value for key, value in vars(settings).items() if value is not None}
