"""From users and items, as numbers, to a model's inputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.conf.model_schema import RetrievalModel, TwoTowerModel
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.data.interactions.log import Entities, InteractionLog
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.retrieval.model import FeatureBatch, Inputs
from shardwright.trainer.tasks.retrieval.samples import Histories
from shardwright.trainer.tasks.retrieval.tables import ITEM, USER, feature_names

NONE: Integers = np.empty(0, np.int64)
NO_HISTORIES = Histories(NONE, np.empty(0, bool), Lists(NONE, NONE))


class TrainingBatch(NamedTuple):
    """Its candidates are a target for each query, and then a sampled softmax's pool, if any."""

    inputs: Inputs
    targets: Tensor  # [queries]
    log_chances: Tensor | None  # [candidates]: of being in the pool


class RankingBatch(NamedTuple):
    inputs: Inputs
    rows: Tensor  # [users]: their numbers among the task's rows


def model_inputs(
    log: InteractionLog, config: RetrievalModel, histories: Histories, candidates: Integers
) -> Inputs:
    users, with_id, items = histories
    bags = {
        ITEM: Lists(
            np.concatenate([items.values, candidates]),
            np.concatenate([items.lengths, np.ones_like(candidates)]),
        )
    }
    described = items.values
    if isinstance(config, TwoTowerModel):
        bags[USER] = Lists(users[with_id], np.concatenate([with_id, np.zeros_like(candidates)]))
        described = candidates
    return Inputs(
        ids=_jagged(bags),
        lengths=torch.from_numpy(items.lengths),
        user_features=feature_batch(USER, log.users, users),
        item_features=feature_batch(ITEM, log.items, described),
    )


def feature_batch(name: str, entities: Entities, numbers: Integers) -> FeatureBatch:
    """Of the users or the items, which `name` tells apart."""
    ids, values = entities.features(numbers)
    bags = dict(zip(feature_names(name, entities.side), ids, strict=True))
    return FeatureBatch(_jagged(bags) if bags else None, torch.from_numpy(values))


def _jagged(bags: dict[str, Lists]) -> JaggedBatch:
    values, lengths = (
        torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*bags.values(), strict=True)
    )
    return JaggedBatch(list(bags), values, lengths)
