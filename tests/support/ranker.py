"""One model that has all that the manual's table of what works with what names, and its reference.

It has an op on a weight, and may have a dynamic table. Its gradients are always clipped.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwright as sw
from shardwright.sharding.tables.init import draw_for_keys

BATCH, STEPS_AN_EPOCH, CLIP, TAGS = 12, 3, 0.05, 30
ADAM = {"lr": 0.02, "eps": 1e-3}
ADAGRAD = {"lr": 0.1, "eps": 1e-3}
RULES = {
    "users": sw.TableOptimizer("adam", lazy=False, **ADAM),
    "tags": sw.TableOptimizer("adagrad", **ADAGRAD),
}


class Ranker(nn.Module):
    """Without `dynamic`, row k of `tags` starts as the dynamic table's key k would."""

    def __init__(self, dynamic):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(20, 4)
        self.head = nn.Linear(8, 1)
        kind = sw.DynamicTableConfig if dynamic else sw.TableConfig
        config = kind("tags", 200 if dynamic else TAGS, 4, init_std=0.3)
        self.bags = sw.EmbeddingBagCollection([config])
        if not dynamic:
            first = draw_for_keys(*self.bags.initial(config, self.bags.seed), np.arange(TAGS), 4)
            self.bags.bag("tags").weight.data.copy_(first)

    def forward(self, users, tags, labels):
        lengths = torch.full_like(users, tags.shape[1])
        pooled = self.bags(sw.JaggedBatch(["tags"], tags.flatten(), lengths))
        outputs = self.head(torch.cat([self.users(users), pooled], 1)).squeeze(1)
        return nn.functional.mse_loss(outputs, labels) + 0.01 * self.users.weight.pow(2).sum()


def rows():
    torch.manual_seed(1)
    count = BATCH * STEPS_AN_EPOCH
    columns = torch.randint(20, (count,)), torch.randint(TAGS, (count, 3)), torch.rand(count)
    return TensorDataset(*columns)


def optimizer_of(model):
    dense = torch.optim.Adam(sw.dense_parameters(model), **ADAM)
    return sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def trained_plainly(epochs):
    model = Ranker(dynamic=False)
    optimizers = [
        torch.optim.Adam([model.users.weight, *model.head.parameters()], **ADAM),
        torch.optim.Adagrad(model.bags.parameters(), **ADAGRAD),
    ]
    schedulers = list(map(schedule, optimizers))
    for _ in range(epochs):
        for batch in DataLoader(rows(), BATCH):
            model.zero_grad()
            model(*batch).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
            for each in (*optimizers, *schedulers):
                each.step()
    return dict(model.state_dict())


def assert_trained(state, epochs):
    """`state` is a `full_state_dict` of the model."""
    expected = trained_plainly(epochs)
    if "bags.tables.tags.keys" in state:
        keys = expected["bags.tables.tags.keys"] = rows().tensors[1].unique()
        expected["bags.tables.tags.weight"] = expected["bags.tables.tags.weight"][keys]
    torch.testing.assert_close(dict(state), expected, atol=1e-5, rtol=0)
