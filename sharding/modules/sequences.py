"""Several Embedding tables behind one call, which `shard` turns into one all-to-all."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.collection_base import TableCollection
from shardwright.sharding.modules.jagged import BatchReader, Jagged, split_features
from shardwright.sharding.modules.table_config import TableConfig


class JaggedVectors:
    """One feature's vectors, sample after sample. Named like TorchRec's JaggedTensor."""

    def __init__(self, values: Tensor, lengths: Tensor) -> None:
        self._values = values
        self._lengths = lengths

    def values(self) -> Tensor:
        """[ids, dim]."""
        return self._values

    def lengths(self) -> Tensor:
        """[samples]."""
        return self._lengths

    def to_padded_dense(self, desired_length: int, padding_value: float = 0.0) -> Tensor:
        """[samples, desired_length, dim]: each sample's first vectors, and then `padding_value`."""
        lengths = self._lengths[:, None]
        positions = torch.arange(desired_length, device=lengths.device)
        padding = self._values.new_full((1, self._values.shape[1]), padding_value)
        places = (lengths.cumsum(0) - lengths + positions + 1) * (positions < lengths)
        # Unlike indexing, this sums the gradient without the padding's many terms.
        return nn.functional.embedding(places, torch.cat([padding, self._values]), padding_idx=0)


class EmbeddingCollection(TableCollection):
    """Several `nn.Embedding` tables, which map a `JaggedBatch` to a vector for each id.

    >>> items = sw.EmbeddingCollection([sw.TableConfig("item", 500, 16, features=["seen"])])
    >>> batch = sw.JaggedBatch(["seen"], torch.tensor([3, 8, 5]), torch.tensor([2, 1]))
    >>> items(batch)["seen"].values().shape  # [ids, dim]
    torch.Size([3, 16])
    >>> items(batch)["seen"].to_padded_dense(50).shape  # [samples, 50, dim]
    torch.Size([2, 50, 16])

    Nothing is pooled, so neither a table's `pooling` nor a batch's weights count.

    Args:
        tables: a `TableConfig` or a `DynamicTableConfig` for each table.
        device: of the weights. With `"meta"`, nothing is allocated until `shard`.
        dtype: of the weights. By default torch's default.
    """

    def __init__(
        self,
        tables: Sequence[TableConfig],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, device=device, dtype=dtype)
        for name, count in Counter(self.feature_names).items():
            if count > 1:
                raise ShardwrightError(
                    f"the feature '{name}' is read {count} times, but names only one output"
                )

    def _leaf_for(self, table: TableConfig, weight: Tensor) -> nn.Module:
        embedding: nn.Module = nn.Embedding.from_pretrained(weight, freeze=False)
        return embedding

    def embedding(self, name: str) -> nn.Embedding:
        """The module of the table `name`. An output layer may be tied to its weight."""
        return cast(nn.Embedding, self.tables._modules[name])

    def forward(self, batch: Jagged) -> dict[str, JaggedVectors]:
        """The vectors of each feature, by its name.

        Each entry has `values()` [ids, dim], `lengths()` [samples], and
        `to_padded_dense(desired_length, padding_value=0.0)` [samples, desired_length, dim].
        """
        self._refuse_dynamic_tables()
        features = split_features(BatchReader(self.feature_names)(batch, weighted=False))
        return {
            name: JaggedVectors(self.embedding(table.name)(feature.ids), feature.lengths)
            for name, table, feature in zip(
                self.feature_names, self.feature_configs, features, strict=True
            )
        }
