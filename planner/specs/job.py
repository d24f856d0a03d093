"""What is to be trained, as far as planning needs to know."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal, get_args

from shardwright.errors import ShardwrightError, suggest

Kind = Literal["table_wise", "row_wise", "column_wise", "grid", "replicated"]
Tier = Literal["host", "disk"]  # what lies behind a table's cache
Backing = Literal["device", "host", "disk"]  # where all rows of a table lie
Eviction = Literal["lru", "lfu"]
Shape = tuple[int, int]  # the rows and columns of a dense parameter
KINDS: tuple[Kind, ...] = get_args(Kind)
WHOLE_ROWS: tuple[Kind, ...] = ("table_wise", "row_wise")

MAX_ROWS = 2**40
MAX_DIM = 2**20
MAX_POOLING = 2**20
MAX_TABLES = 100_000
MAX_RANKS = 2**14

SAMPLES_PER_RANK = 512  # assumed where no batch size is given
_ROWS_AT_ONCE = 1024
_IDS_AT_ONCE = 2**18

# Tables of up to this many rows sum their gradients in a dense buffer: see docs/optimizers.md.
DENSE_ROWS = 4096
MOST_HELD_PASSES = 16  # whose ids and gradients our kernels keep, before they sum by row


@dataclass(frozen=True)
class Update:
    """What a table's optimizer holds and does."""

    name: str = "rowwise_adagrad"
    momentum: bool = False
    all_rows: bool = False  # every step visits every row, not only those looked up
    plain: bool = True  # no weight decay
    dense_rows: int = DENSE_ROWS

    @property
    def state_per_value(self) -> int:
        """The numbers of optimizer state for each weight."""
        if self.name in ("adam", "lamb"):
            return 2
        return 1 if self.name == "adagrad" or self.momentum else 0

    @property
    def state_per_row(self) -> int:
        return int(self.name == "rowwise_adagrad")


@dataclass(frozen=True)
class Skew:
    """In a sample, `ids` ids touched `rows` rows, a number that goes as ids**growth."""

    ids: int
    rows: int
    growth: float
    hottest: float  # the most frequent id's share
    thinned: tuple[float, ...] = ()  # the rows that 1, 2, 4 and so on of those ids touch
    exponent: float | None = None  # of Zipf's law, where that was stated and no sample was taken

    def distinct(self, ids: float) -> float:
        """The rows that this many ids touch: a power law between the sizes that are known."""
        if ids >= self.ids or not self.thinned:
            return float(self.rows * (ids / self.ids) ** self.growth)
        if ids <= 1:
            return ids
        level = int(ids).bit_length() - 1
        below = self.thinned[level]
        size, above = self.ids, float(self.rows)
        if level + 1 < len(self.thinned):
            size, above = 2 ** (level + 1), self.thinned[level + 1]
        return float(below * (above / below) ** math.log(ids / 2**level, size / 2**level))


@dataclass(frozen=True)
class Dynamic:
    """The settings of a table that gives rows to keys as they come."""

    admit_after: int = 1  # occurrences of a key
    eviction: Eviction | None = None
    expire_after: int | None = None  # steps without a lookup

    def __post_init__(self) -> None:
        if self.expire_after is not None and not 1 <= self.expire_after < 2**31:
            raise ShardwrightError(f"expire_after must be 1 or more, not {self.expire_after}")
        if self.eviction not in (None, *get_args(Eviction)):
            raise ShardwrightError(f"eviction must be 'lru', 'lfu' or None, not {self.eviction!r}")
        if not 1 <= self.admit_after < 2**31:
            raise ShardwrightError(f"admit_after must be 1 or more, not {self.admit_after}")

    def rows_for(self, height: int, table_rows: int) -> int:
        """The rows that a stripe holds. Without eviction, more than its share of the keys."""
        if self.eviction:
            return height
        return min(table_rows, height + room_for_keys(height))


def room_for_keys(rows: int) -> int:
    """The keys beyond its `rows` that hashing may send a stripe: about seven deviations."""
    return 7 * math.isqrt(rows) + 24


@dataclass(frozen=True)
class TableSpec:
    """One embedding table, and how it is used."""

    name: str
    rows: int
    dim: int
    pooling: float = 1.0  # ids a sample, over all features that read the table
    features: int = 1
    pooled: bool = True  # False: a vector for each id, as from nn.Embedding
    projected: float = 0  # vectors a sample that an output layer multiplies with the whole table
    update: Update | None = Update()  # None: frozen
    weight_bytes: int = 4  # 2 for bf16, whose lower halves count as optimizer state
    skew: Skew | None = None  # None: all rows are equally likely
    kinds: tuple[Kind, ...] = KINDS
    ranks: tuple[int, ...] | None = None  # those that may hold it
    group: str | None = None  # the tables of a group lie whole on one rank
    dynamic: Dynamic | None = None  # `rows` is then its capacity
    cache_rows: int | None = None  # it lies on the host or on disk, with this many rows cached
    backing: Backing | None = None  # None: the planner's choice, or disk if it has `cache_rows`
    may_pad: bool = True  # it may have a padding_idx, which unless `pooled` bars a fused update
    in_own_collection: bool = False  # it may then be dynamic or cached, even if not `pooled`
    summed_logits: bool = False  # the owners reduce its `projected` logits, a block at a time

    @property
    def remapped(self) -> bool:
        """Whether a row's place in memory has to be looked up."""
        return self.dynamic is not None or self.tier is not None

    @property
    def tier(self) -> Tier | None:
        """What lies behind its cache, if it has one or is to get one."""
        if self.backing is None:
            return None if self.cache_rows is None else "disk"
        return None if self.backing == "device" else self.backing

    @property
    def open_kinds(self) -> tuple[Kind, ...]:
        """Those of `kinds` that it can take: a remapped table keeps its rows whole."""
        return tuple(kind for kind in self.kinds if kind in WHOLE_ROWS or not self.remapped)

    def obstacle_to_remapping(self) -> str | None:
        """Why it can be neither dynamic nor cached."""
        if not set(self.kinds) & set(WHOLE_ROWS):
            return f"it must then be table_wise or row_wise, not {' or '.join(self.kinds)}"
        if self.update and self.update.all_rows:
            return "its optimizer moves all rows in every step. Set lazy=true for it"
        if self.projected:
            return "an output layer multiplies with all its rows"
        if not (self.pooled or (self.in_own_collection and not self.may_pad)):
            return "only tables of bags, and those of Shardwright's EmbeddingCollection, can be"
        return None

    def distinct(self, ids: float) -> float:
        """How many rows this many ids are expected to touch. Uniform ids touch the most."""
        most = float(min(self.rows, ids))
        if self.skew is not None:
            return min(most, self.skew.distinct(ids))
        if most <= 1:
            return most
        return -self.rows * math.expm1(ids * math.log1p(-1 / self.rows))

    def __post_init__(self) -> None:
        for key, value, most in (("rows", self.rows, MAX_ROWS), ("dim", self.dim, MAX_DIM)):
            if not 1 <= value <= most:
                raise ShardwrightError(
                    f"table '{self.name}': {key} must be from 1 to {most:,}, not {value:,}"
                )
        if not (math.isfinite(self.pooling) and 0 <= self.pooling <= MAX_POOLING):
            raise ShardwrightError(
                f"table '{self.name}': pooling must be from 0 to {MAX_POOLING:,}, "
                f"not {self.pooling}"
            )


@dataclass(frozen=True)
class DenseModel:
    """The part of the model outside its tables. Every rank holds it whole, unless `sharded`."""

    parameters: int = 0
    bytes_per_parameter: float = 16  # weight, gradient and optimizer state
    bucket_bytes: float = 4  # a parameter, in a buffer that sums gradients
    activation_bytes: float = 0  # a sample, besides the lookups' output and its gradient
    kernel_activation_bytes: float | None = None  # the same where our CPU kernels serve, if known
    buffers: tuple[int, ...] = ()  # a sample's bytes of each tensor that a pass allocates, if known
    scratch: tuple[int, ...] = ()  # likewise of each layer's output, where our MLP kernels serve
    flops: float = 0  # a sample, forward and backward
    overlapped_flops: float = 0  # those of them that run while vectors and gradients travel
    mlp_flops: float = 0  # those of them in which our MLP kernels skip zeros
    pairs: int = 0  # of a sample's vectors, whose dot products it takes
    precision: str = "fp32"  # of its matrix products
    update_sweeps: float = 8  # the optimizer's reads and writes of each parameter
    update_calls: float = 1  # the optimizer's torch ops for each parameter tensor
    # These four are for accelerators, where a freed tensor makes room for the next.
    live_bytes: float = 0  # a sample: the most that is alive at once, with the lookups' output
    waiting_bytes: float = 0  # a sample: what is alive while vectors and gradients travel
    cast_bytes: float = 0  # a parameter: its copy under autocast
    update_bytes: int = 0  # the optimizer's temporaries
    # These three are for FSDP2.
    sharded: bool = False
    blocks: tuple[tuple[Shape, ...], ...] = ()  # the parameters of each, in the order of forward
    root: tuple[Shape, ...] = ()  # those in no block

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The values of each of its parameter tensors."""
        return tuple(rows * columns for rows, columns in chain(self.root, *self.blocks))


@dataclass(frozen=True)
class Loading:
    """The time that building batches takes, in calls of a small torch op."""

    read_calls: float = 0  # however many rows are read at once
    sample_calls: float = 0


@dataclass(frozen=True)
class Job:
    """Tables, dense model and batch."""

    tables: tuple[TableSpec, ...]
    batch_size: int  # global, over all ranks and accumulation steps
    accumulation_steps: int = 1
    dense: DenseModel = field(default_factory=DenseModel)
    data_bytes: int = 0
    loading: Loading = field(default_factory=Loading)
    library_bytes: int = 0  # of code and buffers, beyond the hardware's `runtime_bytes`
    ddp_library_bytes: int = 0  # more of those, where DistributedDataParallel is used
    fused_kernels: bool = True  # whether they serve the tables that they can
    holds_passes: bool = True  # they are our C kernels, not FBGEMM's: see `Traffic.held`
    weighted_ids: bool = False  # each id travels with a weight
    wire_bytes: int = 4  # of one exchanged value
    reads_gradients: bool = False  # clipping or loss scaling looks at gradients before the step
    saves_a_copy: bool = False  # checkpoints are written in the background
    uniform_shards: bool = False  # for TorchRec: equal stripes on all ranks, widths of 4 n
    sparse_exchange: bool = True  # False for TorchRec, where each stripe answers for every bag
    compiled_router: bool = True  # our C or Triton. False: torch ops, which need more memory
    prefetches: bool = False  # the loop sends the next batch's ids early, where that pays
    streams: bool = False  # it does so on a stream of its own, which pays on an accelerator
    replicas: int = 1  # shard groups, as the cluster's: each holds all tables, and shares the batch

    @cached_property
    def table_values(self) -> int:
        return sum(table.rows * table.dim for table in self.tables)

    @cached_property
    def id_bytes(self) -> int:
        """Of an id in a message, with its weight. The tables are taken to be in one module."""
        wide = any(table.dynamic or table.rows > 2**31 for table in self.tables)
        return (8 if wide else 4) + self.id_weight_bytes

    @property
    def id_weight_bytes(self) -> int:
        return 4 if self.weighted_ids else 0

    @cached_property
    def least_ranks(self) -> int:
        """That a shard group needs, to have every rank that a table is pinned to."""
        return max((max(table.ranks) + 1 for table in self.tables if table.ranks), default=1)

    @cached_property
    def cached(self) -> bool:
        """Whether any table has a cache."""
        return any(table.cache_rows is not None for table in self.tables)

    @cached_property
    def outputs(self) -> float:
        """The values that all lookups return for a sample."""
        return sum(t.dim * (t.features if t.pooled else t.pooling) for t in self.tables)

    @cached_property
    def group_batch(self) -> int:
        """Samples in a step, over the ranks of one shard group."""
        return math.ceil(self.batch_size / self.replicas)

    @property
    def micro_batch(self) -> int:
        """Samples in one forward pass, over the ranks of one shard group."""
        return math.ceil(self.group_batch / self.accumulation_steps)


def rows_built_at_once(tables: Iterable[TableSpec]) -> int:
    """A rank's loader builds the batches of as many steps as fit in this many rows."""
    ids = sum(table.pooling for table in tables)
    return int(min(_ROWS_AT_ONCE, _IDS_AT_ONCE / max(ids, 1)))


def allowed_kinds(sharding: str) -> tuple[Kind, ...]:
    """The kinds that a `sharding` setting leaves open."""
    if sharding == "auto":
        return KINDS
    for kind in KINDS:
        if kind == sharding:
            return (kind,)
    raise ShardwrightError(
        f"unknown sharding '{sharding}'. {suggest(str(sharding), ['auto', *KINDS])}"
    )
