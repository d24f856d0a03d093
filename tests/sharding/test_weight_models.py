"""Recommenders written as the field writes them train under the README's lines, with no edit."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchrec
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS

USERS, ITEMS, DIM, LENGTH = 7, 12, 8, 4


def bpr_loss(users, positives, negatives):
    return -F.logsigmoid((users * positives).sum(1) - (users * negatives).sum(1)).mean()


class LightGCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, DIM), nn.Embedding(ITEMS, DIM)
        self.layer_weights = nn.Parameter(torch.ones(3) / 3)
        edges = (torch.rand(USERS + ITEMS, USERS + ITEMS) < 0.2).float()
        self.adjacency = ((edges + edges.T) / 8).to_sparse()

    def forward(self, users, items, history):
        layers = [torch.cat([self.users.weight, self.items.weight], dim=0)]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.adjacency, layers[-1]))
        mixed = torch.stack(layers, dim=-1) @ self.layer_weights
        all_users, all_items = torch.split(mixed, [USERS, ITEMS])
        loss = bpr_loss(all_users[users], all_items[items], all_items[history[:, 0]])
        return loss + 0.01 * (torch.norm(self.users(users)) + torch.norm(self.items(items)))


class BERT4Rec(nn.Module):
    """The last row stands for a masked item, and is not scored."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIM, padding_idx=0)
        self.positions = nn.Embedding(LENGTH, DIM)
        self.encoder = nn.TransformerEncoderLayer(DIM, 2, 16, dropout=0, batch_first=True)
        self.output_bias = nn.Parameter(torch.zeros(ITEMS - 1))

    def forward(self, users, items, history):
        vectors = self.items(history.masked_fill(history % 3 == 1, ITEMS - 1))
        vectors *= self.items.embedding_dim**0.5
        vectors += self.positions.weight.unsqueeze(0)
        candidates = self.items.weight[: ITEMS - 1]
        logits = self.encoder(vectors).matmul(candidates.transpose(0, 1)) + self.output_bias
        penalty = sum(torch.norm(parameter) for parameter in self.items.parameters())
        return F.cross_entropy(logits.view(-1, ITEMS - 1), history.view(-1)) + 0.01 * penalty


def batch_of(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    sizes = [(USERS, [3]), (ITEMS, [3]), (ITEMS - 1, [3, LENGTH])]
    return [torch.randint(high, shape, generator=generator) for high, shape in sizes]


def train_beside_plain(rank, size, kind, sharding):
    torch.manual_seed(0)
    plain = kind()
    start = copy.deepcopy(plain.state_dict())
    model = sw.shard(
        copy.deepcopy(plain),
        optimizer=sw.TableOptimizer("adam", lr=0.01, eps=1e-3, lazy=False),
        sharding=sharding,
    )
    optimizers = [
        sw.get_fused_optimizers(model),
        torch.optim.Adam(sw.dense_parameters(model), lr=0.01, eps=1e-3),
        torch.optim.Adam(plain.parameters(), lr=0.01, eps=1e-3),
    ]
    wrapped = DistributedDataParallel(model)
    for step in range(5):
        wrapped(*batch_of(rank, step)).backward()
        (sum(plain(*batch_of(other, step)) for other in range(size)) / size).backward()
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, plain)]
        torch.testing.assert_close(*norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())
    assert (plain.items.weight - start["items.weight"]).abs().max() > 0.01


@pytest.mark.parametrize("kind", [LightGCN, BERT4Rec])
@pytest.mark.parametrize("size", [2, slow(3)])
def test_a_recommender_matches_plain_pytorch(pool, size, kind):
    for sharding in KINDS:
        pool.run(size, train_beside_plain, kind, sharding)


def with_a_padding_row(weight):
    nn.init.constant_(weight, 0.5)
    with torch.no_grad():
        weight[0].zero_()
        weight[[2, 5]] = torch.arange(4.0)
        weight.mul_(2)


INIT_FNS = {
    "rows": with_a_padding_row,
    "pretrained": lambda weight: weight.data.copy_(torch.arange(36.0).view(9, 4)),
    "drawn": lambda weight: nn.init.trunc_normal_(weight, mean=1, std=0.1, a=0.9, b=1.1),
}


def initial_state(rank, size, device, sharding):
    torch.manual_seed(rank)
    configs = [
        torchrec.EmbeddingBagConfig(9, 4, name, feature_names=[name], init_fn=init_fn)
        for name, init_fn in INIT_FNS.items()
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
    if sharding:
        sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1), sharding=sharding)
    return sw.full_state_dict(bags)


def test_torchrecs_init_fn_runs_on_tables_from_the_meta_device(pool):
    expected = initial_state(0, 1, "cpu", None)
    drawn = initial_state(0, 1, "meta", "table_wise")["embedding_bags.drawn.weight"]
    assert (drawn - 1).abs().max() <= 0.1 and len(drawn.unique()) == 36
    expected["embedding_bags.drawn.weight"] = drawn
    for sharding in KINDS:
        for state in pool.run(3, initial_state, "meta", sharding):
            assert_same_state(state, expected, atol=1e-6)
