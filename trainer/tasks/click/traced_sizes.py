"""The sizes of a model that states none, from training passes over a few rows without tables."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.flop_counter import FlopCounterMode

from shardwright.conf.targets import Target
from shardwright.errors import ShardwrightError, listing
from shardwright.planner.specs.job import DenseModel, Shape, Skew, TableSpec
from shardwright.sharding.api.plan import find_tables
from shardwright.sharding.discovery import DiscoveredTable
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.click.rows import ClickData, IdFeature
from shardwright.trainer.models.meta_tables import MetaTables
from shardwright.trainer.models.tracing import PeakBytes, StandInTables
from shardwright.trainer.runtime.precision import DTYPES
from shardwright.trainer.tasks.click.building import build_model, dense_blocks
from shardwright.trainer.tasks.click.calling import ModelBatch, as_outputs
from shardwright.trainer.tasks.click.features import ModelFeatures
from shardwright.trainer.tasks.importing import users_code

_SAMPLES = 61  # or a few more, so that no activation is shaped like a parameter
_RESHAPES = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Select", "Cat", "Stack", "ToCopy")

SkewOf = Callable[[Sequence[str]], Skew | None]  # of a table that these features read


class TracedSizes(NamedTuple):
    tables: tuple[TableSpec, ...]
    dense: DenseModel
    model_warnings: tuple[str, ...]


def trace_sizes(target: Target, data: ClickData, precision: str, skew_of: SkewOf) -> TracedSizes:
    """It also finds a model's mistakes, before a rank allocates anything."""
    features = ModelFeatures.of(data.shape)
    with torch.random.fork_rng(devices=[]):
        model = build_model(target, features, MetaTables(), use_extension=False)
        _, tables = find_tables(model, exclude=(), world_size=1)
        if not tables:
            raise ShardwrightError(
                f"model._target_={target.path} has no embedding table: give it an "
                "EmbeddingBagCollection(features.tables(dim)), or an nn.Embedding"
            )
        return _Tracer(target.path, model, tables, data).sizes(precision, skew_of)


class _Tracer:
    def __init__(
        self, name: str, model: nn.Module, tables: list[DiscoveredTable], data: ClickData
    ) -> None:
        self._name = name
        self._model = model
        self._tables = tables
        self._data = data
        table_ids = {id(table.weight) for table in tables}
        self._dense = {key: p for key, p in model.named_parameters() if id(p) not in table_ids}
        extents = {size for parameter in self._dense.values() for size in parameter.shape}
        self._samples = next(size for size in count(_SAMPLES) if size not in extents)
        self._batch = self._first_rows(self._samples)
        self._stand_ins = StandInTables(model, (table.weight for table in tables))

    def sizes(self, precision: str, skew_of: SkewOf) -> TracedSizes:
        with FlopCounterMode(display=False) as flops:
            self._train_on(self._batch)
        self._refuse_idle_parameters()
        tables = tuple(self._table_spec(table, skew_of) for table in self._tables)
        peak = self._peak_bytes("fp32")
        blocks = dense_blocks(self._model)
        in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
        dense = DenseModel(
            parameters=sum(parameter.numel() for parameter in self._dense.values()),
            activation_bytes=peak,  # the planner adds the lookups' messages
            flops=flops.get_total_flops() / self._samples,
            live_bytes=peak if precision == "fp32" else self._peak_bytes(precision),
            blocks=tuple(tuple(map(_shape, block.parameters())) for block in blocks),
            root=tuple(_shape(p) for p in self._dense.values() if id(p) not in in_blocks),
        )
        return TracedSizes(tables, dense, self._warnings())

    def _first_rows(self, samples: int) -> ModelBatch:
        shape = self._data.shape
        rows = self._data.take(np.arange(samples) % (shape.train_rows + shape.eval_rows))
        ids = JaggedBatch(
            [feature.name for feature in shape.features],
            torch.from_numpy(rows.ids),
            torch.from_numpy(rows.lengths.reshape(-1)),
            None if rows.id_weights is None else torch.from_numpy(rows.id_weights),
        )
        return ModelBatch(torch.from_numpy(rows.numeric), ids)

    def _train_on(self, batch: ModelBatch, precision: str = "fp32") -> Tensor:
        """Returns the outputs, [samples, labels]."""
        samples = len(batch.numeric)
        self._model.zero_grad()
        with users_code(f"model._target_={self._name} fails on a batch of {samples} samples"):
            narrow = torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32")
            with self._stand_ins, narrow:
                answer = self._model(batch)
            outputs = as_outputs(answer, self._data.shape.labels, samples)
            outputs.sum().backward()
        return outputs

    def _peak_bytes(self, precision: str) -> float:
        """Of one sample."""
        with PeakBytes(self._dense.values()) as memory:
            self._train_on(self._batch, precision)
        return float(memory.peak) / self._samples

    def _refuse_idle_parameters(self) -> None:
        idle = [key for key, p in self._dense.items() if p.requires_grad and p.grad is None]
        if idle:
            raise ShardwrightError(
                f"the outputs of {self._name} do not depend on {listing(idle)}, so the ranks "
                "would wait for gradients that never come. Remove what is unused, or call "
                "requires_grad_(False) on it."
            )

    def _table_spec(self, table: DiscoveredTable, skew_of: SkewOf) -> TableSpec:
        """Where a lookup's ids are a feature's, all the data tells more than these few rows."""
        lookups = self._stand_ins.ids[id(table.weight)]
        rows, dim = table.weight.shape
        features = [self._feature_with(ids, rows) for ids in lookups]
        for feature, ids in zip(features, lookups, strict=True):
            if feature and feature.dynamic and len(ids) and not table.dynamic:
                raise ShardwrightError(
                    f"'{feature.name}' has dynamic ids, which are keys and not rows of the table "
                    f"'{table.name}'. Look them up in EmbeddingBagCollection(features.tables(dim)),"
                    f" or set +data.per_column.{feature.name}.ids=vocabulary."
                )
        pooling = sum(
            feature.ids_per_sample if feature else len(ids) / self._samples
            for feature, ids in zip(features, lookups, strict=True)
        )
        return TableSpec(
            name=table.name,
            rows=rows,
            dim=dim,
            pooling=pooling,
            features=max(1, len(lookups)),
            pooled=table.pooled,
            projected=self._stand_ins.projected[id(table.weight)] / self._samples,
            update=TableSpec.update if table.weight.requires_grad else None,
            skew=skew_of([feature.name if feature else "" for feature in features]),
            dynamic=table.dynamic,
            may_pad=table.padded or table.pooled,
            in_own_collection=table.in_own_collection,
        )

    def _feature_with(self, ids: Tensor, rows: int) -> IdFeature | None:
        """The feature that has these ids. Of several, one with as many rows."""
        features = sorted(self._data.shape.features, key=lambda feature: feature.rows != rows)
        return next((f for f in features if self._batch.ids[f.name].values().equal(ids)), None)

    def _warnings(self) -> tuple[str, ...]:
        warnings = []
        batch_norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
        if any(isinstance(module, batch_norms) for module in self._model.modules()):
            warnings.append(
                f"{self._name} has a BatchNorm, which sees one rank's rows, so the result depends "
                "on the world size. With LayerNorm it does not."
            )
        if _ends_in_sigmoid(self._train_on(self._batch).grad_fn):
            warnings.append(
                f"{self._name} ends in a sigmoid, and the built-in losses and predictions apply "
                "another. Return logits, unless your own task takes probabilities."
            )
        try:
            self._train_on(self._first_rows(0))
        except ShardwrightError as error:
            warnings.append(
                f"{error}. A rank gets such a batch when the last one has fewer rows than there "
                "are ranks. In place of view(B, -1), write flatten(1) or unflatten."
            )
        return tuple(f"warning: {warning}" for warning in warnings)


def _ends_in_sigmoid(node: Node | None) -> bool:
    """Whether some of the values that this autograd node made are a sigmoid's, only rearranged."""
    if node is None:
        return False
    op = node.name().partition("Backward")[0]
    if op in _RESHAPES:
        return any(_ends_in_sigmoid(source) for source, _ in node.next_functions)
    return op == "Sigmoid"


def _shape(parameter: Tensor) -> Shape:
    """As FSDP2 splits it: by its first dimension."""
    rows = parameter.shape[0] if parameter.dim() else 1
    return rows, parameter.numel() // max(1, rows)
