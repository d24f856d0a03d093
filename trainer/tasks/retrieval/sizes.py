"""What a retrieval model holds and computes, for the planner. This needs no torch."""

import math
from itertools import pairwise
from typing import NamedTuple

from shardwright.conf.model_schema import RetrievalModel, SasRecModel, TwoTowerModel
from shardwright.planner.cost.fsdp import linear_shapes
from shardwright.planner.specs.job import DenseModel, Shape, TableSpec
from shardwright.trainer.data.interactions.files import Meta, Side
from shardwright.trainer.tasks.retrieval.tables import ITEM, USER, feature_tables, id_table

# The catalogue is gone through once for so many queries of all ranks, or fewer under a large k.
QUERIES_AT_ONCE = 8192
RANKED_AT_ONCE = 2**21  # queries times k
ITEMS_AT_ONCE = 4096
MAX_K = 10_000
# What a CPU rank holds besides for attention over histories of varying length. Measured.
RAGGED_BYTES = 30_000_000


def scores_at_once(*, on_cpu: bool) -> int:
    return 2**19 if on_cpu else 2**23


def ranking_bytes(dim: int, *, on_cpu: bool) -> int:
    """Of the buffers of a ranking: the queries, a block of items, and their scores."""
    return (
        24 * dim * QUERIES_AT_ONCE + 32 * dim * ITEMS_AT_ONCE + 24 * scores_at_once(on_cpu=on_cpu)
    )


class Load(NamedTuple):
    """The means for one sample."""

    history: float  # items
    queries: float
    pool: float  # the items of a sampled softmax, or 0
    pool_share: float  # of them, since each pass of each rank looks them all up

    @property
    def candidates(self) -> float:
        return self.queries + self.pool_share


def table_specs(config: RetrievalModel, meta: Meta, load: Load) -> tuple[TableSpec, ...]:
    ids = load.history + load.candidates
    if isinstance(config, TwoTowerModel):
        bags = math.ceil(1 + load.candidates)
        described = load.candidates
        users = id_table(USER, meta.users, config).rows
        tables = [
            TableSpec(USER, users, config.dim, 1 - config.id_dropout, features=bags),
            TableSpec(ITEM, meta.items.count, config.dim, ids, features=bags),
        ]
    else:
        described = load.history
        tables = [
            TableSpec(
                ITEM,
                meta.items.count,
                config.dim,
                ids,
                pooled=False,
                projected=0 if load.pool else load.queries,
                summed_logits=not load.pool,
                may_pad=False,
                in_own_collection=True,
            )
        ]
    tables += _feature_specs(USER, meta.users, config, 1)
    tables += _feature_specs(ITEM, meta.items, config, described)
    return tuple(tables)


def _feature_specs(name: str, side: Side, config: RetrievalModel, bags: float) -> list[TableSpec]:
    return [
        TableSpec(table.name, table.rows, table.dim, bags * feature.ids_per_entity, math.ceil(bags))
        for table, feature in zip(feature_tables(name, side, config), side.features, strict=True)
    ]


def dense_model(config: RetrievalModel, meta: Meta, load: Load) -> DenseModel:
    """Its activations leave out the lookups' outputs, which the planner counts by itself."""
    dim = config.dim
    root: tuple[Shape, ...] = tuple(
        (dim, len(side.numeric)) for side in (meta.users, meta.items) if side.numeric
    )
    blocks: tuple[tuple[Shape, ...], ...] = ()
    norm = ((dim, 1),) * 2
    if isinstance(config, TwoTowerModel):
        widths = [dim, *config.hidden, dim] if config.hidden else []
        tower = linear_shapes(list(pairwise(widths)))
        root += (*linear_shapes([(dim, dim)]), *tower, *tower)
        vectors = 1 + load.candidates
        values = vectors * (6 * dim + 2 * sum(widths))
        flops = 6 * (dim**2 + vectors * sum(map(math.prod, tower)))
    else:
        assert isinstance(config, SasRecModel)
        linear = linear_shapes([(dim, 3 * dim), (dim, dim), (dim, 4 * dim), (4 * dim, dim)])
        blocks = ((*linear, *norm, *norm),) * config.layers
        root += ((config.history, dim), *norm, *norm)
        per_item = dim * (24 * config.layers + 20) + 2 * config.history * config.layers
        values = load.history * per_item + 2 * dim * load.pool_share
        flops = 6 * config.layers * load.history * dim * (12 * dim + 4 * config.history)
    return DenseModel(
        parameters=sum(map(math.prod, sum(blocks, root))),
        activation_bytes=4 * values,
        live_bytes=4 * (values + 3 * dim * (load.history + load.candidates)),
        flops=flops + 8 * load.queries * load.pool * dim,
        blocks=blocks,
        root=root,
    )
