"""Sharded modules behave as the ones that they replace."""

import copy

import pytest
import torch
import torchrec
from torch import nn

import shardwright as sw
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS

SGD = sw.TableOptimizer("sgd", lr=0.5)
FLAT, OFFSETS = torch.tensor([4, 0, 9, 9, 2, 0, 7]), torch.tensor([0, 3, 3, 5])


def keyed(weights=None):
    lengths = torch.tensor([2, 0, 1, 3, 1, 0], dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(["c", "b", "a"], FLAT.int(), weights, lengths)


def bags(**options):
    mean = torchrec.PoolingType.SUM if options else torchrec.PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(10, 3, "x", feature_names=["a", "b"]),
        torchrec.EmbeddingBagConfig(12, 5, "y", feature_names=["b", "c"], pooling=mean),
    ]
    return torchrec.EmbeddingBagCollection(tables, **options)


def sequences(**options):
    tables = [
        torchrec.EmbeddingConfig(10, 3, "x", feature_names=["a", "b"]),
        torchrec.EmbeddingConfig(12, 3, "y", feature_names=["b", "c"]),
    ]
    return torchrec.EmbeddingCollection(tables, **options)


def pooled(result):
    assert type(result) is torchrec.KeyedTensor
    assert (result.keys(), result.length_per_key()) == (["a", "b@x", "b@y", "c"], [3, 3, 5, 5])
    return result.values()


def unpooled(result):
    assert list(result) == ["a", "b@x", "b@y", "c"]
    return torch.cat(
        [torch.cat([j.values().flatten(), j.lengths(), j.weights()]) for j in result.values()]
    )


class Named(nn.Embedding):
    def first(self):
        return self(torch.tensor(0))


class Mirrored(sw.EmbeddingBagCollection):
    def read(self, batch):
        return [feature._replace(ids=9 - feature.ids) for feature in super().read(batch)]


def shared_weight():
    pair = nn.ModuleList([nn.Embedding(10, 4), nn.EmbeddingBag(10, 4), nn.Embedding(3, 2)])
    pair[1].weight = pair[0].weight
    return pair


def hooked():
    table = nn.Embedding(10, 4)
    table.register_forward_hook(lambda module, inputs, output: output * 2)
    return table


# How to build a module, and how to call it given learnable weights for FLAT.
CASES = {
    "any shape": (lambda: nn.Embedding(10, 3), lambda m, w: m(FLAT[:6].view(1, 3, 2).mT)),
    "no ids": (lambda: nn.Embedding(10, 3), lambda m, w: m(FLAT[:0].view(0, 2))),
    "a subclass, and a scalar": (lambda: Named(10, 3), lambda m, w: m.first()),
    "int32": (lambda: nn.EmbeddingBag(10, 3), lambda m, w: m(FLAT.int(), OFFSETS.int())),
    "fp64": (lambda: nn.EmbeddingBag(10, 3, dtype=torch.float64), lambda m, w: m(FLAT, OFFSETS)),
    "2-D bags": (
        lambda: nn.EmbeddingBag(10, 3, mode="sum", include_last_offset=True),
        lambda m, w: m(FLAT[:6].view(2, 3), per_sample_weights=w[:6].view(2, 3)),
    ),
    "last offset": (
        lambda: nn.EmbeddingBag(10, 3, include_last_offset=True),
        lambda m, w: m(FLAT, torch.tensor([0, 3, 3, 7])),
    ),
    "weights and padding": (
        lambda: nn.EmbeddingBag(10, 3, mode="sum", padding_idx=-1),
        lambda m, w: m(FLAT, OFFSETS, w),
    ),
    "pretrained padding": (
        lambda: nn.Embedding.from_pretrained(torch.randn(10, 3), freeze=False, padding_idx=9),
        lambda m, w: m(FLAT),
    ),
    "frozen": (
        lambda: nn.EmbeddingBag.from_pretrained(torch.randn(10, 3), mode="sum"),
        lambda m, w: m(FLAT, OFFSETS, w),
    ),
    "one weight, two modules, one idle": (
        shared_weight,
        lambda m, w: m[0](FLAT[:4]) * m[1](FLAT, OFFSETS),
    ),
    "a hook": (hooked, lambda m, w: m(FLAT)),
    "a collection that reads batches its own way": (
        lambda: Mirrored([sw.TableConfig("x", 10, 3, features=["a", "c"])]),
        lambda m, w: m(keyed(w)),
    ),
    "torchrec bags": (
        lambda: nn.Sequential(nn.Sequential(bags())),
        lambda m, w: pooled(m(keyed(w))),
    ),
    "torchrec weighted": (lambda: bags(is_weighted=True), lambda m, w: pooled(m(keyed(w)))),
    "torchrec sequences": (lambda: sequences(need_indices=True), lambda m, w: unpooled(m(keyed()))),
}


def behaves_alike(rank, size, sharding):
    for name, (build, call) in CASES.items():
        torch.manual_seed(0)
        plain = build()
        model = sw.shard(copy.deepcopy(plain), optimizer=SGD, sharding=sharding)
        optimizers = sw.get_fused_optimizers(model), torch.optim.SGD(plain.parameters(), lr=0.5)
        for _ in range(2):
            seen = []
            for module, optimizer in zip((model, plain), optimizers, strict=True):
                weights = torch.linspace(-1, 2, 7, requires_grad=True)
                output = call(module, weights)
                output.sin().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                seen.append({name: (output, weights.grad)})
            torch.testing.assert_close(*seen, atol=1e-5, rtol=0)
        with torch.no_grad():
            assert not call(model.eval(), weights).requires_grad
        optimizers[0].step()
        assert_same_state(sw.full_state_dict(model), plain.state_dict())
        fresh = build().state_dict()
        model.load_state_dict(fresh)
        assert_same_state(sw.full_state_dict(model), fresh, atol=0)


@pytest.mark.parametrize("sharding", KINDS)
@pytest.mark.parametrize("size", [1, 2, slow(3), slow(4)])
def test_modules_behave_alike(pool, size, sharding):
    pool.run(size, behaves_alike, sharding)


def test_a_frozen_table_has_no_optimizer_state():
    table, adam = nn.Embedding.from_pretrained(torch.ones(9, 2)), sw.TableOptimizer("adam", lr=1)
    assert sw.plan(table, optimizer=adam, world_size=1).ranks[0].items["optimizer_state"] == 0
    sw.shard(table, optimizer=adam)
    assert [list(shard.views) for shard in table.weight.table.shards.values()] == [["weight"]]
    assert not table(torch.tensor([1])).requires_grad


def test_a_torchrec_model_on_meta_starts_from_its_init_fn():
    model = sw.shard(bags(device=torch.device("meta")), optimizer=SGD)
    weight = sw.full_state_dict(model)["embedding_bags.y.weight"]
    assert 0.8 * 12**-0.5 < weight.abs().max() <= 12**-0.5 and weight.min() < 0
    assert model.device.type == "cpu"


class Scaled(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] * 2


def with_gradient_hook():
    table = nn.Embedding(3, 2)
    table.weight.register_hook(lambda grad: grad * 0)
    return table


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda: nn.Embedding(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.EmbeddingBag(3, 2, mode="max"), "mode='max'"),
        (lambda: nn.Embedding(3, 2).half(), "float16"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), "parametrised"),
        (lambda: Scaled(3, 2), "Scaled overrides"),
        (with_gradient_hook, "gradient hook"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(build, named):
    model = nn.ModuleDict({"fine": nn.Embedding(3, 2), "odd": build()})
    with pytest.raises(sw.ShardwrightError, match=f"cannot shard 'odd': .*{named}"):
        sw.shard(model, optimizer=SGD)
    assert type(model["fine"]) is nn.Embedding
