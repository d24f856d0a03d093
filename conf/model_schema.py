"""The types of the group `model`. Defaults, and what each key means, are in conf/model/."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    model_serializer,
)

from shardwright.conf.field_types import (
    Amount,
    Fraction,
    Width,
)
from shardwright.conf.targets import Target, built_in_targets, read_model, yaml_fields
from shardwright.errors import ShardwrightError

Negatives = Annotated[int, Field(ge=0, le=2**20)]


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
class RetrievalModel:
    dim: Width
    history: Annotated[int, Field(ge=1, le=10_000)]
    dropout: Fraction
    init_std: Annotated[float, Field(gt=0)]


@dataclass(frozen=True)
class TwoTowerModel(RetrievalModel):
    name: Literal["two_tower"]
    hidden: tuple[Width, ...]
    temperature: Annotated[float, Field(gt=0)]
    negatives: Negatives
    id_dropout: Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class SasRecModel(RetrievalModel):
    name: Literal["sasrec"]
    layers: Annotated[int, Field(ge=1, le=100)]
    heads: Width
    negatives: Negatives | Literal["all", "auto"]

    def __post_init__(self) -> None:
        if self.dim % self.heads:
            raise ShardwrightError(f"model.heads={self.heads} must divide model.dim={self.dim}")


@dataclass(frozen=True)
class CustomModel:
    """A user's own class. Its keys are checked against its constructor."""

    name: Literal["custom"]
    target: Target

    @model_serializer
    def _as_in_yaml(self) -> dict[str, Any]:
        return {"name": self.name} | yaml_fields(self.target)


AnyModel = Annotated[
    DlrmModel
    | Dcnv2Model
    | DeepFmModel
    | SharedBottomModel
    | MmoeModel
    | BertModel
    | TwoTowerModel
    | SasRecModel
    | CustomModel,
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
