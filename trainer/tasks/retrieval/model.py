"""A two-tower model and SASRec. The logit of an item for a query is their dot product."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import RetrievalModel, SasRecModel, TwoTowerModel
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.sharding.modules.sequences import EmbeddingCollection
from shardwright.trainer.data.interactions.files import Meta, Side
from shardwright.trainer.tasks.retrieval.networks import Tower, query_network
from shardwright.trainer.tasks.retrieval.tables import ITEM, USER, feature_tables, id_table


class FeatureBatch(NamedTuple):
    """The features of n users or items."""

    ids: JaggedBatch | None  # n bags a feature
    numbers: Tensor  # [n, numeric features]


class Inputs(NamedTuple):
    """Users with their histories, and candidate items. One lookup serves both."""

    # A sample for each user, with the history as its items, and then one for each candidate.
    ids: JaggedBatch
    lengths: Tensor  # [users], of the histories
    user_features: FeatureBatch
    item_features: FeatureBatch  # of the candidates in a two-tower model, else of the histories


class Vectors(NamedTuple):
    queries: Tensor  # [queries, dim]
    candidates: Tensor  # [candidates, dim]


class FeatureSum(nn.Module):
    """Adds the features of users or items to their vectors."""

    def __init__(self, name: str, side: Side, config: RetrievalModel, device: str | None) -> None:
        super().__init__()
        tables = feature_tables(name, side, config)
        self.bags = EmbeddingBagCollection(tables, device=device) if tables else None
        self.numbers = None
        if side.numeric:
            self.numbers = nn.Linear(len(side.numeric), config.dim, bias=False)
            nn.init.normal_(self.numbers.weight, std=config.init_std / 10)

    def forward(self, vectors: Tensor, features: FeatureBatch) -> Tensor:
        """[n, dim] gives [n, dim]."""
        if self.bags is not None:
            pooled = self.bags(features.ids).to(vectors.dtype)
            vectors = vectors + pooled.unflatten(1, (-1, vectors.shape[1])).sum(1)
        if self.numbers is not None:
            vectors = vectors + self.numbers(features.numbers)
        return vectors


class TwoTower(nn.Module):
    """A query is made of the user's id, features and history. The history reads the item table."""

    def __init__(self, config: TwoTowerModel, meta: Meta, device: str | None = None) -> None:
        """`device` is that of the tables."""
        super().__init__()
        tables = [id_table(USER, meta.users, config), id_table(ITEM, meta.items, config)]
        self.ids = EmbeddingBagCollection(tables, device=device)
        self.user_features = FeatureSum(USER, meta.users, config, device)
        self.item_features = FeatureSum(ITEM, meta.items, config, device)
        self.query = query_network(vars(config))
        self.item_tower = Tower(config.dim, config.hidden)

    @property
    def item_table(self) -> Tensor:
        return self.ids.bag(ITEM).weight

    def forward(self, inputs: Inputs) -> Vectors:
        """One query a user."""
        users, items = self.ids(inputs.ids).float().chunk(2, 1)
        count = len(inputs.lengths)
        histories, candidates = items.split([count, len(items) - count])
        queries = self.query(self.user_features(users[:count], inputs.user_features), histories)
        candidates = self.item_features(candidates, inputs.item_features)
        return Vectors(queries, self.item_tower(candidates))


class SasRec(nn.Module):
    """Features enter the sequence. A candidate's vector is its row of the item table alone."""

    def __init__(self, config: SasRecModel, meta: Meta, device: str | None = None) -> None:
        """`device` is that of the tables."""
        super().__init__()
        self.ids = EmbeddingCollection([id_table(ITEM, meta.items, config)], device=device)
        self.user_features = FeatureSum(USER, meta.users, config, device)
        self.item_features = FeatureSum(ITEM, meta.items, config, device)
        self.query = query_network(vars(config))

    @property
    def item_table(self) -> Tensor:
        return self.ids.embedding(ITEM).weight

    def forward(self, inputs: Inputs) -> Vectors:
        """In training, a query after each item of a history. Else one a user, after the last."""
        items = self.ids(inputs.ids)[ITEM].values().float()
        lengths = inputs.lengths
        count = inputs.ids.stride() - len(lengths)
        histories, candidates = items.split([len(items) - count, count])
        users = self.user_features(
            items.new_zeros(len(lengths), items.shape[1]), inputs.user_features
        )
        queries = self.query(users, self.item_features(histories, inputs.item_features), lengths)
        if not self.training:  # an empty history gets zeros
            with_zeros = torch.cat([queries.new_zeros(1, queries.shape[1]), queries])
            queries = with_zeros.index_select(0, lengths.cumsum(0) * (lengths > 0))
        return Vectors(queries.float(), candidates)


def build_model(config: RetrievalModel, meta: Meta, device: str | None) -> TwoTower | SasRec:
    if isinstance(config, TwoTowerModel):
        return TwoTower(config, meta, device)
    assert isinstance(config, SasRecModel)
    return SasRec(config, meta, device)
