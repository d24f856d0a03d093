"""The model, data and settings that each framework's job shares with the plain reference."""

import torch
from torch import nn

import shardwright as sw

BATCH, STEPS_AN_EPOCH, CLIP = 12, 3, 0.05
ADAM = {"lr": 0.02, "eps": 1e-3}
RULE = sw.TableOptimizer("adam", lazy=False, **ADAM)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.tags = nn.Embedding(20, 4), nn.EmbeddingBag(30, 4)
        self.head = nn.Linear(8, 1)

    def forward(self, users, tags, labels):
        vectors = torch.cat([self.users(users), self.tags(tags)], 1)
        return nn.functional.mse_loss(self.head(vectors).squeeze(1), labels)


def rows():
    torch.manual_seed(1)
    count = BATCH * STEPS_AN_EPOCH
    columns = torch.randint(20, (count,)), torch.randint(30, (count, 3)), torch.rand(count)
    return torch.utils.data.TensorDataset(*columns)


def optimizer_of(model):
    dense = torch.optim.Adam(sw.dense_parameters(model), **ADAM)
    return sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def trained_plainly(epochs):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    scheduler = schedule(optimizer)
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(rows(), BATCH):
            model(*batch).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model.state_dict()
