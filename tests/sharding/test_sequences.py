"""`EmbeddingCollection` against plain PyTorch."""

import random
from itertools import pairwise

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.sharding.comm.communicator import Communicator
from tests.support.reference import RowwiseAdagrad, assert_same_state
from tests.support.scenario import KINDS

KEYS = ["next", "unused", "tags", "seen"]
ROWS = 300
SAMPLES = 6
RULE = sw.TableOptimizer("rowwise_adagrad", lr=0.1, eps=1e-3)


def collection(kind=sw.TableConfig, device=None):
    torch.manual_seed(0)
    tables = [kind("item", ROWS, 6, features=["seen", "next"], init_std=0.5), kind("tags", ROWS, 3)]
    return sw.EmbeddingCollection(tables, device=device)


def batch_of(step, samples):
    """Ids repeat, and some lists are empty."""
    rng = random.Random(step)
    lists = [
        [[int(ROWS ** rng.random()) - 1 for _ in range(rng.randrange(4))] for _ in range(SAMPLES)]
        for _ in KEYS
    ]
    chosen = [of_key[sample] for of_key in lists for sample in samples]
    values = torch.tensor([value for ids in chosen for value in ids], dtype=torch.int64)
    return sw.JaggedBatch(KEYS, values, torch.tensor(list(map(len, chosen)), dtype=torch.int32))


def loss_of(vectors):
    seen, following = (vectors[name].to_padded_dense(2) for name in ("seen", "next"))
    return (seen.cumsum(1) * following).sin().sum() + vectors["tags"].values().cos().sum()


def train(model, optimizer, rank=0, size=1):
    samples = range(SAMPLES)[rank :: max(1, size - 1)] if rank < max(1, size - 1) else ()
    batches = [batch_of(step, samples) for step in range(6)]
    for batch, following in pairwise(batches):
        loss = loss_of(model(batch)) * size
        model.prefetch(following)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(rank, size, sharding, constraints=None, folder=None):
    """The last rank has no samples."""
    model = collection(device="meta")
    disk = constraints and "1GiB"
    plan = sw.plan(
        model,
        optimizer=RULE,
        world_size=size,
        sharding=sharding,
        batch_size=SAMPLES,
        constraints=constraints,
        disk_per_rank=disk,
    )
    sw.shard(model, optimizer=RULE, plan=plan, disk_dir=folder)
    train(model, sw.get_fused_optimizers(model), rank, size)
    return sw.full_state_dict(model)


@pytest.fixture(scope="module")
def expected():
    model = collection()
    train(model, RowwiseAdagrad(model.parameters(), lr=0.1, eps=1e-3))
    return model.state_dict()


def test_unsharded_it_gives_each_ids_row():
    model, batch = collection(), batch_of(0, range(SAMPLES))
    vectors = model(batch)
    assert list(vectors) == ["seen", "next", "tags"]
    for name, table in (("seen", "item"), ("next", "item"), ("tags", "tags")):
        rows = model.embedding(table).weight[batch[name].values()]
        assert vectors[name].values().equal(rows)
        assert vectors[name].lengths().tolist() == batch[name].lengths().tolist()
        padded = nn.utils.rnn.pad_sequence(rows.split(batch[name].lengths().tolist()), True, -1)
        assert vectors[name].to_padded_dense(2, -1).equal(padded[:, :2])


@pytest.mark.parametrize("sharding", KINDS)
def test_sharded_it_equals_itself_unsharded(pool, expected, sharding):
    assert_same_state(pool.run(3, sharded, sharding)[0], expected)


def test_a_cached_table_equals_the_unsharded_one(pool, expected, tmp_path):
    constraints = {"item": {"cache_rows": 75}}
    assert_same_state(pool.run(3, sharded, "row_wise", constraints, tmp_path)[0], expected)


def dynamic(rank, size):
    """The vectors of all ids after training, beside those of plain tables with the same start."""
    everything = sw.JaggedBatch(KEYS, torch.arange(ROWS).repeat(4), torch.full((4,), ROWS))
    first, model = (
        sw.shard(collection(sw.DynamicTableConfig), optimizer=RULE, sharding="row_wise")
        for _ in range(2)
    )
    start = first(everything)  # in training, so each key gets its first values
    plain = collection()
    for name, feature in (("item", "seen"), ("tags", "tags")):
        plain.embedding(name).weight.data.copy_(start[feature].values().detach())
    train(plain, RowwiseAdagrad(plain.parameters(), lr=0.1, eps=1e-3))
    train(model, sw.get_fused_optimizers(model), rank, size)
    met = torch.cat([batch_of(step, range(SAMPLES))["tags"].values() for step in range(5)])
    unmet = ~torch.isin(torch.arange(ROWS), met)
    assert model.eval()(everything)["tags"].values().eq(0).all(1).equal(unmet)
    for name, vectors in model.train()(everything).items():
        torch.testing.assert_close(vectors.values(), plain(everything)[name].values())


def test_dynamic_tables_equal_plain_ones_with_the_same_start(pool):
    pool.run(3, dynamic)


def traffic(rank, size):
    model = sw.shard(collection(), optimizer=RULE, sharding="row_wise")
    sent = []
    write_announced = Communicator.write_announced

    def counting(comm, write, send, receive):
        sent.append(sum(send))
        return write_announced(comm, write, send, receive)

    ids = torch.tensor([5, 299] * 200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "write_announced", counting)
        model(sw.JaggedBatch(KEYS, ids, torch.full((4,), 100)))
    return sent


def test_all_tables_take_one_exchange_and_a_repeated_id_is_fetched_once(pool):
    assert pool.run(2, traffic) == [[2 * (6 + 6 + 3)]] * 2


def test_a_feature_of_two_tables_is_refused():
    with pytest.raises(sw.ShardwrightError, match="'a' is read 2 times"):
        sw.EmbeddingCollection([sw.TableConfig(name, 5, 2, features=["a"]) for name in "xy"])


def test_a_dynamic_table_is_refused_until_it_is_sharded():
    with pytest.raises(sw.ShardwrightError, match="is dynamic: call shard"):
        collection(sw.DynamicTableConfig)(batch_of(0, range(2)))
