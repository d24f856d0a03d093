"""The tables of a retrieval model. The dry run reads this, so it needs no torch."""

from shardwright.conf.model_schema import RetrievalModel, TwoTowerModel
from shardwright.sharding.modules.table_config import TableConfig
from shardwright.trainer.data.interactions.files import Side

USER = "user"  # these two name a table, and the feature that reads it
ITEM = "item"


def reads_user_ids(model: RetrievalModel) -> bool:
    """An id that training always leaves out has learnt nothing."""
    return isinstance(model, TwoTowerModel) and model.id_dropout < 1


def id_table(name: str, side: Side, model: RetrievalModel) -> TableConfig:
    rows = side.count if name == ITEM or reads_user_ids(model) else 1
    return TableConfig(name, rows, model.dim, pooling="mean", init_std=model.init_std)


def feature_names(name: str, side: Side) -> list[str]:
    """Of the tables of the users' or the items' features."""
    return [f"{name}_{feature.column}".replace(".", "_") for feature in side.features]


def feature_tables(name: str, side: Side, model: RetrievalModel) -> list[TableConfig]:
    """They start smaller than the ids' tables: a value that many share would make them alike."""
    return [
        TableConfig(table, feature.rows, model.dim, pooling="mean", init_std=model.init_std / 10)
        for table, feature in zip(feature_names(name, side), side.features, strict=True)
    ]
