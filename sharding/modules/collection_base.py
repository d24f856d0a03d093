"""What the collections of bags and of sequences have in common: their tables and features."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.jagged import Jagged
from shardwright.sharding.modules.table_config import TableConfig, dynamic_of
from shardwright.sharding.tables.init import Distribution, draw_rows, draw_seed


class TableCollection(nn.Module):
    """Several tables, each read by its features. `tables` holds a module for each."""

    def __init__(
        self,
        tables: Sequence[TableConfig],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not tables:
            raise ShardwrightError("a collection needs at least one table")
        for name, count in Counter(table.name for table in tables).items():
            if count > 1:
                raise ShardwrightError(f"{count} tables are named '{name}'")
            if not name or "." in name:
                raise ShardwrightError(f"a table's name must be text without a dot, not '{name}'")
        self.configs = tuple(tables)
        self.feature_names: list[str] = []
        self.feature_configs: list[TableConfig] = []  # the table that each feature reads
        for table in tables:
            for name in table.features or [table.name]:
                self.feature_names.append(name)
                self.feature_configs.append(table)
        self.seed = draw_seed()
        self.tables = nn.Module()
        for table in tables:
            weight_device = "meta" if dynamic_of(table) else device
            weight = torch.empty(table.rows, table.dim, device=weight_device, dtype=dtype)
            if not weight.is_meta:
                for start, block in self._initial_rows(table, weight.device):
                    weight[start : start + len(block)] = block
            # Not add_module, which refuses names such as "type" that are also methods of Module.
            self.tables._modules[table.name] = self._leaf_for(table, weight)

    def _leaf_for(self, table: TableConfig, weight: Tensor) -> nn.Module:
        """The module that holds a table's `weight`."""
        raise NotImplementedError

    def initial(self, table: TableConfig, seed: int) -> tuple[Distribution, int]:
        """The distribution and the seed of a table's initial values."""
        digest = hashlib.blake2b(f"{seed}/{table.name}".encode(), digest_size=8).digest()
        bound = table.init_std * 3**0.5
        return Distribution("uniform", -bound, 2 * bound), int.from_bytes(digest)

    def _initial_rows(
        self, table: TableConfig, device: torch.device
    ) -> Iterator[tuple[int, Tensor]]:
        """A table's initial values in blocks: a block's first row, and its [block rows, dim]."""
        distribution, seed = self.initial(table, self.seed)
        return draw_rows(distribution, seed, (0, table.rows), table.dim, device)

    def prefetch(self, batch: Jagged) -> None:
        """Send the ids of a later batch now, and start to fetch its uncached rows. Collective.

        >>> loss = loss_of(bags(batch))
        >>> bags.prefetch(next_batch)
        >>> loss.backward()

        It changes no result. If any rank then looks up another batch, or has changed this one, the
        ids are sent afresh. A bad batch raises at its lookup. The last two prefetches are kept.
        """

    def _refuse_dynamic_tables(self) -> None:
        for table in self.configs:
            if dynamic_of(table):
                raise ShardwrightError(
                    f"table '{table.name}' is dynamic: call shard() on the model"
                )
