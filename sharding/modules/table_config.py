"""The settings of a collection's tables. They need no torch, so the dry run can use them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic, Eviction, TableSpec


@dataclass(frozen=True)
class TableConfig:
    """One table of an `EmbeddingBagCollection` or an `EmbeddingCollection`.

    >>> sw.TableConfig("item", 10**6, 64, features=["seen", "next"], pooling="mean")

    Attributes:
        name: unique in its collection, and without a dot.
        rows: the number of ids, which run from 0 to `rows - 1`.
        dim: the length of each id's vector.
        features: the keys of a batch that read this table. By default one, named like the table.
        pooling: how an `EmbeddingBagCollection` joins the vectors of a bag: `sum` or `mean`.
        init_std: the deviation of the initial values, which are uniform with mean 0.
        ids_per_sample: the mean number of ids in a sample, as a hint for the planner.
    """

    name: str
    rows: int
    dim: int
    _: KW_ONLY
    features: Sequence[str] = ()
    pooling: Literal["sum", "mean"] = "sum"
    init_std: float = 0.01
    ids_per_sample: float | None = None

    def __post_init__(self) -> None:
        TableSpec(self.name, self.rows, self.dim)  # checks the sizes
        if self.pooling not in ("sum", "mean"):
            raise ShardwrightError(
                f"table '{self.name}': pooling must be 'sum' or 'mean', not {self.pooling!r}"
            )


@dataclass(frozen=True)
class DynamicTableConfig(TableConfig):
    """A table that gives each 64-bit key a row of its own when training first meets it.

    >>> sw.DynamicTableConfig("user", 10**6, 16, admit_after=2, eviction="lru")

    It takes the arguments of `TableConfig` too, and `rows` is its capacity. Under `eval()` or
    `no_grad()` nothing is inserted. The table works once `shard` has been called, also in a single
    process.

    Attributes:
        admit_after: 3 gives a key a row at its third occurrence: exactly, once earlier steps have
            seen it `admit_after - 1` times. Until then the key counts as zeros.
        eviction: which key a full table drops: the least recently used (`lru`) or the least often
            used (`lfu`). With None, a full table raises.
        expire_after: 1000 drops a key that so many steps have not seen, within an eighth as many
            more.
    """

    _: KW_ONLY
    admit_after: int = 1
    eviction: Eviction | None = None
    expire_after: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        dynamic_of(self)  # checks the settings


def dynamic_of(table: TableConfig) -> Dynamic | None:
    """The admission and eviction settings of a dynamic table, or None for an ordinary one."""
    if isinstance(table, DynamicTableConfig):
        return Dynamic(table.admit_after, table.eviction, table.expire_after)
    return None
