"""A click model as a `torch.export` program, which runs without the model's code.

Where the model hands its batch to a collection, the program takes the looked-up vectors, and so is
the dense part alone. Only a table that the model reads in another way is an input as a whole.
"""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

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


class Lookup(NamedTuple):
    table: str
    feature: int  # its place among the features
    weights: int | None  # its place among the weighted ones
    pooling: str | None


class Signature(NamedTuple):
    """What a program takes besides the numbers."""

    lookups: list[list[Lookup]]  # for each of `vectors`, those whose results lie side by side
    reads_ids: bool
    whole_tables: list[str]


class _Scorer(nn.Module):
    """Tables are no part of it, so that the program stays small. Set `signature` before a call."""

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
        self._tables = {table.name: table for table in tables}
        self._keys: dict[int, Tensor] = {}  # by the id of a dynamic table's weight
        self._vectors: dict[tuple[Lookup, ...], Tensor] = {}
        name_of = {id(table.weight): table.name for table in tables}
        lookups: list[list[Lookup]] = []
        for module in model.modules():
            if isinstance(module, EmbeddingBagCollection):
                own = _lookups_of(module, module.bag, name_of, features)
                lookups += [own] if own else []
                module.forward = partial(self._pooled, module, own)  # type: ignore[method-assign]
            elif isinstance(module, EmbeddingCollection):
                own = _lookups_of(module, module.embedding, name_of, features)
                own = [lookup._replace(weights=None, pooling=None) for lookup in own]
                lookups += [[lookup] for lookup in own]
                module.forward = partial(self._sequences, module, own)  # type: ignore[method-assign]
        self.signature = Signature(lookups, reads_ids=True, whole_tables=list(self._tables))
        self._holders = []  # each module that has a table, the attribute, and which table it is
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) in name_of:
                    self._holders.append((module, name, name_of[id(parameter)]))
                    delattr(module, name)

    def forward(
        self,
        numeric: Tensor,
        vectors: list[Tensor],
        ids: list[Tensor],
        offsets: list[Tensor],
        id_weights: list[Tensor],
        tables: list[Tensor],
        keys: list[Tensor],
    ) -> Tensor:
        """The task's predictions [B, labels], from `numeric` [B, n] and the `vectors` of lookups.

        If the model reads ids, each feature has `ids` [total] and `offsets` [B], and each weighted
        one `id_weights` [total]. Each of the whole `tables` is [rows, dim]. A dynamic one has
        `keys` [rows] in ascending order, and its last row is for all keys that it lacks.
        """
        given = dict(zip(self.signature.whole_tables, tables, strict=True))
        dynamic = [id(table) for name, table in given.items() if self._tables[name].dynamic]
        self._keys = dict(zip(dynamic, keys, strict=True))
        self._vectors = dict(zip(map(tuple, self.signature.lookups), vectors, strict=True))
        if not self.signature.reads_ids:
            count = len(self._features.ids)
            ids = [torch.zeros(0, dtype=torch.int64)] * count
            offsets = [torch.zeros(numeric.shape[0], dtype=torch.int64)] * count
            id_weights = [torch.zeros(0) for feature in self._features.ids if feature.weighted]
        try:
            for module, name, table in self._holders:
                unused = None if table in given else _example_table(self._tables[table])
                setattr(module, name, given.get(table, unused))
            answer = self.model(ModelBatch(numeric, self._batch(ids, offsets, id_weights)))
        finally:  # torch.export refuses a forward that leaves tensors behind
            self._keys = {}
            self._vectors = {}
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

    def _pooled(
        self, collection: EmbeddingBagCollection, lookups: list[Lookup], batch: JaggedBatch
    ) -> Tensor:
        """What the collection's own forward gives, without its checks of the batch's values."""
        if isinstance(batch, _JoinedBatch) and tuple(lookups) in self._vectors:
            return self._vectors[tuple(lookups)]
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
        self, collection: EmbeddingCollection, lookups: list[Lookup], batch: JaggedBatch
    ) -> dict[str, JaggedVectors]:
        """As `_pooled`, for a collection of sequences."""
        vectors = {}
        for index, name in enumerate(collection.feature_names):
            values = self._vectors.get(tuple(lookups[index : index + 1]))
            if values is None or not isinstance(batch, _JoinedBatch):
                table = collection.embedding(collection.feature_configs[index].name).weight
                values = F.embedding(self._rows(table, batch[name].values()), table)
            vectors[name] = JaggedVectors(values, batch[name].lengths())
        return vectors

    def _rows(self, table: Tensor, ids: Tensor) -> Tensor:
        keys = self._keys.get(id(table))
        if keys is None:
            return ids
        places = torch.searchsorted(keys, ids)
        return torch.where(keys[places] == ids, places, table.shape[0] - 1)


def _lookups_of(
    collection: EmbeddingBagCollection | EmbeddingCollection,
    holder_of: Callable[[str], nn.Module],
    name_of: dict[int, str],
    features: ModelFeatures,
) -> list[Lookup]:
    """What the collection does with the model's batch. None if it reads features of its own."""
    names = [feature.name for feature in features.ids]
    weighted = [feature.name for feature in features.ids if feature.weighted]
    if not set(collection.feature_names) <= set(names):
        return []
    return [
        Lookup(
            table=name_of[id(holder_of(config.name).weight)],
            feature=names.index(name),
            weights=weighted.index(name) if name in weighted else None,
            pooling=config.pooling,
        )
        for name, config in zip(collection.feature_names, collection.feature_configs, strict=True)
    ]


def trace_program(
    model: nn.Module, tables: Sequence[DiscoveredTable], features: ModelFeatures, task: CustomTask
) -> tuple[bytes, Signature]:
    """A .pt2 file, for any number of rows and ids. `model` loses its `tables`.

    A first trace, which is offered everything, shows what the model uses.
    """
    scorer = _Scorer(model.eval(), tables, features, task)
    offered = scorer.signature
    program, example = _trace(scorer, tables, features)
    nodes = {node.name: node for node in program.graph.nodes}
    in_use = (bool(nodes[name].users) for name in program.graph_signature.user_inputs)
    next(in_use)  # the numbers
    vectors, ids, offsets, id_weights, whole, _ = (
        [next(in_use) for _ in tensors] for tensors in example[1:]
    )
    scorer.signature = Signature(
        lookups=list(compress(offered.lookups, vectors)),
        reads_ids=any(chain(ids, offsets, id_weights)),
        whole_tables=list(compress(offered.whole_tables, whole)),
    )
    program, _ = _trace(scorer, tables, features)
    program.example_inputs = None  # they would be saved as a pickle
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this install
    archive = io.BytesIO()  # torch's own writer aborts the process on a full disk
    torch.export.save(program, archive)
    return archive.getvalue(), scorer.signature


def _trace(
    scorer: _Scorer, tables: Sequence[DiscoveredTable], features: ModelFeatures
) -> tuple[torch.export.ExportedProgram, tuple[Any, ...]]:
    """The program for the scorer's signature, and the arguments that it was traced with."""
    example = _example(scorer.signature, tables, features)
    whole = [table for table in tables if table.name in scorer.signature.whole_tables]
    free = {0: torch.export.Dim.DYNAMIC}  # it may be tied to another size, but not to a constant
    shapes = (
        free,
        *([free] * len(tensors) for tensors in example[1:-2]),
        [None if _has_fixed_rows(table) else free for table in whole],
        [free] * len(example[-1]),
    )
    with _symbolic_len(scorer.model):
        program = torch.export.export(scorer, example, dynamic_shapes=shapes)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program, example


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


def _example(
    signature: Signature, tables: Sequence[DiscoveredTable], features: ModelFeatures
) -> tuple[Any, ...]:
    """Arguments for `_Scorer.forward`."""
    sizes = [max(1, round(feature.ids_per_sample)) for feature in features.ids]
    dims = {table.name: table.weight.shape[1] for table in tables}
    vectors = []
    for lookups in signature.lookups:
        height = _EXAMPLE_ROWS * (1 if lookups[0].pooling else sizes[lookups[0].feature])
        vectors.append(torch.zeros(height, sum(dims[lookup.table] for lookup in lookups)))
    bags = list(zip(features.ids, sizes, strict=True)) if signature.reads_ids else []
    whole = [table for table in tables if table.name in signature.whole_tables]
    return (
        torch.zeros(_EXAMPLE_ROWS, features.numeric),
        vectors,
        [torch.zeros(_EXAMPLE_ROWS * size, dtype=torch.int64) for _, size in bags],
        [torch.arange(_EXAMPLE_ROWS) * size for _, size in bags],
        [torch.ones(_EXAMPLE_ROWS * size) for feature, size in bags if feature.weighted],
        [_example_table(table) for table in whole],
        [torch.arange(_EXAMPLE_TABLE_ROWS) for table in whole if table.dynamic],
    )
