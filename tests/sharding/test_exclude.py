"""`exclude=` keeps modules plain, and they train as dense ones."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.support.reference import assert_same_state

SGD = sw.TableOptimizer("sgd", lr=0.1)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(20, 4)
        self.positions = nn.Embedding(3, 4)
        self.extra = nn.Sequential(Scaled(20, 4))

    def forward(self, ids):
        vectors = self.items(ids) + self.positions.weight.unsqueeze(0) + self.extra(ids)
        return vectors.sin().mean()


def train(rank, size):
    torch.manual_seed(0)
    plain = Net()
    torch.manual_seed(rank)
    model = Net()
    exclude = ["extra", model.positions]
    plan = sw.plan(model, optimizer=SGD, world_size=size, sharding="row_wise", exclude=exclude)
    assert [table.name for table in plan.tables] == ["items"]
    wrapped = DistributedDataParallel(sw.shard(model, optimizer=SGD, plan=plan, exclude=exclude))
    dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.1)
    optimizers = [sw.get_fused_optimizers(model), dense, torch.optim.SGD(plain.parameters(), 0.1)]
    for step in range(5):
        ids = torch.randint(20, (6, 3), generator=torch.Generator().manual_seed(step))
        wrapped(ids[rank::size]).backward()
        plain(ids).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("size", [2, 3])
def test_matches_plain_pytorch(pool, size):
    pool.run(size, train)


def test_an_excluded_table_on_the_meta_device_gets_values():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Net()
    sw.shard(model, optimizer=SGD, exclude=["extra.0", "positions"])
    assert type(model.positions) is nn.Embedding and model.positions.weight.all()
    # Memory that nothing has written is seldom zero either, so check the spread of N(0, 1).
    assert model.extra[0].weight.std().item() == pytest.approx(1, abs=0.3)


def tied():
    model = Net()
    model.positions = nn.Embedding(20, 4)
    model.positions.weight = model.items.weight
    return model


def collection(device=None):
    return nn.Sequential(sw.EmbeddingBagCollection([sw.TableConfig("a", 3, 2)], device=device))


@pytest.mark.parametrize(
    ("build", "exclude", "message"),
    [
        (Net, [], r"cannot shard 'extra.0'.*pass exclude=\['extra.0'\]"),
        (Net, ["position"], "Did you mean 'positions'"),
        (Net, "extra", "must be a list"),
        (Net, [nn.Embedding(2, 2)], "type Embedding, which is no module of the model"),
        (tied, ["extra", "positions"], "shares its weight with 'items'"),
        (collection, ["0.tables.a"], "one table of a collection"),
        (lambda: collection("meta"), ["0"], "its tables need values"),
    ],
)
def test_mistakes_are_refused(build, exclude, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.shard(build(), optimizer=SGD, exclude=exclude)
