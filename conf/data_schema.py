"""The types of the group `data`. Defaults, and what each key means, are in conf/data/."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from shardwright.conf.field_types import (
    Cell,
    Columns,
    Count,
    Fraction,
    IdKind,
    Quantiles,
    Rows,
    Separator,
    Text,
    Transform,
)
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.constraints import as_list
from shardwright.planner.specs.job import MAX_POOLING, Eviction

# The keys of `data` that name input files. A cache key holds them in this order.
PATH_KEYS = ("path", "eval_path", "user_path", "item_path")
# Files may move between a run and its resume, since their content is compared.
MOVABLE_KEYS = tuple(f"data.{key}" for key in (*PATH_KEYS, "cache_dir"))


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
    expire_after: Count | None = None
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
    expire_after: Count | None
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
    separator: Separator | None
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
class InteractionData(FileData):
    name: Literal["interactions"]
    eval_fraction: Fraction | None  # type: ignore[assignment]
    validation_users: Annotated[int, Field(ge=0)]
    user: Text
    item: Text
    time: Text | None
    user_features: Columns
    item_features: Columns
    numeric: Columns
    user_path: str | None
    item_path: str | None
    columns: Columns
    separator: Separator | None
    value_separator: Text
    skip_malformed: bool

    def __post_init__(self) -> None:
        features = (*self.user_features, *self.item_features)
        for name in self.numeric:
            if name not in features:
                raise ShardwrightError(
                    f"data.numeric: '{name}' must also be in data.user_features or "
                    "data.item_features"
                )
        named = [self.user, self.item, *filter(None, [self.time]), *features]
        for name in named:
            if named.count(name) > 1:
                raise ShardwrightError(f"column '{name}' is named twice in the data keys")
        for side in ("user", "item"):
            if getattr(self, f"{side}_path") and not getattr(self, f"{side}_features"):
                raise ShardwrightError(
                    f"data.{side}_path needs the names of its columns: data.{side}_features=[a,b]"
                )
        if self.eval_path and self.eval_fraction:
            raise ShardwrightError("give data.eval_path or data.eval_fraction, not both")


AnyData = Annotated[
    SyntheticData | TableData | PublicData | TextData | InteractionData,
    Field(discriminator="name"),
]
