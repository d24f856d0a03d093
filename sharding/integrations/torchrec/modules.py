"""The sharded forms of TorchRec's collections. They take and return TorchRec's types."""

from collections.abc import Iterator, Sequence
from typing import Any

import torchrec
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwright.errors import ShardwrightError
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.lookup import Options
from shardwright.sharding.lookup.pooled import PooledLookup
from shardwright.sharding.lookup.sequence import SequenceLookup
from shardwright.sharding.modules.jagged import BatchReader
from shardwright.sharding.modules.sharded import Sharded, TableUse, parameter_of
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.module_weights import ModuleWeights
from shardwright.sharding.weights.parameter import TableParameter

_UNSUPPORTED_OPTIONS = (
    "use_virtual_table",
    "num_embeddings_post_pruning",
    "enable_embedding_update",
)


def _tables(module: Any) -> list[tuple[Any, Any]]:
    """Each table's config, and the module that holds its weight."""
    if isinstance(module, torchrec.EmbeddingBagCollection):
        return [
            (config, module.embedding_bags[config.name])
            for config in module.embedding_bag_configs()
        ]
    return [(config, module.embeddings[config.name]) for config in module.embedding_configs()]


class _Collection(Sharded):
    """What the sharded forms of TorchRec's two collections have in common.

    List it second among the bases: `__class__` can be swapped only for a class of the same layout.
    """

    @staticmethod
    def uses(module: Any) -> Iterator[TableUse]:
        for config, leaf in _tables(module):
            for option in _UNSUPPORTED_OPTIONS:
                if getattr(config, option):
                    raise ShardwrightError(f"table '{config.name}' sets {option}: not supported")
            yield TableUse(leaf, config.name, features=len(config.feature_names))

    def init_weights(self, uninitialised: set[Table]) -> None:
        for config, leaf in _tables(self):
            if parameter_of(leaf).table in uninitialised:
                config.init_fn(leaf.weight)

    def _bind_features(self) -> list[TableParameter]:
        """Record the names of inputs and outputs. Returns the weight that each input reads."""
        tables = _tables(self)
        output_names_by_table = get_embedding_names_by_table([config for config, _ in tables])
        self._input_names = [name for config, _ in tables for name in config.feature_names]
        self._reader = BatchReader(self._input_names)
        self._output_names = [name for names in output_names_by_table for name in names]
        _, first_leaf = tables[0]
        self._device = first_leaf.weight.device
        return [parameter_of(leaf) for config, leaf in tables for _ in config.feature_names]

    def _read(self, batch: Any, *, weighted: bool) -> Features:
        if batch.variable_stride_per_key():
            raise ShardwrightError("a batch with stride_per_key_per_rank is not supported")
        if self.replaces is torchrec.EmbeddingBagCollection and batch.inverse_indices_or_none():
            raise ShardwrightError("a batch with inverse_indices is not supported")
        if weighted and batch.weights_or_none() is None:
            raise ShardwrightError("the collection has is_weighted=True, but the batch no weights")
        return self._reader(batch, weighted=weighted)


class ShardedEmbeddingBagCollection(torchrec.EmbeddingBagCollection, _Collection):  # type: ignore[misc]
    replaces = torchrec.EmbeddingBagCollection

    @staticmethod
    def uses(module: Any) -> Iterator[TableUse]:
        if module.is_weighted() and any(leaf.mode != "sum" for _, leaf in _tables(module)):
            raise ShardwrightError("is_weighted=True needs PoolingType.SUM for every table")
        return _Collection.uses(module)

    def connect(self, path: str, options: Options) -> None:
        means = [
            leaf.mode == "mean" for config, leaf in _tables(self) for _ in config.feature_names
        ]
        self._lookup = PooledLookup(path, ModuleWeights(self._bind_features()), means, options)
        self._dims = [table.dim for table in self._lookup.tables]

    @runs_eagerly
    def forward(self, features: Any) -> Any:
        """A KeyedJaggedTensor gives a KeyedTensor of [samples, sum of dims]. Collective."""
        batch = maybe_td_to_kjt(features, None)
        wait = self._lookup.start(lambda: self._read(batch, weighted=self.is_weighted()))
        return torchrec.KeyedTensor(
            keys=self._output_names, length_per_key=list(self._dims), values=wait().float()
        )


class ShardedEmbeddingCollection(torchrec.EmbeddingCollection, _Collection):  # type: ignore[misc]
    replaces = torchrec.EmbeddingCollection

    def connect(self, path: str, options: Options) -> None:
        self._lookup = SequenceLookup(path, ModuleWeights(self._bind_features()), options)

    @runs_eagerly
    def forward(self, features: Any) -> dict[str, Any]:
        """A KeyedJaggedTensor gives a JaggedTensor of [ids, dim] for each output. Collective."""
        batch = maybe_td_to_kjt(features, None)
        vectors = self._lookup(lambda: self._read(batch, weighted=False))
        jagged_by_name = batch.to_dict()
        return {
            output: torchrec.JaggedTensor(
                values=values.float(),
                lengths=jagged_by_name[name].lengths(),
                weights=jagged_by_name[name].values() if self.need_indices() else None,
            )
            for name, output, values in zip(
                self._input_names, self._output_names, vectors, strict=True
            )
        }


FORMS: Sequence[type[Sharded]] = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
