"""The config's types and limits. Defaults, and what each key means, are in the YAML files."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_serializer,
    with_config,
)

from shardwright.conf.targets import Target, built_in_targets, read_model, read_task, yaml_fields
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.constraints import Constraint, as_list
from shardwright.planner.specs.job import MAX_DIM, MAX_POOLING, MAX_RANKS, MAX_ROWS, Eviction
from shardwright.units import parse_size

Count = Annotated[int, Field(ge=1, le=2**48)]
Width = Annotated[int, Field(ge=1, le=MAX_DIM)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int, BeforeValidator(parse_size)]
Columns = Annotated[tuple[str, ...], BeforeValidator(as_list)]
TableRule = Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "lamb"]
IdKind = Literal["vocabulary", "hash", "identity", "dynamic"]
Transform = Literal["log", "sqrt", "none"]
Quantiles = Annotated[int, Field(ge=2, le=2**16)]
Rows = Annotated[int, Field(ge=1, le=MAX_ROWS)]
Text = Annotated[str, Field(min_length=1)]
# A value in a file. Hydra reads `true` as a boolean.
Cell = Annotated[Text, BeforeValidator(lambda cell: str(cell) if isinstance(cell, bool) else cell)]
WorldSize = Annotated[int, Field(ge=1, le=MAX_RANKS)]


@dataclass(frozen=True)
class SyntheticData:
    name: Literal["synthetic"]
    rows: Count
    eval_fraction: Fraction
    numeric_features: Annotated[int, Field(ge=0, le=10_000)]
    table_rows: Annotated[tuple[Rows, ...], Field(min_length=1)]
    max_table_rows: Count | None
    ids: Literal["identity", "dynamic"]
    ids_per_sample: Annotated[
        tuple[Annotated[int, Field(ge=1, le=MAX_POOLING)], ...], BeforeValidator(as_list)
    ]


@dataclass(frozen=True)
class FileData:
    path: str
    eval_path: str | None
    eval_fraction: Fraction
    cache_dir: str | None


@dataclass(frozen=True)
class ColumnOverride:
    """What is not given comes from the `data` key of the same name."""

    ids: IdKind | None = None
    min_count: Count | None = None
    max_table_rows: Rows | None = None
    eviction: Eviction | None = None
    table: Text | None = None  # columns that name the same table share it
    value_separator: Text | None = None
    transform: Transform | None = None
    buckets: Quantiles | Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    keep_value: bool | None = None  # beside its buckets; by default only under data.buckets
    weighted: bool | None = None  # its cells hold id:weight pairs; by default the values tell
    weights: Text | None = None  # another column, with a list of the weights of this one's ids


@dataclass(frozen=True)
class ClickFiles(FileData):
    name: Literal["table", "criteo", "avazu"]
    ids: IdKind
    min_count: Count
    max_table_rows: Rows | None
    eviction: Eviction | None
    transform: Transform
    buckets: Quantiles | None
    per_column: dict[str, ColumnOverride]
    skip_malformed: bool


@dataclass(frozen=True)
class LabelOverride:
    """How one label is read, in place of data.label_threshold and data.label_positive."""

    kind: Literal["binary", "number"] = "binary"
    threshold: float | None = None
    positive: Annotated[tuple[Cell, ...], BeforeValidator(as_list)] = ()


def _one_or_several(names: object) -> object:
    """A list of one name is that name, so that both are one setting to a cache and a resume."""
    return names[0] if isinstance(names, list | tuple) and len(names) == 1 else names


@dataclass(frozen=True)
class TableData(ClickFiles):
    name: Literal["table"]
    label: Annotated[str | tuple[str, ...], BeforeValidator(_one_or_several)]
    label_threshold: float | None
    label_positive: Annotated[tuple[Cell, ...], BeforeValidator(as_list)]
    per_label: dict[str, LabelOverride]
    weight: Text | None
    group: Text | None
    time: Text | None
    categorical: Columns
    multi_valued: Columns
    numeric: Columns
    ignore: Columns
    columns: Columns
    separator: Annotated[Text, BeforeValidator(lambda text: "\t" if text == "\\t" else text)] | None
    value_separator: Text

    def __post_init__(self) -> None:
        if self.label_positive and self.label_threshold is not None:
            raise ShardwrightError("give data.label_positive or data.label_threshold, not both")
        if not self.labels:
            raise ShardwrightError("name at least one column in data.label")
        for name, label in self.per_label.items():
            key = f"data.per_label.{name}"
            if name not in self.labels:
                raise ShardwrightError(f"{key}: '{name}' is no label. {suggest(name, self.labels)}")
            given = [label.kind == "number", label.threshold is not None, bool(label.positive)]
            if sum(given) > 1:
                raise ShardwrightError(
                    f"{key}: give only one of kind:number, threshold and positive"
                )

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label


@dataclass(frozen=True)
class PublicData(ClickFiles):
    """A data set whose columns are known."""

    name: Literal["criteo", "avazu"]


AnyClickFiles = Annotated[TableData | PublicData, Field(discriminator="name")]


@dataclass(frozen=True)
class TextData(FileData):
    name: Literal["text"]
    tokenizer: str | None
    vocabulary_size: Annotated[int, Field(ge=32, le=2**24)]
    sequence_length: Annotated[int, Field(ge=5, le=2**16)]
    mask_fraction: Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class BertModel:
    name: Literal["bert"]
    size: Literal["tiny", "base", "large"]
    pretrained: str | None
    dropout: Fraction | None


@dataclass(frozen=True)
class ClickModel:
    dim: Width
    dims: dict[str, Width]
    bottom: tuple[Width, ...]
    top: tuple[Width, ...]
    pooling: Literal["sum", "mean"]
    init_std: Amount
    linear: bool


@dataclass(frozen=True)
class DlrmModel(ClickModel):
    name: Literal["dlrm"]


@dataclass(frozen=True)
class Dcnv2Model(ClickModel):
    name: Literal["dcnv2"]
    cross_layers: Annotated[int, Field(ge=1, le=100)]
    cross_rank: Width


@dataclass(frozen=True)
class DeepFmModel(ClickModel):
    name: Literal["deepfm"]


@dataclass(frozen=True)
class SharedBottomModel(ClickModel):
    name: Literal["shared_bottom"]
    shared: Annotated[tuple[Width, ...], Field(min_length=1)]


@dataclass(frozen=True)
class MmoeModel(ClickModel):
    name: Literal["mmoe"]
    shared: Annotated[tuple[Width, ...], Field(min_length=1)]
    experts: Annotated[int, Field(ge=1, le=1000)]


@dataclass(frozen=True)
class CustomModel:
    """A user's own class. Its keys are checked against its constructor."""

    name: Literal["custom"]
    target: Target

    @model_serializer
    def _as_in_yaml(self) -> dict[str, Any]:
        return {"name": self.name} | yaml_fields(self.target)


AnyModel = Annotated[
    DlrmModel | Dcnv2Model | DeepFmModel | SharedBottomModel | MmoeModel | BertModel | CustomModel,
    Field(discriminator="name"),
    BeforeValidator(read_model),
]


def model_title(model: AnyModel) -> str:
    return model.target.path if isinstance(model, CustomModel) else model.name


def model_target(model: AnyModel) -> Target:
    """The model's class, and the keys that it is built with."""
    if isinstance(model, CustomModel):
        return model.target
    keys = {key: value for key, value in vars(model).items() if key != "name"}
    return Target(built_in_targets()[model.name], keys)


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
    tables: dict[str, str]


@dataclass(frozen=True)
class Watch:
    tensorboard: bool
    port: Annotated[int, Field(ge=0, le=65535)] | None
    host: str
    trace_steps: Annotated[int, Field(ge=0, le=1000)]


@dataclass(frozen=True)
class Planner:
    sharding: Literal["auto", "table_wise", "row_wise", "column_wise", "grid", "replicated"]
    constraints: dict[str, Constraint]
    plan: str | None
    tables: str | None
    batch_per_rank: Annotated[int, Field(ge=1, le=2**30)] | None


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
    host_memory_per_rank: Size | None
    disk_per_rank: Size | None
    disk_dir: str | None
    hardware: str | None
    device: str
    backend: str | None
    threads_per_rank: Annotated[int, Field(ge=1, le=4096)] | None
    timeout_seconds: Annotated[float, Field(gt=0, le=1e7)]


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))
@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    run_dir: str | None
    input: str | None
    input_cache_dir: str | None
    to: str | None
    kernel: Literal["auto", "fbgemm", "portable", "triton"]
    runtime: Literal["native", "torchrec"]
    output: Literal["text", "json", "html"]
    data: Annotated[SyntheticData | TableData | PublicData | TextData, Field(discriminator="name")]
    model: AnyModel
    task: Annotated[Target | None, BeforeValidator(read_task), PlainSerializer(yaml_fields)]
    train: Train
    optim: Optim
    tune: Tune
    checkpoint: CheckpointConfig
    watch: Watch
    planner: Planner
    cluster: ClusterConfig

    def __post_init__(self) -> None:
        if (self.model.name == "bert") != (self.data.name == "text"):
            raise ShardwrightError(
                f"model={self.model.name} cannot train on data={self.data.name}: "
                "model=bert and data=text go together"
            )
        if self.task and self.data.name == "text":
            raise ShardwrightError("task._target_ replaces the losses on rows, not on data=text")


def given_settings(settings: OptimizerSettings | TableOverride) -> dict[str, Any]:
    """The settings that are not left to their defaults."""
    return {key: value for key, value in vars(settings).items() if value is not None}
