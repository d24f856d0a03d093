"""A click model as a `torch.export` program, which runs without the model's code."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.sharding.discovery import DiscoveredTable
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.modules.sequences import EmbeddingCollection, JaggedVectors
from shardwright.trainer.tasks.click.calling import ModelBatch, as_outputs
from shardwright.trainer.tasks.click.custom_task import CustomTask
from shardwright.trainer.tasks.click.features import ModelFeatures

_EXAMPLE_ROWS = 3
_EXAMPLE_TABLE_ROWS = 7
_MOST_FIXED_ROWS = 4096  # a table of up to so many may be read whole, as one of positions is


class _JoinedBatch(JaggedBatch):
    """It keeps its features apart, so that no size in the program depends on a tensor's values."""

    def __init__(self, parts: dict[str, JaggedBatch]) -> None:
        weights = [w for part in parts.values() if (w := part.weights_or_none()) is not None]
        super().__init__(
            list(parts),
            torch.cat([part.values() for part in parts.values()]),
            torch.cat([part.lengths() for part in parts.values()]),
            torch.cat(weights) if weights else None,
        )
        self._parts = parts

    def __getitem__(self, key: str) -> JaggedBatch:
        return self._parts[key]


class _Scorer(nn.Module):
    """The tables are inputs, so that the program stays small and they can be mapped from disk."""

    def __init__(
        self,
        model: nn.Module,
        tables: Sequence[DiscoveredTable],
        features: ModelFeatures,
        task: CustomTask,
    ) -> None:
        super().__init__()
        self.model = model
        self._features = features
        self._task = task
        self._dynamic = [index for index, table in enumerate(tables) if table.dynamic]
        self._keys: dict[int, Tensor] = {}  # by the id of a dynamic table's weight
        index_of = {id(table.weight): index for index, table in enumerate(tables)}
        self._holders = []  # each module that has a table, the attribute, and which table it is
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) in index_of:
                    self._holders.append((module, name, index_of[id(parameter)]))
                    delattr(module, name)
            if isinstance(module, EmbeddingBagCollection):
                module.forward = partial(self._pooled, module)  # type: ignore[method-assign]
            elif isinstance(module, EmbeddingCollection):
                module.forward = partial(self._sequences, module)  # type: ignore[method-assign]

    def forward(
        self,
        numeric: Tensor,
        ids: list[Tensor],
        offsets: list[Tensor],
        id_weights: list[Tensor],
        tables: list[Tensor],
        keys: list[Tensor],
    ) -> Tensor:
        """The task's predictions [B, labels], from `numeric` [B, n].

        Each feature has `ids` [total] and `offsets` [B], and each weighted one `id_weights`
        [total]. Each of the model's `tables` is [rows, dim]. A dynamic table has `keys` [rows] in
        ascending order, and its last row is for all keys that it lacks.
        """
        self._keys = {id(tables[i]): each for i, each in zip(self._dynamic, keys, strict=True)}
        try:
            for module, name, index in self._holders:
                setattr(module, name, tables[index])
            answer = self.model(ModelBatch(numeric, self._batch(ids, offsets, id_weights)))
        finally:  # torch.export refuses a forward that leaves tensors behind
            self._keys = {}
            for module, name, _ in self._holders:
                vars(module).pop(name, None)
        return self._task.predictions(as_outputs(answer, self._features.labels, numeric.shape[0]))

    def _batch(
        self, ids: list[Tensor], offsets: list[Tensor], id_weights: list[Tensor]
    ) -> JaggedBatch:
        given_weights = iter(id_weights)
        parts = {}
        for feature, values, starts in zip(self._features.ids, ids, offsets, strict=True):
            weights = None
            if feature.weighted:
                weights = next(given_weights)
            elif id_weights:
                weights = torch.ones_like(values, dtype=torch.float32)
            lengths = starts.diff(append=starts.new_full((1,), values.shape[0]))
            parts[feature.name] = JaggedBatch([feature.name], values, lengths, weights)
        return _JoinedBatch(parts)

    def _pooled(self, collection: EmbeddingBagCollection, batch: JaggedBatch) -> Tensor:
        """What the collection's own forward gives, without its checks of the batch's values."""
        pooled = []
        for name, config in zip(collection.feature_names, collection.feature_configs, strict=True):
            bags = batch[name]
            table = collection.bag(config.name).weight
            lengths = bags.lengths()
            vectors = F.embedding_bag(
                self._rows(table, bags.values()),
                table,
                lengths.cumsum(0) - lengths,
                mode=config.pooling,
                per_sample_weights=bags.weights_or_none(),
            )
            pooled.append(vectors)
        return torch.cat(pooled, 1)

    def _sequences(
        self, collection: EmbeddingCollection, batch: JaggedBatch
    ) -> dict[str, JaggedVectors]:
        """As `_pooled`, for a collection of sequences."""
        vectors = {}
        for name, config in zip(collection.feature_names, collection.feature_configs, strict=True):
            table = collection.embedding(config.name).weight
            values = F.embedding(self._rows(table, batch[name].values()), table)
            vectors[name] = JaggedVectors(values, batch[name].lengths())
        return vectors

    def _rows(self, table: Tensor, ids: Tensor) -> Tensor:
        keys = self._keys.get(id(table))
        if keys is None:
            return ids
        places = torch.searchsorted(keys, ids)
        return torch.where(keys[places] == ids, places, table.shape[0] - 1)


def trace_program(
    model: nn.Module, tables: Sequence[DiscoveredTable], features: ModelFeatures, task: CustomTask
) -> bytes:
    """A .pt2 file, for any number of rows and ids. `model` loses its `tables`."""
    example = _example(tables, features)
    free = {0: torch.export.Dim.DYNAMIC}  # it may be tied to another size, but not to a constant
    _, ids, offsets, id_weights, _, keys = example
    shapes = (
        free,
        *([free] * len(tensors) for tensors in (ids, offsets, id_weights)),
        [None if _has_fixed_rows(table) else free for table in tables],
        [free] * len(keys),
    )
    scorer = _Scorer(model.eval(), tables, features, task)
    with _symbolic_len(model):
        program = torch.export.export(scorer, example, dynamic_shapes=shapes)
    program.example_inputs = None  # they would be saved as a pickle
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this install
    archive = io.BytesIO()  # torch's own writer aborts the process on a full disk
    torch.export.save(program, archive)
    return archive.getvalue()


@contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """`len` gives a plain int, which would fix the rows. This shadows it in the model's files."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    with ExitStack() as stack:
        for name in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
            names = vars(sys.modules[name])
            if not name.startswith("torch.") and "len" not in names:
                names["len"] = length
                stack.callback(names.pop, "len")
        yield


def _has_fixed_rows(table: DiscoveredTable) -> bool:
    return not table.dynamic and table.weight.shape[0] <= _MOST_FIXED_ROWS


def _example_table(table: DiscoveredTable) -> Tensor:
    rows, dim = table.weight.shape
    return torch.zeros(rows if _has_fixed_rows(table) else _EXAMPLE_TABLE_ROWS, dim)


def _example(tables: Sequence[DiscoveredTable], features: ModelFeatures) -> tuple[Any, ...]:
    """Arguments for `_Scorer.forward`."""
    bags = [(feature, max(1, round(feature.ids_per_sample))) for feature in features.ids]
    return (
        torch.zeros(_EXAMPLE_ROWS, features.numeric),
        [torch.zeros(_EXAMPLE_ROWS * size, dtype=torch.int64) for _, size in bags],
        [torch.arange(_EXAMPLE_ROWS) * size for _, size in bags],
        [torch.ones(_EXAMPLE_ROWS * size) for feature, size in bags if feature.weighted],
        [_example_table(table) for table in tables],
        [torch.arange(_EXAMPLE_TABLE_ROWS) for table in tables if table.dynamic],
    )
