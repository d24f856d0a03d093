"""The exact top-K over a sharded catalogue, against a sort of all scores."""

import numpy as np
import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.metrics.top_k import TopKMetrics
from shardwright.trainer.tasks.retrieval import top_k
from tests.support.scenario import KINDS

ITEMS = 61


def rank_with_ties(rank, size, sharding):
    """The catalogue repeats nine vectors, and one rank has no query."""
    generator = torch.Generator().manual_seed(0)
    distinct = torch.randn(9, 6, generator=generator)
    distinct[0] = 0
    vectors = distinct[torch.randint(9, (ITEMS,), generator=generator)]
    table = nn.Embedding.from_pretrained(vectors.clone(), freeze=False)
    sw.shard(table, optimizer=sw.TableOptimizer("sgd", lr=0.1), sharding=sharding)
    count = [7, 0, 3][rank]
    queries = torch.randn(count, 6, generator=generator.manual_seed(rank))
    rng = np.random.default_rng(rank)
    seen = [rng.choice(ITEMS, n, replace=False) for n in [0, 5, ITEMS, 58, 1, 30, 2][:count]]
    lists = Lists(np.concatenate([np.empty(0, int), *seen]), np.array(list(map(len, seen)), int))
    asked = []

    def item_vectors(items):
        asked.extend(items.tolist())
        return table(torch.from_numpy(items))

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(top_k, "ITEMS_AT_ONCE", 8)
        patch.setattr(top_k, "scores_at_once", lambda on_cpu: 24)
        catalogue = top_k.Catalogue(table.weight.table, item_vectors)
        for k in (1, 4, 20, 70):
            asked.clear()
            items, scores = catalogue.top(queries, lists, k)
            for query, known, found, values in zip(queries, seen, items, scores, strict=True):
                exact = [float(query.double() @ vector.double()) for vector in vectors]
                best = sorted(set(range(ITEMS)) - set(known), key=lambda i, s=exact: (-s[i], i))[:k]
                assert found.tolist() == best + [-1] * (k - len(best))
                assert values[: len(best)].tolist() == pytest.approx([exact[i] for i in best])
    return asked, [place.rows for place in table.weight.table.shards]


@pytest.mark.parametrize("sharding", KINDS)
def test_ties_break_alike_on_every_plan_and_each_rank_scores_its_own_rows(pool, sharding):
    results = pool.run(3, rank_with_ties, sharding)
    for asked, stripes in results:
        assert all(any(top <= item < bottom for top, bottom in stripes) for item in asked)
    copies = 3 if sharding == "replicated" else 1
    assert sorted(item for asked, _ in results for item in asked) == sorted(
        [*range(ITEMS)] * copies
    )


def test_the_metrics_of_several_wanted_items():
    hits = np.zeros((3, 20), bool)
    hits[0, [0, 12]] = hits[1, :] = True
    metrics = TopKMetrics()
    metrics.update(hits, np.array([3, 40, 0]))
    ideal = 1 + 1 / np.log2(3) + 1 / 2
    assert metrics.compute(Communicator(torch.device("cpu"))) == pytest.approx(
        {
            "rows": 2,
            "recall@10": (1 / 3 + 10 / 40) / 2,
            "ndcg@10": (1 / ideal + 1) / 2,
            "recall@20": (2 / 3 + 20 / 40) / 2,
            "ndcg@20": ((1 + 1 / np.log2(14)) / ideal + 1) / 2,
        }
    )
