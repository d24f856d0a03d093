"""The Triton router beside the portable one, which tests/sharding holds to plain PyTorch.

One process plays one rank of several. Values are eighths, so that sums are exact in any order.
"""

from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.comm.outbox import StagedOutbox
from shardwright.sharding.lookup.features import Features, KeyOrder
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.portable import PortableRouter
from shardwright.sharding.lookup.routers.protocol import VALUES, WORDS
from shardwright.sharding.lookup.routers.triton.router import TritonRouter
from shardwright.sharding.tables.table import Table
from tests.sharding.test_equivalence import tilings

CPU = torch.device("cpu")


def routers_of(plans, readers, rank, size, *, pooled=True, dynamic=()):
    """Feature i reads `plans[readers[i]]`. A route needs no memory for its shards."""
    comm = SimpleNamespace(rank=rank, size=size, device=CPU, replicas=None)
    comm.whole = comm
    tables = [
        Table(plan, torch.float32, None, comm, Dynamic() if plan.name in dynamic else None)
        for plan in plans
    ]
    for table in tables:
        table.shards.update({place: object() for stripe in table.stripes for place in stripe})
    portable = PortableRouter(Route([tables[i] for i in readers], pooled=pooled), torch.float32)
    return TritonRouter(portable), portable


def eighths(*shape):
    return torch.randint(-8, 9, shape) / 8


def assert_same_buckets(routers, features):
    """Returns the counts, and the messages."""
    ours, theirs = (router.bucketize(features) for router in routers)
    assert ours.counts.tolist() == theirs.counts.tolist()
    assert (ours.id_counts, ours.replicated_values) == (theirs.id_counts, theirs.replicated_values)
    message = ours.pack()
    assert message.tolist() == theirs.pack().tolist()
    vectors = eighths(int(ours.counts[:, VALUES].sum()))
    output = ours.assemble(vectors)
    assert torch.equal(output, theirs.assemble(vectors))
    gradient = eighths(*output.shape)
    outboxes = [StagedOutbox(len(vectors)) for _ in range(2)]
    for buckets, outbox in zip((ours, theirs), outboxes, strict=True):
        buckets.scatter_gradient(gradient, 0.5, outbox)
    assert torch.equal(outboxes[0].message, outboxes[1].message)
    if features.weights_learn:
        expected = theirs.weights_gradient(vectors, gradient)
        assert torch.equal(ours.weights_gradient(vectors, gradient), expected)
    return ours.counts, message


def assert_same_bags(routers, message, counts):
    ours, theirs = (router.unpack(message, counts) for router in routers)
    for field in fields(ours):
        assert np.array_equal(getattr(ours, field.name), getattr(theirs, field.name)), field.name


@settings(max_examples=40)
@given(st.data())
def test_any_plan_and_batch(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    size = data.draw(st.integers(1, 3))
    shape = st.builds(SimpleNamespace, rows=st.integers(1, 12), dim=st.sampled_from([1, 3, 8]))
    shapes = data.draw(st.lists(shape, min_size=1, max_size=3))
    plans = [data.draw(tilings(f"t{i}", shape, size)) for i, shape in enumerate(shapes)]
    readers = data.draw(st.lists(st.integers(0, len(plans) - 1), min_size=1, max_size=4))
    key_count = data.draw(st.integers(1, 4))
    keys = [data.draw(st.integers(0, key_count - 1)) for _ in readers]
    pooled = data.draw(st.booleans())
    all_keyed = data.draw(st.integers(0, 3)) == 0
    dynamic = [plan.name for plan in plans] if all_keyed else []
    owner = data.draw(st.integers(0, size - 1))

    counts, messages = [], []
    for rank in range(size):
        lengths = torch.randint(
            data.draw(st.integers(1, 6)), (key_count, data.draw(st.integers(1, 5)))
        )
        ids = torch.randint(min(plans[reader].rows for reader in readers), (int(lengths.sum()),))
        if all_keyed:
            ids = (ids - 2) * 0x1234_5678_9ABC_DEF
        elif rank:
            ids, lengths = ids.int(), lengths.int()
        weighted = data.draw(st.sampled_from([None, False, True])) if pooled else None
        weights = None if weighted is None else eighths(len(ids)).requires_grad_(weighted)
        routers = routers_of(plans, readers, rank, size, pooled=pooled, dynamic=dynamic)
        features = Features(ids, lengths, weights, KeyOrder(keys, key_count, CPU))
        sent, message = assert_same_buckets(routers, features)
        counts.append(sent[owner])
        messages.append(message.split(sent[:, WORDS].tolist())[owner])
    routers = routers_of(plans, readers, owner, size, pooled=pooled, dynamic=dynamic)
    assert_same_bags(routers, torch.cat(messages), np.stack(counts))


def on_rank(rank, name, rows, dim):
    return TablePlan(name, rows, dim, "table_wise", (ShardPlan(rank, (0, rows), (0, dim)),))


def test_a_hot_id_is_fetched_once_and_its_gradient_summed_in_pieces():
    blocks = tuple(ShardPlan(1, (0, 5), columns) for columns in [(0, 4), (4, 12)])
    routers = routers_of([TablePlan("t", 5, 12, "column_wise", blocks)], [0], 0, 2)
    ids = torch.tensor([0] * 990 + [3] * (2 + 32 + 1024 + 32 + 3) + [4] * 5)
    lengths = torch.full((1, len(ids) // 4), 4)
    features = Features(
        ids[torch.randperm(len(ids))], lengths, eighths(len(ids)), KeyOrder([0], 1, CPU)
    )
    counts, _ = assert_same_buckets(routers, features)
    assert counts[1, VALUES] == 3 * 12


def test_more_features_than_a_program_has_lanes():
    plans = [on_rank(number % 2, f"t{number}", 3, 1 + number % 2) for number in range(300)]
    routers = routers_of(plans, range(300), 0, 2, pooled=False)
    lengths = torch.randint(2, (300, 2))
    ids = torch.randint(3, (int(lengths.sum()),))
    counts, message = assert_same_buckets(
        routers, Features(ids, lengths, None, KeyOrder(range(300), 300, CPU))
    )
    assert_same_bags(routers, message[: counts[0, WORDS]].repeat(2), counts[[0, 0]])


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([0, 1, 5], [1, 1, 1, 0], "id 5 is out of range for table 'b'"),
        ([-(2**62), 1, 2], [1, 1, 1, 0], "out of range for table 'a'"),
        ([0, 1, 2], [1, 1, 1, 1], "sum to 4"),
        ([0, 1, 2], [0, 1, 1, 0], "sum to 2"),
        ([0, 1, 2], [3, -1, 1, 0], "length -1"),
        ([0, 1, 2], [2**62, 2**62, 2**62, 2**62 + 3], "a bag of length"),
        ([0, 1, 2], [10**9, -(10**9), 0, 3], "a bag of length"),
    ],
)
def test_a_bad_batch_is_refused_by_name(pooled, ids, lengths, message):
    router, _ = routers_of(
        [on_rank(0, "a", 9, 2), on_rank(1, "b", 5, 2)], [0, 1], 0, 2, pooled=pooled
    )
    order = KeyOrder([0, 1], 2, CPU)
    with pytest.raises(sw.ShardwrightError, match=message):
        router.bucketize(Features(torch.tensor(ids), torch.tensor(lengths).view(2, 2), None, order))
