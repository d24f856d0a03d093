"""What a click model is told of its data, and what it may tell the dry run. No torch is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.specs.job import DenseModel
from shardwright.sharding.modules.table_config import DynamicTableConfig, TableConfig
from shardwright.trainer.data.click.rows import ClickShape, IdFeature, Label


@dataclass(frozen=True)
class ModelFeatures:
    """The first argument of a model's constructor.

    >>> bags = sw.EmbeddingBagCollection(features.tables(dim=16))
    >>> head = nn.Linear(features.numeric + 16 * len(features.ids), len(features.labels))

    Each of `ids` has a `name`, the `rows` of its table, its mean `ids_per_sample`, and whether it
    is `weighted`. `numeric` counts the numeric inputs. Each of `labels` has a `name`, a `kind`
    (binary or number), and its `mean` and `deviation` in the training rows.
    """

    ids: tuple[IdFeature, ...]
    numeric: int
    labels: tuple[Label, ...]

    @classmethod
    def of(cls, shape: ClickShape) -> Self:
        return cls(shape.features, shape.numeric, shape.labels)

    def tables(
        self,
        dim: int,
        *,
        dims: Mapping[str, int] | None = None,
        pooling: Literal["sum", "mean"] = "sum",
        init_std: float = 0.01,
    ) -> list[TableConfig]:
        """A config for each table of the data: `dim` wide, unless `dims` has the table's name."""
        readers: dict[str, list[IdFeature]] = {}
        for feature in self.ids:
            readers.setdefault(feature.table_name, []).append(feature)
            if feature.weighted and pooling == "mean":
                raise ShardwrightError(
                    f"'{feature.name}' has weighted ids, and pooling by mean takes no weights: "
                    "set model.pooling=sum"
                )
        # A column's name stands for its table's, which has an underscore for each dot.
        widths = {name.replace(".", "_"): width for name, width in (dims or {}).items()}
        for name in widths:
            if name not in readers:
                raise ShardwrightError(
                    f"model.dims: '{name}' is no table. {suggest(name, readers)}"
                )
        tables: list[TableConfig] = []
        for name, features in readers.items():
            settings: dict[str, Any] = {
                "name": name,
                "rows": features[0].rows,
                "dim": widths.get(name, dim),
                "features": tuple(feature.name for feature in features),
                "pooling": pooling,
                "init_std": init_std,
                "ids_per_sample": sum(feature.ids_per_sample for feature in features),
            }
            if dynamic := features[0].dynamic:
                tables.append(DynamicTableConfig(**settings | vars(dynamic)))
            else:
                tables.append(TableConfig(**settings))
        return tables


def linear_tables(tables: Sequence[TableConfig], labels: int) -> list[TableConfig]:
    """For each table NAME, a table NAME_linear with one weight a label for each id, from 0."""
    names = {table.name for table in tables}
    suffix = "_linear"
    while any(name + suffix in names for name in names):
        suffix += "_"
    return [replace(table, name=table.name + suffix, dim=labels, init_std=0.0) for table in tables]


def feature_dims(tables: Sequence[TableConfig]) -> list[int]:
    """The width of each feature's vector, in the order of the collection's output."""
    return [table.dim for table in tables for _ in table.features or [table.name]]


class ModelSizes:
    """What a model states of itself, so that the dry run needs no torch.

    Args:
        tables: its embedding tables.
        parameters: the number of values outside the tables.
        activation_bytes: what a sample holds in fp32 during a training pass, besides the tables'
            vectors and their gradients.
        flops: for a sample, forward and backward.
    """

    def __init__(
        self,
        tables: Sequence[TableConfig],
        *,
        parameters: int,
        activation_bytes: float,
        flops: float = 0,
    ) -> None:
        self.tables = tuple(tables)
        self.parameters = parameters
        self.activation_bytes = activation_bytes
        self.flops = flops

    def dense_model(self, precision: str) -> DenseModel:
        """The planner's view. What the sizes leave open is taken at its largest."""
        live_bytes = self.activation_bytes + 8 * sum(feature_dims(self.tables))
        return DenseModel(
            self.parameters,
            activation_bytes=self.activation_bytes,
            flops=self.flops,
            live_bytes=live_bytes,
            root=((self.parameters, 1),),
        )
